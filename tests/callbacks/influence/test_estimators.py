"""tracin, repsim and lexical, against loops."""

import json
import math
from collections import Counter

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.datamodules import PromptDataModule, RowDataModule
from lightning_lora.errors import InputError
from lightning_lora.gradients.projection import Projection
from lightning_lora.influence.tracin import weighted_by_span
from tests.helpers import reference, tiny
from tests.helpers.external import PlainModule, loss_fn
from tests.helpers.outputs import read_scores
from tests.helpers.reference import assert_near

BOTH = ["tracin", "tracin_adam"]


def reference_scores(snapshots, gradients, projection_dim=None):
    """``snapshots`` has weights, rates and moments by name, and ``gradients`` those of rows and queries at weights."""
    plain = adam = 0
    for weights, rates, moments in snapshots:
        train, queries = gradients(weights)
        for name, block in train.items():
            first, second = (moments[name][part].reshape(block.shape[1:]).cpu() for part in ("exp_avg", "exp_avg_sq"))
            step = (0.9 * first + 0.1 * block) / (0.999 * second + 0.001 * block**2 + 1e-8).sqrt()
            q, x, u = (
                Projection(projection_dim).matrices(part, name).flatten(1) for part in (queries[name], block, step)
            )
            plain, adam = plain + rates[name] * q @ x.T, adam + rates[name] * q @ u.T
    return plain, adam


def adam_moments(trainer, module):
    state = trainer.optimizers[0].state
    return {name: {k: v.clone() for k, v in state[p].items()} for name, p in module.named_parameters() if p in state}


def test_tracin_while_training_after_resuming_and_from_its_store(base, train_file, validation_file, tmp_path):
    snapshots, rates, data = [], [], PromptDataModule(train_file, validation_file, batch_size=4)

    def snapshot(trainer, module, *_):
        if trainer.global_step in (3, 6):
            weights = tiny.trained_weights(module)
            snapshots.append((weights, dict.fromkeys(weights, sum(rates[-3:]) / 3), adam_moments(trainer, module)))

    def run(*callbacks, checkpoint=None):
        callbacks = [InfluenceScoring(BOTH, "none", snapshots=2, projection=6), *callbacks]
        trainer = tiny.trainer(tmp_path, callbacks=callbacks)
        trainer.fit(module := tiny.module(base, learning_rate=0.02, max_new_tokens=1), data, ckpt_path=checkpoint)
        return module

    def gradients(weights):
        (module := tiny.built_module(base)).load_state_dict(weights, strict=False)
        return [reference.row_gradients(module, tiny.on_device(rows.batch(rows.ids))) for rows in data.splits.values()]

    path = tmp_path / "middle.ckpt"
    module = run(
        LambdaCallback(on_before_optimizer_step=lambda t, m, optimizer: rates.append(optimizer.param_groups[0]["lr"])),
        LambdaCallback(on_train_batch_end=lambda t, *_: t.global_step == 4 and t.save_checkpoint(path)),
        LambdaCallback(on_train_batch_end=snapshot),
    )
    assert_near(tiny.trained_weights(module), snapshots[-1][0], 0)
    run(checkpoint=path)
    later = InfluenceScoring(BOTH, "none", store=tmp_path / "version_0/gradients", projection=6)
    tiny.trainer(tmp_path, callbacks=[later]).validate(module, data, verbose=False)
    expected = reference_scores(snapshots, gradients, projection_dim=6)
    for number in range(3):
        assert_near(read_scores(tmp_path / f"version_{number}"), expected[0], 1e-3)
        assert_near(read_scores(tmp_path / f"version_{number}", "tracin_adam"), expected[1], 1e-3)


class TwoRates(PlainModule):
    """Two layers of one shape, which the optimiser has in the other order and at different rates."""

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Tanh(), nn.Linear(3, 3, bias=False))

    def losses(self, batch):
        return self.network(batch).square().sum(1)

    def configure_optimizers(self):
        groups = [{"params": self.network[2].parameters(), "lr": 0.1}, {"params": self.network[0].parameters()}]
        return torch.optim.AdamW(groups, lr=0.01)


