import json

import pytest

from lightning_lora.datamodules.preview import preview, show_row
from lightning_lora.errors import InputWarning
from tests.helpers import tiny
from tests.helpers.stand_ins import StandIn, conversation, load_data


def test_what_was_read_dropped_and_trained(tmp_path, capsys):
    records = [
        {"messages": [], "id": 1},
        {"messages": conversation("a", "b", "c", "d")},
        {"messages": conversation("a", "b")},
    ]
    with pytest.warns(InputWarning):
        shown = preview(load_data(tiny.write_jsonl(tmp_path / "rows.jsonl", records)), examples=1)
    assert capsys.readouterr().out == ""
    found = json.loads(json.dumps(shown.as_json()))
    assert [found[key] for key in ("rows", "kept", "layout", "unused_columns")] == [3, 2, "conversation", ["id"]]
    assert found["notes"] == [{"text": "dropped 1 row with no prompt: line 1", "count": 1, "first_rows": [0]}]
    assert found["lengths"] == {"min": 4, "median": 4, "p95": 10, "max": 10, "total": 14}
    (example,) = found["examples"]
    assert (example["row"], example["text"], example["trained"]) == (1, "a\nb</s>\n\nc\nd</s>", ["b</s>", "d</s>"])
    for part in (
        "3 read, 2 kept",
        "dropped 1 row",
        "'id'",
        "Row 1 (line 2; 10 tokens)",
        "a\n[[b</s>]]\n\nc\n[[d</s>]]",
    ):
        assert part in shown.as_text()


@pytest.mark.parametrize(
    ("kind", "answers", "trained"),
    [("seq2seq", "xy", "x</s>"), ("classifier", "xy", "x"), ("classifier", [0.5, 1], "0.5")],
)
def test_a_target_that_is_not_part_of_the_input(kind, answers, trained):
    data = load_data(
        [{"prompt": "a", "response": answer} for answer in answers], StandIn(kind), predict=[{"prompt": "a"}]
    )
    example = preview(data).as_json()["examples"][0]
    assert (example["text"], example["trained"]) == ("a", [trained])
    assert f"a\n-> [[{trained}]]" in preview(data).as_text()
    assert preview(data, "predict").as_json()["examples"][0]["trained"] == []


def test_control_characters_do_not_reach_the_terminal():
    data = load_data([{"prompt": "\x1b[2J\r\u202eé", "response": "\x07", "\x1b[1m": 1}])
    assert r"\x1b[2J\r\u202eé" in preview(data).as_text()
    assert preview(data).as_text().replace("\n", "").isprintable()
    assert "\x1b[32m[[\\x07" in preview(data).as_text(color=True)


@pytest.mark.parametrize("messages", [conversation("q" * 900, "a" * 900), conversation(*["q" * 50, "a" * 50] * 15)])
def test_a_long_row_is_shortened(messages):
    shown = show_row(load_data([{"messages": messages}], max_length=2000).rows("train"), 0)
    assert len(shown) < 750
    assert "[...]" in shown
    assert shown.endswith("a</s>]]")
