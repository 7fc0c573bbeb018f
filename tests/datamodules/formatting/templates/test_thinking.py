"""Reasoning under each kind of generation prompt, and the arguments of chat templates."""

import pytest

from lightning_lora.datamodules.formatting.templates import make_prompter
from lightning_lora.errors import InputError, InputWarning
from tests.helpers import chat_templates
from tests.helpers.stand_ins import StandIn, conversation, load_data, mark_targets

PLAIN = {"messages": conversation("Sky?", "blue")}
REASONED = {
    "messages": [*conversation("Sky?"), {"role": "assistant", "content": "blue", "reasoning_content": "Light."}]
}
CLOSING = ["prompt closes reasoning by default", "prompt always closes reasoning"]


def replies(template, records, model=None, /, **options):
    rows = load_data(records, model or StandIn(tokenizer=chat_templates.tokenizer(template)), **options).rows("train")
    return [mark_targets(rows, row).rpartition("assistant\n")[2].removesuffix("<|turn|>»\n") for row in rows.ids]


@pytest.mark.parametrize("template", ["prompt opens reasoning", "prompt opens reasoning that replies lose", *CLOSING])
def test_reasoning_is_trained_after_an_opened_block(template):
    assert replies(template, [REASONED, PLAIN]) == [
        "<think>\n«Light.\n</think>\n\nblue",
        "<think>\n«\n</think>\n\nblue",
    ]


@pytest.mark.parametrize("template", CLOSING)
def test_rows_with_reasoning_turn_it_on_for_generation_too(template):
    model = StandIn(tokenizer=chat_templates.tokenizer(template))
    assert replies(template, [PLAIN], model) == ["<think>\n\n</think>\n\n«blue"]
    assert model.data_settings.template_arguments is None
    replies(template, [PLAIN, REASONED], model)
    assert model.data_settings.template_arguments == {"enable_thinking": True}
    assert replies(template, [PLAIN], model) == ["<think>\n«\n</think>\n\nblue"]


@pytest.mark.parametrize("template", ["opens its own reasoning", "prompt opens reasoning", *CLOSING])
def test_reasoning_can_be_turned_off_for_all_rows_or_for_one(template):
    off = {"enable_thinking": False}
    with pytest.warns(InputWarning, match="left out or changed part of the reasoning of 1 row: row 0"):
        assert replies(template, [REASONED], template_arguments=off) == ["<think>\n\n</think>\n\n«blue"]
    assert replies(template, [PLAIN | {"chat_template_kwargs": off}]) == ["<think>\n\n</think>\n\n«blue"]


@pytest.mark.parametrize(
    ("template", "generated", "answer"),
    [
        ("opens its own reasoning", "<think>\n\n</think>\n\nblue", "blue"),
        ("opens its own reasoning", "<think>\nLight.\n</think>\n\nblue", "<think>\nLight.\n</think>\n\nblue"),
        ("prompt opens reasoning", "\n</think>\n\nblue", "blue"),
        ("prompt opens reasoning", "Light.\n</think>\n\nblue", "<think>\nLight.\n</think>\n\nblue"),
        ("date", "\n    return x\n", "    return x"),
    ],
)
def test_an_answer_loses_the_frame_and_keeps_its_reasoning_and_indentation(template, generated, answer):
    tokenizer = chat_templates.tokenizer(template)
    assert make_prompter(tokenizer, None, "causal").answer(tokenizer.encode(generated)) == answer


def test_a_template_is_always_given_the_same_date():
    rows = load_data([PLAIN], StandIn(tokenizer=chat_templates.tokenizer("date"))).rows("train")
    assert "Today is 26 July 2024, 00:00:00." in mark_targets(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template_arguments": {"enable_thinkng": False}}, "has 'enable_thinkng', which the chat template"),
        ({"template_arguments": {"messages": []}}, "has 'messages', which the chat template"),
        ({"template_arguments": {"enable_thinking": False}, "template": "plain"}, "Only a chat template"),
    ],
)
def test_arguments_without_an_effect_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        replies("opens its own reasoning", [PLAIN], **options)


def test_arguments_that_every_row_has_are_kept_for_generation():
    model, off = StandIn(tokenizer=chat_templates.tokenizer("opens its own reasoning")), {"enable_thinking": False}
    load_data([PLAIN | {"chat_template_kwargs": off}, PLAIN], model)
    assert model.data_settings.template_arguments is None
    load_data([PLAIN | {"chat_template_kwargs": off}] * 2, model)
    assert model.data_settings.template_arguments == off


def test_reasoning_that_was_cut_off_is_not_taken_for_the_answer():
    tokenizer = chat_templates.tokenizer("prompt opens reasoning")
    assert make_prompter(tokenizer, None, "causal").answer(tokenizer.encode("Lig"), is_cut=True) == "<think>\nLig"


def test_calls_that_a_template_cannot_show_are_written_into_the_reply():
    tokenizer = chat_templates.tokenizer("date")
    tokenizer.chat_template = tokenizer.chat_template.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{ m.content }}", "{{ '' if m.tool_calls else m.content }}"
    )
    calls = [{"function": {"name": "f", "arguments": {"n": number}}} for number in (1, 2)]
    record = {"messages": [*conversation("a"), {"role": "assistant", "content": "Wait.", "tool_calls": calls}]}
    (reply,) = replies(None, [record], StandIn(tokenizer=tokenizer))
    assert (reply.startswith("«Wait."), reply.count("<tool_call>")) == (True, 2)
