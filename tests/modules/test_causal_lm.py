import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig

from lightning_lora import LoRACausalLM
from lightning_lora.callbacks import GradientCapture
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.models.lm_head import Head
from tests.helpers import reference, tiny
from tests.helpers.reference import assert_near


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_row_losses_equal_each_row_alone(bases, batch, architecture):
    module = tiny.built_module(bases[architecture])
    loss, targets = module.row_losses(batch)
    assert_near(loss, [reference.row_loss(module, batch, row).item() for row in range(5)], 1e-6)
    assert targets.tolist() == [len(record["response"]) + 1 for record in tiny.records(21)[:5]]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_batch_with_no_target_has_no_loss_and_no_gradient(bases, train_file, architecture):
    module = tiny.built_module(bases[architecture])
    loss, targets = module.row_losses(tiny.on_device(tiny.load_rows(train_file).batch([])))
    loss.sum().backward()
    assert (loss.tolist(), targets.tolist()) == ([0], [0])
    assert all(not parameter.grad.any() for parameter in module.parameters() if parameter.requires_grad)


def test_row_features(base, batch):
    module = tiny.built_module(base)
    features = module.row_features(batch)
    for row, (ids, labels, mask) in enumerate(
        zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True)
    ):
        output = module.model(input_ids=ids[None, : mask.sum()], output_hidden_states=True)
        predicting = torch.where(labels != -100)[0] - 1
        hidden, p = output.hidden_states[-1][0], output.logits[0, predicting].softmax(-1).sort(descending=True).values
        assert_near(features.hidden[row], hidden[predicting[0]])
        assert_near(features.pooled[row], hidden.mean(0))
        assert_near(features.entropy[row], -(p * p.log()).sum(1).mean())
        assert_near(features.confidence[row], p[:, 0].mean())
        assert_near(features.margin[row], (p[:, 0] - p[:, 1]).mean())


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_adapter_opens_in_plain_peft(bases, train_file, batch, tmp_path, architecture):
    module = tiny.module(bases[architecture])
    tiny.trainer(tmp_path).fit(module, PromptDataModule(train_file, tokenizer=tiny.tokenizer(tiny.CHATML)))
    folder, ids = tmp_path / "version_0" / "adapter", batch["input_ids"].cpu()
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(bases[architecture]), folder)
    assert_near(plain(ids).logits, module.eval()(ids), 1e-5)
    assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHATML
    assert json.loads((folder / "lightning_lora.json").read_text())["template"] == "chat"

    reloaded = LoRACausalLM(adapter=folder)
    reloaded.configure_model()
    assert torch.equal(reloaded.eval()(ids), module(ids))
    assert reloaded.tokenizer.chat_template == tiny.CHATML


def test_a_second_fit_keeps_the_first_adapter(base, train_file, tmp_path):
    module, trainer = tiny.module(base), tiny.trainer(tmp_path)
    trainer.fit(module, PromptDataModule(train_file))
    first = (tmp_path / "version_0/adapter/adapter_model.safetensors").read_bytes()
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, PromptDataModule(train_file))
    assert (tmp_path / "version_0/adapter_earlier_1/adapter_model.safetensors").read_bytes() == first
    assert (tmp_path / "version_0/adapter/adapter_model.safetensors").read_bytes() != first


@pytest.mark.parametrize(("precision", "dtype"), [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16)])
def test_the_base_follows_the_precision_and_the_adapter_stays_float32(train_file, tmp_path, precision, dtype):
    module = tiny.module(tiny.save_model(tmp_path / "half", dtype=torch.float16))
    trainer = tiny.trainer(tmp_path, precision=precision)
    trainer.fit(module, PromptDataModule(train_file))
    assert {(p.requires_grad, p.dtype) for p in module.parameters()} == {(False, dtype), (True, torch.float32)}
    assert trainer.callback_metrics["train/loss"].isfinite()


@pytest.fixture
def external_adapter(base, tmp_path):
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "external")
    return tmp_path / "external"


