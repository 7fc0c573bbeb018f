"""An aggregator and a selection strategy that are defined outside the package need one line in a registry each."""

import json

import torch

from lightning_lora.callbacks import ActiveLearning, FederatedRounds
from lightning_lora.callbacks.selection.registry import SELECTORS
from lightning_lora.callbacks.selection.selectors import ModelSelector
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.federated import Aggregator
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.registry import AGGREGATORS
from lightning_lora.selection import read_pool
from tests.helpers import tiny
from tests.helpers.reference import assert_near


def test_an_aggregator_from_outside_is_chosen_by_name_and_gives_the_model(base, train_file, tmp_path, monkeypatch):
    received = []

    class Median(Aggregator):
        def aggregate(self, uploads, round):
            received[:] = [dict(upload.arrays) for upload in uploads]
            for name in self.state:
                self.state[name] = torch.stack([upload.arrays[name] for upload in uploads]).median(0).values

    monkeypatch.setitem(AGGREGATORS, "median", Median)
    module = tiny.module(base)
    tiny.trainer(tmp_path, callbacks=[FederatedRounds("Median", 3, 2)]).fit(module, PromptDataModule(train_file))

    middle = {name: torch.stack([arrays[name] for arrays in received]).sort(0).values[1] for name in received[0]}
    assert_near(LoRAView(module).read(), middle)
    checkpoint = torch.load(tmp_path / "version_0/federated/round.ckpt", weights_only=True)
    FederatedRounds.from_checkpoint(checkpoint).export(module, tmp_path / "exported")
    assert (tmp_path / "exported/adapter_model.safetensors").is_file()


def test_a_strategy_from_outside_is_chosen_by_name_and_gives_the_rows(base, train_file, tmp_path, monkeypatch):
    losses = {}

    class LowestLoss(ModelSelector):
        needs_labels = True

        def choose(self, candidates, count):
            scores = candidates.losses()
            losses.update(zip(candidates.rows.tolist(), scores.tolist(), strict=True))
            return candidates.highest(-scores, count)

    monkeypatch.setitem(SELECTORS, "lowest_loss", LowestLoss)
    callback = ActiveLearning("lowest-loss", rounds=2, query_size=4, epochs_per_round=1)
    tiny.trainer(tmp_path, callbacks=[callback]).fit(tiny.module(base), PromptDataModule(train_file))

    assert read_pool(tmp_path / "version_0").rounds[1].tolist() == sorted(sorted(losses, key=losses.get)[:4])
    assert json.loads((tmp_path / "version_0/selection/manifest.json").read_text())["strategy"] == "lowest_loss"
