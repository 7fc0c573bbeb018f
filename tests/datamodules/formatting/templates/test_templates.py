import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from lightning_lora.datamodules import PromptDataModule
from lightning_lora.datamodules.formatting.templates import make_prompter
from lightning_lora.errors import InputError
from tests.helpers import tiny
from tests.helpers.stand_ins import StandIn, conversation, load_data, mark_targets

INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate.') }}{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
NO_TERMINATOR = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
# As Qwen3's: the last reply always has a reasoning block, and earlier ones lose theirs.
REASONING = (
    "{% for m in messages %}<|start|>{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{% if '<think>' not in m.content %}<think></think>{% endif %}{{ m.content }}{% endif %}<|turn|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>{% endif %}"
)
OTHER_OPENING = tiny.CHATML.replace("<|start|>assistant\n{% endif %}", "<|start|>assistant\n<think>{% endif %}")
# As Llama 3.1's: a turn with a call has a terminator of its own.
WITH_TOOLS = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}<|start|>"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}</s>{% else %}{{ m.content }}<|turn|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>{% endif %}"
)
CHAT_TEMPLATES = [tiny.CHATML, INSTRUCT, NO_TERMINATOR, REASONING, OTHER_OPENING, WITH_TOOLS]
CHAT_START = "<|start|>user\nyes?<|turn|>\n<|start|>assistant\n"


def rows_of(records, chat_template=None, adds_start=True, **options):
    return load_data(records, StandIn(tokenizer=tiny.tokenizer(chat_template, adds_start)), **options).rows("train")


def shown(record, chat_template=None, **options):
    return mark_targets(rows_of([record], chat_template, **options))


def with_call(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    asking = {"role": "assistant", "content": None, "tool_calls": [call]}
    messages = [*conversation("q"), asking, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "a"}]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "add"}}]}


@pytest.mark.parametrize(
    ("chat_template", "response", "expected"),
    [
        (None, "yes", "<s>yes?\n«yes</s>»"),
        (None, "yes</s>\n", "<s>yes?\n«yes</s>»"),
        (None, "{0} %s {{ x }}", "<s>yes?\n«{0} %s {{ x }}</s>»"),
        (tiny.CHATML, "yes", CHAT_START + "«yes<|turn|>»\n"),
        (tiny.CHATML, "yes<|turn|>\n", CHAT_START + "«yes<|turn|>»\n"),
        (tiny.CHATML, "{0} %s {{ x }}", CHAT_START + "«{0} %s {{ x }}<|turn|>»\n"),
        (OTHER_OPENING, "yes", CHAT_START + "<think>«\n</think>\n\nyes<|turn|>»\n"),
        # One start token; and the space before the reply is part of its first token.
        (INSTRUCT, " yes ", "<s>[INST] yes? [/INST]« yes</s>»"),
        (NO_TERMINATOR, "no", "user: yes?\nassistant:« no</s>»\n"),
        (REASONING, "no", "<|start|>yes?<|turn|><|start|>«<think></think>no<|turn|>»"),
        (REASONING, "<think>hm</think>no", "<|start|>yes?<|turn|><|start|>«<think>hm</think>no<|turn|>»"),
    ],
)
def test_the_response_and_one_end_token_are_trained(chat_template, response, expected):
    assert shown({"prompt": "yes?", "response": response}, chat_template) == expected


@pytest.mark.parametrize(
    ("chat_template", "expected"),
    [
        (None, "<s>s\n\na\n«a</s>»\n\nb\n«c</s>»"),
        (INSTRUCT, "<s>[INST] s\n\na [/INST]« a</s>»[INST] b [/INST]« c</s>»"),
        (NO_TERMINATOR, "system: s\nuser: a\nassistant:« a</s>»\nuser: b\nassistant:« c</s>»\n"),
        (
            REASONING,
            "<|start|>s<|turn|><|start|>a<|turn|><|start|>«a<|turn|>»"
            "<|start|>b<|turn|><|start|>«<think></think>c<|turn|>»",
        ),
    ],
)
def test_every_reply_is_trained(chat_template, expected):
    assert shown({"messages": conversation("a", "a", "b", "c", system="s")}, chat_template) == expected


