"""A patch of PyTorch's activation checkpointing, which is in force only while gradients are captured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.checkpoint import CheckpointFunction, checkpoint


@contextmanager
def non_reentrant_checkpointing() -> Iterator[None]:
    """Make reentrant activation checkpointing run as the non-reentrant kind.

    ``torch.autograd.grad`` cannot reach the layers inside a reentrant checkpoint. The model chooses the kind in its
    own code, so the one place to change it is ``CheckpointFunction.apply``, which every reentrant checkpoint calls.
    """
    # `apply` is an inherited class method. Assigning the old value back, as `set_temporarily` does, would leave it
    # bound to this class for all subclasses too, so the override is deleted instead.
    earlier_override = vars(CheckpointFunction).get("apply")
    CheckpointFunction.apply = _apply_non_reentrant  # type: ignore[method-assign]
    try:
        yield
    finally:
        if earlier_override is None:
            del CheckpointFunction.apply
        else:
            CheckpointFunction.apply = earlier_override  # type: ignore[method-assign]


def _apply_non_reentrant(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)
