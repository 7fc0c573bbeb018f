"""A causal language model's batch as several short passes, so that memory follows a budget and not the batch.

A step's loss is a sum over rows. So each pass is differentiated at once, which frees its activations, and the summed
gradients wait for the step's own backward pass. Lightning and DDP see one forward and one backward pass, as ever.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.core.rows import IGNORE_INDEX, RowLosses

_Batch = Mapping[str, Tensor]

_TOKENS_PER_THREAD = 128


def tokens_per_pass(device: torch.device) -> int | None:
    """Enough to keep a CPU's threads busy. An accelerator has no limit: it is at its fastest with the whole batch."""
    return _TOKENS_PER_THREAD * torch.get_num_threads() if device.type == "cpu" else None


def losses_in_passes(
    row_losses: Callable[[_Batch, list[int]], RowLosses], batch: _Batch, parameters: Iterable[nn.Parameter], tokens: int
) -> RowLosses:
    """``row_losses(batch)``, in passes of at most ``tokens`` tokens with their padding, and at least one row.

    ``row_losses`` gets a part of the batch, and the positions that its rows had. The losses may be scaled before the
    backward pass, but only all by the same factor.
    """
    lengths = _lengths(batch["labels"])
    passes = _group(lengths.tolist(), tokens)
    if len(passes) == 1:
        rows = list(range(len(lengths)))
        return row_losses(_cut(batch, lengths, rows), rows)

    trained = [parameter for parameter in parameters if parameter.requires_grad]
    gradients: dict[Tensor, Tensor] = {}
    results = []
    for rows in passes:
        loss, targets = row_losses(_cut(batch, lengths, rows), rows)
        if loss.requires_grad:
            _add_gradients(gradients, loss.sum(), trained)
        results.append((loss.detach(), targets))
    order = torch.tensor([row for rows in passes for row in rows]).argsort()
    loss, targets = (torch.cat(parts)[order] for parts in zip(*results, strict=True))
    return RowLosses(_KnownGradients.apply(loss, list(gradients.values()), *gradients), targets)


def _lengths(labels: Tensor) -> Tensor:
    """Each row's tokens up to its last target. What follows cannot change its loss."""
    ends = torch.arange(1, labels.shape[1] + 1, device=labels.device)
    return ends.where(labels != IGNORE_INDEX, 2).amax(1)


def _group(lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Rows of similar lengths together. The longest come first, so that later passes fit in the memory they free."""
    waiting, passes = sorted(range(len(lengths)), key=lambda row: -lengths[row]), []
    while waiting:
        size = max(1, tokens // lengths[waiting[0]])
        passes.append(waiting[:size])
        del waiting[:size]
    return passes


def _cut(batch: _Batch, lengths: Tensor, rows: list[int]) -> _Batch:
    """These rows, as wide as the longest of them."""
    shape, width = batch["labels"].shape, int(lengths[rows].max())
    part = {name: tensor[rows, :width] if tensor.shape[:2] == shape else tensor[rows] for name, tensor in batch.items()}
    if (mask := part.get("attention_mask")) is not None:
        # Nothing attends to what follows it, and attention is faster and leaner where nothing else is masked.
        part["attention_mask"] = mask.masked_fill(
            torch.arange(mask.shape[1], device=mask.device) >= lengths[rows, None], 1
        )
    return part


def _add_gradients(totals: dict[Tensor, Tensor], loss: Tensor, parameters: Sequence[Tensor]) -> None:
    with torch.autocast(loss.device.type, enabled=False):
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            totals[parameter] = totals[parameter] + gradient if parameter in totals else gradient


class _KnownGradients(torch.autograd.Function):
    """Ties ``losses`` to the parameters, given the gradients of their sum."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, gradients: list[Tensor], *_parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return losses.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        if (factors != factors[0]).any():
            raise RuntimeError("A step's rows cannot be weighted apart after the fact. Weight them in row_losses.")
        return None, None, *(gradient * factors[0] for gradient in ctx.saved_tensors)
