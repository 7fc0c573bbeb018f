"""The private parts of PyTorch that this package uses, and what differs between its supported versions."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint


def change_count(tensor: Tensor) -> int | None:
    """Return how often the tensor has been changed in place. A tensor of inference mode keeps no count."""
    return None if tensor.is_inference() else tensor._version


def multiply_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply each tensor in place by a scalar on the same device. An accelerator does so in a few kernels."""
    if tensors:
        torch._foreach_mul_(list(tensors), factor)


def cpu_name() -> str:
    """Return the name of the processor. It is empty before PyTorch 2.11, which cannot tell."""
    return torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""


def has_onednn_linear() -> bool:
    """Return whether this build of PyTorch has the operator behind :func:`onednn_linear`."""
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return ``inputs @ weight.T + bias``, computed by oneDNN and without a gradient."""
    # The last three arguments say that no activation function is fused. The result is detached because it is a view,
    # which autograd would not let a model change in place.
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "").detach()


def limit_onednn_caches(shapes: int) -> None:
    """Have oneDNN keep the compiled code for this many shapes. It reads the setting at its first product."""
    for capacity in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, str(shapes))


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
