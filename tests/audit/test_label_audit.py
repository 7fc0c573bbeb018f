"""The label audit finds generated faults, and its closed forms equal slow references."""

import pytest
import torch
from sklearn.metrics import f1_score
from torch.nn.functional import one_hot

from lightning_lora.audit import ridge
from lightning_lora.audit.labels import audit_labels, calibrate
from tests.helpers.reference import assert_near

CLASSES = 6


def clusters(seed=0, rows_per_class=60):
    """Return points around one centre for each class, and their classes."""
    generator = torch.Generator().manual_seed(seed)
    classes = torch.arange(CLASSES).repeat_interleave(rows_per_class)
    centres = torch.randn(CLASSES, 24, generator=generator)
    return centres[classes] + 0.7 * torch.randn(len(classes), 24, generator=generator), classes


def test_leave_one_out_equals_fitting_again_without_each_row():
    features, classes = clusters(rows_per_class=5)
    targets = one_hot(classes).float()
    expected = []
    for row in range(len(features)):
        others = torch.arange(len(features)) != row
        gram = features[others].T @ features[others] + torch.eye(24)
        expected.append(features[row] @ torch.linalg.solve(gram, features[others].T @ targets[others]))
    assert_near(ridge.LeaveOneOutRidge(features).predict(targets), torch.stack(expected), 1e-3)


def test_kernel_features_give_the_kernel():
    points, _ = clusters(rows_per_class=5)
    squared_distances = (points[:, None] - points).square().sum(2)
    features = ridge.kernel_features(points)
    assert_near(features @ features.T, torch.exp(-1.5 * squared_distances / squared_distances.mean()) + 1, 1e-3)


@pytest.mark.parametrize("class_count", [2, 3])
def test_a_consistent_fault_is_found_among_few_classes(class_count):
    points, classes = (tensor[: 60 * class_count] for tensor in clusters())
    labels = classes.clone()
    labels[:36] = 1
    assert torch.equal(audit_labels(points, labels).suspicion > 0.5, labels != classes)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", ["none", "random", "consistent"])
def test_wrong_labels_are_flagged_and_corrected(fault, seed):
    points, classes = clusters(seed)
    labels = classes.clone()
    if fault == "random":
        labels[::10] = (labels[::10] + 1 + torch.arange(36) % 5) % CLASSES
    elif fault == "consistent":
        labels[:36] = 3
    found = audit_labels(points, labels)
    is_flagged = found.suspicion > 0.5
    is_wrong = labels != classes
    assert f1_score(is_wrong, is_flagged, zero_division=1) > 0.95
    assert torch.equal(found.suggestions[is_flagged & is_wrong], classes[is_flagged & is_wrong])
    assert found.confused == ([(0, 3)] if fault == "consistent" else [])


def test_few_landmarks_and_small_chunks_find_the_same_rows(monkeypatch):
    points, classes = clusters()
    labels = classes.clone()
    labels[::10] = (labels[::10] + 1 + torch.arange(36) % 5) % CLASSES
    monkeypatch.setattr(ridge, "_LANDMARKS", 100)
    monkeypatch.setattr(ridge, "_ROWS_AT_ONCE", 7)
    assert torch.equal(audit_labels(points, labels).suspicion > 0.5, labels != classes)


def test_the_order_of_the_rows_and_the_numbers_of_the_classes_do_not_matter():
    points, labels = clusters()
    labels[::7] = labels[::7].roll(9)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    shuffled = audit_labels(points[order], 100 - 2 * labels[order])
    assert_near(shuffled.suspicion, audit_labels(points, labels).suspicion[order], 1e-2)


def test_repeats_of_a_wrong_row_do_not_vouch_for_each_other():
    points, labels = clusters()
    points = torch.cat([points, points[:1].expand(12, -1)])
    labels = torch.cat([labels, torch.full((12,), 4)])
    labels[0] = 4
    assert (audit_labels(points, labels).suspicion[-12:] > 0.5).all()


def test_a_rare_class_is_named_and_not_judged():
    points, labels = clusters()
    labels[:3] = 9
    found = audit_labels(points, labels)
    assert (found.unjudged_classes, found.suspicion[:3].tolist()) == ([9], [0, 0, 0])
    assert found.suggestions[:3].tolist() == [9, 9, 9]
    assert audit_labels(points[3:60], labels[3:60]).unjudged_classes == [0]


def test_checked_rows_correct_a_suspicion_that_is_too_low():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(2000, generator=generator)
    is_wrong = torch.rand(2000, generator=generator) < logits.sigmoid()
    calibrated = calibrate((logits - 2).sigmoid(), dict(enumerate(is_wrong[:1000].tolist())))
    assert torch.equal(calibrated[:1000], is_wrong[:1000].float())
    assert (calibrated[1000:] - logits[1000:].sigmoid()).abs().max() < 0.08
