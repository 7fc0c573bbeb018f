import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from lightning_lora.datamodules.templates import choose_template
from lightning_lora.errors import InputError
from tests import tiny

INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
NO_TERMINATOR = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
REASONING = (
    "{% for m in messages %}<|start|>{% if m.role == 'assistant' and '<think>' not in m.content %}<think></think>"
    "{% endif %}{{ m.content }}<|turn|>{% endfor %}{% if add_generation_prompt %}<|start|>{% endif %}"
)
OTHER_GENERATION_PROMPT = tiny.CHATML.replace(
    "<|start|>assistant\n{% endif %}", "<|start|>assistant\n<think>{% endif %}"
)


def parts(fields, chat_template=None, adds_start=False):
    """The decoded text before, within and after the trained span."""
    tokenizer = tiny.tokenizer(chat_template, adds_start)
    row = choose_template(tokenizer, "prompt" in fields).encode(fields)
    return tuple(
        tokenizer.decode(ids) for ids in (row.ids[: row.start], row.ids[row.start : row.stop], row.ids[row.stop :])
    )


CHAT_START = "<|start|>user\nyes?<|turn|>\n<|start|>assistant\n"


@pytest.mark.parametrize(
    ("template", "response", "expected"),
    [
        (None, "yes", ("<s>yes?\n", "yes</s>", "")),
        (None, "yes</s>", ("<s>yes?\n", "yes</s>", "")),
        (None, "{0} %s {{ x }}", ("<s>yes?\n", "{0} %s {{ x }}</s>", "")),
        (tiny.CHATML, "yes", (CHAT_START, "yes<|turn|>", "\n")),
        (None, "yes</s>\n", ("<s>yes?\n", "yes</s>", "")),
        (tiny.CHATML, "yes<|turn|>\n", (CHAT_START, "yes<|turn|>", "\n")),
        (tiny.CHATML, "{0} %s {{ x }}", (CHAT_START, "{0} %s {{ x }}<|turn|>", "\n")),
        (OTHER_GENERATION_PROMPT, "yes", (CHAT_START, "yes<|turn|>", "\n")),
        # One start token; and the space before the reply is part of its first token.
        (INSTRUCT, " yes ", ("<s>[INST] yes? [/INST]", " yes</s>", "")),
        (NO_TERMINATOR, "no", ("user: yes?\nassistant: ", "no</s>", "")),
        (REASONING, "no", ("<|start|>yes?<|turn|><|start|><think></think>", "no<|turn|>", "")),
        (REASONING, "<think>hm</think>no", ("<|start|>yes?<|turn|><|start|>", "<think>hm</think>no<|turn|>", "")),
    ],
)
def test_the_response_and_one_end_token_are_trained(template, response, expected):
    assert parts({"prompt": "yes?", "response": response}, template, adds_start=True) == expected


@pytest.mark.parametrize(("adds_start", "expected"), [(True, ("<s>", "abc</s>", "")), (False, ("a", "bc</s>", ""))])
def test_a_text_is_trained_whole_and_without_the_chat_template(adds_start, expected):
    assert parts({"text": "abc"}, tiny.CHATML, adds_start) == expected


def test_a_sentencepiece_tokenizer_puts_no_space_before_the_response():
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "\n", "▁a", "▁b"]
    tokenizer = LlamaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, merges=[("▁", "a"), ("▁", "b")]
    )
    row = choose_template(tokenizer, True).encode({"prompt": "a", "response": "b"})
    assert tokenizer.convert_ids_to_tokens(row.ids[row.start - 2 :]) == ["▁a", "\n", "b", "</s>"]


def test_a_text_that_has_its_start_token_gets_no_second():
    assert parts({"text": "<s>abc"}, adds_start=True) == ("<s>", "abc</s>", "")


@given(prompt=st.text(min_size=1), response=st.text(min_size=1))
def test_chat_ids_are_the_templates_own(prompt, response):
    tokenizer = tiny.tokenizer(tiny.CHATML)
    row = choose_template(tokenizer, True).encode({"prompt": prompt, "response": response})
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    assert row.ids == tokenizer.apply_chat_template(turns, return_dict=False)
    assert tokenizer.decode(row.ids[row.start : row.stop]) == response + "<|turn|>"


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ messages[0].content }}", "does not show where"), ("{{ raise_exception('No.') }}", "refuses the row: No.")],
)
def test_a_template_that_cannot_be_used(template, message):
    with pytest.raises(InputError, match=message):
        parts({"prompt": "a", "response": "b"}, template)
