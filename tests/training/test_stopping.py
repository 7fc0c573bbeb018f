"""However training stops, its last weights are measured or saved, and resuming ends as an unbroken run does."""

import os
import signal

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.utilities.exceptions import SIGTERMException
from safetensors.torch import load_file

from lightning_lora.callbacks import ActiveLearning, FederatedRounds, InfluenceScoring, LossTrajectories
from lightning_lora.datamodules import PromptDataModule
from tests.helpers import tiny
from tests.helpers.reference import assert_near

pytestmark = [
    pytest.mark.filterwarnings("ignore:Be aware that when using", "ignore:The dirpath has changed"),
    pytest.mark.usefixtures("quick_plots"),
]


class Validations(Callback):
    """Records the update and the loss of each validation."""

    def __init__(self):
        self.found = []

    def on_validation_end(self, trainer, module):
        self.found.append((trainer.global_step, float(trainer.callback_metrics["val/loss"])))


def signalling(hook, call, number=signal.SIGTERM):
    """A callback that sends this process a signal in that call of a hook, counted from 1."""
    calls = iter(range(1, 1000))
    return LambdaCallback(**{hook: lambda *_: next(calls) == call and os.kill(os.getpid(), number)})


@pytest.fixture
def fit(base, tmp_path):
    """Two epochs of five batches, which make three updates each. It returns the weights and the validations."""

    def fit(*callbacks, checkpoint=None, **options):
        module, seen = tiny.module(base, {"lora_dropout": 0.3}, max_new_tokens=1), Validations()
        options = {"max_epochs": 2, "accumulate_grad_batches": 2} | options
        data = PromptDataModule(tiny.records(10), tiny.records(4, seed=1), batch_size=2)
        tiny.trainer(tmp_path, callbacks=[seen, *callbacks], **options).fit(module, data, ckpt_path=checkpoint)
        return tiny.trained_weights(module), seen.found

    return fit


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"max_steps": 2}, [2]),
        ({"max_steps": 3}, [3]),
        ({"max_steps": 4}, [3, 4]),
        ({"max_steps": 2, "check_val_every_n_epoch": 2}, [2]),
        ({"max_epochs": 3, "check_val_every_n_epoch": 2}, [6, 9]),
        ({"max_epochs": 1, "val_check_interval": 4}, [2, 3]),
        ({"max_epochs": 1, "min_epochs": 1, "val_check_interval": 4}, [2, 3]),
        ({"max_steps": 2, "min_steps": 5}, [2]),
        ({"is_out_of_time": True}, [1]),
        ({"is_out_of_time": True, "min_epochs": 1}, [3]),
        ({"is_out_of_time": True, "min_epochs": 0, "min_steps": 2}, [2]),
    ],
    ids=str,
)
def test_the_last_weights_are_validated_once(fit, options, steps):
    callbacks = [EarlyStopping("val/loss")]
    if options.pop("is_out_of_time", False):  # As max_time does, whenever that is.
        options["check_val_every_n_epoch"] = 2
        callbacks.append(LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step > 0)))
    assert [step for step, _ in fit(*callbacks, **options)[1]] == steps


@pytest.mark.parametrize(
    ("hook", "call", "step", "bar"),
    [
        ("on_train_batch_start", 1, 1, None),
        ("on_train_batch_start", 5, 3, TQDMProgressBar),
        ("on_validation_batch_start", 1, 3, RichProgressBar),
        ("on_validation_batch_start", 2, 3, None),
        ("on_train_epoch_end", 1, 4, None),
    ],
)
def test_sigterm_saves_a_checkpoint_that_resumes_exactly(fit, tmp_path, hook, call, step, bar):
    with pytest.raises(SIGTERMException, match="143"):
        fit(signalling(hook, call))
    path, bars = tmp_path / f"version_0/checkpoints/stopped-step={step}.ckpt", [bar()] if bar else []
    weights, validations = fit(*bars, checkpoint=path, enable_progress_bar=bool(bar))
    expected, all_validations = fit()
    assert_near(weights, expected, 0)
    assert validations == [found for found in all_validations if found[0] >= step]


def test_ctrl_c_saves_a_checkpoint_too_and_the_handlers_are_put_back(fit, tmp_path):
    before = signal.signal(signal.SIGINT, signal.default_int_handler), signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="1"):
        fit(signalling("on_train_batch_start", 1, signal.SIGINT))
    assert (signal.signal(signal.SIGINT, before[0]), signal.getsignal(signal.SIGTERM)) == (
        signal.default_int_handler,
        before[1],
    )
    assert (tmp_path / "version_0/checkpoints/stopped-step=1.ckpt").exists()