@given(st.lists(st.text().filter(str.strip), min_size=5, max_size=5))
def test_chat_ids_are_the_templates_own(texts):
    messages = conversation(*texts[1:], system=texts[0])
    assume(not any(name in text for text in texts for name in ("<s>", "</s>", "<|")))
    rows = rows_of([{"messages": messages}], tiny.CHATML)
    batch = rows.batch([0])
    assert batch["input_ids"][0].tolist() == rows.tokenizer.apply_chat_template(messages, return_dict=False)
    assert rows.tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == f"{texts[2]}<|turn|>{texts[4]}<|turn|>"


@pytest.mark.parametrize(
    ("chat_template", "template"),
    [*((chat, None) for chat in CHAT_TEMPLATES), (None, None), (None, "alpaca"), (None, "Q: {prompt}\nA: {response}")],
)
@pytest.mark.parametrize(
    "messages",
    [conversation("q", "yes"), conversation("q", "a", "r", "yes", system="s"), with_call({"x": 1})["messages"]],
)
def test_generation_gets_the_prompt_that_training_had(chat_template, template, messages):
    model = StandIn(tokenizer=tiny.tokenizer(chat_template, adds_start=True))
    data = load_data([{"messages": messages}], model, predict=[{"messages": messages[:-1]}], template=template)
    asking = make_prompter(model.tokenizer, model.data_settings.template, "causal", model.data_settings)
    for split in ("train", "predict"):
        batch = data.rows(split).batch([0])
        assert batch["input_ids"][0, : batch["prompt_lengths"]].tolist() == asking.prompt_ids(messages[:-1])
    labels = data.rows("train").batch([0])["labels"]
    assert labels[labels >= 0][-1] == asking.stop_ids[0]
    assert asking.prompt_ids("q") == asking.prompt_ids(conversation("q"))


def test_generation_stops_at_the_terminator_and_at_the_end_token():
    tokenizer = tiny.tokenizer(tiny.CHATML)
    for template, expected in (
        (None, "<|turn|></s>"),
        ("plain", "</s>"),
        ("{prompt}{response}<|turn|>", "<|turn|></s>"),
    ):
        assert tokenizer.decode(make_prompter(tokenizer, template, "causal").stop_ids) == expected


def test_a_prompt_that_ends_in_a_reply_is_refused():
    with pytest.raises(InputError, match="no message to reply to"):
        make_prompter(tiny.tokenizer(), None, "causal").prompt_ids(conversation("q", "a"))


CALL = '{"name": "add", "arguments": {"x": "é"}}'
TOOLS = '<tools>\n{"name": "add"}\n</tools>'


@pytest.mark.parametrize("arguments", [{"x": "é"}, json.dumps({"x": "é"}, indent=1)])
@pytest.mark.parametrize(
    ("chat_template", "expected"),
    [
        (WITH_TOOLS, f"[add]<|start|>q<|turn|><|start|>«{CALL}</s>»<|start|>3<|turn|><|start|>«a<|turn|>»"),
        (
            None,
            f"<s>{TOOLS}\n\nq\n«<tool_call>\n{CALL}\n</tool_call></s>»\n\n<tool_response>\n3\n</tool_response>\n«a</s>»",
        ),
        (
            INSTRUCT,
            f"<s>[INST] {TOOLS}\n\nq [/INST]« <tool_call>\n{CALL}\n</tool_call></s>»"
            "[INST] <tool_response>\n3\n</tool_response> [/INST]« a</s>»",
        ),
    ],
)
def test_tools_and_calls_are_kept_under_any_template(arguments, chat_template, expected):
    assert shown(with_call(arguments), chat_template) == expected


