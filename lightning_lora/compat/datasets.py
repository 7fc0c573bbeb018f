"""The private keys in the descriptions that the ``datasets`` library saves with its data."""

FEATURE_TYPE = "_type"
"""The key under which the description of a column names its class, such as ``ClassLabel``."""

DATA_FILES = "_data_files"
"""The key under which the ``state.json`` of a saved data set lists its Arrow files."""
