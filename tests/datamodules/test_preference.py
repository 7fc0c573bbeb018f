"""Reading, cutting and showing pairs."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_lora.datamodules import PreferenceDataModule
from lightning_lora.datamodules.formatting.example import Pair
from lightning_lora.datamodules.formatting.pairs import PairColumns
from lightning_lora.datamodules.preview import preview
from lightning_lora.errors import InputError, InputWarning
from tests.helpers import tiny


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def load(source, **options):
    data = PreferenceDataModule(source, **{"tokenizer": tiny.tokenizer(tiny.CHATML)} | options)
    data.setup()
    return data


def texts(rows, row=0):
    """Return a pair's prompt and replies as the model gets them."""
    pair = rows.tokens[row]
    parts = pair.ids[: pair.prompt_length], pair.ids[pair.prompt_length :], pair.second
    return [rows.tokenizer.decode(part) for part in parts]


def chat(*turns):
    return "".join(f"<|start|>{role}\n{text}<|turn|>\n" for role, text in turns) + "<|start|>assistant\n"


GOOD, BAD = "It is blue.", "It is green."
ONE_TURN = chat(("user", "Sky?"))
WITH_SYSTEM = chat(("system", "Be brief."), ("user", "Sky?"))
TWO_TURNS = chat(("user", "Hi"), ("assistant", "Hello"), ("user", "Sky?"))
HISTORY = [user("Hi"), assistant("Hello"), user("Sky?")]
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant:"
STRINGS = {"chosen": GOOD, "rejected": BAD}
LISTS = {"chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]}
WHOLE = {"chosen": [*HISTORY, assistant(GOOD)], "rejected": [*HISTORY, assistant(BAD)]}
LAYOUTS = {
    "TRL's strings": ({"prompt": "Sky?"} | STRINGS, ONE_TURN),
    "TRL's messages": ({"prompt": HISTORY} | LISTS, TWO_TURNS),
    "whole conversations": (WHOLE, TWO_TURNS),
    "UltraFeedback": ({"prompt": "Sky?", "messages": WHOLE["chosen"], "score_chosen": 8} | WHOLE, TWO_TURNS),
    "a repeated list": ({"prompt": HISTORY} | WHOLE, TWO_TURNS),
    "one side as the prompt": ({"messages": WHOLE["chosen"]} | LISTS, TWO_TURNS),
    "HH-RLHF": ({"chosen": f"{TRANSCRIPT} {GOOD}", "rejected": f"{TRANSCRIPT} {BAD}"}, TWO_TURNS),
    "HH-RLHF with a prompt": ({"prompt": TRANSCRIPT} | STRINGS, TWO_TURNS),
    "ShareGPT": (
        {
            "conversations": [{"from": "human", "value": "Sky?"}],
            "chosen": {"from": "gpt", "value": GOOD},
            "rejected": {"from": "gpt", "value": BAD},
        },
        ONE_TURN,
    ),
    "Alpaca": ({"instruction": "Say.", "input": "Sky?", "output": "x"} | STRINGS, chat(("user", "Say.\n\nSky?"))),
    "OpenAI": (
        {
            "input": {"messages": HISTORY, "tools": [], "parallel_tool_calls": True},
            "preferred_output": LISTS["chosen"],
            "non_preferred_output": LISTS["rejected"],
        },
        TWO_TURNS,
    ),
    "Orca": ({"system": "Be brief.", "question": "Sky?"} | STRINGS, WITH_SYSTEM),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_whole_turns_as_the_prompt(tmp_path, name):
    record, prompt = LAYOUTS[name]
    pd.DataFrame([record]).to_csv(tmp_path / "pairs.csv", index=False)
    (tmp_path / "pairs.json").write_text(json.dumps([record]))
    for source in (tmp_path / "pairs.json", tmp_path / "pairs.csv", pd.DataFrame([record])):
        rows = load(source).rows("train")
        assert texts(rows) == [prompt, f"{GOOD}<|turn|>", f"{BAD}<|turn|>"]
        labels = rows.batch([0])["labels"][0]
        assert rows.tokenizer.decode(labels[labels >= 0]) == f"{GOOD}<|turn|>{BAD}<|turn|>"
        assert list(rows.describe(0).fields.items())[1:] == list(STRINGS.items())


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": '{"messages": 3}', "chosen": '{"role": "assistant", "content": "Hi"}', "rejected": "Hi"},
        {"prompt": "a", "chosen": '{"role": "assistant", "name": "A"}', "rejected": '{"role": "assistant"}'},
        {"prompt": "Write one.", "chosen": "Human: hi\n\nAssistant: hello", "rejected": "Human: hi\n\nAssistant: no"},
    ],
)
def test_texts_that_only_look_like_messages_are_trained_as_they_are(record):
    replies = [f"{record[side]}<|turn|>" for side in ("chosen", "rejected")]
    assert texts(load([record]).rows("train")) == [chat(("user", record["prompt"])), *replies]


