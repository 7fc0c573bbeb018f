"""reference_losses.json holds values from the published code of DistiLLM, DistiLLM-2 and TRL, on invented logits."""

import json
import math
from pathlib import Path
from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from lightning_lora.distillation import loss as distillation_loss
from lightning_lora.distillation.divergences import Divergence, DivergenceName
from lightning_lora.distillation.loss import DistillationLoss
from lightning_lora.errors import InputError
from lightning_lora.models.lm_head import Head
from tests.helpers import reference
from tests.helpers.tiny import DEVICE

NAMES = get_args(DivergenceName)
PUBLISHED = json.loads(Path(__file__).with_name("reference_losses.json").read_text())
LABELS = torch.tensor(PUBLISHED["labels"])
HAS_TARGET = LABELS != -100
STUDENT, TEACHER = (torch.tensor(PUBLISHED[f"{model}_logits"]) for model in ("student", "teacher"))


def near(found, expected):
    assert_close(found.cpu(), torch.as_tensor(expected).to(found.dtype).cpu(), atol=1e-5, rtol=1e-5)


def on_logits(divergence, student, mask=HAS_TARGET, **options):
    head = Head(nn.Identity())
    return DistillationLoss(head, head, 6, divergence)(student[mask], TEACHER[mask], LABELS[mask], **options)


@pytest.mark.parametrize("case", PUBLISHED["cases"], ids=lambda case: f"{case['name']}{case['params']}")
def test_values_and_gradients_are_the_published_ones(case):
    student = STUDENT.clone().requires_grad_()
    found = on_logits(Divergence.from_options(case["name"], *case["params"].values()), student)
    near(found.divergence, torch.tensor(case["per_token"])[HAS_TARGET])
    near(found.loss.mean(), case["divergence"])
    near(found.cross_entropy.mean(), PUBLISHED["cross_entropy"])
    near(torch.autograd.grad(found.loss.mean(), student)[0], case["grad_student_logits"])


@pytest.mark.parametrize("case", PUBLISHED["trl_gkd"])
def test_temperatures_are_as_in_trl(case):
    name = {0: "forward_kl", 1: "reverse_kl", 0.5: "jsd"}[case["beta"]]
    near(on_logits(Divergence.from_options(name, None, case["temperature"]), STUDENT).loss.mean(), case["value"])


@pytest.mark.parametrize("case", PUBLISHED["distillm2"])
def test_a_pair_of_distillm2_is_the_published_one(case):
    student, (first, second) = STUDENT.clone().requires_grad_(), torch.eye(2).bool()[:, :, None] & HAS_TARGET
    forward = on_logits(Divergence("skew_kl", case["alpha"]), student, first).loss.mean()
    reverse = on_logits(Divergence("skew_reverse_kl", case["alpha"], 1, True), student, second).loss.mean()
    near(loss := (2 - case["beta"]) * forward + case["beta"] * reverse, case["loss"])
    near(torch.autograd.grad(loss, student)[0], case["grad_student_logits"])


@given(st.sampled_from(NAMES), st.floats(0.01, 0.99), st.floats(0.5, 3), st.integers(0, 999))
def test_any_setting_equals_the_textbook_and_keeps_its_bound(name, mix, temperature, seed):
    student, teacher = 5 * torch.randn(2, 3, 9, generator=torch.Generator().manual_seed(seed))
    values, gradients = Divergence(name, mix, temperature).measure(student, teacher)
    expected = reference.divergence(name, student.requires_grad_(), teacher, mix, temperature)
    near(values, expected.detach())
    near(gradients, torch.autograd.grad(expected.sum(), student)[0])
    bounds = {"jsd": math.log(2), "tvd": 1, "skew_kl": -math.log(mix), "skew_reverse_kl": -math.log(mix)}
    assert 0 <= values.min() <= values.max() <= bounds.get(name, math.inf) + 1e-5


@pytest.mark.parametrize("name", NAMES)
def test_equal_extreme_and_nearly_equal_logits(name):
    divergence = Divergence.from_options(name)
    extreme = torch.tensor([[0, -200], [0, -torch.inf], [-torch.inf, 0], [300, 0]], device=DEVICE)
    assert divergence.measure(extreme, extreme).values.abs().max() < 1e-12
    assert all(part.isfinite().all() for part in divergence.measure(extreme, extreme.roll(2, 0)))
    student = torch.randn(8, 5000, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    expected = reference.divergence(name, student, student.bfloat16(), divergence.mix)
    assert_close(divergence.measure(student, student.bfloat16()).values.double(), expected, rtol=2e-3, atol=0)


def test_without_a_skew_the_skew_forms_are_the_plain_ones():
    for skewed, plain in (("skew_kl", "forward_kl"), ("skew_reverse_kl", "reverse_kl")):
        assert_close(
            *(d.measure(STUDENT[0], TEACHER[0]) for d in (Divergence.from_options(skewed, 0), Divergence(plain)))
        )


@pytest.mark.parametrize(
    ("name", "mix", "message"),
    [("jsd", 0, "forward_kl"), ("jsd", 1, "reverse_kl"), ("tvd", 0.5, "mixes nothing"), ("skew", None, "skew_kl")],
)
def test_bad_settings_are_named(name, mix, message):
    with pytest.raises(InputError, match=message):
        Divergence.from_options(name, mix)


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("is_reweighted", [False, True])
def test_chunks_equal_the_whole_with_heads_of_different_widths(monkeypatch, softcap, is_trained, is_reweighted):
    monkeypatch.setattr(distillation_loss, "_chunk_shape", lambda *_: (5, 2))
    monkeypatch.setattr(distillation_loss, "tile_shape", lambda _: (0, 7))
    torch.manual_seed(0)
    with DEVICE:
        own, theirs = Head(nn.Linear(4, 32).requires_grad_(is_trained), 1, softcap), Head(nn.Linear(6, 40))
        student, teacher, targets = torch.randn(13, 4, requires_grad=True), torch.randn(13, 6), torch.randint(30, (13,))
        skews, weights, factors = torch.rand(13) / 2, torch.rand(13), torch.rand(13 if is_reweighted else 1)
    loss = DistillationLoss(own, theirs, 30, Divergence("skew_kl", skews), 0.7, 0.3)
    found, logits = loss(student, teacher, targets, weights).loss, own(student)[:, :30]
    expected = 0.7 * reference.divergence("skew_kl", logits, theirs(teacher)[:, :30], skews[:, None])
    expected = weights * (expected + 0.3 * cross_entropy(logits, targets, reduction="none")).float()
    assert_close(found, expected)
    inputs = [student, *loss.parameters]
    assert_close(*(torch.autograd.grad((factors * losses).sum(), inputs) for losses in (found, expected)))
    (nothing,) = torch.autograd.grad(loss(student[:0], teacher[:0], targets[:0]).loss.sum(), student)
    assert not nothing.any()
