"""Reading the user's rows, from whatever holds them, into a table on disk.

A source is located and becomes parts, such as files. Each format's module turns a part into records, and the store
writes them all to one Arrow file, which a ``Table`` reads.
"""

from lightning_lora.datamodules.io.parts import TextUnit
from lightning_lora.datamodules.io.records import column_key
from lightning_lora.datamodules.io.sources import check, read
from lightning_lora.datamodules.io.table import Table
from lightning_lora.datamodules.io.writers import Written, require_unused, write_rows

__all__ = ["Table", "TextUnit", "Written", "check", "column_key", "read", "require_unused", "write_rows"]
