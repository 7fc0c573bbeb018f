import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.datamodules.batching.plans import budget_plan, evaluation_plan, training_plan

LENGTHS = st.lists(st.integers(1, 50), min_size=1, max_size=70)
SMALL = st.integers(1, 4)


def plan(lengths, **options):
    options = {"batch_size": 4, "processes": 1, "accumulation": 1, "seed": 0, "epoch": 0} | options
    return training_plan(range(0, 2 * len(lengths), 2), lengths, **options)


@given(lengths=LENGTHS, batch_size=SMALL, processes=SMALL, accumulation=SMALL)
def test_updates_hold_the_same_rows_however_they_are_split(lengths, batch_size, processes, accumulation):
    split = plan(lengths, batch_size=batch_size, processes=processes, accumulation=accumulation)
    (whole,) = plan(lengths, batch_size=batch_size * processes * accumulation)
    updates = [
        sorted(row for batches in split for batch in batches[start : start + accumulation] for row in batch)
        for start in range(0, len(split[0]), accumulation)
    ]
    assert updates == [sorted(batch) for batch in whole]
    assert sorted(row for update in updates for row in update) == list(range(0, 2 * len(lengths), 2))
    assert len({len(batches) for batches in split}) == 1
    assert all(len(batch) <= batch_size for batches in split for batch in batches)


def test_the_order_follows_the_seed_and_the_epoch():
    lengths = list(range(1, 41))
    assert plan(lengths) == plan(lengths)
    assert plan(lengths) != plan(lengths, epoch=1) != plan(lengths, seed=1) != plan(lengths)


def test_grouping_by_length_removes_most_padding():
    lengths = np.random.default_rng(0).integers(1, 500, 2000).tolist()
    (batches,) = plan(lengths, batch_size=8)
    assert sum(len(batch) * max(lengths[row // 2] for row in batch) for batch in batches) < 1.1 * sum(lengths)


@given(lengths=LENGTHS, processes=SMALL, tokens=st.integers(1, 200))
def test_evaluation_takes_each_row_once_within_the_budget(lengths, processes, tokens):
    def batches_for(processes):
        found = evaluation_plan(range(len(lengths)), lengths, processes=processes, tokens_per_batch=tokens)
        assert len({len(batches) for batches in found}) == 1
        return sorted(batch for batches in found for batch in batches if batch)

    batches = batches_for(processes)
    assert batches == batches_for(1)
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * max(lengths[row] for row in batch) <= tokens for batch in batches)


@given(lengths=LENGTHS, processes=SMALL, tokens=st.integers(1, 200))
def test_a_token_budget_gives_as_many_batches_in_every_epoch(lengths, processes, tokens):
    options = {"tokens_per_batch": tokens, "processes": processes, "seed": 0}
    plans = [budget_plan(range(len(lengths)), lengths, epoch=epoch, **options) for epoch in range(3)]
    assert len({len(batches) for found in plans for batches in found}) == 1
    for found in plans:
        batches = [batch for part in found for batch in part if batch]
        assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
        assert all(len(batch) == 1 or len(batch) * max(lengths[row] for row in batch) <= tokens for batch in batches)


def test_a_token_budget_mixes_the_rows_anew():
    first, second = (
        budget_plan(range(40), [5] * 40, tokens_per_batch=20, processes=1, seed=0, epoch=epoch)[0] for epoch in (0, 1)
    )
    assert sorted(map(sorted, first)) != sorted(map(sorted, second))
