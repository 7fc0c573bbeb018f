"""An estimator that is defined outside the package works by name once it is in the registry."""

import json
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.influence import score
from lightning_lora.influence.estimator import Estimator
from lightning_lora.influence.registry import ESTIMATORS
from tests.helpers import reference, tiny
from tests.helpers.reference import assert_near


@dataclass
class Diagonal:
    inverse: torch.Tensor

    def apply(self, gradients):
        return gradients * self.inverse

    def self_influence(self, gradients):
        return (gradients.square() * self.inverse).sum((1, 2))


class DiagonalFisher(Estimator):
    """Influence with the diagonal of the empirical Fisher matrix."""

    has_curvature = True

    def fit(self, train, queries, ranks, progress):
        sample = list(train.sample("whole", "Reading the sample"))
        fitted = {}
        for name in queries:
            rows = ranks.concatenate(torch.cat([chunk.blocks[name] for chunk in sample]))
            fisher = rows.to(ranks.device).square().mean(0)
            fitted[name] = Diagonal(1 / (fisher + self.options.damping * fisher.mean()))
        return fitted


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(ESTIMATORS, "diagonal", DiagonalFisher)


def scores_by_dense_matrices(train, queries, damping):
    total = 0
    for name, block in train.items():
        rows = block.flatten(1).double()
        diagonal = (rows.T @ rows / len(rows)).diagonal()
        curvature = torch.diag(diagonal + damping * diagonal.mean())
        total += queries[name].flatten(1).double() @ curvature.inverse() @ rows.T
    return total


def test_a_new_estimator_works_in_score():
    generator = torch.Generator().manual_seed(0)
    train = {"a": torch.randn(7, 2, 3, generator=generator), "b": torch.randn(7, 4, 1, generator=generator)}
    queries = {name: torch.randn(2, *block.shape[1:], generator=generator) for name, block in train.items()}
    assert_near(score(train, queries, "diagonal", "none", damping=0.5), scores_by_dense_matrices(train, queries, 0.5))


@pytest.mark.parametrize("storage", ["float32", "none"])
def test_a_new_estimator_works_in_the_callback(base, train_file, validation_file, tmp_path, storage):
    module = tiny.built_module(base, max_new_tokens=1)
    train, queries = (
        reference.row_gradients(module, tiny.on_device(rows.batch(rows.ids)))
        for rows in map(tiny.load_rows, (train_file, validation_file))
    )
    callback = InfluenceScoring(["diagonal", "ekfac"], "none", damping=0.5, storage=storage)
    data = PromptDataModule(train_file, validation_file)
    tiny.trainer(tmp_path, callbacks=[callback]).validate(module, data, verbose=False)

    folder = tmp_path / "version_0/influence"
    assert_near(load_file(folder / "scores.safetensors")["scores"], scores_by_dense_matrices(train, queries, 0.5))
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["estimator"], manifest["damping"]) == ("diagonal", 0.5)
