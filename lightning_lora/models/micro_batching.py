"""Running a causal language model's batch as several micro-batches, so that memory follows a token budget.

A step's loss is a sum over rows. Each micro-batch is therefore differentiated at once, which frees its activations, and
the summed gradients wait for the step's own backward pass. Lightning and DDP see one forward and one backward pass.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.core.rows import IGNORE_INDEX, RowLosses
from lightning_lora.core.token_budget import batch_sizes

_Batch = Mapping[str, Tensor]

_TOKENS_PER_THREAD = 128
_FEWEST_TOKENS = 2
"""Even a row with no target keeps this many tokens, so that one position is left after the labels are shifted."""


def tokens_per_micro_batch(device: torch.device) -> int | None:
    """Return enough tokens to keep a CPU's threads busy. An accelerator is fastest with no limit, and gets ``None``."""
    return _TOKENS_PER_THREAD * torch.get_num_threads() if device.type == "cpu" else None


def losses_in_micro_batches(
    row_losses: Callable[[_Batch, list[int]], RowLosses], batch: _Batch, parameters: Iterable[nn.Parameter], tokens: int
) -> RowLosses:
    """Return the batch's row losses, computed one micro-batch at a time.

    The losses may be scaled before the backward pass, but only all by the same factor.

    Args:
        row_losses: Computes the losses of a micro-batch. It also gets the positions that those rows have in ``batch``.
        batch: A batch with ``labels`` of shape ``(rows, tokens)``.
        parameters: The parameters to differentiate by. Frozen ones are skipped.
        tokens: The most tokens in a micro-batch, padding included. A longer row gets a micro-batch of its own.
    """
    lengths = _lengths_to_last_target(batch["labels"])
    micro_batches = _group_rows(lengths.tolist(), tokens)
    if len(micro_batches) == 1:
        rows = list(range(len(lengths)))
        return row_losses(_select_rows(batch, lengths, rows), rows)

    trained = [parameter for parameter in parameters if parameter.requires_grad]
    gradients: dict[Tensor, Tensor] = {}
    losses = []
    target_counts = []
    for rows in micro_batches:
        loss, targets = row_losses(_select_rows(batch, lengths, rows), rows)
        if loss.requires_grad:
            _add_gradients(gradients, loss.sum(), trained)
        losses.append(loss.detach())
        target_counts.append(targets)
    # This permutation puts the rows back in the order of the batch.
    order = torch.tensor([row for rows in micro_batches for row in rows]).argsort()
    loss = torch.cat(losses)[order]
    targets = torch.cat(target_counts)[order]
    return RowLosses(_KnownGradients.apply(loss, list(gradients.values()), *gradients), targets)


def _lengths_to_last_target(labels: Tensor) -> Tensor:
    """Return each row's number of tokens up to its last target. Later tokens cannot change its loss."""
    lengths = torch.arange(1, labels.shape[1] + 1, device=labels.device)
    return lengths.where(labels != IGNORE_INDEX, _FEWEST_TOKENS).amax(1)


def _group_rows(lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Group rows of similar lengths. The longest come first, so that later groups fit in the memory that they free."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    sizes = batch_sizes([lengths[row] for row in order], max_tokens=tokens)
    remaining = iter(order)
    return [list(islice(remaining, size)) for size in sizes.tolist()]


def _select_rows(batch: _Batch, lengths: Tensor, rows: list[int]) -> _Batch:
    """Return a batch of these rows, cut to the length of the longest of them."""
    shape = batch["labels"].shape
    width = int(lengths[rows].max())
    return {name: tensor[rows, :width] if tensor.shape[:2] == shape else tensor[rows] for name, tensor in batch.items()}


def _add_gradients(totals: dict[Tensor, Tensor], loss: Tensor, parameters: Sequence[Tensor]) -> None:
    with torch.autocast(loss.device.type, enabled=False):
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            totals[parameter] = totals[parameter] + gradient if parameter in totals else gradient


class _KnownGradients(torch.autograd.Function):
    """Connects detached ``losses`` to the parameters in the autograd graph, given the gradients of their sum."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, gradients: list[Tensor], *_parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return losses.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        if (factors != factors[0]).any():
            raise RuntimeError(
                "The rows of a step cannot be given different weights after step_losses. Weight them in row_losses."
            )
        return None, None, *(gradient * factors[0] for gradient in ctx.saved_tensors)
