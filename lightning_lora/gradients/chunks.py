"""Some rows' gradients with their ids: what passes from the model to the store, and from both to the estimators."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.gradients.projection import Shape

_FEWEST_BYTES, _MOST_BYTES = 2**25, 2**28
_FEWEST_ROWS = 64
"""With fewer, a product with the queries spends its time reading them."""


@dataclass(frozen=True)
class RowGradients:
    """Some rows' ids, the losses that were differentiated, their numbers of targets, and their gradients by block.

    Attributes:
        blocks: A block's name -> ``(rows, out, in)``.
        columns: Further values for each row, by name.
    """

    rows: Tensor
    losses: Tensor
    targets: Tensor
    blocks: Mapping[str, Tensor]
    columns: Mapping[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    @staticmethod
    def empty(shapes: Mapping[str, Shape]) -> "RowGradients":
        blocks = {name: torch.empty(0, *shape) for name, shape in shapes.items()}
        return RowGradients(torch.empty(0).long(), torch.empty(0), torch.empty(0).long(), blocks)

    @staticmethod
    def joined(parts: Sequence["RowGradients"]) -> "RowGradients":
        def joined(tensors: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
            return {name: torch.cat([part[name] for part in tensors]) for name in tensors[0]}

        rows, losses, targets = map(torch.cat, zip(*((p.rows, p.losses, p.targets) for p in parts), strict=True))
        blocks, columns = joined([part.blocks for part in parts]), joined([part.columns for part in parts])
        return RowGradients(rows, losses, targets, blocks, columns)

    def map(self, change: Callable[[Tensor], Tensor]) -> "RowGradients":
        blocks, columns = ({name: change(part[name]) for name in part} for part in (self.blocks, self.columns))
        return RowGradients(change(self.rows), change(self.losses), change(self.targets), blocks, columns)

    def select(self, index: Tensor | slice) -> "RowGradients":
        return self.map(lambda tensor: tensor[index])

    def among(self, ids: Tensor) -> "RowGradients":
        is_in = torch.isin(self.rows, ids)
        return self if is_in.all() else self.select(is_in)

    def gathered(self, ranks: DistributedContext) -> "RowGradients":
        """The rows of all ranks, by ascending id."""
        order = ranks.concatenate(self.rows).argsort()
        return self.map(lambda tensor: ranks.concatenate(tensor)[order])


def rows_per_chunk(values: int) -> int:
    """For rows of so many values."""
    row_bytes = 4 * max(values, 1)
    return max(1, min(max(_FEWEST_BYTES // row_bytes, _FEWEST_ROWS), _MOST_BYTES // row_bytes, 2**14))


class Batcher:
    """Joins small parts into chunks of a size that suits a shard; and a product too, unless ``is_eager``."""

    def __init__(self, is_eager: bool = False) -> None:
        self._is_eager = is_eager
        self._parts: list[RowGradients] = []

    def add(self, part: RowGradients) -> list[RowGradients]:
        """The chunk that ``part`` completes, if it does."""
        self._parts += [part] if len(part) else []
        values = sum(block.shape[1:].numel() for block in part.blocks.values())
        is_large = self._is_eager and 4 * values * len(part) >= _FEWEST_BYTES // 4
        return self.rest() if is_large or sum(map(len, self._parts)) >= rows_per_chunk(values) else []

    def rest(self) -> list[RowGradients]:
        parts, self._parts = self._parts, []
        return [RowGradients.joined(parts)] if len(parts) > 1 else parts


def in_large_chunks(parts: Iterable[RowGradients]) -> Iterator[RowGradients]:
    batcher = Batcher()
    for part in parts:
        yield from batcher.add(part)
    yield from batcher.rest()
