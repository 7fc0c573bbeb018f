"""Widening a tensor of 16 bits, for arithmetic that needs more."""

import torch
from torch import Tensor


def at_least_float32(tensor: Tensor) -> Tensor:
    """Return the tensor in float32, unless it is in float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
