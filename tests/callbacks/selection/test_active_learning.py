"""Rounds in one fit: what they train on, what they leave, and that they resume."""

import json
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import ActiveLearning, InfluenceScoring, LossTrajectories
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.selection import read_pool
from tests.helpers import tiny
from tests.helpers.external import ScheduledClassifier, feature_data, loss_fn
from tests.helpers.outputs import read_csv
from tests.helpers.processes import cpu_options, on_two_ranks
from tests.helpers.reference import assert_near

SIZES = {"rounds": 3, "initial_size": 3, "query_size": 6, "epochs_per_round": 2}


def chosen_rows(folder):
    return [ids.tolist() for ids in read_pool(max(folder.glob("version_*"))).rounds]


@pytest.fixture(params=["native", "external"])
def fit(request, bases, train_file, validation_file, quick_plots):
    """A function that runs the rounds and returns the last weights. A run that resumes starts from other weights."""

    def run(folder, *callbacks, checkpoint=None, strategy="margin", **options):
        if request.param == "native":
            module = tiny.module(bases["bert"], cls=LoRAClassifier, learning_rate=0.02)
            data = tiny.classification_data(train_file, validation_file, batch_size=3)
            torch.manual_seed(bool(checkpoint))
        else:
            module, data, options = (
                ScheduledClassifier(bool(checkpoint)),
                feature_data(),
                options | {"loss_fn": loss_fn},
            )
        saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
        callbacks = [ActiveLearning(strategy, **SIZES | options), *callbacks]
        tiny.trainer(folder, callbacks=callbacks, enable_checkpointing=saves).fit(module, data, ckpt_path=checkpoint)
        return tiny.trained_weights(module)

    run.is_external = request.param == "external"
    return run


def test_resuming_after_any_round_gives_the_same_rows_and_weights(fit, tmp_path):
    saving = ModelCheckpoint(tmp_path / "checkpoints", save_top_k=-1)
    whole = fit(tmp_path / "whole", saving, strategy="bald")
    rows, checkpoints = chosen_rows(tmp_path / "whole"), sorted((tmp_path / "checkpoints").iterdir())[:2]
    assert list(map(len, rows)) == [3, 6, 6]
    fit(tmp_path / "1", rounds=1, strategy="bald")
    stop = LambdaCallback(on_validation_end=lambda trainer, _: setattr(trainer, "should_stop", trainer.global_step > 2))
    fit(tmp_path / "2", stop, strategy="bald")
    assert (chosen_rows(tmp_path / "1"), chosen_rows(tmp_path / "2")) == (rows[:1], rows[:2])
    for checkpoint in [*checkpoints, *(tmp_path / name / "version_0/selection/round.ckpt" for name in "12")]:
        assert_near(fit(tmp_path / "again", checkpoint=checkpoint, strategy="bald"), whole, 0)
        assert chosen_rows(tmp_path / "again") == rows
        curves = (max(tmp_path.glob(f"{name}/*/selection/curve.csv")).read_text() for name in ("again", "whole"))
        assert len(set(curves)) == 1


@pytest.mark.parametrize("restart", [True, False])
def test_each_round_has_a_new_optimiser_and_schedule(fit, tmp_path, restart):
    starts, ends, rates = [], [], []

    def start(trainer, module):
        if trainer.current_epoch % 2 == 0:
            assert not trainer.optimizers[0].state
            starts.append(tiny.trained_weights(module))
            rates.append([])

    watch = LambdaCallback(
        on_train_epoch_start=start,
        on_validation_end=lambda _, module: ends.append(tiny.trained_weights(module)),
        on_before_optimizer_step=lambda _, module, optimizer: rates[-1].append(optimizer.param_groups[0]["lr"]),
    )
    fit(tmp_path, watch, restart=restart)
    for weights, expected in zip(starts[1:], [starts[0]] * 2 if restart else ends[:2], strict=True):
        assert_near(weights, expected, 0)
    assert list(map(len, rates)) == [2, 6, 10]
    assert all(max(own) > 0.015 and 0 < own[-1] < max(own) / 5 for own in rates[1:])


