import json

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from lightning_lora import LoRACausalLM
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError
from tests.helpers import tiny
from tests.helpers.reference import assert_near

IDS = torch.tensor([[5, 6, 7, 8, 9]])


def logits(model, ids=IDS):
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model.cpu().eval()(input_ids=ids, **more).logits


def assert_exports_agree(module, loader, base, folder, ids=IDS):
    expected = logits(module.model, ids)
    module.export(folder / "merged", merge=True)
    module.export(folder / "adapter")
    assert torch.equal(logits(module.model, ids), expected)
    torch.manual_seed(1)
    assert_near(logits(loader.from_pretrained(folder / "merged"), ids), expected, 1e-5)
    plain = loader.from_pretrained(base, **({"num_labels": 3} if module.kind == "classifier" else {}))
    if (size := len(AutoTokenizer.from_pretrained(folder / "adapter"))) > plain.config.vocab_size:
        plain.resize_token_embeddings(size)
    assert_near(logits(PeftModel.from_pretrained(plain, folder / "adapter"), ids), expected, 1e-6)
    ours = type(module)(adapter=folder / "adapter")
    ours.configure_model()
    assert_near(logits(ours.model, ids), expected, 1e-6)


@pytest.mark.parametrize("lora", [{"target_modules": "all-linear"}, {"use_rslora": True}, {"use_dora": True}], ids=str)
def test_exports_give_the_same_logits(kind, train_file, tmp_path, lora):
    module = tiny.module(kind.base, lora, kind.module, learning_rate=0.01)
    tiny.trainer(tmp_path).fit(module, kind.data(train_file))
    assert_exports_agree(module, kind.auto_class, kind.base, tmp_path)
    (merged := kind.module(tmp_path / "merged")).check_options()
    assert merged.data_settings == module.data_settings


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize(
    ("lora", "stays_tied"),
    [
        ({}, True),
        ({"trainable_token_indices": [7]}, True),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
    ],
    ids=str,
)
def test_a_tied_head_is_untied_where_training_parted_it(train_file, tmp_path, lora, stays_tied):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True)
    module = tiny.module(base, lora, learning_rate=0.01)
    tiny.trainer(tmp_path).fit(module, PromptDataModule(train_file))
    assert_exports_agree(module, AutoModelForCausalLM, base, tmp_path)
    assert json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"] == stays_tied


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_added_tokens_are_trained_and_survive_export_and_checkpoints(kind, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(kind.base)
    tokenizer.add_tokens(["brandnew"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    rows = [{name: text + " brandnew" for name, text in row.items()} for row in tiny.records(9)]
    data = kind.data(tiny.write_jsonl(tmp_path / "rows.jsonl", rows), tokenizer=str(tmp_path / "tokenizer"))
    module, _ = tiny.module_and_batch(data, kind.base, cls=kind.module, learning_rate=0.01)
    before = {name: value for name, value in tiny.trained_weights(module).items() if "trainable_tokens" in name}
    saving = ModelCheckpoint(tmp_path, "last")
    tiny.trainer(tmp_path, callbacks=[saving], enable_checkpointing=True).fit(module.train(), data)
    assert before
    assert all(not torch.equal(tiny.trained_weights(module)[name], value) for name, value in before.items())

    ids = torch.tensor([[5, len(tokenizer) - 1, 7]])
    assert_exports_agree(module, kind.auto_class, kind.base, tmp_path, ids)
    assert_near(logits(kind.module.load_from_checkpoint(tmp_path / "last.ckpt").model, ids), logits(module.model, ids))


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize("head", ["tied", "untied", "t5", "flan"])
@pytest.mark.parametrize(
    ("adapted", "whole", "use_dora"),
    [
        *[(adapted, whole, False) for adapted in ("", "head", "input") for whole in ("", "head", "input")],
        ("head", "", True),
        ("head", "input", True),
    ],
)
def test_an_added_token_goes_with_any_adapter_on_the_embeddings_or_the_head(tmp_path, head, adapted, whole, use_dora):
    kind = tiny.KINDS["causal" if "tied" in head else "seq2seq"]
    base = tiny.save_model(tmp_path / "base", kind.base, tie_word_embeddings=head != "untied")
    plain, tokenizer = kind.auto_class.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    if head == "flan":  # It is configured as tied, and has a head of its own.
        plain.lm_head.weight = torch.nn.Parameter(torch.randn_like(plain.lm_head.weight))
        (tmp_path / "base/model.safetensors").unlink()  # `plain` is mapped from this file, so it must not be rewritten.
        plain.save_pretrained(base)
    tokenizer.add_tokens(["brandnew"])
    query, embeddings = ("q_proj", "embed_tokens") if "tied" in head else ("q", "shared")
    names = {"head": ["lm_head"], "input": [embeddings], "": []}
    lora = {"target_modules": [query, *names[adapted]], "modules_to_save": names[whole], "init_lora_weights": True}
    lora["use_dora"] = use_dora
    data = PromptDataModule([{"prompt": "a brandnew", "response": "brandnew b"}] * 5, tokenizer=tokenizer)
    module, batch = tiny.module_and_batch(data, base, lora, cls=kind.module)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.row_losses(batch).loss.sum().backward()
    assert all(parameter.grad is not None for parameter in trained)
    assert_near(logits(module.model)[..., :-1], logits(plain), 1e-5)

    torch.optim.Adam(trained, 0.05).step()
    assert_exports_agree(module, kind.auto_class, base, tmp_path, torch.tensor([[5, len(tokenizer) - 1, 7]]))
    kind.module(adapter=tmp_path / "adapter", lora=lora)  # As with the run's config.yaml.


def test_the_saved_files_say_which_type_gives_the_trained_logits(kind, train_file, tmp_path):
    base = tmp_path / "base"
    kind.auto_class.from_pretrained(kind.base, dtype=torch.bfloat16).save_pretrained(base)
    AutoTokenizer.from_pretrained(kind.base).save_pretrained(base)
    module, _ = tiny.module_and_batch(kind.data(train_file), base, cls=kind.module)
    module.export(tmp_path / "adapter")
    module.export(tmp_path / "merged", merge=True)
    for folder in ("adapter", "merged"):
        assert json.loads((tmp_path / folder / "lightning_lora.json").read_text())["dtype"] == "float32"
    code, names = (tmp_path / "adapter/README.md").read_text().split("```")[1].removeprefix("python"), {}
    exec(code.replace("path/to/this/folder", str(tmp_path / "adapter")), names)
    for plain in (names["model"], kind.auto_class.from_pretrained(tmp_path / "merged")):
        assert_near(logits(plain), logits(module.model), 1e-5)


def test_another_models_tokenizer_is_refused(train_file, tmp_path):
    base, other = tmp_path / "base", tiny.tokenizer()
    LlamaConfig(vocab_size=100).save_pretrained(base)
    with pytest.raises(InputError, match="the model has 100 embeddings"):
        tiny.trainer(tmp_path).fit(LoRACausalLM(base), PromptDataModule(train_file, tokenizer=other))


def test_an_export_overwrites_nothing(base, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="in use"):
            LoRACausalLM(base).export(target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_added_token_is_trained_where_the_model_has_a_spare_embedding(base, train_file, tmp_path):
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    plain.resize_token_embeddings(272)
    for part in (plain, tokenizer):
        part.save_pretrained(tmp_path / "base")
    LoRACausalLM(tmp_path / "base").export(tmp_path / "without")
    tokenizer.add_tokens(["brandnew"])
    module, _ = tiny.module_and_batch(data := PromptDataModule(train_file, tokenizer=tokenizer), tmp_path / "base")
    assert list(module.model.peft_config["default"].trainable_token_indices.values()) == [[261], [261]]
    assert logits(module.model).shape[-1] == 272
    with pytest.raises(InputError, match="added tokens that the adapter was made without"):
        data.load_for(LoRACausalLM(adapter=tmp_path / "without"))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers` to `True`")
def test_an_adapter_from_plain_peft_passes_on_its_grown_embeddings(base, tmp_path):
    plain, tokenizer, ids = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer(), torch.tensor([[5, 261]])
    tokenizer.add_tokens(["brandnew"])
    plain.resize_token_embeddings(262, mean_resizing=False)
    plain = get_peft_model(plain, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    for part in (plain, tokenizer):
        part.save_pretrained(tmp_path / "external")
    LoRACausalLM(adapter=tmp_path / "external").export(tmp_path / "ours")
    (module := LoRACausalLM(adapter=tmp_path / "ours")).configure_model()
    assert_near(logits(module.model, ids), logits(plain, ids))


def test_a_merged_model_stops_at_the_templates_end_token(base, train_file, tmp_path):
    tokenizer = tiny.tokenizer(tiny.CHATML)
    tiny.module_and_batch(PromptDataModule(train_file, tokenizer=tokenizer), base)[0].export(tmp_path, merge=True)
    ends = AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(ends) == ["<|turn|>", "</s>"]


def test_tokens_may_be_added_to_the_modules_own_tokenizer(base, tmp_path):
    (module := LoRACausalLM(base)).tokenizer.add_tokens(["brandnew"])
    tiny.trainer(tmp_path).fit(module, PromptDataModule([{"text": "a brandnew"}]))
    assert logits(module.model).shape[-1] == 262


def test_an_export_keeps_the_type_and_the_best_of_the_run_that_trained_it(base, train_file, tmp_path):
    saving = ModelCheckpoint(tmp_path, "best", monitor="train/loss")
    trainer = tiny.trainer(tmp_path, precision="bf16-mixed", callbacks=[saving], enable_checkpointing=True)
    trainer.fit(tiny.module(base), PromptDataModule(train_file))
    LoRACausalLM(adapter=tmp_path / "version_0/adapter").export(tmp_path / "copy")
    LoRACausalLM.load_from_checkpoint(tmp_path / "best.ckpt").export(tmp_path / "of_checkpoint")
    tiny.trainer(tmp_path).fit(LoRACausalLM(adapter=tmp_path / "copy"), PromptDataModule(train_file))
    folders = ("version_0/adapter", "copy", "of_checkpoint", "version_1/adapter")
    metadata = [json.loads((tmp_path / folder / "lightning_lora.json").read_text()) for folder in folders]
    assert [found["dtype"] for found in metadata] == ["bfloat16", "bfloat16", "bfloat16", "float32"]
    assert metadata[1]["best"] == metadata[0]["best"]
    assert "best" not in metadata[3]
