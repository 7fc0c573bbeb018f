"""Plans: for each process, a list of batches of row ids. Each is a pure function of its arguments.

Every row is in exactly one batch. All processes get the same number of batches, since every step synchronises
them. Where the rows run out, a batch is empty, and its process takes an idle step.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_lora.core.token_budget import batch_sizes

Plan = list[Sequence[list[int]]]
Integers = NDArray[np.int64]

_UPDATES_SORTED_TOGETHER = 16
"""The rows of this many optimizer steps are sorted by length together, which saves padding and stays nearly random."""


class _Batches(Sequence[list[int]]):
    """Batches as ranges of one array, which takes far less memory than lists. ``bounds`` is ``(batches, 2)``."""

    def __init__(self, ids: Integers, bounds: Integers) -> None:
        self._ids = ids
        self._bounds = bounds

    def __len__(self) -> int:
        return len(self._bounds)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Batches(self._ids, self._bounds[index])
        return self._ids[slice(*self._bounds[index])].tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __add__(self, other: Sequence[list[int]]) -> list[list[int]]:
        return [*self, *other]


def training_plan(
    ids: Sequence[int],
    lengths: Sequence[int] | None,
    *,
    batch_size: int,
    processes: int,
    accumulation: int,
    seed: int,
    epoch: int,
) -> Plan:
    """Return shuffled batches, whose rows have similar lengths if ``lengths`` is given.

    Which rows make up an optimizer step depends only on the product ``batch_size * processes * accumulation``.
    """
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(len(ids))
    rows_per_step = batch_size * processes * accumulation
    # The rows that do not fill an optimizer step come last, where they cannot shift the accumulation windows.
    whole, rest = np.split(order, [len(order) - len(order) % rows_per_step])
    if lengths is not None:
        window = np.arange(len(whole)) // (rows_per_step * _UPDATES_SORTED_TOGETHER)
        # `lexsort` sorts by its last key first, so the rows are sorted by length within each window.
        whole = whole[np.lexsort((np.asarray(lengths)[whole], window))]
    order = np.concatenate([random.permutation(whole.reshape(-1, rows_per_step)).ravel(), rest])
    # The remaining rows are spread evenly over as few batches as give every process the same number.
    rest_batches = processes * math.ceil(len(rest) / (batch_size * processes))
    rest_sizes = [len(batch) for batch in np.array_split(rest, rest_batches)] if rest_batches else []
    sizes = np.concatenate([np.full(len(whole) // batch_size, batch_size), np.array(rest_sizes, dtype=np.int64)])
    return _deal_to_processes(np.asarray(ids)[order], _bounds(sizes), processes)


def budget_plan(
    ids: Sequence[int], lengths: Sequence[int], *, tokens_per_batch: int, processes: int, seed: int, epoch: int
) -> Plan:
    """Return shuffled batches of at most ``tokens_per_batch`` tokens, padding included, and of at least one row.

    The batches are cut from the rows in order of length, so that every epoch has the same number of them. Rows of
    equal length are shuffled among themselves.
    """
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(len(ids))
    order = order[np.argsort(-np.asarray(lengths)[order], kind="stable")]
    bounds = _bounds(batch_sizes(np.asarray(lengths)[order], max_tokens=tokens_per_batch))
    return _deal_to_processes(np.asarray(ids)[order], random.permutation(bounds), processes)


def evaluation_plan(
    ids: Sequence[int],
    lengths: Sequence[int] | None,
    *,
    processes: int,
    batch_size: int | None = None,
    tokens_per_batch: int | None = None,
) -> list[list[list[int]]]:
    """Return batches from the longest rows to the shortest, so that a lack of memory shows at once.

    A batch has at least one row, and at most ``batch_size`` rows and ``tokens_per_batch`` tokens, padding included.
    The batches do not depend on the number of processes.

    Example:
        >>> evaluation_plan([0, 1, 2], [5, 9, 7], processes=2, batch_size=1)
        [[[1], [0]], [[2], []]]
    """
    sizes = np.ones(len(ids), dtype=np.int64) if lengths is None else np.asarray(lengths, dtype=np.int64)
    order = np.argsort(-sizes, kind="stable")
    bounds = _bounds(batch_sizes(sizes[order], max_rows=batch_size, max_tokens=tokens_per_batch))
    return [list(batches) for batches in _deal_to_processes(np.asarray(ids)[order], bounds, processes)]


def _bounds(sizes: Integers) -> Integers:
    """Return the start and stop of consecutive batches of these sizes, with shape ``(batches, 2)``."""
    stops = sizes.cumsum()
    return np.stack([stops - sizes, stops], axis=1)


def _deal_to_processes(ids: Integers, bounds: Integers, processes: int) -> Plan:
    """Give the batches to the processes in turn, and add empty ones until all have the same number."""
    missing = -len(bounds) % processes  # This many more make the count a multiple of `processes`.
    padded = np.pad(bounds, [(0, missing), (0, 0)])
    return [_Batches(ids, padded[rank::processes]) for rank in range(processes)]
