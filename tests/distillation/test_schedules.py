from collections import Counter

import numpy as np
import pytest
import torch

from lightning_lora.core.distributed import SINGLE_PROCESS
from lightning_lora.distillation.collation import Sample, collate_samples, split_batch
from lightning_lora.distillation.rules import OffPolicy, adapted_skews, student_term_weight
from lightning_lora.distillation.samples import pack_samples, unpack_samples
from lightning_lora.distillation.schedules import GKD, DistiLLM, StepContext
from lightning_lora.errors import InputError

END = 9


def step(number, progress=0.5):
    def sample(_source):
        return [Sample([number], [row]) for row in range(2)]

    return StepContext([0, 1], progress, np.random.default_rng(number), sample, SINGLE_PROCESS)


def test_samples_keep_their_first_token_and_every_token_that_equals_the_padding():
    parts = split_batch(collate_samples([Sample([1, 2, 3], [4, 5, END]), Sample([END, 7], [END])], END), END)
    assert parts.labels.tolist() == [[-100, -100, 4, 5, END], [-100, END, -100, -100, -100]]
    assert parts.model["attention_mask"].sum(1).tolist() == [5, 2]
    assert parts.prompts == [[1, 2, 3], [END, 7]]


@pytest.mark.parametrize(
    ("freshness", "is_full", "expected"),
    [
        ("decreasing", True, (30, 10)),
        ("constant", True, (20, 20)),
        ("increasing", True, (10, 30)),
        ("decreasing", False, (40, 0)),
    ],
)
def test_the_three_rules_share_out_the_draws(freshness, is_full, expected):
    counts = Counter(OffPolicy(0.4).choose_origin((draw + 0.5) / 100, 0.25, is_full, freshness) for draw in range(100))
    assert (counts["generated"], counts["replayed"], counts["dataset"]) == (*expected, 60)


def test_the_share_rises_with_the_loss_and_the_baseline_never_falls():
    policy, seen = OffPolicy(0.8), []
    for loss in (2.0, 1.0, 2.05, 2.15, 2.2, 2.3, 9.0):
        policy = policy.after_validation(loss, 0.1, 0.15)
        seen.append((round(policy.share, 2), policy.baseline))
    assert seen == [(0.8, 2.0)] * 3 + [(0.95, 2.15)] * 2 + [(1.0, 2.3), (1.0, 9.0)]


def test_the_buffer_keeps_the_latest_and_replays_without_replacement_or_loss():
    schedule = DistiLLM({"student_share": 1, "buffer_size": 5})
    assert [schedule.choose_samples(step(number, 1))[0] for number in range(4)] == ["generated"] * 3 + ["replayed"]
    kept = list(schedule.buffer.samples)
    assert [sample.prompt for sample in kept] == [[0], [1], [1], [2], [2]]
    drawn = [schedule.choose_samples(step(number, 1))[1][0].samples for number in range(30)]
    assert all(first != second for first, second in drawn)
    assert all(any(sample in pair for pair in drawn) for sample in kept)
    assert unpack_samples(pack_samples(schedule.buffer.samples)) == kept
    assert unpack_samples(pack_samples([])) == []


def test_gkd_lets_the_student_write_its_share_and_the_teacher_the_rest():
    schedule = GKD({"student_share": 0.3, "from_teacher": True})
    sources = Counter(schedule.choose_samples(step(number))[1][0].source for number in range(500))
    assert 120 < sources["student"] == 500 - sources["teacher"] < 180


def test_the_curricula():
    assert [student_term_weight(progress) for progress in (0, 0.25, 0.5, 1)] == [1, 1.25, 1.5, 1.5]
    skews = adapted_skews(torch.tensor([0.9, 0.2, 0.19, 0.05]), 0.2, 0.1)
    assert skews.tolist() == pytest.approx([0.1, 0.1, 1 - 0.18 / 0.19001, 0.01], abs=1e-6)


def test_an_option_of_another_schedule_is_refused():
    with pytest.raises(InputError, match="buffer_size is set, and the schedule gkd takes"):
        GKD({"buffer_size": 5})
