"""The folder where parsed rows and their tokens wait between runs. Everything in it can be made again.

The cache is private to its user, and bounded. A job holds a ``Lease`` on each entry that it needs, and only entries
without one are ever removed. Nothing here imports torch, so that the ``cache`` command starts at once.
"""

from lightning_lora.cache.entries import VARIABLE, cache_folder
from lightning_lora.cache.leases import Lease, Origin, writing

__all__ = ["VARIABLE", "Lease", "Origin", "cache_folder", "writing"]
