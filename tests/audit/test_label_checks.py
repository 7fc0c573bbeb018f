"""The audit finds generated faults in classes, sets of classes and scores, and leaves hard rows alone."""

import json

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch.nn.functional import one_hot

from lightning_lora.audit import ridge
from lightning_lora.audit.harm import HarmEvidence
from lightning_lora.audit.label_checks import pair_embeddings
from lightning_lora.audit.result import Confusion
from lightning_lora.audit.review import Decision
from tests.helpers.generated_rows import audit_points, clusters, kinds, sentences


def with_random_faults(truth):
    labels = truth.clone()
    labels[::10] = (labels[::10] + 1 + torch.arange(len(labels[::10])) % 5) % 6
    return labels


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", ["none", "random", "consistent"])
def test_wrong_labels_are_flagged_and_corrected(fault, seed):
    points, truth = clusters(seed)
    labels = with_random_faults(truth) if fault == "random" else truth.clone()
    if fault == "consistent":
        labels[:36] = 3
    result = audit_points(points, labels)
    assert f1_score(labels != truth, result.is_flagged, zero_division=1) > 0.95
    assert set(result.findings) == set(result.flagged_rows())
    for row in result.flagged_rows():
        assert labels[row] == truth[row] or result.suggestions[row] == (f"c{truth[row]}", True)
    assert list(result.confusions) == ([Confusion("c0", "c3", 36)] if fault == "consistent" else [])
    expected_kinds = {"none": set(), "random": {"wrong_label"}, "consistent": {"confused_class"}}
    assert set(kinds(result).values()) == expected_kinds[fault]


@pytest.mark.parametrize("classes", [2, 3])
def test_a_consistent_fault_is_found_among_few_classes(classes):
    points, truth = clusters(classes=classes)
    labels = truth.clone()
    labels[:36] = 1
    assert sorted(audit_points(points, labels).flagged_rows()) == list(range(36))


