"""Where a metric is monitored, the saved weights, the module and influence have its best."""

import json

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from lightning_lora import LoRACausalLM
from lightning_lora.callbacks import ActiveLearning, FederatedRounds, InfluenceScoring
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError
from tests.helpers import tiny
from tests.helpers.external import ScheduledClassifier, feature_data, loss_fn
from tests.helpers.outputs import read_adapter, read_metrics
from tests.helpers.reference import assert_near

pytestmark = [
    pytest.mark.filterwarnings("ignore:Be aware that when using", "ignore:The dirpath has changed"),
    pytest.mark.usefixtures("quick_plots"),
]


class Scripted(Callback):
    """Logs `val/score`, which is lowest in one epoch, and records the weights and the loss of each validation."""

    def __init__(self, best_epoch=1):
        self.best_epoch, self.weights, self.losses = best_epoch, {}, {}

    def on_validation_epoch_end(self, trainer, module):
        module.log("val/score", abs(trainer.current_epoch - self.best_epoch) + 0.5)

    def on_validation_end(self, trainer, module):
        self.weights[trainer.current_epoch] = tiny.trained_weights(module)
        self.losses[trainer.current_epoch] = float(trainer.callback_metrics.get("val/loss", 0))


def saved_weights(cls, folder, data):
    data.load_for(module := cls(adapter=folder))
    module.configure_model()
    return tiny.trained_weights(module)


def test_early_stopping_leaves_the_best_weights_and_says_so(kind, train_file, validation_file, tmp_path, capsys):
    script, data = Scripted(), kind.data(train_file, validation_file)
    trainer = tiny.trainer(tmp_path, max_epochs=9, callbacks=[script, EarlyStopping("val/score", patience=1)])
    trainer.fit(module := tiny.module(kind.base, cls=kind.module), data)
    run = tmp_path / "version_0"
    assert list(script.weights) == [0, 1, 2]
    assert_near(tiny.trained_weights(module), script.weights[1], 0)
    assert_near(saved_weights(kind.module, run / "adapter", data), script.weights[1], 0)
    best = json.loads((run / "adapter/lightning_lora.json").read_text())["best"]
    assert best == {"monitor": "val/score", "score": 0.5, "step": 6, "epoch": 2}
    assert read_metrics(run)["val/loss"] == pytest.approx(script.losses[1])
    assert "the best val/score, 0.5, from update 6 in epoch 2" in capsys.readouterr().out


def test_influence_is_that_of_a_run_that_ended_at_the_best(base, train_file, validation_file, tmp_path, capsys):
    class Ending(Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = trainer.current_epoch == 1

    for stop in (EarlyStopping("val/score", patience=9), Ending()):
        callbacks = [InfluenceScoring(["dot", "tracin_adam"], snapshots=3), Scripted(), stop]
        module = tiny.module(base, max_new_tokens=1)
        tiny.trainer(tmp_path, max_epochs=4, callbacks=callbacks).fit(
            module, PromptDataModule(train_file, validation_file)
        )
    for name in ("influence/scores.safetensors", "influence/tracin_adam/scores.safetensors"):
        assert_near(*(load_file(tmp_path / run / name) for run in ("version_0", "version_1")), 0)
    assert "update 6" in json.loads((tmp_path / "version_0/influence/manifest.json").read_text())["weights"]
    assert "The scored weights are those with the best val/score" in capsys.readouterr().out


@pytest.fixture(scope="module")
def monitored(base, train_file, validation_file, tmp_path_factory):
    """A function that fits for three epochs of three updates, the folder of its checkpoints, and the best weights."""
    folder = tmp_path_factory.mktemp("monitored")

    def fit(root, checkpoint=None, callbacks=(), validation=validation_file):
        callbacks = [script := Scripted(), ModelCheckpoint(monitor="val/score"), *callbacks]
        trainer = tiny.trainer(root, max_epochs=3, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(tiny.module(base), PromptDataModule(train_file, validation), ckpt_path=checkpoint)
        return trainer, script

    _, script = fit(folder, callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)])
    return fit, folder, script.weights[1]