def test_a_reply_of_weight_0_is_not_trained():
    messages = conversation("a", "b", "c", "d")
    messages[1]["weight"] = 0
    assert shown({"messages": messages}) == "<s>a\nb</s>\n\nc\n«d</s>»"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("plain", "<s>{input}\n\n%s\n«yes</s>»"),
        (r"Q: {prompt}\nA: {response}", "<s>Q: {input}\n\n%s\nA:« yes</s>»"),
        ("{instruction}={response}\n", "<s>{input}\n\n%s=«yes</s>»"),
        ('{"i": {input}} {instruction}>{response}!', '<s>{"i": %s} {input}>«yes!</s>»'),
        ("<s>{prompt}>{response}</s>", "<s>{input}\n\n%s>«yes</s>»"),
        (
            "alpaca",
            "<s>Below is an instruction that describes a task, paired with an input that provides further context. "
            "Write a response that appropriately completes the request.\n\n"
            "### Instruction:\n{input}\n\n### Input:\n%s\n\n### Response:«yes</s>»",
        ),
    ],
)
def test_string_templates(template, expected):
    assert shown({"instruction": "{input}", "context": "%s", "response": "yes"}, template=template) == expected


def test_alpaca_without_an_input():
    assert shown({"instruction": "q", "input": "", "output": "a"}, template="alpaca") == (
        "<s>Below is an instruction that describes a task. Write a response that appropriately completes the request."
        "\n\n### Instruction:\nq\n\n### Response:«a</s>»"
    )


@pytest.mark.parametrize(
    ("text", "adds_start", "expected"),
    [("abc", True, "<s>«abc</s>»"), ("abc", False, "a«bc</s>»"), ("<s>abc</s>", True, "<s>«abc</s>»")],
)
def test_a_text_is_trained_whole_and_without_the_chat_template(text, adds_start, expected):
    assert shown({"text": text}, tiny.CHATML, adds_start=adds_start) == expected


def test_a_sentencepiece_tokenizer_puts_no_space_before_the_response():
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "\n", "▁a", "▁b"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a"), ("▁", "b")])
    batch = load_data([{"prompt": "a", "response": "b"}], StandIn(tokenizer=tokenizer)).rows("train").batch([0])
    assert tokenizer.convert_ids_to_tokens(batch["input_ids"][0, -4:]) == ["▁a", "\n", "b", "</s>"]


def test_a_token_that_would_span_the_boundary_is_split():
    rows = rows_of([{"prompt": "a ", "response": "yes"}], template="{prompt}{response}")
    assert mark_targets(rows) == "<s>a «yes</s>»"


def test_the_reasoning_of_an_earlier_reply_is_kept_if_that_reply_is_trained():
    rows = rows_of([{"messages": conversation("a", "<think>hm</think>b", "c", "d")}], REASONING)
    assert "hm" in mark_targets(rows).partition("»")[0].partition("«")[2]


@pytest.mark.parametrize(
    ("chat_template", "message"),
    [
        ("{{ messages[0].content }}", "line 1: the chat template does not show where"),
        (INSTRUCT, "rows.jsonl, line 2: the chat template refuses the row: Roles must alternate. Mend"),
    ],
)
def test_a_row_that_the_template_cannot_take_is_named(tmp_path, chat_template, message):
    records = [{"messages": conversation("a", "b")}, {"messages": conversation("a") + conversation("a", "b")}]
    with pytest.raises(InputError, match=message):
        rows_of(tiny.write_jsonl(tmp_path / "rows.jsonl", records), chat_template)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("alpacca", "Did you mean 'alpaca'"),
        ("{question} {response}", "has the placeholder {question}"),
        ("{response} {prompt}", "as its last placeholder"),
        ("chat", "has no chat template"),
    ],
)
def test_a_template_that_cannot_be_used(template, message):
    with pytest.raises(InputError, match=message):
        PromptDataModule([{"text": "a"}], template=template).load_for(StandIn())
