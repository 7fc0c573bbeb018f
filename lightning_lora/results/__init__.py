"""Reading what a run has written: its tables as DataFrames, its flags, and the repairs that follow from those.

Nothing here imports torch or Lightning. Only ``run.py`` and the modules that it uses import pandas.
"""
