"""Loss trajectories, and S2L from the proxy to the target."""

import json

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_lora.callbacks import ActiveLearning, LossTrajectories
from lightning_lora.cli import main
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.selection import read_pool, read_trajectories
from tests.helpers import reference, tiny
from tests.helpers.external import ScheduledClassifier, feature_data, loss_fn
from tests.helpers.outputs import write_published_losses
from tests.helpers.processes import cpu_options, on_two_ranks
from tests.helpers.reference import assert_near


def record(folder, base, train, *callbacks, checkpoint=None, tokens=None, devices=1, dropout=0.0):
    two_ranks = cpu_options(devices) if devices > 1 else {}
    callbacks = [LossTrajectories(3, tokens_per_batch=tokens), *callbacks]
    module = tiny.module(base, {"lora_dropout": dropout}, learning_rate=0.02)
    trainer = tiny.trainer(folder, callbacks=callbacks, **two_ranks)
    trainer.fit(module, PromptDataModule(train, batch_size=4 // devices), ckpt_path=checkpoint)


def test_trajectories_are_each_rows_loss_without_dropout_whatever_the_batches(base, train_file, tmp_path):
    weights, rows, middle = {}, tiny.load_rows(train_file), tmp_path / "middle.ckpt"

    def note(trainer, module, *_):
        weights[trainer.global_step] = tiny.trained_weights(module)
        if trainer.global_step == 3:
            trainer.save_checkpoint(middle)

    record(tmp_path, base, train_file, LambdaCallback(on_train_batch_end=note), dropout=0.5)
    record(tmp_path, base, train_file, checkpoint=middle, tokens=1, dropout=0.5)
    columns, batch = [], tiny.on_device(rows.batch(rows.ids))
    for step in (2, 4, 6):
        (module := tiny.built_module(base)).load_state_dict(weights[step], strict=False)
        losses = torch.tensor([reference.row_loss(module, batch, row).item() for row in rows.ids])
        columns.append(losses / (batch["labels"] != -100).sum(1).cpu())
    for run in tmp_path.glob("version_*"):
        found = read_trajectories(run)
        assert (found.steps.tolist(), found.rows.tolist()) == ([2, 4, 6], list(range(21)))
        assert_near(found.losses, torch.stack(columns, 1))


def on_ranks(folder, base, train):
    record(folder, base, train, devices=2)
    learning = ActiveLearning("s2l", 1, 6, proxy_epochs=1, snapshots=2)
    trainer = tiny.trainer(folder, callbacks=[learning], **cpu_options(2))
    trainer.fit(tiny.module(base), PromptDataModule(train, batch_size=2))


def test_two_ranks_record_and_select_as_one_does(base, train_file, tmp_path):
    on_two_ranks(on_ranks, tmp_path / "two", base, train_file)
    record(tmp_path / "one", base, train_file)
    trainer = tiny.trainer(tmp_path / "one", callbacks=[ActiveLearning("s2l", 1, 6, proxy_epochs=1, snapshots=2)])
    trainer.fit(tiny.module(base), PromptDataModule(train_file, batch_size=4))
    for run in ("version_0", "version_1"):
        assert_near(*(read_trajectories(tmp_path / ranks / run).losses for ranks in ("one", "two")), 1e-3)
    assert len({str(read_pool(tmp_path / ranks / "version_1").labeled) for ranks in ("one", "two")}) == 1


def test_an_external_trainer_does_not_notice_and_its_trajectories_select(tmp_path):
    rows, ends = list(zip(*feature_data().rows("train").batch(range(21)), strict=True)), []
    rows = [(inputs, int(label)) for inputs, label in rows]
    for callbacks in ([LossTrajectories(20, loss_fn=loss_fn)], []):
        tiny.trainer(tmp_path, callbacks=callbacks).fit(
            module := ScheduledClassifier(), DataLoader(rows, 3, shuffle=True)
        )
        ends.append((module.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert read_trajectories(tmp_path / "version_0").steps.tolist() == list(range(1, 8))
    learning = ActiveLearning("s2l", 3, 9, 9, 1, trajectories=tmp_path / "version_0")
    tiny.trainer(tmp_path, callbacks=[learning]).fit(ScheduledClassifier(), feature_data())
    assert list(map(len, read_pool(tmp_path / "version_1").rounds)) == [9, 9, 3]


@pytest.mark.usefixtures("command_line")
def test_one_command_with_another_tokenizer_and_then_another_budget(bases, tmp_path, capsys):
    target, proxy = bases["llama"], tiny.save_model(tmp_path / "proxy", "gpt_neox")
    tiny.tokenizer(adds_start=True).save_pretrained(proxy)
    records = [row | {"source": "rare" if index < 2 else "usual"} for index, row in enumerate(tiny.records(30))]
    (tmp_path / "pool.json").write_text(json.dumps(records))
    fit = ["fit", "--config=finetune", "--config=s2l", "--model.model_name_or_path", target, "--data.train=pool.json"]
    fit += ["--trainer.max_epochs=1", "--active_learning.initial_size=8"]
    main([*fit, "--active_learning.proxy", proxy, "--active_learning.snapshots=4"])
    run, reuse = tmp_path / "lightning_logs/version_0", "--active_learning.trajectories=lightning_logs/version_0"
    assert "Trained on 8 of 30 rows" in capsys.readouterr().out
    assert read_trajectories(run).steps.tolist() == [3, 6, 9, 12]
    assert json.loads((run / "selection/manifest.json").read_text())["sources"] == [{"usual": 6, "rare": 2}]
    assert EventAccumulator(str(run)).Reload().Images("selection/clusters")
    for folder, base in (("selection/proxy/adapter", proxy), ("adapter", target)):
        assert json.loads((run / folder / "adapter_config.json").read_text())["base_model_name_or_path"] == base

    main([*fit, reuse])
    assert not (run.with_name("version_1") / "selection/proxy").exists()
    assert len({path.read_bytes() for path in run.parent.glob("*/adapter/*.safetensors")}) == 1
    main([*fit, reuse, "--active_learning.initial_size=0.5", "--config=influence", "--influence.queries=pool.json"])
    assert len(read_pool(run.with_name("version_2")).labeled) == 15
    main(["ask", str(run.with_name("version_2")), "--prompt=k", "--response=a", "--model.max_new_tokens=1"])
    assert len((run.with_name("version_3") / "influence/rows.csv").read_text().splitlines()) == 16
    for option in ("proxy_options={learning_rate: fast}", "proxy=./absent"):
        with pytest.raises(SystemExit):
            main([*fit, f"--active_learning.{option}"])
        assert "For the model of active_learning.proxy" in capsys.readouterr().err
    (tmp_path / "pool.json").write_text(json.dumps(records[::-1]))
    with pytest.raises(SystemExit):
        main([*fit, reuse])
    assert "which is from other rows" in capsys.readouterr().err


def test_each_kind_is_its_own_proxy_and_a_single_round_resumes_within_an_epoch(kind, train_file, tmp_path):
    def fit(*callbacks, checkpoint=None):
        learning = ActiveLearning("s2l", 1, 6, proxy_epochs=1, snapshots=1)
        trainer, module = (
            tiny.trainer(tmp_path, callbacks=[learning, *callbacks]),
            tiny.module(kind.base, cls=kind.module),
        )
        trainer.fit(module, kind.data(train_file, 0.2, batch_size=2), ckpt_path=checkpoint)
        return tiny.trained_weights(module)

    middle = tmp_path / "middle.ckpt"
    whole = fit(LambdaCallback(on_train_batch_end=lambda t, *_: t.global_step == 1 and t.save_checkpoint(middle)))
    assert read_trajectories(tmp_path / "version_0").rows.tolist() == read_pool(tmp_path / "version_0").rows.tolist()
    assert_near(fit(checkpoint=middle), whole, 0)
    assert not (tmp_path / "version_1/selection/proxy").exists()


@pytest.mark.parametrize(
    ("record", "group", "source"),
    [
        ({"instruction": "k", "input": None, "output": "a"}, None, None),
        ({"input": "k", "output": "a", "source": "s"}, None, "s"),
        ({"instruction": "k", "input": "l", "output": "a", "topic": "t"}, "field", "t"),
        ({"conversations": ["k", "a"]}, None, None),
        ({"question": "k", "note": "l", "answer": "a", "task": "u"}, None, "u"),
    ],
)
def test_published_losses_with_every_published_layout(base, tmp_path, record, group, source):
    def fit(rows):
        learning = ActiveLearning("s2l", 1, 3, trajectories=tmp_path, clusters=4, min_cluster_size=1)
        tiny.trainer(tmp_path, callbacks=[learning]).fit(tiny.module(base), PromptDataModule(rows, group_column=group))

    write_published_losses(tmp_path, 500, [1.0, 2.0, float("nan"), 3.0, 4.0])
    with pytest.raises(InputError, match="has 5 rows, and the pool's input has 4"):
        fit([record] * 4)
    with pytest.warns(InputWarning) as caught:
        fit([record] * 5)
    assert all(
        any(text in str(found.message) for found in caught) for text in ("trajectory (row 2)", "3 rows from 4 clusters")
    )
    folder = max(tmp_path.glob("version_*")) / "selection"
    assert 2 not in read_pool(folder).labeled
    assert json.loads((folder / "labeled.json").read_text()) == [record] * 3
    assert json.loads((folder / "manifest.json").read_text())["sources"] == [{source: 3} if source else {}]


@pytest.mark.parametrize(("options", "is_even"), [({}, True), ({"find_sources": False}, False)])
def test_sources_that_no_column_names_get_equal_shares(base, tmp_path, options, is_even):
    prompts = ["Add up the sum of"] * 180 + ["Translate this into French:"] * 20
    records = [{"prompt": f"{prompt} {row}", "response": "a"} for row, prompt in enumerate(prompts)]
    write_published_losses(tmp_path, 1, torch.ones(200))
    learning = ActiveLearning("s2l", 1, 20, trajectories=tmp_path, **options)
    tiny.trainer(tmp_path, callbacks=[learning], max_steps=1).fit(tiny.module(base), PromptDataModule(records))
    assert ((read_pool(tmp_path / "version_0").labeled >= 180).sum() == 10) == is_even
