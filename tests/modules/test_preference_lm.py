"""Preference tuning, against two separate sequences and the papers' formulas."""

import json
import math

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from lightning_lora import LoRACausalLM, LoRAPreferenceLM
from lightning_lora.callbacks import DifferentialPrivacy, FederatedRounds
from lightning_lora.datamodules import PreferenceDataModule, PromptDataModule
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.gradients.capture import batch_gradients, choose_capture_plan
from lightning_lora.preference.sequences import SeparateReplies, SharedPrompt
from tests.helpers import processes, reference, tiny

TRAIN = tiny.pairs(11)
VALIDATION = tiny.pairs(5, seed=1)
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = SIZES | {"num_key_value_heads": 1}
ARCHITECTURES = {
    "llama": ("llama", {}, SharedPrompt),
    "learnt positions": ("gpt2", {}, SharedPrompt),
    "soft-capped logits": ("gemma2", {}, SharedPrompt),
    "a wide window": ("mistral", GROUPED | {"sliding_window": 64}, SharedPrompt),
    "a narrow window": ("mistral", GROUPED | {"sliding_window": 14}, SeparateReplies),
    "ALiBi": ("bloom", {"hidden_size": 16, "n_layer": 2, "n_head": 2}, SeparateReplies),
    "state spaces": ("mamba", {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}, SeparateReplies),
}
LOSSES = [
    {},
    {"beta": 0.5, "label_smoothing": 0.1, "sft_weight": 0.3},
    {"loss": "ipo"},
    {"loss": "simpo", "gamma": 0.5},
]


def data(train=TRAIN, **options):
    return PreferenceDataModule(train, VALIDATION, **{"batch_size": 4} | options)


def new_module(base, **options):
    seed_everything(0, verbose=False)
    return LoRAPreferenceLM(base, **{"learning_rate": 0.02} | options)


def moved_module(base, targets=None, **options):
    """Return a module whose weights have moved since it started, its rows, and their log-probabilities at the start."""
    module = tiny.module(base, {"target_modules": targets} if targets else None, LoRAPreferenceLM, **options)
    pairs = data(TRAIN[:4])
    pairs.load_for(module)
    module.configure_model()
    module.to(tiny.DEVICE).eval().mark_training_start()
    rows = pairs.rows("train")
    with torch.no_grad():
        start, _ = reference.reply_log_probs(module.model, rows)
        for parameter in trainable_parameters(module).values():
            parameter += 0.05 * torch.randn_like(parameter)
    return module, rows, start


def expected_metrics(model, start_model, rows):
    with torch.no_grad():
        policy, lengths = reference.reply_log_probs(model.eval(), rows)
        start, _ = reference.reply_log_probs(start_model.to(model.device), rows)
    margins = (policy - start) @ policy.new_tensor([1, -1])
    metrics = {
        "loss": reference.pair_losses(policy, start, lengths),
        "accuracy": (margins > 0).float(),
        "margin": margins,
        "chosen_log_prob": policy[:, 0],
        "rejected_log_prob": policy[:, 1],
    }
    return pytest.approx({f"val/{name}": float(values.mean()) for name, values in metrics.items()}, abs=2e-4)


