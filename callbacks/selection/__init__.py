"""The ``ActiveLearning`` and ``LossTrajectories`` callbacks and their parts."""
