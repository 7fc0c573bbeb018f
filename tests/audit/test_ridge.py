"""The closed forms of the ridge regression equal slow references."""

import pytest
import torch
from torch.nn.functional import one_hot

from lightning_lora.audit import ridge
from tests.helpers.generated_rows import clusters
from tests.helpers.reference import assert_near


@pytest.mark.parametrize("group_count", [30, 12])
def test_leaving_a_group_out_equals_fitting_again_without_it(group_count, monkeypatch):
    monkeypatch.setattr(ridge, "_ROWS_AT_ONCE", 7)
    features, classes = clusters(rows_per_class=5)
    targets = one_hot(classes).float()
    groups = torch.arange(30) % group_count
    expected = []
    for row in range(30):
        others = [group for group in range(group_count) if group != groups[row]]
        inputs = features[others]
        means = torch.stack([targets[groups == group].mean(0) for group in others])
        expected.append(features[row] @ torch.linalg.solve(inputs.T @ inputs + torch.eye(24), inputs.T @ means))
    found = ridge.LeaveOneOutRidge(features, ridge.first_of_groups(groups)).predict(targets)
    assert_near(found, torch.stack(expected), 1e-3)


def test_kernel_features_give_the_kernel():
    points, _ = clusters(rows_per_class=5)
    squared_distances = (points[:, None] - points).square().sum(2)
    features = ridge.kernel_features(points)
    assert_near(features @ features.T, torch.exp(-1.5 * squared_distances / squared_distances.mean()) + 1, 1e-3)
