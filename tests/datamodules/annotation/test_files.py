import csv
import json

import pytest

from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule
from lightning_lora.datamodules.annotation.files import read_labels, write_rows_to_label
from lightning_lora.datamodules.annotation.pool import make_pool_rows
from lightning_lora.errors import InputError
from tests.helpers import tiny

TEXTS = ["known", "also known", "=1+1", 'a "quote",\nand a line', "שלום", "1/2", "last"]


@pytest.fixture
def rows():
    records = [{"text": text, "label": label} for text, label in zip(TEXTS, ["true", "2"] + [None] * 5, strict=True)]
    data = ClassificationDataModule(records, tokenizer=tiny.tokenizer())
    with pytest.warns(match="no label"):
        data.setup()
    return make_pool_rows(data, None)


def task(row, *values, **more):
    annotations = [{"result": [{"type": "choices", "value": value}], "was_cancelled": False} for value in values]
    return {"id": 900 + row, "data": {"row": row, "text": TEXTS[row], "label": ""}, "annotations": annotations} | more


def test_a_spreadsheet_may_reorder_mangle_and_leave_blanks(rows, tmp_path):
    write_rows_to_label(path := tmp_path / "ask.csv", rows, [2, 3, 4, 5])
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["text"] for line in lines] == ["'=1+1", *TEXTS[3:6]]
    changes = [{"label": "TRUE"}, {"label": " 2.0 ", "row": "3.0"}, {}, {"label": "2", "text": "02-Jan"}]
    with path.open("w", encoding="utf-16", newline="") as file:
        writer = csv.DictWriter(file, ["label", "notes", "row", "text"], delimiter=";")
        writer.writeheader()
        writer.writerows([line | change for line, change in zip(lines, changes, strict=True)][::-1])
    assert read_labels(str(path), rows) == ([2, 3, 5], 3, 1)
    assert read_labels(str(path), rows) == ([], 3, 1)
    labeled = rows.labeled([0, 2, 5])
    assert labeled.batch(labeled.ids)["labels"].tolist() == [1, 1, 0]
    assert (rows.record(2), labeled.describe(5).fields["label"]) == ({"text": "=1+1", "label": "true"}, "2")


def test_label_studios_exports(rows, tmp_path):
    skipped = task(5, annotations=[{"was_cancelled": True, "result": [{"value": {"choices": ["2"]}}]}])
    predicted = task(6, predictions=[{"result": [{"value": {"choices": ["2"]}}]}])
    tasks = [task(3, *[{"choices": ["true"]}] * 2), task(2, {"number": 2}), skipped, predicted]
    (path := tmp_path / "export.json").write_text(json.dumps(tasks, indent=1))
    read_labels(str(path), rows)
    path.write_text(json.dumps([{"row": 4, "label": "", "id": 1, "mood": "true", "annotation_id": 7, "annotator": 1}]))
    read_labels(str(path), rows)
    assert rows.labels == {2: "2", 3: "true", 4: "true"}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([{"row": 2, "label": "2"}, {"row": 7, "label": "2"}], "line 2: the row is '7', which is no id"),
        ([{"row": None, "label": "2"}], "line 1: the row is ''"),
        (
            [{"row": 2, "label": "2"}, {"row": 2, "label": "true"}],
            "line 2: row 2 has the label 'true', and '2' in line 1",
        ),
        ([{"row": 0, "label": "2"}], "line 1: row 0 has the label '2', and 'true' in the pool"),
        ([{"row": 2, "label": "ture"}], "line 1: the label is 'ture'.*Did you mean 'true'"),
        (
            [{"row": 5, "text": "last", "label": "2"}, {"row": 6, "text": "1/2", "label": ""}],
            "line 1.*Sort whole lines",
        ),
        ([{"row": 5, "text": "שלום", "label": "2"}], "line 1: the text is 'שלום', which is not that of row 5"),
        ([{"id": 2, "label": "2"}], "with its columns row and label"),
        ([task(6), task(2, {"choices": ["2"]}, {"choices": ["true"]})], "line 2: row 2 has the label 'true'"),
        ([task(2, {"choices": ["2", "true"]})], "line 1: there are several labels"),
        ([task(2, {"start": 0, "text": "2", "labels": ["true"]})], "line 1: .*Give one choice"),
        ([task(2, annotations=[3])], "line 1: the annotations are not"),
    ],
)
def test_what_cannot_be_taken_is_refused_by_line(rows, tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        read_labels(tiny.write_jsonl(tmp_path / "labels.jsonl", lines), rows)


@pytest.mark.parametrize("blank", [{"prompt": "l?"}, {"messages": [{"role": "user", "content": "l?"}]}])
def test_a_written_response_trains_as_one_in_the_file_does(tmp_path, blank):
    first = {"prompt": "k", "response": "a"} if "prompt" in blank else {"messages": ["k", "a"]}
    data, answer = PromptDataModule([first, blank], tokenizer=tiny.tokenizer(tiny.CHATML)), "  =b,\n{c}"
    with pytest.warns(match="no response"):
        data.setup()
    rows = make_pool_rows(data, None)
    results = [{"value": {"choices": ["Hard"]}}, {"value": {"text": [answer]}}]
    read_labels(
        tiny.write_jsonl(tmp_path / "tasks.jsonl", [{"data": {"row": 1}, "annotations": [{"result": results}]}]), rows
    )
    again = tiny.load_rows([rows.record(0), rows.record(1)], tokenizer=tiny.tokenizer(tiny.CHATML))
    assert again.describe(1).fields["response"] == answer
    assert rows.labeled([0, 1]).batch([0, 1])["labels"].tolist() == again.batch([0, 1])["labels"].tolist()
