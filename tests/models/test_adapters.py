"""Adapters of peft's other methods, and merged models, that were trained elsewhere."""

import peft
import pytest
import torch

from lightning_lora import LoRACausalLM
from lightning_lora.cli import main
from lightning_lora.errors import InputError
from lightning_lora.models.adapters import adapter_kind, read_adapter_config
from lightning_lora.models.loading import saved_kind
from tests.helpers import reference, tiny
from tests.helpers.outputs import read_store

PROMPT = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}


def save_adapter(folder, model, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("config", "scored"),
    [
        (peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "ia3_l"),
        (peft.PromptEncoderConfig(encoder_hidden_size=8, **PROMPT), "prompt_encoder.default.embedding"),
        (peft.PrefixTuningConfig(**PROMPT), "prompt_encoder"),
    ],
    ids=["no task_type", "p-tuning", "prefix"],
)
def test_the_influence_command_takes_them(base, train_file, validation_file, batch, tmp_path, config, scored):
    plain = tiny.KINDS["causal"].auto_class
    trained = save_adapter(tmp_path / "adapter", plain.from_pretrained(base), config).to(tiny.DEVICE)
    data = ["--data.train", train_file, "--data.validation", validation_file, "--model.max_new_tokens", "1"]
    run = ["--trainer.default_root_dir", str(tmp_path), "--trainer.logger", "false", "--trainer.devices", "1"]
    main(["influence", "--model.adapter", str(tmp_path / "adapter"), *data, *run, "--influence.estimator", "dot"])
    found = read_store(tmp_path / "version_0/gradients")

    def loss(model, row):
        length = batch["attention_mask"][row].sum()
        inputs = {name: batch[name][row : row + 1, :length] for name in ("input_ids", "attention_mask", "labels")}
        return model(**inputs).loss * (inputs["labels"] != -100).sum()

    reference.assert_near(found["losses"][:5], [loss(trained, row).item() for row in range(5)])
    loaded = peft.PeftModel.from_pretrained(plain.from_pretrained(base), tmp_path / "adapter").to(tiny.DEVICE)
    parameters = {f"blocks/model.{name}": p.requires_grad_() for name, p in loaded.named_parameters() if scored in name}
    assert parameters.keys() == {name for name in found if name.startswith("blocks/")}
    expected = torch.autograd.grad(loss(loaded, 1), list(parameters.values()))
    reference.assert_near({name: found[name][1] for name in parameters}, dict(zip(parameters, expected, strict=True)))


_SHADOW = []
if hasattr(peft, "ShadowConfig"):
    _SHADOW = [(peft.ShadowConfig(target_modules=["v_proj"], task_type="CAUSAL_LM"), "SHADOW adapter, which cannot be")]


def test_trained_tokens_in_a_head_with_a_bias_are_refused_under_an_older_peft(tmp_path, monkeypatch):
    monkeypatch.setattr(peft, "__version__", "0.21.0")
    base = tiny.save_model(tmp_path, "phi", tie_word_embeddings=True, **tiny.ARCHITECTURES["llama"])
    with pytest.raises(InputError, match=r"peft>=0\.22"):
        tiny.built_module(base, {"trainable_token_indices": [5]})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PolyConfig(target_modules=["v_proj"]), "a POLY adapter, which needs a task id"),
        (peft.LoraConfig(task_type="FEATURE_EXTRACTION"), "task_type is FEATURE_EXTRACTION"),
        *_SHADOW,
    ],
)
def test_the_rest_are_refused_by_name(base, tmp_path, config, message):
    save_adapter(tmp_path, tiny.KINDS["causal"].auto_class.from_pretrained(base), config)
    with pytest.raises(InputError, match=message):
        LoRACausalLM(adapter=tmp_path).configure_model()


def test_a_prompt_cannot_be_merged(base, tmp_path):
    model = tiny.KINDS["causal"].auto_class.from_pretrained(base)
    save_adapter(tmp_path / "adapter", model, peft.PromptTuningConfig(**PROMPT))
    with pytest.raises(InputError, match="PROMPT_TUNING adapter, which peft cannot merge"):
        LoRACausalLM(adapter=tmp_path / "adapter").export(tmp_path / "merged", merge=True)


def test_the_kind_is_known_without_our_notes_or_a_task_type(kind, tmp_path):
    model = kind.auto_class.from_pretrained(kind.base)
    model.save_pretrained(tmp_path / "whole")
    assert saved_kind(str(tmp_path / "whole")) == kind.module.kind
    save_adapter(tmp_path / "adapter", model, peft.LoraConfig())
    assert (adapter_kind(read_adapter_config(str(tmp_path / "adapter"), {})) or "causal") == kind.module.kind
