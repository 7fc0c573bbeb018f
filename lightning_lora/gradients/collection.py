"""One pass over a set of rows, which hands on their gradients batch by batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_lora.gradients.blocks import Factors, block_shapes
from lightning_lora.gradients.capture import Method, batch_gradients
from lightning_lora.ranks import Ranks
from lightning_lora.rows import RowLosses

Reduction = Literal["sum", "mean"]


@dataclass(frozen=True)
class RowGradients:
    """Some rows' ids, the losses that were differentiated, their numbers of targets, and their gradients by block."""

    rows: Tensor
    losses: Tensor
    targets: Tensor
    blocks: Mapping[str, Tensor]

    @staticmethod
    def joined(parts: Sequence["RowGradients"]) -> "RowGradients":
        columns = zip(*((part.rows, part.losses, part.targets) for part in parts), strict=True)
        rows, losses, targets = (torch.cat(column) for column in columns)
        blocks = {name: torch.cat([part.blocks[name] for part in parts]) for name in parts[0].blocks}
        return RowGradients(rows, losses, targets, blocks)

    def map(self, change: Callable[[Tensor], Tensor]) -> "RowGradients":
        rows, losses, targets = change(self.rows), change(self.losses), change(self.targets)
        return RowGradients(rows, losses, targets, {name: change(block) for name, block in self.blocks.items()})

    def select(self, index: Tensor | slice) -> "RowGradients":
        return self.map(lambda tensor: tensor[index])

    def gathered(self, ranks: Ranks) -> "RowGradients":
        """The rows of all ranks, by ascending id."""
        order = ranks.concatenate(self.rows).argsort()
        return self.map(lambda tensor: ranks.concatenate(tensor)[order])


class PassTotals(NamedTuple):
    """What a pass found over the rows of *all* ranks."""

    factors: dict[str, Factors]
    """EK-FAC's sums over tokens, for the blocks that have them."""
    non_finite: list[int]
    """The ids of the rows that were left out because their loss or gradient was not finite."""


def capture_rows(
    model: nn.Module,
    method: Method,
    row_losses: Callable[[Any], RowLosses],
    batches: Iterable[tuple[Sequence[int], Any]],
    keep: Callable[[RowGradients], None],
    *,
    reduction: Reduction,
    with_factors: bool,
    ranks: Ranks,
) -> PassTotals:
    """Give each batch's gradients to ``keep``, on the CPU. A batch comes with its ids, or none if idle."""
    shapes, zeros = block_shapes(model), partial(torch.zeros, dtype=torch.float64, device=ranks.device)
    factors = {name: Factors(*(zeros(side, side) for side in shapes[name])) for name in method.layers if with_factors}
    non_finite = []
    for ids, batch in batches:
        forward = partial(_reduced, row_losses, batch, reduction)
        found = batch_gradients(model, method, forward, factors if ids else None, _token_masks(model, batch))
        rows, finite = torch.tensor(ids, dtype=torch.int64), found.finite[: len(ids)].cpu()
        gradients = RowGradients(rows, found.losses, found.targets, found.blocks).map(Tensor.cpu)
        keep(gradients.select(torch.where(finite)[0]))
        non_finite += rows[~finite].tolist()
    for name, pair in factors.items():  # One at a time: together they can be larger than the model.
        factors[name] = Factors(*(ranks.sum(side) for side in pair))
    return PassTotals(factors, sorted(row for part in ranks.gather(non_finite) for row in part))


def _token_masks(model: Any, batch: Any) -> list[Tensor]:
    if hasattr(model, "token_masks"):
        return model.token_masks(batch)
    return [batch["attention_mask"]] if isinstance(batch, Mapping) and "attention_mask" in batch else []


def _reduced(row_losses: Callable[[Any], RowLosses], batch: Any, reduction: Reduction) -> RowLosses:
    loss, targets = row_losses(batch)
    return RowLosses(loss / targets.clamp(min=1) if reduction == "mean" else loss, targets)
