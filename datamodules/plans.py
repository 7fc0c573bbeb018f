"""Plans: for each process, a list of batches of row ids. Each is a pure function of its arguments.

Every row is in exactly one batch. All processes get the same number of batches, since a step is a collective; where
the rows run out, a batch is empty, which makes it idle.
"""

import math
from collections.abc import Sequence

import numpy as np

Plan = list[list[list[int]]]

_UPDATES_SORTED_TOGETHER = 16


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
    """Shuffled batches, of similar lengths if ``lengths`` is given.

    Which rows make up an update depends only on ``batch_size * processes * accumulation``.
    """
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(len(ids))
    size = batch_size * processes * accumulation
    # The short update comes last, where it cannot shift the accumulation windows.
    whole, rest = np.split(order, [len(order) - len(order) % size])
    if lengths is not None:
        window = np.arange(len(whole)) // (size * _UPDATES_SORTED_TOGETHER)
        whole = whole[np.lexsort((np.asarray(lengths)[whole], window))]
    rows = np.asarray(ids)
    batches = rows[random.permutation(whole.reshape(-1, size))].reshape(-1, batch_size).tolist()
    if len(rest):
        parts = processes * math.ceil(len(rest) / (batch_size * processes))
        batches += [part.tolist() for part in np.array_split(rows[rest], parts)]
    return _dealt(batches, processes)


def evaluation_plan(
    ids: Sequence[int],
    lengths: Sequence[int] | None,
    *,
    processes: int,
    batch_size: int | None = None,
    tokens_per_batch: int | None = None,
) -> Plan:
    """Batches from the longest rows to the shortest, so that a lack of memory shows at once.

    A batch has at most ``batch_size`` rows and ``tokens_per_batch`` tokens with its padding, and at least one row.
    The batches do not depend on the number of processes.
    """
    sizes = np.ones(len(ids), dtype=np.int64) if lengths is None else np.asarray(lengths, dtype=np.int64)
    order = np.argsort(-sizes, kind="stable")
    rows = np.asarray(ids)[order].tolist()
    batches, start = [], 0
    while start < len(rows):
        fitting = max(1, tokens_per_batch // int(sizes[order[start]])) if tokens_per_batch else len(rows)
        batches.append(rows[start : start + min(fitting, batch_size or len(rows))])
        start += len(batches[-1])
    return _dealt(batches, processes)


def _dealt(batches: list[list[int]], processes: int) -> Plan:
    padded = batches + [[] for _ in range(-len(batches) % processes)]
    return [padded[rank::processes] for rank in range(processes)]