def test_a_reply_of_several_turns_trains_only_the_assistant():
    longer = [user("Sky?"), assistant("Which?"), user("Ours."), assistant(GOOD)]
    rows = load([{"chosen": [user("Sky?"), assistant(BAD)], "rejected": longer}]).rows("train")
    labels = rows.batch([0])["labels"][0]
    assert rows.tokenizer.decode(labels[labels >= 0]) == f"{BAD}<|turn|>Which?<|turn|>{GOOD}<|turn|>"


def test_pairs_that_teach_nothing_are_dropped_and_counted():
    records = [
        {"prompt": "a", "chosen": "same", "rejected": "same\n"},
        {"prompt": "a", "chosen": "x" * 50 + "1", "rejected": "x" * 50 + "2"},
        {"prompt": "a", "chosen": "x", "rejected": " "},
        {"prompt": "", "chosen": [user("a"), assistant("x")], "rejected": [user("b"), assistant("y")]},
        {"prompt": "a", "chosen": "x", "rejected": "X"},
    ]
    with pytest.warns(InputWarning) as caught:
        rows = load(records, max_length=40).rows("train")
    assert list(rows.ids) == [4]
    reasons = ["replies are the same: row 0", "as far as they fit: row 1", "blank reply: row 2", "any reply: row 3"]
    assert [reason in str(warning.message) for reason, warning in zip(reasons, caught, strict=True)] == [True] * 4


@pytest.fixture(scope="module")
def short_encoder():
    return load(tiny.pairs(1), tokenizer=tiny.tokenizer(adds_start=True), max_length=24).rows("train").encoder


@settings(max_examples=40, deadline=None, derandomize=True)
@given(*[st.integers(1, 40)] * 3)
def test_a_prompt_is_cut_alike_for_both_replies(short_encoder, prompt, chosen, rejected):
    layout = PairColumns("pairs", {name: name for name in ("prompt", "chosen", "rejected")}, ())
    pair = layout.example({"prompt": "p" * prompt + "q", "chosen": "c" * chosen, "rejected": "r" * rejected})
    assert isinstance(pair, Pair)
    ((row, warnings),) = short_encoder.encode([pair], needs_answers=True)
    words = tiny.tokenizer()
    shown = words.decode(row.ids[: row.prompt_length])
    assert shown.startswith("<s>")
    assert shown.rstrip().endswith("q")
    assert row.bounds == [row.prompt_length, len(row.ids), len(row.ids), len(row.ids) + len(row.second)]
    room = 24 - row.prompt_length
    assert [len(row.ids) - row.prompt_length, len(row.second)] == [min(chosen + 1, room), min(rejected + 1, room)]
    is_whole = shown.count("p") == prompt
    assert is_whole or room == min(max(chosen, rejected) + 1, 12)
    assert bool(warnings) == (not is_whole or max(chosen, rejected) + 1 > room)


def test_the_rejected_reply_is_part_of_the_fingerprint():
    first, second = (load([{"prompt": "a", "chosen": "b", "rejected": text}]).rows("train") for text in "cd")
    assert first.fingerprint != second.fingerprint


def test_a_side_that_is_nearly_always_the_longer_gets_a_warning():
    with pytest.warns(InputWarning, match="rejected reply is the longer in 100%.*give shorter replies"):
        load([pair | {"rejected": "x" * 20} for pair in tiny.pairs(20)])


def test_the_preview_shows_both_replies():
    text = preview(load([{"prompt": "Sky?"} | STRINGS])).as_text()
    assert text.endswith(f"<|start|>assistant\n-> chosen:   [[{GOOD}<|turn|>]]\n-> rejected: [[{BAD}<|turn|>]]")


def test_rows_to_predict_are_prompts_with_or_without_replies():
    for record in ({"prompt": "Sky?"}, {"prompt": "Sky?"} | STRINGS):
        rows = load([{"prompt": "a"} | STRINGS], predict=[record]).rows("predict")
        assert texts(rows) == [ONE_TURN, "", ""]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"prompt": "a", "completion": "b", "label": True}, {}, "as KTO takes them, are not pairs"),
        ({"prompt": "a", "response": "b"}, {}, "Set data.chosen_column and data.rejected_column.*--config finetune"),
        ({"prompt": "a", "a": "b", "b": "c", "label": 1}, {}, "Set data.chosen_column"),
        (STRINGS, {}, "row 0: 'chosen' and 'rejected' have only replies"),
        ({"prompt": "a"} | STRINGS, {"chosen_column": "choosen"}, "Did you mean 'chosen'"),
        ({"prompt": "a"} | STRINGS, {"chosen_column": "rejected"}, "which holds the rejected"),
        ({"prompt": "a"} | STRINGS, {"chosen_column": "chosen", "rejected_column": "Chosen"}, "are both 'chosen'"),
        ({"prompt": "a", "chosen": ["b", "c"], "rejected": "d"}, {}, "row 0: the column 'chosen' has a list"),
    ],
)
def test_rows_that_are_not_pairs_are_refused(record, options, message):
    with pytest.raises(InputError, match=message):
        load([record], **options)


def test_fine_tuning_on_pairs_names_the_preset():
    with pytest.raises(InputError, match="use --config preference"):
        tiny.load_rows([{"prompt": "a", "output": "b"} | STRINGS])
