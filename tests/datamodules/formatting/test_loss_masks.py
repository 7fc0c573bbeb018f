"""Marks that keep a message or a row from being trained, and the other fields of known layouts."""

import json

import pandas as pd
import pytest

from lightning_lora.datamodules import DistillationDataModule
from lightning_lora.errors import InputError, InputWarning
from tests.helpers.stand_ins import StandIn, conversation, encoder_tokenizer, load_data, mark_targets, row_fields


def shown(record, **options):
    return mark_targets(load_data([record], **options).rows("train"))


def with_mark(index, **mark):
    messages = conversation("a", "b", "c", "d")
    messages[index] |= mark
    return {"messages": messages}


@pytest.mark.parametrize("mark", [{"loss": False}, {"loss_mask": 0}, {"Train": "no"}, {"label": False}])
def test_a_marked_reply_is_not_trained_even_with_the_prompts(mark):
    assert shown(with_mark(1, **mark)) == "a\nb</s>\n\nc\n«d</s>»"
    assert shown(with_mark(1, **mark), train_on_prompts=True) == "a«\n»b</s>«\n\nc\nd</s>»"


def test_a_list_in_a_column_marks_each_message():
    assert shown({"messages": conversation("a", "b", "c", "d"), "loss_mask": [0, 0, 0, 1]}) == "a\nb</s>\n\nc\n«d</s>»"


def test_a_marked_last_reply_is_no_reference_and_no_target_of_token_files(tmp_path):
    record = with_mark(3, loss=False)
    assert load_data([record]).rows("train").references(0) == ["b"]
    model = StandIn()
    DistillationDataModule([record]).write_tokens(tmp_path / "tokens", model)
    data = DistillationDataModule(str(tmp_path / "tokens"))
    data.load_for(model)
    assert mark_targets(data.rows("train")) == "a\n«b</s>»"


def test_a_reply_within_the_prompt_is_not_trained():
    record = {"prompt": conversation("2+2?", "5", "Again."), "completion": "4"}
    assert shown(record) == "2+2?\n5</s>\n\nAgain.\n«4</s>»"
    with pytest.raises(InputError, match="dropped 1 row with no response"):
        shown({"prompt": conversation("2+2?", "5"), "completion": ""})


@pytest.mark.parametrize(
    ("kind", "row", "column", "values"),
    [
        ("causal", {"prompt": "q", "completion": "a"}, "label", [False, True, True]),
        ("seq2seq", {"prompt": "q", "completion": "a"}, "label", [0, 1, 1]),
        ("causal", {"question": "q", "answer": "a"}, "label", ["FALSE", "TRUE", ""]),
        ("causal", {"instruction": "q", "output": "a"}, "kto_tag", [False, True, True]),
        ("causal", {"messages": conversation("q", "a")}, "label", [False, True, None]),
        ("causal", {"text": "q"}, "train", [False, True, True]),
        ("classifier", {"text": "q", "label": "x"}, "weight", [0, 1, 1]),
    ],
)
def test_a_marked_row_is_dropped_but_is_still_predicted(kind, row, column, values):
    records = [row | {column: value} for value in values]
    with pytest.warns(InputWarning, match="dropped 1 row marked as not to be trained: row 0"):
        data = load_data(records, StandIn(kind, labels=["x", "y"] if kind == "classifier" else None), predict=records)
    assert (list(data.rows("train").ids), list(data.rows("predict").ids)) == ([1, 2], [0, 1, 2])


def test_a_bad_reply_is_a_query_only_among_unwanted_answers():
    records = [{"prompt": "q", "completion": "a", "label": label} for label in (False, True)]
    data = load_data(records[1:])
    assert len(data.read_queries(records, is_unwanted=True)) == 2
    with pytest.warns(InputWarning, match="dropped 1 row marked"):
        assert len(data.read_queries(records)) == 1


@pytest.mark.parametrize("column", [{"label": "math"}, {"weight": 72.5}, {"loss": 0.3}, {"history": "A cough."}])
def test_a_column_that_only_has_the_name_is_unused(column):
    assert load_data([{"prompt": "q", "response": "a"} | column]).rows("train").layout.unused == list(column)


def test_labels_of_0_and_1_beside_a_response_are_unclear():
    records = [{"question": "q", "answer": "a", "label": label} for label in (0, 1)]
    with pytest.raises(InputError, match=r"rename the column to loss_mask.*set data.group_column to label"):
        load_data(records)
    assert len(load_data(records, group_column="label").rows("train")) == 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"messages": conversation("q", [{"type": "text", "text": "a", "train": False}, {"text": "b"}])},
            "only a part",
        ),
        (with_mark(1, train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), "only a part"),
        ({"messages": conversation("q", "a"), "loss_mask": [1]}, "a 1 or a 0 for each message"),
        ({"prompt": "q", "response": "a", "loss_weight": 0.5}, "row 0: the column 'loss_weight' has '0.5'"),
        ({"prompt": "q", "response": "a", "history": [["q"]]}, r"list of \[prompt, response\] pairs"),
    ],
)
def test_marks_that_cannot_be_honoured_are_refused(record, message):
    with pytest.raises(InputError, match=message):
        load_data([record])


