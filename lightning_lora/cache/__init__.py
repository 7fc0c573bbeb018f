"""The folder that keeps parsed rows and their tokens between runs. Everything in it can be made again.

The cache is private to its user, and its size is limited. A job holds a ``Lease`` on each entry that it needs, and
only entries without a lease are ever removed. Nothing here imports torch, so the ``cache`` command starts at once.
"""

from lightning_lora.cache.entries import VARIABLE, cache_folder
from lightning_lora.cache.leases import Lease, Origin, lock_for_writing

__all__ = ["VARIABLE", "Lease", "Origin", "cache_folder", "lock_for_writing"]
