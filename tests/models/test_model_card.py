"""Every saved model has a card, whose snippet gives the trained model's answer."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoTokenizer

from lightning_lora import LoRACausalLM, LoRAClassifier
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule
from lightning_lora.models.model_card import model_card
from tests.helpers import chat_templates, runs, tiny
from tests.helpers.reference import assert_near
from tests.helpers.runs import FIRST_RUN, command

pytestmark = pytest.mark.usefixtures("command_line")


def run_snippet(folder):
    """Run the code in a folder's card, and return its variables."""
    (code,) = re.findall(r"^```python\n(.*?)^```", Path(folder, "README.md").read_text(), re.DOTALL | re.MULTILINE)
    names = {}
    exec(code.replace("path/to/this/folder", str(folder)), names)
    return names


def shown_metrics(folder):
    lines = re.findall(r"^\| `(.*)` \| (.*) \|$", Path(folder, "README.md").read_text(), re.MULTILINE)
    return {name: float(value) for name, value in lines}


def assert_same_answer(module, folder):
    names = run_snippet(folder)
    ids = names["inputs"]["input_ids"]
    if module.kind == "classifier":
        assert_near(names["logits"], module.cpu().eval()(ids)[0], 1e-4)
        assert list(names["model"].config.id2label.values()) == module.data_settings.labels
        return
    assert ids[0].tolist() == module.prompter().prompt_ids("Hello!")
    tokens = names["output"][0, ids.shape[1] if module.kind == "causal" else 1 :].tolist()
    tokens = [token for token in tokens if token not in module.prompter().stop_ids]
    assert [module.prompter().answer(tokens)] == module.generate(["Hello!"], max_new_tokens=64)


def test_the_cards_have_the_settings_the_metrics_and_a_snippet_and_nothing_private(kind, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(kind.base)
    tokenizer.add_tokens(["brandnew"])
    rows = [row | {"prompt": "secret brandnew " + row["prompt"]} for row in tiny.records(9)]
    module = tiny.module(kind.base, cls=kind.module, learning_rate=0.0123)
    trainer = tiny.trainer(".")
    trainer.fit(module, kind.data(rows, rows[:2], tokenizer=tokenizer))
    command("export", "--model.adapter=version_0/adapter", "--merge", "--output=merged")
    for folder in ("version_0/adapter", "merged"):
        text = Path(folder, "README.md").read_text()
        assert "learning_rate: 0.0123\n" in text
        assert "updates: 2\n" in text
        assert shown_metrics(folder)["val/loss"] == pytest.approx(float(trainer.callback_metrics["val/loss"]), 1e-3)
        assert not re.search(f"secret|{tmp_path.parent.name}|{Path(kind.base).name}", text)
        assert_same_answer(module, folder)


@pytest.mark.parametrize("template", ["chat", "alpaca", '```\n"{prompt}" {prompt}\n```{response}'])
def test_the_snippet_builds_the_trained_prompt(tmp_path, template):
    words = tiny.tokenizer(chat_templates.TEMPLATES["default system prompt"], adds_start=True)
    base = tiny.save_model(tmp_path / "base", words=words, max_position_embeddings=512)
    module, _ = tiny.module_and_batch(PromptDataModule(tiny.records(5), template=template), base)
    module.export("adapter")
    assert_same_answer(module, "adapter")


def test_a_decoders_saved_tokenizer_pads_a_batch_to_classify(tmp_path):
    words = tiny.tokenizer()
    words.pad_token = None
    data = ClassificationDataModule(tiny.records(5), text_column="prompt", label_column="kind")
    module, _ = tiny.module_and_batch(data, tiny.save_model(tmp_path / "base", words=words), cls=LoRAClassifier)
    module.export("adapter")
    names = run_snippet("adapter")
    batch = names["tokenizer"](["Hello!", "A longer text"], padding=True, return_tensors="pt")
    assert_near(names["model"](**batch).logits[0], names["logits"], 1e-5)
    assert_same_answer(module, "adapter")


def test_the_snippet_quantises_the_base_as_training_did(tmp_path):
    pytest.importorskip("bitsandbytes")
    base = tiny.save_model(tmp_path / "base", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    module, _ = tiny.module_and_batch(PromptDataModule(tiny.records(5)), base, quantization="4bit")
    module.export("adapter")
    names = run_snippet("adapter")
    assert names["model"].config.quantization_config.to_dict() == module.model.config.quantization_config.to_dict()
    # On a CPU, bitsandbytes may use a bfloat16 kernel for a model that is not trained.
    assert_near(names["model"](**names["inputs"]).logits, module(names["inputs"]["input_ids"]), 0.05)


def test_the_snippet_opens_a_pretrained_model(tmp_path):
    runs.prepare(tmp_path)
    command("fit", *runs.RUNS["Pre-training"].split(), "--trainer.max_steps=2", "--model.context=128")
    assert type(run_snippet(FIRST_RUN / "model")["model"]).__name__ == "CATForCausalLM"
    assert "import lightning_lora.cat" in (FIRST_RUN / "model/README.md").read_text()


def test_a_card_has_only_the_metrics_of_its_own_weights(base, train_file, validation_file):
    checkpoints = ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=1, save_top_k=-1)
    validated = ModelCheckpoint("validated", "{step}", save_top_k=-1)
    trainer = tiny.trainer(".", max_epochs=2, enable_checkpointing=True, callbacks=[checkpoints, validated])
    trainer.fit(tiny.module(base, learning_rate=0.05), PromptDataModule(train_file, validation_file))
    command("export", "--ckpt_path=checkpoints/step=4.ckpt", "--output=between")
    assert not shown_metrics("between")
    command("export", "--ckpt_path=validated/step=3.ckpt", "--output=first")
    (measured,) = tiny.trainer(".").validate(LoRACausalLM(adapter="first"), PromptDataModule(None, validation_file))
    assert shown_metrics("first")["val/loss"] == pytest.approx(measured["val/loss"], 1e-3)
    assert json.loads(Path("first/lightning_lora.json").read_text())["training"]["settings"]["updates"] == 3


def test_the_header_names_a_base_on_the_hub_with_its_revision(base):
    text = model_card(tiny.built_module(base).model, {"kind": "causal"}, "owner/name", "abc123", code="")
    header = ModelCard(text).data
    assert (header.base_model, header.library_name, header.pipeline_tag) == ("owner/name", "peft", "text-generation")
    assert "at the revision `abc123`" in text
