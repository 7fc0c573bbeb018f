"""The ``ActiveLearning`` and ``LossTrajectories`` callbacks and their parts.

The *pool* is the set of all training rows. Active learning trains several times, and each training is a *round*. Before
each round, a *strategy* chooses more rows from the *candidates*, the rows of the pool that are not chosen yet.
"""