@pytest.mark.parametrize("checkpoint", ["step=6", "checkpoints/epoch=1-step=6", "step=8"])
def test_resuming_remembers_the_best(monitored, tmp_path, checkpoint):
    fit, folder, expected = monitored
    trainer, _ = fit(tmp_path, folder / f"{checkpoint}.ckpt")
    assert_near(tiny.trained_weights(trainer.lightning_module), expected, 0)
    assert trainer.checkpoint_callback.best_model_path.endswith("epoch=1-step=6.ckpt")
    assert (folder / "checkpoints/epoch=1-step=6.ckpt").exists()


def test_a_best_that_was_measured_on_other_rows_is_forgotten(monitored, train_file, tmp_path):
    fit, folder, _ = monitored
    trainer, script = fit(tmp_path, folder / "step=8.ckpt", validation=train_file)
    assert_near(tiny.trained_weights(trainer.lightning_module), script.weights[2], 0)


@pytest.mark.parametrize("is_resumed", [False, True], ids=["one Trainer", "a checkpoint"])
@pytest.mark.parametrize("are_other_rows", [False, True])
def test_a_further_fit_keeps_the_best_only_on_the_same_rows(base, tmp_path, is_resumed, are_other_rows):
    def loaders(seed):
        rows = tiny.load_rows(tiny.records(4, seed))
        items = [rows.batch([row]) for row in rows.ids]
        return [DataLoader(items, collate_fn=lambda batch: batch[0]) for _ in ("train", "validation")]

    script, module = Scripted(best_epoch=0), tiny.module(base, max_new_tokens=1)
    trainer = tiny.trainer(tmp_path, callbacks=[script, EarlyStopping("val/score")])
    trainer.fit(module, *loaders(0))
    trainer.save_checkpoint(checkpoint := tmp_path / "first.ckpt")
    if is_resumed:
        trainer = tiny.trainer(tmp_path, callbacks=[script, EarlyStopping("val/score")])
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, *loaders(int(are_other_rows)), ckpt_path=checkpoint if is_resumed else None)
    assert_near(tiny.trained_weights(module), script.weights[int(are_other_rows)], 0)


def test_a_checkpoint_with_no_record_of_the_best_takes_it_from_the_best_file(monitored, tmp_path):
    fit, folder, expected = monitored
    checkpoint = torch.load(folder / "step=8.ckpt")
    del checkpoint["best_weights"]
    torch.save(checkpoint, tmp_path / "earlier.ckpt")
    module = fit(tmp_path, tmp_path / "earlier.ckpt")[0].lightning_module
    assert_near(tiny.trained_weights(module), expected, 0)
    assert (module.best.step, module.best.epoch) == (6, 2)


@pytest.mark.filterwarnings("ignore:You're using the WeightAveraging")
@pytest.mark.parametrize("best_epoch", [0, 1])
def test_under_weight_averaging_the_best_is_the_average(base, train_file, validation_file, tmp_path, best_epoch):
    script, data = Scripted(best_epoch), PromptDataModule(train_file, validation_file)
    callbacks = [EMAWeightAveraging(decay=0.7), script, EarlyStopping("val/score")]
    tiny.trainer(tmp_path, max_epochs=2, callbacks=callbacks).fit(tiny.module(base, learning_rate=0.02), data)
    (metrics,) = tiny.trainer(tmp_path).validate(LoRACausalLM(adapter=tmp_path / "version_0/adapter"), data)
    assert metrics["val/loss"] == pytest.approx(script.losses[best_epoch], abs=1e-6)


@pytest.mark.parametrize("is_first", [False, True], ids=["after the rounds", "before the rounds"])
@pytest.mark.parametrize("kind_of_rounds", ["active", "federated"])
def test_early_stopping_looks_once_at_each_measured_round(
    base, train_file, validation_file, tmp_path, kind_of_rounds, is_first
):
    rounds = ActiveLearning("random", 4, 2, 2, 2)
    if kind_of_rounds == "federated":
        rounds = FederatedRounds("fedavg", 2, 8, evaluate_every_n_rounds=2, contribution=False)
    callbacks = [script := Scripted(), rounds]
    callbacks.insert(0 if is_first else 2, EarlyStopping("val/score", patience=2))
    module = tiny.module(base, max_new_tokens=1)
    tiny.trainer(tmp_path, callbacks=callbacks).fit(module, PromptDataModule(train_file, validation_file))
    assert list(script.weights) == [1, 3, 5]
    assert module.best.epoch == 2