def test_an_ordinary_checkpoints_moments_are_matched_by_parameter(tmp_path):
    rows, snapshots = torch.randn(9, 3, generator=torch.Generator().manual_seed(0)), []
    rates, data = {"network.0.weight": 0.01, "network.2.weight": 0.1}, RowDataModule(rows[:7], rows[7:], batch_size=3)
    note = LambdaCallback(
        on_train_epoch_end=lambda t, m: snapshots.append((tiny.trained_weights(m), rates, adam_moments(t, m)))
    )
    saving = ModelCheckpoint(tmp_path / "checkpoints", save_top_k=-1, save_last=True)
    tiny.trainer(tmp_path, max_epochs=2, callbacks=[note, saving], enable_checkpointing=True).fit(TwoRates(), data)
    scoring = InfluenceScoring(BOTH, "none", loss_fn=loss_fn, checkpoints=tmp_path / "checkpoints")
    tiny.trainer(tmp_path, callbacks=[scoring]).validate(TwoRates(), data, verbose=False)

    def gradients(weights):
        (module := TwoRates()).load_state_dict(weights)
        each = [torch.autograd.grad(loss_fn(module, row[None]), module.parameters()) for row in rows]
        blocks = dict(zip(rates, map(torch.stack, zip(*each, strict=True)), strict=True))
        return [{name: block[part] for name, block in blocks.items()} for part in (slice(7), slice(7, 9))]

    for name, expected in zip(("", "tracin_adam"), reference_scores(snapshots, gradients), strict=True):
        assert_near(read_scores(tmp_path / "version_0", name), expected)
    with pytest.raises(InputError, match=r"needs snapshots.*influence.checkpoints"):
        tiny.trainer(tmp_path, callbacks=[InfluenceScoring("tracin", loss_fn=loss_fn)]).validate(TwoRates(), data)


def test_repsim_and_lexical_and_the_baseline(base, train_file, validation_file, tmp_path, capsys):
    module, data = (
        tiny.built_module(base, max_new_tokens=1),
        PromptDataModule(train_file, validation_file, group_column="kind"),
    )
    tiny.trainer(tmp_path, callbacks=[InfluenceScoring("repsim,lexical")]).validate(module, data, verbose=False)

    def hidden(rows, row):
        batch = tiny.on_device(rows.batch([row]))
        prompt = batch["input_ids"][:, : batch["prompt_lengths"][0]]
        return module.to(tiny.DEVICE).model(input_ids=prompt, output_hidden_states=True).hidden_states[-1][0, -1]

    texts = [
        [Counter(f"{r['prompt'][:-1]} {r['response']}".split()) for r in rs]
        for rs in (tiny.records(21), tiny.records(5, 1))
    ]
    rarity = {word: math.log(22 / (1 + n)) + 1 for word, n in Counter(w for text in texts[0] for w in text).items()}
    vectors = {
        "": [torch.stack([hidden(rows, row) for row in rows.ids]) for rows in data.splits.values()],
        "lexical": [torch.tensor([[text[w] * rarity[w] for w in rarity] for text in part]) for part in texts],
    }
    for name, (train, queries) in vectors.items():
        assert_near(read_scores(tmp_path / "version_0", name), torch.cosine_similarity(queries[:, None], train, dim=2))
    found = json.loads((tmp_path / "version_0/influence/manifest.json").read_text())
    baseline = json.loads((tmp_path / "version_0/influence/lexical/manifest.json").read_text())["metrics"]
    assert {name: found["metrics"][f"lexical/{name}"] for name in ("top1", "cover", "auc")} == baseline
    assert "measures similarity" in found["doubts"][0]
    assert "lexical baseline" in capsys.readouterr().out


def test_unevenly_spaced_snapshots_count_by_their_updates():
    snapshots = weighted_by_span([{"rate/a": torch.tensor(0.1), "weights/a": torch.tensor(1.0)}] * 2, [1, 10])
    assert_near([[float(part) for part in snapshot.values()] for snapshot in snapshots], [[0.02, 1], [0.18, 1]])


def test_tracin_refuses_layers_that_are_not_trained(base, train_file, tmp_path):
    trainer = tiny.trainer(tmp_path, callbacks=[InfluenceScoring("tracin", layers="linear")])
    with pytest.raises(InputError, match="none of the scored layers is trained"):
        trainer.fit(tiny.module(base), PromptDataModule(train_file))
    assert trainer.global_step == 0