@pytest.mark.parametrize(("classes", "noise", "kept"), [(2, 7.0, 0.4), (2, 1000.0, 0.4), (6, 4.0, 1.0)])
def test_classes_that_overlap_are_not_taken_for_wrong_labels(classes, noise, kept):
    points, truth = clusters(rows_per_class=900 // classes, classes=classes, noise=noise)
    start = round((1 - kept) * 900 / classes)  # This makes the first class smaller than the others.
    result = audit_points(points[start:], truth[start:])
    assert result.is_flagged.mean() < 0.015
    assert "tells these classes apart poorly" in result.caveats[0]


def test_few_landmarks_find_the_same_rows(monkeypatch):
    points, truth = clusters()
    labels = with_random_faults(truth)
    monkeypatch.setattr(ridge, "_LANDMARKS", 100)
    assert audit_points(points, labels).is_flagged.tolist() == (labels != truth).tolist()


def test_the_order_of_the_rows_and_the_numbers_of_the_classes_do_not_matter():
    points, labels = clusters()
    labels[::7] = labels[::7].roll(9)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    shuffled = audit_points(points[order], 20 - 2 * labels[order])
    np.testing.assert_allclose(shuffled.suspicion, audit_points(points, labels).suspicion[order], atol=0.02)


def test_near_repeats_of_a_wrong_row_do_not_vouch_for_each_other():
    points, labels = clusters()
    texts = sentences(len(labels))
    labels[0] = 4
    points = torch.cat([points, points[:1].expand(12, -1)])
    labels = torch.cat([labels, torch.full((12,), 4)])
    result = audit_points(points, labels, texts=texts + [f"{texts[0]} {number}" for number in range(12)])
    assert sorted(result.flagged_rows()) == [0, *range(360, 372)]


def test_a_rare_class_is_named_and_not_judged():
    points, labels = clusters()
    labels[:3] = 6
    result = audit_points(points, labels)
    assert result.suspicion[:3].tolist() == [0, 0, 0]
    assert "could not be judged: 'c6'" in result.caveats[0]
    assert not audit_points(points[3:60], labels[3:60]).suspicion.any()


def test_a_class_is_never_emptied():
    points, labels = clusters()
    labels[5::20] = 6  # These rows are spread evenly over the other classes.
    harm = torch.linspace(-1, 1, len(labels)) + 5 * (labels == 6)
    result = audit_points(points, labels, harm=HarmEvidence(harm, harm))
    assert not result.is_flagged.any()
    assert (result.suspicion[5::20] > 0.4).all()
    assert "would empty the class" in result.caveats[0]


def test_a_label_of_a_small_class_is_not_corrected_without_a_review():
    points, truth = clusters(rows_per_class=20)
    result = audit_points(points, with_random_faults(truth))
    assert sorted(result.flagged_rows()) == list(range(0, 120, 10))
    assert not any(suggestion.is_sure for suggestion in result.suggestions.values())
    assert "fewer than 30 distinct rows in 6 of the classes" in result.caveats[0]


@pytest.mark.parametrize(("wrong", "right"), [(2, 0), (10, 10), (30, 0), (20, 25)])
@pytest.mark.parametrize("task", ["classes", "scores", "multi_label"])
def test_faults_that_only_a_person_can_see_cast_no_doubt_on_the_other_rows(task, wrong, right):
    points, classes = clusters()
    labels, correction = {
        "classes": (classes, "c5"),
        "scores": (points[:, 0], "9"),
        "multi_label": (one_hot(classes).float(), "[]"),
    }[task]
    rows = iter(range(0, 300, 6))
    decisions = {next(rows): Decision("relabel", correction) for _ in range(wrong)}
    decisions |= {next(rows): Decision("keep") for _ in range(right)}
    result = audit_points(points, labels, task, decisions=decisions)
    assert wrong <= len(result.flagged_rows()) <= wrong + 3
    assert any("confirm right rows too" in caveat for caveat in result.caveats) == (right <= wrong)


@pytest.mark.parametrize("useless", ["noise", "labels learnt by heart"])
def test_a_useless_second_model_does_not_hide_what_the_first_sees(useless):
    points, truth = clusters()
    labels = with_random_faults(truth)
    other = torch.randn(len(labels), 6, generator=torch.Generator().manual_seed(0))
    if useless != "noise":
        other = 0.01 * other + one_hot(labels)
    assert audit_points([other, points], labels).is_flagged.tolist() == (labels != truth).tolist()


def biased_annotators(seed=0):
    """Return rows of two classes of which the first often gets the second's label, the more the nearer it is to it."""
    generator = torch.Generator().manual_seed(seed)
    truth = torch.arange(1500) % 2
    points = torch.randn(1500, 4, generator=generator)
    points[:, 0] += 4 * truth
    is_wrong = torch.rand(1500, generator=generator) < (2 * points[:, 0] - 1).sigmoid()
    return points, torch.where(is_wrong, 1, truth), truth


def test_checked_rows_reveal_mistakes_that_look_like_right_labels():
    points, labels, truth = biased_annotators()
    decisions = {
        row: Decision("keep") if labels[row] == truth[row] else Decision("relabel", "c0") for row in range(150)
    }
    unaided = audit_points(points, labels)
    aided = audit_points(points, labels, decisions=decisions)
    is_wrong = (labels != truth).numpy()
    assert aided.suspicion[:150].tolist() == is_wrong[:150].tolist()
    assert f1_score(is_wrong[150:], aided.is_flagged[150:]) > f1_score(is_wrong, unaided.is_flagged) + 0.2
    assert min(aided.to_review) >= 150


def test_trusted_rows_from_outside_the_file_help_too():
    points, labels, truth = biased_annotators()
    is_wrong = (labels != truth)[:1300]
    unaided = audit_points(points[:1300], labels[:1300])
    aided = audit_points(points, labels[:1300], outside_labels=truth[1300:])
    assert len(aided) == 1300
    assert f1_score(is_wrong, aided.is_flagged) > f1_score(is_wrong, unaided.is_flagged) + 0.2


def test_a_decision_wins_over_the_evidence():
    points, truth = clusters()
    decisions = {0: Decision("keep"), 1: Decision("drop"), 2: Decision("relabel", "c5")}
    result = audit_points(points, with_random_faults(truth), decisions=decisions)
    assert result.suspicion[:3].tolist() == [0, 1, 1]
    assert [kinds(result).get(row) for row in range(3)] == [None, "checked_wrong", "wrong_label"]
    assert [result.suggestions.get(row) for row in range(3)] == [None, None, ("c5", True)]


def test_harm_raises_the_suspicion_of_a_label_but_flags_no_plainly_right_row():
    points, truth = clusters()
    harm = torch.linspace(-1, 1, len(truth)) ** 5
    without = audit_points(points, truth)
    result = audit_points(points, truth, harm=HarmEvidence(harm, harm))
    assert not result.is_flagged.any()
    assert result.suspicion[-1] > without.suspicion[-1]
    assert result.suspicion[0] < without.suspicion[0]


@pytest.mark.parametrize("wrong_rows", [0, 18])
def test_a_class_that_is_missing_from_a_set_or_too_many_is_found(wrong_rows):
    points, groups = clusters()
    truth = torch.stack([groups % 2, groups < 3, groups == 5], 1).float()
    labels = truth.clone()
    for number in range(wrong_rows):
        labels[20 * number, number % 3] = 1 - labels[20 * number, number % 3]
    result = audit_points(points, labels, "multi_label")
    assert sorted(result.flagged_rows()) == list(range(0, 20 * wrong_rows, 20))
    for row in result.flagged_rows():
        assert json.loads(result.suggestions[row].label) == [f"c{label}" for label in truth[row].nonzero()[:, 0]]


@pytest.mark.parametrize("scale", [torch.clone, torch.exp])
def test_a_wrong_score_is_found_on_any_scale_and_its_suggestion_is_no_repair(scale):
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(500, 3, generator=generator)
    truth = 2 * points[:, 0] + 0.2 * torch.randn(500, generator=generator)
    assert audit_points(points, scale(truth), "scores").is_flagged.sum() <= 2

    wrong = (truth.abs() > 2).nonzero()[:20, 0]
    labels = truth.index_put((wrong,), -truth[wrong])
    result = audit_points(points, scale(labels), "scores")
    assert set(wrong.tolist()) <= set(result.flagged_rows())
    assert f1_score(labels != truth, result.is_flagged) > 0.85
    for row in wrong.tolist():
        assert not result.suggestions[row].is_sure
        assert (float(result.suggestions[row].label) > scale(torch.tensor(0.0))) == (truth[row] > 0)


def test_scores_that_the_texts_do_not_predict_are_not_flagged():
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(1, 6, (300,), generator=generator).float()
    assert not audit_points(torch.randn(300, 8, generator=generator), scores, "scores").is_flagged.any()


def test_a_wrong_label_of_a_pair_is_found_by_how_its_texts_differ():
    generator = torch.Generator().manual_seed(0)
    first, unrelated, together, noise = torch.randn(4, 400, 24, generator=generator)
    truth = torch.arange(400) % 2
    second = torch.where(truth[:, None] == 1, first + 0.3 * noise, unrelated)
    labels = truth.clone()
    labels[::15] = 1 - labels[::15]
    assert f1_score(labels != truth, audit_points(pair_embeddings(together, first, second), labels).is_flagged) > 0.95