def test_the_adapter_of_a_run_that_fails_has_the_best_so_far(monitored, train_file, tmp_path):
    class Failing(Callback):
        def on_train_end(self, trainer, module):
            raise MemoryError

    with pytest.raises(MemoryError):
        monitored[0](tmp_path, callbacks=[Failing()])
    assert_near(saved_weights(LoRACausalLM, tmp_path / "version_0/adapter", PromptDataModule(train_file)), monitored[2])


def test_another_module_is_scored_at_its_best_and_keeps_its_last_weights(tmp_path):
    script = Scripted()
    callbacks = [InfluenceScoring("dot", loss_fn=loss_fn), script, EarlyStopping("val/score", patience=1)]
    tiny.trainer(tmp_path, max_epochs=9, callbacks=callbacks).fit(module := ScheduledClassifier(), feature_data())
    assert_near(tiny.trained_weights(module), script.weights[2], 0)
    assert json.loads((tmp_path / "version_0/metrics.json").read_text())["val/score"] == 0.5
    assert module.trainer.callback_metrics["val/score"] == 1.5
    best = load_file(tmp_path / "version_0/best_weights.safetensors")
    assert_near({name: best[name] for name in script.weights[1]}, script.weights[1], 0)
    module.load_state_dict(best)
    tiny.trainer(tmp_path, callbacks=callbacks[:1]).validate(module, feature_data(), verbose=False)
    assert_near(*(load_file(tmp_path / run / "influence/scores.safetensors") for run in ("version_0", "version_1")))


def test_active_learning_ends_on_the_best_round_and_scores_its_rows(base, train_file, validation_file, tmp_path):
    script, data = Scripted(), PromptDataModule(train_file, validation_file)
    callbacks = [InfluenceScoring("dot"), ActiveLearning("random", 3, 4, 4, 1), script, EarlyStopping("val/score")]
    tiny.trainer(tmp_path, callbacks=callbacks).fit(module := tiny.module(base, max_new_tokens=1), data)
    assert_near(tiny.trained_weights(module), script.weights[1], 0)
    later = [InfluenceScoring("dot"), ActiveLearning(pool=tmp_path / "version_0")]
    tiny.trainer(tmp_path, callbacks=later).validate(module, data, verbose=False)
    first, second = (load_file(tmp_path / run / "influence/scores.safetensors") for run in ("version_0", "version_1"))
    assert len(first["train_rows"]) == 8
    assert_near(first, second)


@pytest.mark.parametrize("is_own_option", [False, True])
def test_federated_rounds_end_on_the_best_also_when_resumed(base, train_file, validation_file, tmp_path, is_own_option):
    def fit(rounds, is_monitored, checkpoint=None):
        own = {"monitor": "val/score", "mode": "min"} if is_monitored and is_own_option else {}
        callbacks = [FederatedRounds("flora", 2, rounds, contribution=False, **own), Scripted(0)]
        callbacks += [EarlyStopping("val/score")] * (is_monitored and not is_own_option)
        data = PromptDataModule(train_file, validation_file, batch_size=16)
        tiny.trainer(tmp_path, callbacks=callbacks).fit(tiny.module(base), data, ckpt_path=checkpoint)

    fit(1, False)
    fit(2, True)
    fit(3, True, tmp_path / "version_1/federated/round.ckpt")
    first, *others = (read_adapter(tmp_path / f"version_{n}") for n in range(3))
    for found in others:
        assert_near(found, first, 0)
    assert json.loads((tmp_path / "version_2/adapter/lightning_lora.json").read_text())["best"]["epoch"] == 1


def test_looking_for_the_lowest_score_is_refused(base, train_file, tmp_path):
    with pytest.raises(InputError, match="lowest val/rouge_l, and higher is better"):
        tiny.trainer(tmp_path, callbacks=[EarlyStopping("val/rouge_l")]).fit(
            tiny.module(base), PromptDataModule(train_file)
        )


@pytest.mark.parametrize("metric", ["val/accuracy", "val_acc", "validation_F1_macro"])
def test_another_modules_worst_weights_are_not_scored_as_its_best(tmp_path, metric):
    callbacks = [InfluenceScoring("dot", loss_fn=loss_fn), EarlyStopping(metric)]
    with pytest.raises(InputError, match="higher is better"):
        tiny.trainer(tmp_path, callbacks=callbacks).fit(ScheduledClassifier(), feature_data())
