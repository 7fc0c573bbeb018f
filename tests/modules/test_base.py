import json
import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_lora import LoRACausalLM
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError
from lightning_lora.training.schedule import WarmupCosine
from tests.helpers import reference, tiny
from tests.helpers.reference import assert_near

DROPOUT = {"lora_dropout": 0.3}


@pytest.mark.parametrize(("batch_size", "accumulation"), [(8, 1), (4, 2), (1, 8)])
def test_equals_a_plain_loop_however_updates_are_split(base, train_file, tmp_path, batch_size, accumulation):
    options = {"learning_rate": 0.01, "weight_decay": 0.1, "warmup_fraction": 0.3}
    module = tiny.module(base, **options)
    module.configure_model()
    trainer = tiny.trainer(tmp_path, max_epochs=2, accumulate_grad_batches=accumulation, gradient_clip_val=3.0)
    trainer.fit(module, PromptDataModule(train_file, batch_size=batch_size))

    plain, data = tiny.built_module(base), PromptDataModule(train_file, batch_size=8, tokenizer=base)
    data.setup()
    parameters = [parameter for parameter in plain.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.1)
    shares = [1 / 2, 1] + [(1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    for share, ids in zip(shares, data.plan(0)[0] + data.plan(1)[0], strict=True):
        batch = tiny.on_device(data.rows("train").batch(ids))
        loss = sum(reference.row_loss(plain, batch, row) for row in range(len(ids))) / (batch["labels"] != -100).sum()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 3.0)
        optimizer.param_groups[0]["lr"] = 0.01 * share
        optimizer.step()
    assert_near(tiny.trained_weights(module), tiny.trained_weights(plain))
    assert float(trainer.callback_metrics["train/loss"]) == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_evaluation_gives_the_mean_over_all_targets(base, train_file, validation_file, tmp_path, batch_size):
    module, trainer = tiny.built_module(base, answer_metrics=False), tiny.trainer(tmp_path)
    expected = {}
    for name, file in (("val/loss", validation_file), ("test/loss", train_file)):
        rows = tiny.load_rows(file)
        loss, targets = module.row_losses(tiny.on_device(rows.batch(rows.ids)))
        expected[name] = (loss.sum() / targets.sum()).item()
    data = PromptDataModule(validation=validation_file, test=train_file, batch_size=batch_size)
    trainer.validate(module, data, verbose=False)
    trainer.test(module, data, verbose=False)
    assert json.loads((tmp_path / "version_0/metrics.json").read_text()) == pytest.approx(expected, rel=1e-5)


def test_training_runs_in_train_mode(bases, train_file, validation_file, tmp_path):
    modes = set()
    watch = LambdaCallback(
        on_train_batch_start=lambda _, module, *rest: modes.update(m.training for m in module.modules())
    )
    trainer = tiny.trainer(tmp_path, max_epochs=2, callbacks=[watch], num_sanity_val_steps=1)
    trainer.fit(tiny.module(bases["gpt2"]), PromptDataModule(train_file, validation_file))
    assert modes == {True}


@pytest.fixture(scope="module")
def unbroken(base, train_file, validation_file, tmp_path_factory):
    """Two epochs of three updates, with dropout and a checkpoint after every update and every epoch."""
    folder = tmp_path_factory.mktemp("unbroken")
    saving = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    ]
    module = tiny.module(base, DROPOUT)
    trainer = tiny.trainer(folder, max_epochs=2, callbacks=saving, enable_checkpointing=True, accumulate_grad_batches=2)
    trainer.fit(module, PromptDataModule(train_file, validation_file, batch_size=4))
    return folder, tiny.trained_weights(module)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("checkpoint", ["step=1", "step=2", "step=3", "epoch=0", "step=4", "step=5"])
def test_resuming_ends_on_the_same_weights(base, train_file, validation_file, unbroken, tmp_path, checkpoint):
    folder, expected = unbroken
    module = tiny.module(base, DROPOUT)
    torch.manual_seed(1)
    data = PromptDataModule(train_file, validation_file, batch_size=4, seed=1)
    trainer = tiny.trainer(tmp_path, max_epochs=2, accumulate_grad_batches=2)
    trainer.fit(module, data, ckpt_path=folder / f"{checkpoint}.ckpt", weights_only=True)
    assert trainer.global_step == 6
    assert_near(tiny.trained_weights(module), expected, 0)


