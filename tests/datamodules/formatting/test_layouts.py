import json

import pytest

from lightning_lora.errors import InputError, InputWarning
from tests.helpers.stand_ins import StandIn, conversation, load_data, mark_targets, row_fields

PAIR = {"prompt": "q", "response": "a"}
CHAT = {"prompt": "user: q", "response": "a"}
PARTS = [{"type": "text", "text": "q"}, {"type": "text", "text": ""}]


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"question": "q", "answer": "a", "id": 1}, {}, PAIR),
        ({"input": "q", "output": "a"}, {}, PAIR),
        ({"source": "q", "target": "a"}, {}, PAIR),
        ({"instruction": "q", "input": "c", "output": "a", "text": "t"}, {}, {"prompt": "q\n\nc", "response": "a"}),
        ({"question": "q", "note": "c", "answer": "a", "task": "t"}, {}, {"prompt": "q\n\nc", "response": "a"}),
        ({"instruction": "q", "context": "", "response": "a"}, {}, PAIR),
        ({"text": "all", "source": "s"}, {}, {"text": "all"}),
        ({"Body": "all", "prompt": "q"}, {"text_column": "Body"}, {"text": "all"}),
        ({"x": "q", "y": "a"}, {"prompt_column": "x", "response_column": "y"}, PAIR),
        ({"text": "q", "answer": "a"}, {"prompt_column": "text"}, PAIR),
        ({"prompt": "q", "answer": "a"}, {"group_column": "answer"}, PAIR),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {"response_column": "chosen"}, PAIR),
        ({"prompt": 7, "response": True}, {}, {"prompt": "7", "response": "true"}),
        ({"messages": conversation("q", "a"), "prompt": "q"}, {}, CHAT),
        ({"messages": json.dumps(conversation("q", "a")), "tools": ""}, {}, CHAT),
        ({"messages": conversation(PARTS, "a")}, {}, CHAT),
        ({"log": conversation("q", "a")}, {"messages_column": "log"}, CHAT),
        ({"conversations": ["q", "a"]}, {}, CHAT),
        ({"prompt": conversation("q"), "completion": conversation("q", "a")[1:]}, {}, CHAT),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "system": "s"},
            {},
            {"prompt": "system: s\nuser: q", "response": "a"},
        ),
    ],
)
def test_layouts(record, options, expected):
    assert row_fields(load_data([record], **options).rows("train")) == [expected]


def test_sharegpt_calls_equal_those_of_messages():
    function, tool = {"name": "add", "arguments": {"x": 1}}, {"name": "add"}
    said = [("human", "q"), ("function_call", json.dumps(function)), ("observation", "3"), ("gpt", "a")]
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in said], "tools": json.dumps([tool])}
    calling = [{"role": "assistant", "tool_calls": [{"function": function}]}, {"role": "tool", "content": 3}]
    messages = {"messages": [*conversation("q"), *calling, conversation("q", "a")[1]], "tools": [{"function": tool}]}
    assert mark_targets(load_data([sharegpt]).rows("train")) == mark_targets(load_data([messages]).rows("train"))


def test_conversations_that_lack_something():
    said = [
        conversation("q", "a", "thanks"),
        conversation("q"),
        conversation("q", "", "r", "a"),
        conversation("q", "a")[1:],
        None,
    ]
    with pytest.warns(InputWarning) as caught:
        rows = load_data([{"messages": messages} for messages in said]).rows("train")
    assert (row_fields(rows), mark_targets(rows)) == ([CHAT], "q\n«a</s>»")
    assert [str(warning.message).split(": ", 1)[1] for warning in caught] == [
        "left out the turns after the last reply of 1 row: row 0.",
        "dropped 2 rows with no response: row 1, row 2.",
        "dropped 2 rows with no prompt: row 3, row 4.",
    ]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (PAIR | {"response": ["b"]}, {}, "row 0: the column 'response' has a list"),
        (PAIR | {"kind": {"a": 1}}, {"group_column": "kind"}, "row 0: the column 'kind' has a dict"),
        (PAIR | {"response": "\ud83d"}, {}, "half a character"),
        ({"messages": conversation("q", "\ud83d")}, {}, "half a character"),
        (PAIR, {"prompt_column": "promt"}, "data.prompt_column is 'promt'.*Did you mean 'prompt'"),
        (PAIR, {"group_column": "kind"}, "data.group_column is 'kind'.*columns 'prompt', 'response'"),
        (PAIR, {"text_column": "prompt", "response_column": "response"}, "set together"),
        ({"x": "a", "y": "b"}, {}, "columns 'x', 'y'.*data.prompt_column and data.response_column"),
        ({"prompt": "a", "answer": "b", "output": "c"}, {}, "Set data.response_column"),
        ({"text": "a", "answer": "b"}, {}, "Set data.prompt_column"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {}, "which are preference pairs"),
        ({"messages": conversation("q", "a"), "images": ["a.png"]}, {}, "Images .* are not supported"),
        (
            {"messages": conversation([{"type": "image_url"}], "a")},
            {},
            "message 1 in the column 'messages' holds image",
        ),
        ({"messages": [{"role": "narrator", "content": "a"}]}, {}, "message 1 .* has the role 'narrator'"),
        ({"messages": "[{role: user}]"}, {}, "the column 'messages' has .* not valid JSON"),
        ({"messages": {"role": "user"}}, {}, "Give a list of messages"),
        ({"conversations": [{"from": "function_call", "value": "{}x"}]}, {}, "message 1 .* not valid JSON"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, {}, "Give it a name and arguments"),
        ({"messages": conversation("q", "a"), "tools": ["add"]}, {}, "an object for each tool"),
    ],
)
def test_bad_input(record, options, message):
    with pytest.raises(InputError, match=message):
        load_data([record], **options)


@pytest.mark.parametrize(
    ("texts", "label", "options"),
    [
        (["text"], "category", {}),
        (["sentence"], "label", {}),
        (["prompts"], "response", {}),
        (["body"], "label", {}),
        (["text"], "mood", {}),
        (["sentence1", "sentence2"], "label", {}),
        (["premise", "hypothesis"], "label", {"group_column": "label"}),
        (["#1 String", "#2 String"], "Quality", {}),
        (["x", "y"], "z", {"text_column": "x", "text_pair_column": "y", "label_column": "z"}),
    ],
)
def test_labelled_layouts(texts, label, options):
    records = [dict(zip(texts, "ab", strict=False)) | {label: name} for name in "01"]
    expected = dict(zip(("text", "text_pair"), "ab"[: len(texts)], strict=False)) | {"label": "0"}
    assert row_fields(load_data(records, StandIn("classifier"), **options).rows("train"))[0] == expected


@pytest.mark.parametrize("others", [{"a": 1, "b": 2}, {"id": 1}])
def test_an_unclear_label_is_refused(others):
    with pytest.raises(InputError, match=r"has the columns 'text', .*Set data.label_column"):
        load_data([{"text": "a"} | others], StandIn("classifier"))


def test_naming_the_instruction_keeps_its_input():
    data = load_data([{"instruction": "a", "input": "b", "output": "c"}], prompt_column="instruction")
    assert row_fields(data.rows("train")) == [{"prompt": "a\n\nb", "response": "c"}]


def test_a_weight_is_0_or_1():
    with pytest.raises(InputError, match=r"has the weight 0\.5"):
        load_data(
            [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0.5}]}]
        )
