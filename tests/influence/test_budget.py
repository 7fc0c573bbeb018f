import pytest

from lightning_lora.callbacks.gradients.options import CaptureOptions
from lightning_lora.errors import InputError
from lightning_lora.influence.budget import MemoryBudget, StoragePlan, Workload, is_worth_keeping
from lightning_lora.influence.registry import make_estimator

GB = 10**9
SMALL = Workload([(8, 512), (1536, 8)] * 6, 10_000, 100, [make_estimator("ekfac")], 4096)
# Rank 16 on every linear layer of a 7B model: 40 million values.
LAYERS = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]
LARGE = Workload(
    [s for out, into in LAYERS for s in ((16, into), (out, 16))] * 32, 200_000, 100, SMALL.estimators, 4096
)


def choose_plan(work, free, **options):
    return CaptureOptions(group="influence", scores_queries=True, **options).choose_plan(work, free)


@pytest.mark.parametrize(
    ("work", "free", "plan"),
    [
        (SMALL, MemoryBudget(100 * GB, 16 * GB), StoragePlan(None, "float32")),
        (SMALL, MemoryBudget(5 * GB, 16 * GB), StoragePlan(None, "bfloat16")),
        (SMALL, MemoryBudget(1 * GB, 16 * GB), StoragePlan(None, "none")),
        (Workload(**vars(SMALL) | {"needs_store": True}), MemoryBudget(1 * GB, 16 * GB), StoragePlan(128, "float32")),
        (LARGE, MemoryBudget(1000 * GB, 128 * GB, 60 * GB), StoragePlan(1024, "none")),
        (
            Workload([(2048, 512)] * 24, 900, 10, [], 900, is_whole_model=True),
            MemoryBudget(GB * GB, GB * GB),
            StoragePlan(128, "float32"),
        ),
    ],
)
def test_the_most_exact_plan_that_fits_is_chosen(work, free, plan):
    assert choose_plan(work, free) == plan


@pytest.mark.parametrize(
    ("projection", "storage", "message"),
    [
        ("none", "auto", r"39,976,960 values each .* GB of GPU memory, and 60.0 GB is free. Set influence.projection"),
        (512, "float32", r"GB of disk, and 1,000.0 GB is free.* influence.storage to auto"),
    ],
)
def test_what_the_user_asked_for_is_refused_if_it_does_not_fit(projection, storage, message):
    with pytest.raises(InputError, match=message):
        choose_plan(LARGE, MemoryBudget(1000 * GB, 128 * GB, 60 * GB), projection=projection, storage=storage)


@pytest.mark.parametrize(
    ("rows", "model_bytes", "is_kept"), [(100, 90_000_000, True), (800, 90_000_000, False), (800, 2 * GB, True)]
)
def test_a_store_is_worth_keeping_if_it_is_small_or_no_larger_than_the_model(rows, model_bytes, is_kept):
    work = Workload([(8, 60_000)], rows, 50, [make_estimator("dot")], rows)
    assert is_worth_keeping(work, StoragePlan(None, "float32"), model_bytes) == is_kept