def test_what_the_rounds_train_on_and_leave(kind, train_file, validation_file, tmp_path):
    records = [{"ID": index, **record, "é": None} for index, record in enumerate(tiny.records(21))]
    seen, module = (
        [],
        tiny.module(kind.base, cls=kind.module, **{} if kind.preset == "classify" else {"max_new_tokens": 2}),
    )
    watch = LambdaCallback(
        on_train_epoch_start=lambda *_: seen.append([]),
        on_train_batch_start=lambda trainer, module, batch, _: seen[-1].extend(batch["rows"].tolist()),
    )
    learning = ActiveLearning("badge", rounds=9, query_size=0.2, epochs_per_round=1, budget=10)
    trainer = tiny.trainer(tmp_path, callbacks=[learning, watch], logger=TensorBoardLogger(tmp_path, ""))
    trainer.fit(
        module, kind.data(tiny.write_jsonl(tmp_path / "pool.jsonl", records), validation_file, group_column="kind")
    )
    rounds, folder = chosen_rows(tmp_path), tmp_path / "version_0/selection"
    assert list(map(len, rounds)) == [4, 4, 2]
    assert [sorted(rows) for rows in seen] == [sorted(sum(rounds[:n], [])) for n in (1, 2, 3)]  # noqa: RUF017
    labeled, unlabeled = (json.loads((folder / f"{name}.json").read_text("utf-8")) for name in ("labeled", "unlabeled"))
    assert labeled == [records[row] for row in sorted(seen[-1])]
    assert unlabeled == [record for record in records if record not in labeled]

    curve = read_csv(folder / "curve.csv")
    board = EventAccumulator(str(folder.parent)).Reload()
    logged = [(event.step, pytest.approx(event.value)) for event in board.Scalars("selection/val/loss")]
    assert [(int(point["labels"]), float(point["val/loss"])) for point in curve] == logged
    assert logged[-1] == (10, float(trainer.callback_metrics["val/loss"]))
    assert board.Scalars("selection_sources/a")[-1].value == sum(record["kind"] == "a" for record in labeled)
    assert board.Images("selection/curve")[-1].width > 500
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert trainer.max_epochs == 1
    assert trainer.datamodule.rows("train") is trainer.datamodule.splits["train"]


def test_a_function_gets_and_gives_ids(fit, tmp_path):
    def last(candidates, count):
        assert sorted([*candidates.rows.tolist(), *candidates.labeled.tolist()]) == list(range(21))
        with pytest.raises(InputError, match="needs_labels = True"):
            candidates.losses()
        return candidates.rows[-count:]

    fit(tmp_path, strategy=last, rounds=2)
    first, second = chosen_rows(tmp_path)
    assert second == [row for row in range(21) if row not in first][-6:]
    with pytest.raises(InputError, match=r"lambda> gave row .* labelled already"):
        fit(tmp_path, strategy=lambda candidates, count: candidates.labeled)


def test_another_modules_checkpoint_from_within_a_round_is_refused(tmp_path):
    def fit(*callbacks, checkpoint=None):
        trainer = tiny.trainer(tmp_path, callbacks=[ActiveLearning("random", **SIZES), *callbacks])
        trainer.fit(ScheduledClassifier(), feature_data(), ckpt_path=checkpoint)

    fit(LambdaCallback(on_train_batch_end=lambda t, *_: t.save_checkpoint(tmp_path / "step.ckpt")))
    with pytest.raises(InputError, match=r"within a round.*round\.ckpt"):
        fit(checkpoint=tmp_path / "step.ckpt")


def test_a_checkpoint_of_another_pool_is_refused(bases, train_file, tmp_path):
    def fit(file=train_file, checkpoint=None, **options):
        trainer = tiny.trainer(tmp_path, callbacks=[ActiveLearning("random", **SIZES | options)])
        trainer.fit(tiny.module(bases["llama"]), PromptDataModule(file), ckpt_path=checkpoint)

    fit()
    other, closed = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.records(21)[::-1]), tmp_path / "version_0/selection"
    for message, arguments in {
        "checkpoint is from other training rows": {"file": other, "checkpoint": closed / "round.ckpt"},
        "which is from other training rows": {"file": other, "pool": closed},
        "rounds had 2 epochs": {"checkpoint": closed / "round.ckpt", "epochs_per_round": 3},
        "initial_size is 22, and the pool has 21 rows": {"initial_size": 22},
    }.items():
        with pytest.raises(InputError, match=message):
            fit(**arguments)
    fit(pool=closed, rounds=1)
    assert read_pool(max(tmp_path.glob("version_*"))).labeled.tolist() == read_pool(closed).labeled.tolist()


def test_files_of_an_earlier_run_are_backed_up_and_not_used(tmp_path):
    for seed in (1, 2):
        learning = ActiveLearning("random", 1, 6, seed=seed)
        tiny.trainer(tmp_path, callbacks=[learning], logger=TensorBoardLogger(tmp_path, "", 0)).fit(
            ScheduledClassifier(), feature_data()
        )
    now, before = (read_pool(tmp_path / "version_0" / name).labeled for name in ("selection", "selection_earlier_1"))
    assert now.tolist() != before.tolist()


def test_influence_scores_the_rows_that_were_trained_on(fit, tmp_path):
    scoring = InfluenceScoring("dot", loss_fn=loss_fn if fit.is_external else None)
    fit(tmp_path, scoring, rounds=2)
    scored = read_csv(tmp_path / "version_0/influence/rows.csv")
    assert [int(line["row"]) for line in scored] == read_pool(tmp_path / "version_0").labeled.tolist()


