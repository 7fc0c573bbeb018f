"""Finding the rows of a data set that are wrong, and what they should say.

A row's *suspicion* is the probability that it is wrong, and a row is *flagged* if that is above one half. A *finding*
names what was noticed about a row. A *trusted* row is one that a person has checked.
"""
