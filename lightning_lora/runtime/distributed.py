"""The processes that share a Trainer's run."""

from lightning.pytorch import Trainer

from lightning_lora.core.distributed import DistributedContext, float64_device
from lightning_lora.core.text import listing
from lightning_lora.errors import InputError


def distributed_context(trainer: Trainer) -> DistributedContext:
    """Return this process's rank among the Trainer's, with the operations that reach the others."""
    return DistributedContext(trainer.global_rank, trainer.world_size, float64_device(trainer.strategy.root_device))


def require_same(trainer: Trainer, found: object, what: str, fix: str) -> None:
    """Raise ``InputError`` on every rank if ``found`` differs between ranks. All ranks must call this."""
    first, *others = distributed_context(trainer).all_gather_object(found)
    if differing := [rank for rank, other in enumerate(others, 1) if other != first]:
        raise InputError(f"{what} differs between rank 0 and rank {listing(differing)}. {fix}")
