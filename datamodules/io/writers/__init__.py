"""Writing a source back with only some of its rows, in its own format.

The readers say where each row is, and a format's module copies everything but the unwanted ones. What was written is
read again, and compared with the rows that were to stay, before it gets its name.
"""

from lightning_lora.datamodules.io.writers.sources import Written, require_unused, write_rows

__all__ = ["Written", "require_unused", "write_rows"]
