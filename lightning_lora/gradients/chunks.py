"""Chunks of per-row gradients. A *chunk* holds the gradients of as many rows as are processed at one time.

Chunks pass from the model to the *store*, a folder of gradients on disk, and from either to the influence estimators.
An estimator multiplies each chunk by the gradients of the *queries*, the rows whose loss is to be explained.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.devices.transfers import move_together
from lightning_lora.gradients.blocks import Blocks
from lightning_lora.gradients.projection import Shape

_BYTES_PER_VALUE = 4
_MIN_BYTES = 2**25
_LARGE_BATCH_BYTES = 2**23
_MAX_BYTES = 2**28
_MIN_ROWS = 64
"""With fewer rows in a chunk, multiplying it by the queries spends most of its time on reading the queries."""
_MAX_ROWS = 2**14


@dataclass(frozen=True)
class RowGradients:
    """The gradients of some rows, with the rows' ids and losses. Only ``blocks`` may be on an accelerator.

    Attributes:
        rows: The ids of the rows, of shape ``(rows,)``.
        losses: The losses that were differentiated, of shape ``(rows,)``.
        targets: The number of target tokens or labels in each row, of shape ``(rows,)``.
        blocks: The gradients by parameter name, each of shape ``(rows, out, in)``.
        columns: Further values by name, each of shape ``(rows,)``, such as the training step.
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
        """Return a chunk with no rows, whose blocks have these shapes."""
        blocks = {name: torch.empty(0, *shape) for name, shape in shapes.items()}
        return RowGradients(torch.empty(0).long(), torch.empty(0), torch.empty(0).long(), blocks)

    @staticmethod
    def concatenate(parts: Sequence["RowGradients"]) -> "RowGradients":
        """Return one chunk with the rows of all the parts, in order."""
        return RowGradients(
            rows=torch.cat([part.rows for part in parts]),
            losses=torch.cat([part.losses for part in parts]),
            targets=torch.cat([part.targets for part in parts]),
            blocks={name: torch.cat([part.blocks[name] for part in parts]) for name in parts[0].blocks},
            columns={name: torch.cat([part.columns[name] for part in parts]) for name in parts[0].columns},
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> "RowGradients":
        """Return a chunk with ``function`` applied to each tensor of this one."""
        return RowGradients(
            rows=function(self.rows),
            losses=function(self.losses),
            targets=function(self.targets),
            blocks={name: function(block) for name, block in self.blocks.items()},
            columns={name: function(column) for name, column in self.columns.items()},
        )

    def blocks_on(self, device: torch.device) -> Blocks:
        """Return the blocks for computing on ``device``. If they come from a store, an accelerator gets one copy."""
        # On the CPU, each block of a store stays on disk until it is used.
        return self.blocks if device.type == "cpu" else move_together(self.blocks, device)

    def select(self, index: Tensor | slice) -> "RowGradients":
        """Return the rows at these positions, which are given as a slice, a mask or a tensor of indices."""
        return self.map(lambda tensor: tensor[index])

    def select_ids(self, ids: Tensor) -> "RowGradients":
        """Return the rows whose id is in ``ids``, in their present order."""
        is_wanted = torch.isin(self.rows, ids)
        return self if is_wanted.all() else self.select(is_wanted)

    def all_gather(self, ranks: DistributedContext) -> "RowGradients":
        """Return the rows of all ranks, by ascending id. All ranks must call this."""
        order = ranks.concatenate(self.rows).argsort()
        return self.map(lambda tensor: ranks.concatenate(tensor)[order])


def values_per_row(blocks: Blocks) -> int:
    """Return the number of gradient values that one row has in all the blocks together."""
    return sum(block.shape[1:].numel() for block in blocks.values())


def rows_per_chunk(values: int) -> int:
    """Return how many rows go into a chunk, given the number of float32 ``values`` in one row's gradient.

    A chunk takes about 32 MiB. Large rows may make it up to 256 MiB, so that it still has 64 rows.

    Example:
        >>> [rows_per_chunk(values) for values in (2**12, 2**19, 2**24)]
        [2048, 64, 4]
    """
    row_bytes = _BYTES_PER_VALUE * max(values, 1)
    wanted = max(_MIN_BYTES // row_bytes, _MIN_ROWS)
    return max(1, min(wanted, _MAX_BYTES // row_bytes, _MAX_ROWS))


class ChunkBuilder:
    """A buffer that joins the gradients of batches into chunks of :func:`rows_per_chunk` rows.

    Args:
        is_eager: Whether a batch of 8 MiB or more completes a chunk at once. That saves a copy where the chunks are
            only written to disk, and are not multiplied by queries.
    """

    def __init__(self, is_eager: bool = False) -> None:
        self._is_eager = is_eager
        self._parts: list[RowGradients] = []

    def add(self, part: RowGradients) -> list[RowGradients]:
        """Add a batch's rows, and return a list with the chunk that they complete, or else an empty list."""
        if len(part):
            self._parts.append(part)
        values = values_per_row(part.blocks)
        is_large_batch = self._is_eager and _BYTES_PER_VALUE * values * len(part) >= _LARGE_BATCH_BYTES
        is_full = sum(map(len, self._parts)) >= rows_per_chunk(values)
        return self.flush() if is_large_batch or is_full else []

    def flush(self) -> list[RowGradients]:
        """Empty the buffer, and return a list with one chunk of its rows, or an empty list if it had none."""
        parts = self._parts
        self._parts = []
        return [RowGradients.concatenate(parts)] if len(parts) > 1 else parts


def join_into_chunks(parts: Iterable[RowGradients]) -> Iterator[RowGradients]:
    """Yield the rows of ``parts`` in chunks of about :func:`rows_per_chunk` rows."""
    builder = ChunkBuilder()
    for part in parts:
        yield from builder.add(part)
    yield from builder.flush()
