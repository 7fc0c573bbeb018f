"""One pass over a set of rows that keeps each row's gradient in the host's memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_lora.gradients.blocks import Factors, block_shapes
from lightning_lora.gradients.capture import Method, batch_gradients
from lightning_lora.ranks import Ranks
from lightning_lora.rows import RowLosses

Reduction = Literal["sum", "mean"]


@dataclass(frozen=True)
class RowGradients:
    """The gradients of some rows. Every tensor's first axis follows ``rows``.

    Attributes:
        rows: The rows' ids.
        losses: The losses that were differentiated.
        targets: Each row's number of targets.
        blocks: A block's name -> ``(rows, out, in)``.
        factors: EK-FAC's sums over the tokens of *all* ranks' rows, for the blocks that have them.
        non_finite: The ids, from all ranks, of the rows left out because their loss or gradient was not finite.
    """

    rows: Tensor
    losses: Tensor
    targets: Tensor
    blocks: dict[str, Tensor]
    factors: dict[str, Factors]
    non_finite: list[int]

    def emptied(self) -> "RowGradients":
        """No rows, of the same blocks."""
        blocks = {name: block[:0] for name, block in self.blocks.items()}
        return RowGradients(self.rows[:0], self.losses[:0], self.targets[:0], blocks, {}, [])

    def gathered(self, ranks: Ranks) -> "RowGradients":
        """The rows of all ranks, by ascending id."""
        rows, order = ranks.concatenate(self.rows).sort()
        losses, targets, *blocks = (
            ranks.concatenate(tensor)[order] for tensor in (self.losses, self.targets, *self.blocks.values())
        )
        named = dict(zip(self.blocks, blocks, strict=True))
        return RowGradients(rows, losses, targets, named, self.factors, self.non_finite)


def collect_gradients(
    model: nn.Module,
    method: Method,
    row_losses: Callable[[Any], RowLosses],
    batches: Iterable[tuple[Sequence[int], Any]],
    *,
    row_count: int,
    reduction: Reduction,
    with_factors: bool,
    ranks: Ranks,
) -> RowGradients:
    """Capture this rank's ``row_count`` rows. ``batches`` pairs each batch with its ids; an idle batch has none."""
    shapes = block_shapes(model)
    is_double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    dtype = torch.float64 if is_double else torch.float32
    rows, targets = (torch.empty(row_count, dtype=torch.int64) for _ in range(2))
    losses = torch.empty(row_count, dtype=dtype)
    blocks = {name: torch.empty(row_count, *shape, dtype=dtype) for name, shape in shapes.items()}
    zeros = partial(torch.zeros, dtype=torch.float64, device=ranks.device)
    factors = {name: Factors(*(zeros(side, side) for side in shapes[name])) for name in method.layers if with_factors}

    filled, non_finite = 0, []
    for ids, batch in batches:
        forward = partial(_reduced, row_losses, batch, reduction)
        token_mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        found = batch_gradients(model, method, forward, factors if ids else None, token_mask)
        if not ids:
            continue
        finite = found.finite.cpu()
        place = slice(filled, filled + int(finite.sum()))
        rows[place] = torch.tensor(ids)[finite]
        losses[place] = found.losses.cpu()[finite]
        targets[place] = found.targets.cpu()[finite]
        for name, block in found.blocks.items():
            blocks[name][place] = block.cpu()[finite]
        filled = place.stop
        non_finite += torch.tensor(ids)[~finite].tolist()

    return RowGradients(
        rows[:filled],
        losses[:filled],
        targets[:filled],
        {name: block[:filled] for name, block in blocks.items()},
        {name: Factors(*(ranks.sum(side) for side in pair)) for name, pair in factors.items()},
        sorted(row for part in ranks.gather(non_finite) for row in part),
    )


def _reduced(row_losses: Callable[[Any], RowLosses], batch: Any, reduction: Reduction) -> RowLosses:
    loss, targets = row_losses(batch)
    return RowLosses(loss / targets.clamp(min=1) if reduction == "mean" else loss, targets)
