"""Reading the user's rows into a table on disk, and writing a source back with rows left out or cells changed.

A *source* is the value of an option such as ``data.train``: a path, a glob, a hub name or a Python object. It consists
of *parts*, which are usually files. The module of each format has a reader, which turns a part into *records* (one
dict for each row), and a writer, which copies a file with those changes. The records of all parts go into one Arrow
file in the cache, which a ``Table`` reads.

Nothing here imports torch, Lightning or transformers, and ``datasets`` is imported only for its own kinds of source.
"""

from lightning_lora.datamodules.io.filtering import FilterResult, require_unused, write_rows
from lightning_lora.datamodules.io.parts import CellEdits, TextUnit
from lightning_lora.datamodules.io.records import column_key
from lightning_lora.datamodules.io.sources import check_source, read_table
from lightning_lora.datamodules.io.table import Table

__all__ = [
    "CellEdits",
    "FilterResult",
    "Table",
    "TextUnit",
    "check_source",
    "column_key",
    "read_table",
    "require_unused",
    "write_rows",
]
