"""Scaling losses so that their gradients survive a backward pass in float16.

float16 holds magnitudes from 6e-8 to 65,504. The gradient of a row that a model fits well lies below that range, and
no one factor suits both that row and a row that the model gets wrong. Each row therefore gets a factor of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_lora.core.dtypes import at_least_float32

_AIM = 2.0**10
"""The magnitude to which a row's largest gradient value is brought."""
_LOWEST_PEAK = 2.0**2
"""With a lower largest value, too many of the row's other values would underflow."""
_SMALLEST_LOSS = 2.0**-26
_STEP_DOWN = 2.0**-6
_LARGEST_STEP_UP = 2.0**24
_LARGEST_SCALE = 2.0**100
_TRIALS = 6


def find_scales(losses: Tensor, has_gradient: Tensor, peaks_at: Callable[[Tensor], Tensor]) -> Tensor:
    """Return a power of 2 for each loss, under which its gradient neither overflows nor underflows.

    Args:
        losses: The losses, of shape ``(rows,)``.
        has_gradient: Which rows are expected to have a gradient. The search does not go on for the others.
        peaks_at: Makes a backward pass with the losses multiplied by the given scales, and returns each row's
            largest gradient magnitude. It has to keep the graph.
    """
    # A cross-entropy below 1 is about as large as its gradient, so the first guess is usually the last.
    scales = _power_of_two(_AIM / losses.detach().float().nan_to_num(1).abs().clamp(_SMALLEST_LOSS, 1))
    safe_scales = torch.ones_like(scales)
    is_searched = has_gradient & losses.isfinite()
    for _ in range(_TRIALS):
        peaks = peaks_at(scales)
        has_overflowed = ~peaks.isfinite()
        safe_scales = safe_scales.where(has_overflowed, scales)
        needs_change = is_searched & (has_overflowed | (peaks < _LOWEST_PEAK))
        if not needs_change.any():
            break
        steps = _power_of_two((_AIM / peaks).clamp(max=_LARGEST_STEP_UP)).masked_fill(has_overflowed, _STEP_DOWN)
        scales = (scales * steps).clamp(max=_LARGEST_SCALE).where(needs_change, scales)
    return safe_scales


def scaled_gradients(loss: Tensor, inputs: Sequence[Any], uses_float16: bool) -> list[Tensor | None]:
    """Return the gradient of a scalar loss at each input, in float32 at least, or ``None`` where it has none."""

    def differentiate(scale: Tensor, retain_graph: bool) -> list[Tensor | None]:
        gradients = torch.autograd.grad(loss * scale, inputs, allow_unused=True, retain_graph=retain_graph)
        return [None if gradient is None else at_least_float32(gradient.to_dense()) for gradient in gradients]

    def peaks_at(scales: Tensor) -> Tensor:
        gradients = differentiate(scales[0], retain_graph=True)
        peaks = [gradient.abs().max() for gradient in gradients if gradient is not None]
        return torch.stack([loss.new_zeros(()), *peaks]).max()[None]

    if not uses_float16:
        return differentiate(torch.ones_like(loss), retain_graph=False)
    (scale,) = find_scales(loss[None], torch.ones_like(loss[None], dtype=torch.bool), peaks_at)
    return [None if gradient is None else gradient / scale for gradient in differentiate(scale, retain_graph=False)]


def _power_of_two(values: Tensor) -> Tensor:
    """Round down to a power of 2, by which floating-point numbers are multiplied and divided exactly."""
    return values.log2().floor().exp2()