def test_resuming_mid_epoch_on_other_batches_is_refused(base, train_file, unbroken, tmp_path):
    with pytest.raises(InputError, match="middle of an epoch"):
        tiny.trainer(tmp_path).fit(
            tiny.module(base), PromptDataModule(train_file), ckpt_path=unbroken[0] / "step=1.ckpt"
        )


def test_checkpoints_hold_the_adapter_alone(unbroken):
    folder, expected = unbroken
    assert torch.load(folder / "step=6.ckpt", weights_only=True)["state_dict"].keys() == expected.keys()
    module = LoRACausalLM.load_from_checkpoint(folder / "step=6.ckpt", weights_only=True)
    assert_near(tiny.trained_weights(module), expected, 0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda saved: saved.update(state_dict={k.replace("_B", "_C"): v for k, v in saved["state_dict"].items()}),
            "lora_B",
        ),
        (lambda saved: saved["hyper_parameters"]["lora"].update(r=5), "differ in"),
        (lambda saved: saved["lightning_lora"].update(version=99), "format version 99"),
        (lambda saved: saved.pop("lightning_lora"), "not a checkpoint of lightning_lora"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(unbroken, tmp_path, damage, message):
    saved = torch.load(unbroken[0] / "step=6.ckpt", weights_only=True)
    damage(saved)
    torch.save(saved, tmp_path / "damaged.ckpt")
    with pytest.raises(InputError, match=message):
        LoRACausalLM.load_from_checkpoint(tmp_path / "damaged.ckpt")


def test_a_restart_begins_the_schedule_and_the_moments_anew(base, train_file, tmp_path):
    seen = []

    def restart(trainer, module):
        module.restart_optimization(steps=3)

    def watch(trainer, module, optimizer):
        seen.append((optimizer.param_groups[0]["lr"], len(optimizer.state) > 0))

    callback = LambdaCallback(on_train_epoch_start=restart, on_before_optimizer_step=watch)
    module = tiny.module(base, learning_rate=1.0, warmup_fraction=0)
    tiny.trainer(tmp_path, max_epochs=2, callbacks=[callback]).fit(module, PromptDataModule(train_file))
    assert seen == 2 * [(1, False), (pytest.approx(0.75), True), (pytest.approx(0.25), True)]


@pytest.mark.parametrize("steps", [1, 2, 10, 1000])
@pytest.mark.parametrize("warmup", [0, 0.05, 1])
def test_the_schedule_rises_to_the_peak_and_wastes_no_step(steps, warmup):
    shares = [WarmupCosine(steps, warmup)(step) for step in range(steps)]
    peak = shares.index(1)
    assert shares[:peak] == sorted(shares[:peak])
    assert shares[peak:] == sorted(shares[peak:], reverse=True)
    assert min(shares) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_epochs": -1}, "needs an end"),
        ({"limit_train_batches": 0}, "nothing to train"),
        ({"precision": "16-true"}, "Use 16-mixed"),
        ({"overfit_batches": 2}, "overfit_batches is not supported"),
    ],
)
def test_trainer_options_that_cannot_work(base, train_file, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        tiny.trainer(tmp_path, **options).fit(tiny.module(base), PromptDataModule(train_file))


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_finished_run_goes_on_with_new_settings_and_batches(base, train_file, unbroken, tmp_path):
    rates = []
    watch = LambdaCallback(
        on_before_optimizer_step=lambda _, __, optimizer: rates.append(optimizer.param_groups[0]["lr"])
    )
    module, trainer = (
        tiny.module(base, learning_rate=0.5, warmup_fraction=0),
        tiny.trainer(tmp_path, max_epochs=3, callbacks=[watch]),
    )
    trainer.fit(module, PromptDataModule(train_file), ckpt_path=unbroken[0] / "epoch=1.ckpt")
    assert rates == pytest.approx([0.5 * (1 + math.cos(math.pi * step / 9)) / 2 for step in (6, 7, 8)])


def test_resuming_in_the_middle_of_an_update_repeats_its_first_batches(base, train_file, tmp_path):
    def save(trainer, module, outputs, batch, index):
        if index == 2:
            trainer.save_checkpoint(tmp_path / "odd.ckpt")

    def fit(callbacks, checkpoint):
        trainer = tiny.trainer(tmp_path, accumulate_grad_batches=2, callbacks=callbacks)
        trainer.fit(module := tiny.module(base), PromptDataModule(train_file, batch_size=4), ckpt_path=checkpoint)
        return tiny.trained_weights(module)

    expected = fit([LambdaCallback(on_train_batch_end=save)], None)
    assert_near(fit([], tmp_path / "odd.ckpt"), expected, 0)