def test_sigterm_in_the_last_update_lets_the_run_write_its_results(fit, tmp_path):
    with pytest.raises(SIGTERMException):
        fit(signalling("on_train_batch_start", 10))
    assert (tmp_path / "version_0/metrics.json").exists()
    assert (tmp_path / "version_0/adapter").is_dir()


def test_sigterm_ends_a_pass_between_epochs_and_keeps_the_updates(fit, tmp_path):
    with pytest.raises(SIGTERMException):
        fit(signalling("on_train_epoch_end", 1), InfluenceScoring("dot", every_n_epochs=1))
    assert not list(tmp_path.rglob("scores.safetensors"))
    checkpoint = tmp_path / "version_0/checkpoints/stopped-step=3.ckpt"
    resumed, _ = fit(InfluenceScoring("dot", every_n_epochs=1), checkpoint=checkpoint)
    assert_near(resumed, fit(InfluenceScoring("dot", every_n_epochs=1))[0], 0)
    assert_near(*(load_file(tmp_path / f"version_{run}/influence/epoch_1/scores.safetensors") for run in (1, 2)), 0)
    assert_near(fit(checkpoint=checkpoint)[0], fit()[0], 0)


def test_a_snapshot_of_the_losses_that_sigterm_cut_short_is_taken_on_resuming(fit, tmp_path):
    with pytest.raises(SIGTERMException):
        fit(signalling("on_train_batch_end", 4), LossTrajectories(3))
    fit(LossTrajectories(3), checkpoint=tmp_path / "version_0/checkpoints/stopped-step=2.ckpt")
    fit(LossTrajectories(3))
    assert_near(*(load_file(tmp_path / f"version_{run}/selection/trajectories.safetensors") for run in (1, 2)), 0)


def test_sigterm_in_a_federated_rounds_pass_saves_no_clients_weights(fit, tmp_path):
    with pytest.raises(SIGTERMException):
        fit(signalling("on_train_batch_end", 3), FederatedRounds("fedavg", 2, 2), accumulate_grad_batches=1)
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize("command", ["validate", "test", "predict"])
def test_evaluation_heeds_sigterm(base, train_file, tmp_path, command):
    class Signalling(Callback):
        def on_validation_batch_start(self, *_):
            os.kill(os.getpid(), signal.SIGTERM)

        on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    data = PromptDataModule(validation=train_file, test=train_file)
    with pytest.raises(SIGTERMException):
        getattr(tiny.trainer(tmp_path, callbacks=[Signalling()]), command)(tiny.module(base, max_new_tokens=1), data)


@pytest.mark.parametrize("has_validation", [False, True])
@pytest.mark.parametrize("call", [1, 4, 5, 7])
def test_sigterm_within_a_round_of_active_learning(fit, tmp_path, call, has_validation):
    def rounds(*callbacks, checkpoint=None):
        options = {"checkpoint": checkpoint, "limit_val_batches": float(has_validation), "accumulate_grad_batches": 1}
        return fit(ActiveLearning("loss", 2, 4, 2, 2), *callbacks, **options)[0]

    with pytest.raises(SIGTERMException):
        rounds(signalling("on_train_batch_start", call))
    assert_near(rounds(checkpoint=tmp_path / f"version_0/checkpoints/stopped-step={call}.ckpt"), rounds(), 0)


@pytest.mark.parametrize("batch", [3, 4], ids=["within an update", "after an update"])
@pytest.mark.parametrize("limit", [{}, {"max_steps": 6}], ids=str)
def test_an_epoch_that_was_cut_short_is_finished_on_resuming(fit, tmp_path, batch, limit):
    stop = LambdaCallback(on_train_batch_end=lambda t, m, o, b, index: setattr(t, "should_stop", index + 1 == batch))
    fit(stop, ModelCheckpoint(tmp_path, "cut"), enable_checkpointing=True, **limit)
    assert_near(fit(checkpoint=tmp_path / "cut.ckpt", **limit)[0], fit()[0], 0)


@pytest.mark.parametrize("epochs", [None, 2])
def test_resuming_after_an_epoch_under_max_steps(fit, tmp_path, epochs):
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    expected, _ = fit(saving, enable_checkpointing=True, max_steps=6, max_epochs=epochs)
    assert_near(fit(checkpoint=tmp_path / "epoch=0.ckpt", max_steps=6, max_epochs=epochs)[0], expected, 0)