def plain_model(base, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(base)
    return model if adapter is None else PeftModel.from_pretrained(model, adapter)


def validate(module, folder):
    return tiny.trainer(folder).validate(module, data(), verbose=False)[0]


class StepLosses(Callback):
    def __init__(self):
        self.losses = []

    def on_train_start(self, trainer, pl_module):
        pl_module.register_micro_batch_hook(lambda _, losses: self.losses.append(losses.loss.detach().cpu()))


@pytest.fixture(scope="module")
def tuned_adapter(base, tmp_path_factory):
    """The folder of an adapter that changes the model, and that has dropout."""
    folder = tmp_path_factory.mktemp("tuned") / "adapter"
    tiny.built_module(base, {"lora_dropout": 0.5}).export(folder)
    return str(folder)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_pairs_loss_and_gradient_equal_those_of_two_sequences(tmp_path, name):
    architecture, settings, way = ARCHITECTURES[name]
    base = tiny.save_model(tmp_path, architecture, **settings)
    module, rows, start = moved_module(base, ["in_proj"] if architecture == "mamba" else None)
    batch = tiny.on_device(rows.batch(rows.ids))
    assert type(module._sequences(batch)) is way
    parameters = trainable_parameters(module)
    policy, lengths = reference.reply_log_probs(module.model, rows)
    plan = choose_capture_plan(module, parameters, lambda: module.row_losses(batch), len(rows))
    assert plan.obstacle is None

    for options in LOSSES:
        module.loss = type(module.loss)().with_options(**{"loss": None} | options)
        expected = reference.pair_losses(policy, start, lengths, **options)
        found = batch_gradients(plan, lambda: module.row_losses(batch))
        assert_close(found.losses, expected, atol=1e-4, rtol=1e-4)
        assert found.targets.tolist() == [1] * 4
        by_row = [torch.autograd.grad(loss, list(parameters.values()), retain_graph=True) for loss in expected]
        gradients = {name: torch.stack([row[index] for row in by_row]) for index, name in enumerate(parameters)}
        reference.assert_near(found.blocks, gradients, 1e-3)


def test_a_model_that_ignores_the_mask_gets_two_sequences(base, monkeypatch):
    logits = LoRAPreferenceLM._logits
    monkeypatch.setattr(
        LoRAPreferenceLM, "_logits", lambda self, **inputs: logits(self, **inputs | {"attention_mask": None})
    )
    module, rows, _ = moved_module(base)
    assert type(module._sequences(rows.batch([0]))) is SeparateReplies


def test_both_ways_give_the_same_features_and_count_the_same_tokens(base):
    module, rows, _ = moved_module(base)
    batch = tiny.on_device(rows.batch(rows.ids))
    shared = module.row_features(batch), module.reply_embeddings(batch)
    (shared_mask,) = module.token_masks(batch)
    module._shared_prompt_limit = 0
    assert_close((module.row_features(batch), module.reply_embeddings(batch)), shared, atol=1e-4, rtol=1e-4)
    # The second sequence repeats all of the prompt but its last token, which the shared one has twice too.
    assert_close(
        sum(mask.sum(1) for mask in module.token_masks(batch)), shared_mask.sum(1) + batch["prompt_lengths"] - 1
    )


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("start", ["new adapter", "saved adapter", "all weights"])
def test_the_first_loss_is_log_2_for_every_pair(tuned_adapter, tmp_path, precision, start):
    options = {"saved adapter": {"adapter": tuned_adapter}, "all weights": {"train_all_weights": True}}.get(start, {})
    base = None if start == "saved adapter" else tiny.save_model(tmp_path / "base", "gpt2")  # GPT-2 has dropout.
    steps = StepLosses()
    trainer = tiny.trainer(tmp_path, precision=precision, callbacks=[steps], num_sanity_val_steps=2)
    trainer.fit(new_module(base, activation_checkpointing=True, **options), data())
    assert_close(steps.losses[0], torch.full_like(steps.losses[0], math.log(2)), atol=1e-6, rtol=0)
    assert (steps.losses[-1] - math.log(2)).abs().max() > 1e-3


@pytest.mark.parametrize("all_weights", [False, True])
def test_the_reference_is_computed_once_and_with_no_second_model(base, tmp_path, monkeypatch, all_weights):
    rows_without_gradients = []
    log_probs = LoRAPreferenceLM._log_probs

    def counting(self, batch):
        assert self.model is model
        if not torch.is_grad_enabled():
            rows_without_gradients.extend(batch["rows"].tolist())
        return log_probs(self, batch)

    module = new_module(base, train_all_weights=all_weights)
    module.configure_model()
    model = module.model
    monkeypatch.setattr(LoRAPreferenceLM, "_log_probs", counting)
    tiny.trainer(tmp_path, max_epochs=3).fit(module, PreferenceDataModule(TRAIN, batch_size=4))
    assert sorted(rows_without_gradients) == list(range(11))


@pytest.mark.parametrize("start", ["base", "adapter", "all weights"])
def test_saved_weights_keep_their_reference(base, tuned_adapter, tmp_path, start):
    adapter = tuned_adapter if start == "adapter" else None
    module = new_module(base, adapter=adapter, train_all_weights=start == "all weights")
    trainer = tiny.trainer(tmp_path)
    trainer.fit(module, data())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    rows = trainer.datamodule.rows("validation")
    expected = expected_metrics(module.model, plain_model(base, adapter), rows)
    assert {name: float(value) for name, value in trainer.callback_metrics.items() if "val/" in name} == expected
    assert trainer.callback_metrics["val/margin"] > 0

    def reopened():
        if start == "all weights":
            return LoRAPreferenceLM(str(tmp_path / "version_0/model"))
        return LoRAPreferenceLM(adapter=str(tmp_path / "version_0/adapter"))

    assert validate(reopened(), tmp_path) == expected
    assert validate(LoRAPreferenceLM.load_from_checkpoint(tmp_path / "last.ckpt"), tmp_path) == expected
    assert (tmp_path / "version_0/adapter/reference.safetensors").exists() == (start == "adapter")

    module.export(tmp_path / "merged", merge=True)
    if start == "adapter":
        with pytest.raises(InputError, match="Give the adapter that it was merged from"):
            validate(LoRAPreferenceLM(str(tmp_path / "merged")), tmp_path)
    else:
        assert validate(LoRAPreferenceLM(str(tmp_path / "merged")), tmp_path) == expected

    steps = StepLosses()  # A further training starts from these weights, which are then its reference.
    tiny.trainer(tmp_path / "next", callbacks=[steps]).fit(reopened(), data())
    assert steps.losses[0].tolist() == pytest.approx([math.log(2)] * len(steps.losses[0]), abs=1e-6)


def test_an_adapter_brings_its_loss(base, tmp_path):
    tiny.trainer(tmp_path).fit(new_module(base, loss="simpo", gamma=0.3), data())
    adapter = str(tmp_path / "version_0/adapter")
    assert LoRAPreferenceLM(adapter=adapter).loss.options() == {
        "loss": "simpo",
        "beta": 2,
        "gamma": 0.3,
        "sft_weight": 0,
    }
    assert LoRAPreferenceLM(adapter=adapter, loss="dpo").loss.beta == 0.1
    prompts = ["k?", "lmn?"]
    answers = LoRAPreferenceLM(adapter=adapter).generate(prompts, max_new_tokens=4)
    assert answers == LoRACausalLM(adapter=adapter).generate(prompts, max_new_tokens=4)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_resuming_is_exact(tuned_adapter, tmp_path, precision):
    def fit(folder, ckpt_path=None):
        saver = ModelCheckpoint(tmp_path / folder, "{step}", every_n_train_steps=2, save_top_k=-1)
        module = new_module(None, adapter=tuned_adapter)
        trainer = tiny.trainer(
            tmp_path, max_epochs=2, precision=precision, enable_checkpointing=True, callbacks=[saver]
        )
        trainer.fit(module, data(), ckpt_path=ckpt_path)
        return tiny.trained_weights(module)

    assert_close(fit("whole"), fit("resumed", tmp_path / "whole/step=2.ckpt"), atol=0, rtol=0)


def fit_and_save(adapter, folder, devices=1, strategy="ddp", accumulation=1, max_length=32):
    trainer = tiny.trainer(
        folder, max_epochs=2, accumulate_grad_batches=accumulation, **processes.cpu_options(devices, strategy)
    )
    trainer.fit(
        new_module(None, adapter=adapter),
        data(TRAIN[:9], batch_size=4 // devices // accumulation, max_length=max_length),
    )
    if trainer.is_global_zero:
        (folder / "found.json").write_text(
            json.dumps({name: float(value) for name, value in trainer.callback_metrics.items()})
        )


def fit_on_each_strategy(adapter, folder):
    fit_and_save(adapter, folder / "ddp", 2, "ddp")
    fit_and_save(adapter, folder / "fsdp2", 2, "fsdp2")
    fit_and_save(adapter, folder / "fsdp2 with two sequences", 2, "fsdp2", max_length=128)


def test_training_does_not_depend_on_accumulation_ranks_or_sharding(tuned_adapter, tmp_path):
    fit_and_save(tuned_adapter, tmp_path / "one")
    fit_and_save(tuned_adapter, tmp_path / "accumulated", accumulation=2)
    processes.on_two_ranks(fit_on_each_strategy, tuned_adapter, tmp_path)

    def results(name):
        folder = tmp_path / name
        return load_file(folder / "version_0/adapter/adapter_model.safetensors"), json.loads(
            (folder / "found.json").read_text()
        )

    assert "train/accuracy" in results("one")[1]
    for name in ("accumulated", "ddp", "fsdp2", "fsdp2 with two sequences"):
        assert_close(results(name), results("one"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("starts_tuned", [False, True])
def test_rounds_that_correct_the_base_keep_the_reference(base, tuned_adapter, tmp_path, starts_tuned):
    adapter = tuned_adapter if starts_tuned else None
    module = new_module(base, adapter=adapter)
    rounds = FederatedRounds("fedex", num_clients=2, rounds=2)
    trainer = tiny.trainer(tmp_path, max_epochs=None, callbacks=[rounds])
    trainer.fit(module, data())
    assert module.model.active_peft_config.r > (3 if starts_tuned else 8)
    expected = expected_metrics(module.model, plain_model(base, adapter), trainer.datamodule.rows("validation"))
    assert {name: float(value) for name, value in trainer.callback_metrics.items() if "val/" in name} == expected
    assert validate(LoRAPreferenceLM(adapter=str(tmp_path / "version_0/adapter")), tmp_path) == expected


def test_a_private_checkpoint_has_no_digests_of_the_pairs(base, tmp_path):
    for name, callbacks in {"plain": [], "private": [DifferentialPrivacy(epsilon=8)]}.items():
        trainer = tiny.trainer(tmp_path / name, callbacks=callbacks)
        trainer.fit(new_module(base), PreferenceDataModule(TRAIN, batch_size=4))
        trainer.save_checkpoint(tmp_path / name / "last.ckpt")
        saved = torch.load(tmp_path / name / "last.ckpt", weights_only=True)["preference_reference"]["log_probs"]
        assert len(saved["keys"]) == (11 if name == "plain" else 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "kto"}, "model.loss is 'kto'"),
        ({"beta": 0}, "model.beta is 0"),
        ({"gamma": 1}, "model.gamma is set, and only simpo has it"),
        ({"loss": "ipo", "label_smoothing": 0.1}, "only dpo has it"),
        ({"label_smoothing": 0.5}, "from 0 to below 0.5"),
        ({"sft_weight": -1}, "model.sft_weight is -1"),
    ],
)
def test_bad_options_are_refused(base, options, message):
    with pytest.raises(InputError, match=message):
        LoRAPreferenceLM(base, **options)


def test_modules_refuse_each_others_data_and_checkpoints(base, tmp_path):
    with pytest.raises(InputError, match="goes with --config preference"):
        data().load_for(LoRACausalLM(base))
    with pytest.raises(InputError, match="takes PreferenceDataModule"):
        PromptDataModule(tiny.records(3)).load_for(LoRAPreferenceLM(base))
    trainer = tiny.trainer(tmp_path)
    trainer.fit(LoRACausalLM(base), PromptDataModule(tiny.records(3)))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(InputError, match="not from preference tuning"):
        tiny.trainer(tmp_path).fit(new_module(base), data(), ckpt_path=tmp_path / "last.ckpt")