def test_history_comes_before_an_instruction_with_its_input():
    record = {"instruction": "c", "input": "i", "output": "d", "history": [["a", "b"]]}
    assert shown(record, template="{instruction}|{input}={response}") == "a|=«b</s>»\n\nc|i=«d</s>»"


def test_a_system_column_and_a_system_turn_are_both_kept():
    assert shown({"messages": conversation("q", "a", system="t"), "system": "s"}) == "s\n\nt\n\nq\n«a</s>»"


def test_a_completion_that_repeats_its_prompt_has_it_once():
    assert shown({"prompt": "q", "completion": conversation("q", "a")}) == "q\n«a</s>»"


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_messages_in_a_csv_file_are_messages(tmp_path, write):
    cells = {"prompt": write(conversation("q")), "completion": write(conversation("q", "it's a")[1:])}
    pd.DataFrame([cells]).to_csv(tmp_path / "rows.csv", index=False)
    assert row_fields(load_data(tmp_path / "rows.csv").rows("train")) == [{"prompt": "user: q", "response": "it's a"}]


def test_anthropic_parts_equal_the_same_messages():
    call = {"type": "tool_use", "name": "add", "input": {"x": 1}}
    result = {"type": "tool_result", "content": [{"type": "text", "text": "3"}]}
    parts = conversation("q", [{"type": "thinking", "thinking": "hm"}, call], [result], [{"type": "text", "text": "a"}])
    calling = {"role": "assistant", "reasoning": "hm", "function_call": {"name": "add", "arguments": '{"x": 1}'}}
    messages = [*conversation("q"), calling, {"role": "tool", "content": "3"}, {"role": "assistant", "refusal": "a"}]
    assert shown({"messages": parts}) == shown({"messages": messages})
    assert "«<think>\nhm\n</think>" in shown({"messages": parts})


def test_unknown_keys_and_marked_prompts_are_counted():
    with pytest.warns(InputWarning, match=r"left out unknown keys of the messages in 1 row \('plan'\)"):
        shown(with_mark(1, plan="Say b."))
    with pytest.warns(InputWarning, match="did not train the prompts that are marked for training in 1 row"):
        shown(with_mark(0, train=True))


@pytest.mark.parametrize("mark", [{"train": False}, {"weight": 0}, {"label": False}, {"masked": True}])
def test_a_mark_holds_after_many_rows_without_one(mark):
    row = {"prompt": "a", "completion": "b"}
    with pytest.warns(InputWarning, match="dropped 1 row marked as not to be trained: row 1001"):
        assert len(load_data([row] * 1001 + [row | mark]).rows("train")) == 1001


@pytest.mark.parametrize(
    ("column", "values"),
    [("weight", [1, 0, 0.5]), ("weight", [2, 0]), ("label", [True, False, "N/A"]), ("label", [1, -1])],
)
def test_an_odd_value_does_not_hide_a_column_of_marks(column, values):
    with pytest.raises(InputError, match=f"row .: the column '{column}' has"):
        load_data([{"prompt": "a", "completion": "b", column: value} for value in values])


@pytest.mark.parametrize("mark", [{"loss": [0, 0, 0, 1]}, {"loss_mask": "[0, 0, 0, 1]"}, {"masked": [1, 1, 1, 0]}])
def test_any_column_of_marks_may_have_one_for_each_message(mark):
    assert shown({"messages": conversation("a", "b", "c", "d")} | mark) == "a\nb</s>\n\nc\n«d</s>»"


@pytest.mark.parametrize("completion", ["4", conversation("", "4")[1], json.dumps(conversation("", "4")[1:])])
def test_messages_that_end_in_a_question_are_the_prompt_of_a_completion(completion):
    record = {"messages": conversation("2+2?", "5", "Again."), "completion": completion}
    assert shown(record) == "2+2?\n5</s>\n\nAgain.\n«4</s>»"


def test_a_message_of_calls_joins_the_reply_before_it():
    call = {"role": "tool_call", "content": '{"name": "f"}'}
    expected = 'a\n«b\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call></s>»'
    assert shown({"messages": [*conversation("a", "b"), call]}) == expected


def test_the_parts_of_mistrals_reasoning_and_of_anthropics_system_prompt_are_read():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "b"}]
    record = {"system": [{"type": "text", "text": "s"}], "messages": conversation("a", parts)}
    assert shown(record) == "s\n\na\n«<think>\nhm\n</think>\n\nb</s>»"


@pytest.mark.filterwarnings("ignore:.*only the last reply")
def test_an_encoder_keeps_the_last_question_of_a_long_conversation():
    model = StandIn("seq2seq", encoder_tokenizer())
    with pytest.warns(InputWarning, match="left out the earliest exchanges of 1 row"):
        rows = load_data([{"messages": conversation("a a a", "b b", "c", "d", "e", "f")}], model, max_length=5).rows(
            "train"
        )
    assert model.tokenizer.decode(rows.tokens[0].ids) == "c d e </s>"