def on_ranks(folder, base, files, strategies, devices):
    """Every second round's weights are the first ones, so they are the same however many ranks trained them."""
    for strategy in strategies:
        module = tiny.module(base, {"lora_dropout": 0.3}, learning_rate=1e-30, max_new_tokens=2)
        learning = ActiveLearning(strategy, 2, 3, 5, 1, tokens_per_batch=60)
        trainer = tiny.trainer(folder / strategy, callbacks=[learning], **cpu_options(devices))
        trainer.fit(module, PromptDataModule(*files, batch_size=8 // devices))


def test_two_ranks_choose_as_one_does(base, train_file, validation_file, tmp_path):
    strategies, files = ("margin", "bald", "k_center", "badge", "loss"), (train_file, validation_file)
    on_two_ranks(on_ranks, tmp_path / "two", base, files, strategies, 2)
    on_ranks(tmp_path / "one", base, files, strategies, 1)
    found = [[chosen_rows(tmp_path / ranks / name) for name in strategies] for ranks in ("one", "two")]
    assert found[0] == found[1]
    assert len({str(rounds) for rounds in found[0]}) == len(strategies)


@pytest.mark.parametrize(
    ("options", "trainer", "message"),
    [
        ({"strategy": "margn"}, {}, "Did you mean 'margin'"),
        ({"strategy": "absent.choose"}, {}, "cannot be imported"),
        ({"initial_size": 0}, {}, "initial_size is 0"),
        ({"query_size": 1.5}, {}, "query_size is 1.5"),
        ({"rounds": 1, "query_size": 3, "budget": 9}, {}, "come to only 3 rows"),
        ({"rounds": 0}, {}, "rounds is 0"),
        ({"strategy": "s2l", "clusters": -1}, {}, "clusters is -1"),
        ({"proxy": "small"}, {}, r"proxy is set.* diverse_margin does not use it.*: s2l\."),
        ({"gradient_values": 64}, {}, r"gradient_values is set.*: less\."),
        ({"snapshots": 2}, {}, r"snapshots is set.*: less, s2l\."),
        ({"dropout_passes": 2}, {}, r"dropout_passes is set.*: bald\."),
        ({"strategy": "s2l", "max_candidates": 5}, {}, "max_candidates is set, and the strategy s2l does not use it"),
        ({"strategy": "s2l", "initial_size": 3}, {}, "LossTrajectories"),
        ({"annotate": True}, {}, "custom data set"),
        ({}, {"max_steps": 5}, "trainer.max_steps is set"),
        ({}, {"val_check_interval": 1}, "trainer.val_check_interval is set"),
        ({}, {"callbacks": [LossTrajectories()]}, "follows one training"),
        ({"loss_fn": None}, {}, "loss_fn"),
    ],
)
def test_bad_settings_are_refused_before_training(tmp_path, options, trainer, message):
    module = ScheduledClassifier()
    module.training_step = lambda batch: pytest.fail("It trained.")
    with pytest.raises(InputError, match=message):  # noqa: PT012
        callbacks = [ActiveLearning(**{"loss_fn": loss_fn} | options), *trainer.get("callbacks", [])]
        tiny.trainer(tmp_path, **trainer | {"callbacks": callbacks}).fit(module, feature_data())


def test_a_dry_run_writes_nothing(tmp_path):
    trainer = tiny.trainer(tmp_path, callbacks=[ActiveLearning(initial_size=6, loss_fn=loss_fn)], fast_dev_run=True)
    trainer.fit(ScheduledClassifier(), feature_data())
    assert (trainer.global_step, list(tmp_path.iterdir())) == (1, [])


class LoadsLate(SingleDeviceStrategy):
    """As a sharding strategy does."""

    restore_checkpoint_after_setup = True


def test_a_round_that_is_cut_short_is_named_and_resumes_where_checkpoints_load_late(tmp_path):
    def fit(*callbacks, checkpoint=None, **options):
        learning = pickle.loads(pickle.dumps(ActiveLearning(**SIZES, loss_fn=loss_fn)))  # As for spawned processes.
        trainer = tiny.trainer(tmp_path, callbacks=[learning, *callbacks], accelerator="cpu", **options)
        trainer.fit(ScheduledClassifier(), feature_data(), ckpt_path=checkpoint)
        return chosen_rows(tmp_path)

    stop = LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.current_epoch == 4))
    with pytest.warns(InputWarning, match=r"stopped within round 3.*round\.ckpt"):
        fit(stop)
    assert fit(checkpoint=tmp_path / "version_0/selection/round.ckpt", strategy=LoadsLate()) == fit()


def test_a_regressor_can_train_on_one_round_of_typical_rows(bases, tmp_path):
    records = [{"text": record["prompt"], "label": row / 7} for row, record in enumerate(tiny.records(12))]
    trainer = tiny.trainer(tmp_path, callbacks=[ActiveLearning(rounds=1, query_size=5)])
    trainer.fit(LoRAClassifier(bases["bert"]), ClassificationDataModule(records))
    assert len(read_pool(tmp_path / "version_0").labeled) == 5


def test_a_resumed_run_keeps_the_epochs_of_its_checkpoint(base, train_file, tmp_path):
    def fit(rounds, epochs, checkpoint=None):
        trainer = tiny.trainer(
            tmp_path, callbacks=[ActiveLearning(rounds=rounds, query_size=3, epochs_per_round=epochs)]
        )
        trainer.fit(module := tiny.module(base, max_new_tokens=2), PromptDataModule(train_file), ckpt_path=checkpoint)
        return tiny.trained_weights(module)

    fit(2, 2)
    assert_near(fit(3, None, tmp_path / "version_0/selection/round.ckpt"), fit(3, 2), 0)
