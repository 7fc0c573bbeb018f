"""Gradients from training's own backward pass, against a loop over rows at the weights of each step."""

import copy
import json

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_lora.callbacks import GradientCapture
from lightning_lora.datamodules import PromptDataModule, RowDataModule
from lightning_lora.errors import InputError
from lightning_lora.gradients import read_gradients
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.projection import Projection
from tests.helpers import reference, tiny
from tests.helpers.external import PlainModule, loss_fn
from tests.helpers.processes import cpu_options, on_two_ranks
from tests.helpers.reference import assert_near


def captured(folder):
    found = RowGradients.concatenate(read_gradients(folder / "version_0/step_gradients"))
    return found.select((found.columns["steps"] * 1000 + found.rows).argsort())


def fit(folder, module, data, callbacks, **options):
    """The weights that each step began with, and the last."""
    weights = {}
    keep = LambdaCallback(
        on_train_batch_start=lambda t, m, *_: weights.update({t.global_step: tiny.trained_weights(m)})
    )
    tiny.trainer(folder, callbacks=[keep, *callbacks], **options).fit(module, datamodule=data)
    return weights, tiny.trained_weights(module)


def reference_gradients(module, rows, found, weights):
    parts = []
    for step in found.columns["steps"].unique().tolist():
        module.load_state_dict(weights[step], strict=False)
        batch = tiny.on_device(rows.batch(found.rows[found.columns["steps"] == step].tolist()))
        parts.append(reference.row_gradients(module.to(tiny.DEVICE).eval(), batch))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@pytest.mark.parametrize(
    ("tokens_per_pass", "model", "options", "tolerance"),
    [
        (1000, {}, {}, 1e-4),
        (24, {"activation_checkpointing": True}, {"accumulate_grad_batches": 3}, 1e-4),
        (1000, {"activation_checkpointing": True}, {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}, 0.15),
    ],
    ids=["plain", "in micro-batches, accumulated", "mixed precision"],
)
def test_equals_a_loop_and_leaves_training_as_it_is(
    base, train_file, tmp_path, monkeypatch, tokens_per_pass, model, options, tolerance
):
    monkeypatch.setattr("lightning_lora.models.micro_batching._TOKENS_PER_THREAD", tokens_per_pass)
    data, module = PromptDataModule(train_file, batch_size=4), tiny.module(base, **model)
    weights, last = fit(tmp_path, module, data, [GradientCapture(during_training=True)], max_epochs=2, **options)
    assert not any(part._forward_hooks for name, part in module.named_modules() if "lora_" in name)
    assert_near(last, fit(tmp_path, tiny.module(base, **model), data, [], max_epochs=2, **options)[1], 0)
    found = captured(tmp_path)
    assert sorted(found.rows.tolist()) == sorted([*range(21)] * 2)
    assert 0 < found.columns["learning_rates"].max() <= 0.00100001
    assert_near(
        dict(found.blocks), reference_gradients(tiny.built_module(base), data.rows("train"), found, weights), tolerance
    )


def test_the_gradient_scaler_the_mean_and_a_projection(base, train_file, tmp_path):
    scaled = MixedPrecision("16-mixed", tiny.DEVICE.type, torch.amp.GradScaler(tiny.DEVICE.type, init_scale=16))
    data, capture = PromptDataModule(train_file), GradientCapture(reduction="mean", during_training=True, projection=5)
    weights, _ = fit(tmp_path, tiny.module(base), data, [capture], plugins=[scaled], accumulate_grad_batches=2)
    found = captured(tmp_path)
    whole = reference_gradients(tiny.built_module(base), data.rows("train"), found, weights)
    expected = {
        name: Projection(5).matrices(block, name) / found.targets[:, None, None] for name, block in whole.items()
    }
    assert len(found) == 21
    assert_near(dict(found.blocks), expected, 0.03)


def on_ranks(folder, base, train_file, ranks):
    options = cpu_options(ranks) | {"accumulate_grad_batches": 2}
    data = PromptDataModule(train_file, batch_size=2 // ranks)
    fit(folder, tiny.module(base), data, [GradientCapture(during_training=True)], **options)


def test_two_ranks_equal_one(base, train_file, tmp_path):
    on_ranks(tmp_path / "one", base, train_file, 1)
    on_two_ranks(on_ranks, tmp_path / "two", base, train_file, 2)
    one, two = captured(tmp_path / "one"), captured(tmp_path / "two")
    assert (two.rows.tolist(), two.columns["steps"].tolist()) == (one.rows.tolist(), one.columns["steps"].tolist())
    assert_near(dict(two.blocks) | {"losses": two.losses}, dict(one.blocks) | {"losses": one.losses})
    manifest = json.loads((tmp_path / "two/version_0/step_gradients/manifest.json").read_text())
    assert [shard["rows"] for shard in manifest["shards"]] == [11, 10]


class Checkpointed(PlainModule):
    """A module that trains with reentrant activation checkpointing, on the mean or the sum of its rows' losses."""

    learning_rate = 0

    def __init__(self, step_loss):
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.second = nn.Linear(4, 2)
        self.reduce = getattr(torch, step_loss)

    def losses(self, batch):
        hidden = self.first(batch).relu_()
        return checkpoint(self.second, hidden, use_reentrant=self.training).square().sum(1)

    def training_step(self, batch):
        return self.reduce(self.losses(batch))


@pytest.mark.parametrize("step_loss", ["mean", "sum"])
def test_an_external_step_with_reentrant_checkpointing(tmp_path, step_loss):
    module, rows = Checkpointed(step_loss), torch.randn(7, 3)
    twin, capture = (
        copy.deepcopy(module).eval(),
        GradientCapture(loss_fn=loss_fn, during_training=True, step_loss=step_loss),
    )
    fit(tmp_path, module, RowDataModule(rows, batch_size=3), [capture], accumulate_grad_batches=2)
    found = captured(tmp_path)
    for name, parameter in twin.named_parameters():
        expected = [torch.autograd.grad(loss_fn(twin, rows[row, None]), parameter)[0] for row in found.rows]
        assert_near(found.blocks[name].flatten(1), torch.stack(expected).flatten(1))


def test_what_cannot_be_captured_in_a_step_is_refused(base, train_file, tmp_path):
    with pytest.raises(InputError, match=r"lora_magnitude_vector.*gradients.every_n_epochs"):
        fit(
            tmp_path,
            tiny.module(base, {"use_dora": True}),
            PromptDataModule(train_file),
            [GradientCapture(during_training=True)],
        )
    trainer = tiny.trainer(tmp_path, callbacks=[GradientCapture(loss_fn=loss_fn, during_training=True)])
    with pytest.raises(InputError, match=r"RowDataModule.wrap"):
        trainer.fit(Checkpointed("sum"), DataLoader(torch.randn(7, 3)))