def test_an_adapter_from_plain_peft(base, external_adapter, batch, monkeypatch):
    monkeypatch.setenv("HOME", str(external_adapter.parent))
    module, ids = LoRACausalLM(adapter="~/external"), batch["input_ids"].cpu()
    module.configure_model()
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), external_adapter)
    assert_near(module.eval()(ids), plain(ids).logits, 1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: dict(list(weights.items())[1:]), "lacks .*layers.0.self_attn.q_proj.lora_A"),
        (lambda weights: {f"other.{name}": value for name, value in weights.items()}, "has no place for other"),
        (lambda weights: {name: value[:1] for name, value in weights.items()}, "another shape"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_by_key(external_adapter, change, message):
    path = external_adapter / "adapter_model.safetensors"
    save_file({name: value.clone() for name, value in change(load_file(path)).items()}, path)
    with pytest.raises(InputError, match=message):
        LoRACausalLM(adapter=str(external_adapter)).check_options()


def test_an_adapter_whose_start_changed_the_base(base, batch, tmp_path):
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa")
    plain = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    plain.save_pretrained(tmp_path)
    module, ids = LoRACausalLM(adapter=tmp_path), batch["input_ids"].cpu()
    module.check_options()
    module.configure_model()
    assert_near(module.eval()(ids), plain(ids).logits)


def test_rows_are_made_as_the_checkpoints_were_unless_an_option_says_otherwise(base, train_file, tmp_path):
    data = PromptDataModule(train_file, train_file, template="Q: {prompt} A:")
    (trainer := tiny.trainer(tmp_path)).fit(tiny.module(base), data)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")

    def loss(**options):
        data = PromptDataModule(validation=train_file, **options)
        return tiny.trainer(tmp_path).validate(tiny.module(base), data, path, verbose=False)[0]["val/loss"]

    assert loss() == pytest.approx(float(trainer.callback_metrics["val/loss"]))
    with pytest.warns(InputWarning, match="trained with"):
        assert loss(template="plain") != loss()


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_chat_templates_unlearnt_end_token_is_trained(train_file, tmp_path, is_tied):
    base, words = tiny.save_model(tmp_path / "base", tie_word_embeddings=is_tied), tiny.tokenizer(tiny.CHATML)
    words.save_pretrained(base)
    data, end = PromptDataModule(train_file, train_file), words.convert_tokens_to_ids("<|turn|>")
    trainer = tiny.trainer(tmp_path, callbacks=[GradientCapture(during_training=True)])
    trainer.fit(module := tiny.module(base), data)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    module.export(tmp_path / "merged", merge=True)
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in (base, tmp_path / "merged"))
    assert (before.lm_head.weight != after.lm_head.weight).any(1).nonzero().flatten().tolist() == [end]
    assert after.config.tie_word_embeddings == is_tied
    assert_near(tiny.trained_weights(LoRACausalLM.load_from_checkpoint(path)), tiny.trained_weights(module), 0)

    # A checkpoint that was made without that token goes on without it.
    saved = torch.load(path)
    del saved["lightning_lora"]["end_token"]
    saved["state_dict"] = {name: value for name, value in saved["state_dict"].items() if "lora_" in name}
    torch.save(saved, path)
    tiny.trainer(tmp_path).validate(module := tiny.module(base), data, path, verbose=False)
    assert_near(tiny.trained_weights(module), saved["state_dict"], 0)
    module.export(tmp_path / "adapter")
    with pytest.warns(InputWarning, match=r"<\|turn\|>.*made without training it"):
        tiny.trainer(tmp_path).fit(LoRACausalLM(adapter=tmp_path / "adapter"), data)


def test_options_may_not_contradict_an_adapter(external_adapter):
    with pytest.raises(InputError, match=r"model.lora.r is 4, but the adapter .* was made with 2"):
        LoRACausalLM(adapter=str(external_adapter), lora={"r": 4})
    with pytest.raises(InputError, match="target_modules is k_proj, but"):
        LoRACausalLM(adapter=str(external_adapter), lora={"target_modules": "k_proj"})
    for name, value in (
        ("trainable_token_indices", [7]),
        ("modules_to_save", ["lm_head"]),
        ("layers_to_transform", [0]),
    ):
        with pytest.raises(InputError, match=f"model.lora.{name} is"):
            LoRACausalLM(adapter=str(external_adapter), lora={name: value})


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"target_modules": ["q_proj", "w_proj"]}, "'w_proj', which matches nothing.*q_proj, k_proj"),
        ({"target_modules": ".*nothing"}, "does not fit the model.*q_proj, k_proj"),
        ({"target_modules": ["self_attn"]}, "does not fit the model"),
        ({"modules_to_save": ["score"]}, "modules_to_save has 'score'"),
        ({"target_modules": "*_proj"}, "does not fit the model"),
        ({"layers_to_transform": [0, 7]}, "layers_to_transform is 7"),
        ({"r": 0}, "model.lora.r is 0"),
        ({"alpha": 8}, "Did you mean 'lora_alpha'"),
    ],
)
def test_bad_lora_options(base, lora, message):
    with pytest.raises(InputError, match=message):
        LoRACausalLM(base, lora=lora).check_options()


@pytest.mark.parametrize("targets", ["k_proj, o_proj", ["k_proj", "o_proj"], r".*\.[ko]_proj"])
def test_ways_to_name_targets(base, targets):
    names = tiny.trained_weights(tiny.built_module(base, {"target_modules": targets}))
    assert {name.split(".")[-4] for name in names} == {"k_proj", "o_proj"}


def test_an_encoder_is_refused(tmp_path):
    BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not a causal language model"):
        LoRACausalLM(str(tmp_path)).check_options()


def test_a_base_with_missing_weights_is_refused(base, tmp_path):
    path = Path(shutil.copytree(base, tmp_path / "base")) / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items() if name != "lm_head.weight"}, path)
    with pytest.raises(InputError, match=r"lack lm_head\.weight"):
        LoRACausalLM(str(path.parent)).configure_model()


def test_a_base_that_was_cut_short_is_refused(base, tmp_path):
    path = Path(shutil.copytree(base, tmp_path / "base")) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="could not be loaded"):
        LoRACausalLM(str(path.parent)).configure_model()


def test_code_that_comes_with_a_model_is_not_run(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match="could not be loaded"):
        LoRACausalLM(str(tmp_path)).check_options()
    assert not (tmp_path / "ran").exists()


def test_after_an_unknown_change_to_the_logits_the_models_own_are_used(bases, monkeypatch, batch):
    expected = tiny.built_module(bases["granite"]).row_losses(batch).loss
    monkeypatch.setattr(Head, "from_config", lambda layer, config: Head(layer))
    with pytest.warns(InputWarning, match="changes its logits"):
        model = tiny.built_module(bases["granite"])
    torch.testing.assert_close(model.row_losses(batch).loss, expected)
