"""Exports for Ollama. Those in `soak` run a real Ollama and download SmolLM2."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lightning_lora import LoRACausalLM
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.serving.ollama_template import Separators, conversation
from tests.helpers import ROOT, chat_templates, tiny
from tests.helpers.ollama import running_ollama
from tests.helpers.runs import command

pytestmark = pytest.mark.usefixtures("command_line")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TICKETS = [json.loads(line) for line in (ROOT / "configs/tickets/train.jsonl").read_text().splitlines()]
CONVERSATIONS = [
    conversation("What's a \"refund\" (and why don't I get $12.50)?"),
    conversation("My parcel is late.\n\nWhere is it?", system="Be brief."),
    conversation("Hello", "Good morning.", "Is the shop open?"),
]
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def export(base, template="auto", rows=None):
    """Export an untrained adapter for Ollama into `out`, and return its module."""
    module, _ = tiny.module_and_batch(PromptDataModule(rows or tiny.records(5), template=template), base)
    module.export("adapter")
    command("export", "--model.adapter=adapter", "--format=ollama", "--output=out")
    return module


def chat_base(template, **settings):
    return tiny.save_model(Path("base"), words=tiny.tokenizer(template), max_position_embeddings=512, **settings)


@pytest.mark.parametrize("template", [*chat_templates.TEMPLATES, "plain", "alpaca", "Q: {prompt}\nA: {response}"])
def test_the_exported_tokenizer_and_template_give_the_trained_prompts(template):
    is_chat = template in chat_templates.TEMPLATES
    words = tiny.tokenizer(chat_templates.TEMPLATES.get(template), adds_start=True)
    base = tiny.save_model(Path("base"), words=words, max_position_embeddings=512)
    prompter = export(base, "chat" if is_chat else template).prompter()
    separators = Separators.of(lambda messages: words.decode(prompter.prompt_ids(messages)))
    modelfile = Path("out/Modelfile").read_text()
    assert f'TEMPLATE """{separators.go_template()}"""' in modelfile
    assert f'PARAMETER stop "{prompter.template.end}"' in modelfile
    served = Tokenizer.from_file("out/tokenizer.json")
    for messages in CONVERSATIONS:
        assert served.encode(separators.render(messages)).ids == prompter.prompt_ids(messages)


def test_a_checkpoint_brings_its_template_and_the_config_has_the_names_that_ollama_reads():
    trainer = tiny.trainer(".")
    base = chat_base(None, rope_parameters=LLAMA_3_ROPE)
    trainer.fit(tiny.module(base), PromptDataModule(tiny.records(2), template="alpaca"))
    trainer.save_checkpoint("last.ckpt")
    command("export", "--ckpt_path=last.ckpt", "--format=ollama", "--output=out")
    assert "### Response:" in Path("out/Modelfile").read_text()
    config = json.loads(Path("out/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (5e5, 8)


def word_tokenizer():
    backend = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(["<unk>", "</s>", *"abcdefgh"])}, "<unk>")
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


NUMBERED = "{% for m in messages %}<|start|>{{ loop.index }} {{ m.content }}<|turn|>{% endfor %}"
REFUSED = {
    "architecture is gpt_neox": (lambda: tiny.save_model(Path("base"), "gpt_neox"), "plain"),
    "with attention_bias True": (lambda: chat_base(None, attention_bias=True), "plain"),
    "with rope_type linear": (lambda: chat_base(None, rope_parameters={"rope_type": "linear", "factor": 2.0}), "plain"),
    "not a byte-level BPE": (lambda: tiny.save_model(Path("base"), words=word_tokenizer()), "plain"),
    "template 'chat' cannot be carried over": (lambda: chat_base(NUMBERED), "chat"),
    "exactly once": (lambda: chat_base(None), "{prompt} {prompt} {response}"),
}


@pytest.mark.filterwarnings("ignore::lightning_lora.errors.InputWarning")
@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_carried_over_is_refused_by_name(reason, capsys):
    make_base, template = REFUSED[reason]
    with pytest.raises(SystemExit):
        export(make_base(), template)
    assert reason in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if shutil.which("ollama") is None:
        pytest.skip("The program ollama is not installed.")
    with running_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def count_agreements(ollama, module, conversations, max_new_tokens):
    """Check that each served prompt has as many tokens as ours, and return how many answers are the same."""
    ollama.create("served", "out")
    answers, counts = zip(*(ollama.chat("served", each, max_new_tokens) for each in conversations), strict=True)
    assert list(counts) == [len(module.prompter().prompt_ids(messages)) for messages in conversations]
    ours = module.generate(conversations, max_new_tokens=max_new_tokens)
    agreements = sum(served.strip() == answer.strip() for served, answer in zip(answers, ours, strict=True))
    print(f"{agreements} of {len(ours)} answers agree, such as {ours[0]!r}.")
    return agreements


@pytest.mark.soak
@pytest.mark.parametrize("template", ["chat", "plain", "alpaca"])
def test_a_real_ollama_answers_as_generate_does(ollama, template):
    module = LoRACausalLM(SMOLLM)
    tiny.trainer(".").fit(module, PromptDataModule(TICKETS[:16], template=template, batch_size=2))
    command("export", "--model.adapter=version_0/adapter", "--format=ollama", "--output=out")
    conversations = [*CONVERSATIONS, *(conversation(row["prompt"]) for row in TICKETS[-17:])]
    assert count_agreements(ollama, module, conversations, max_new_tokens=32) >= 18


@pytest.mark.soak
@pytest.mark.parametrize(
    ("architecture", "rope"), [("llama", LLAMA_3_ROPE), ("qwen2", {"rope_type": "default", "rope_theta": 1e6})]
)
def test_a_real_ollama_runs_the_same_network_after_a_start_token(ollama, architecture, rope):
    words = AutoTokenizer.from_pretrained(SMOLLM, add_bos_token=True)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    base = tiny.save_model(Path("base"), architecture, words=words, num_hidden_layers=2, rope_parameters=rope, **sizes)
    module = export(base, 'Q: "{{ .Prompt }}""" é {prompt}\nA: {response}')
    conversations = [conversation(row["prompt"]) for row in TICKETS[:20]]
    assert count_agreements(ollama, module, conversations, max_new_tokens=2) >= 18
