"""The ``audit`` command, from one file to a repaired one."""

import json
from pathlib import Path

import pytest
import yaml

from lightning_lora.auditing import DEFAULT_MODELS
from lightning_lora.core.files import write_csv
from tests.helpers import tiny
from tests.helpers.audited_runs import write_review
from tests.helpers.generated_rows import WRONG_ROWS, labelled_records
from tests.helpers.outputs import read_csv
from tests.helpers.runs import FIRST_RUN, command

pytestmark = pytest.mark.usefixtures("command_line")

SECOND_RUN = Path("lightning_logs/version_1")


@pytest.fixture(autouse=True)
def _tiny_defaults(bases, monkeypatch):
    monkeypatch.setitem(DEFAULT_MODELS, "classifier", bases["bert"])
    monkeypatch.setitem(DEFAULT_MODELS, "causal", bases["llama"])


def audit_labels(*options, records=None):
    write_csv(Path("train.csv"), records or labelled_records())
    command("audit", "--data.train", "train.csv", *options)


def test_one_file_is_audited_and_repaired():
    records = labelled_records()
    records[7]["label"] = ""
    audit_labels(records=records)
    assert not {"adapter", "checkpoints", "gradients"} & {path.name for path in FIRST_RUN.iterdir()}
    lines = read_csv(FIRST_RUN / "audit/rows.csv")
    assert [(int(line["row"]), int(line["line"]), line["text"], line["label"]) for line in lines] == [
        (row, row + 2, record["text"], record["label"]) for row, record in enumerate(records)
    ]
    findings = {row: line["finding"] for row, line in enumerate(lines) if line["finding"]}
    assert findings == dict.fromkeys(WRONG_ROWS, "wrong_label") | {7: "skipped"}
    assert (lines[7]["suspicion"], lines[7]["flagged"]) == ("", "0")

    command("repair", FIRST_RUN, "--output", "repaired.csv")
    expected = labelled_records(wrong_rows=[])
    expected[7]["label"] = ""
    assert read_csv("repaired.csv") == expected


def test_rows_beyond_max_rows_are_listed_and_leaks_get_a_table():
    tiny.write_jsonl(Path("test.jsonl"), [*labelled_records(2, seed=1), labelled_records()[10]])
    audit_labels("--data.max_rows", 100, "--data.test", "test.jsonl")
    findings = [line["finding"] for line in read_csv(FIRST_RUN / "audit/rows.csv")]
    assert (findings[10], findings[100:]) == ("leak", ["skipped"] * 20)
    (leak,) = read_csv(FIRST_RUN / "audit/leaks.csv")
    assert [leak[name] for name in ("split", "row", "duplicate_of", "file", "line")] == [
        "test",
        "2",
        "10",
        "test.jsonl",
        "3",
    ]


@pytest.mark.parametrize(
    ("columns", "options", "task"),
    [
        ("text,label", [], "classes"),
        ("question,category", [], "classes"),
        ("question,answer", [], "replies"),
        ("question,answer", ["--data.label_column", "answer"], "classes"),
        ("question,answer", ["--config", "classify"], "classes"),
        ("x,y", ["--data.prompt_column=x", "--data.response_column=y"], "replies"),
        ("text", [], "unlabeled"),
    ],
)
def test_the_columns_decide_what_is_audited(columns, options, task):
    records = [dict(zip(columns.split(","), row.values(), strict=False)) for row in labelled_records(6)]
    audit_labels(*options, records=records)
    assert json.loads((FIRST_RUN / "audit/manifest.json").read_text())["task"] == task


def test_a_named_model_replaces_the_default(bases):
    tiny.write_jsonl(Path("train.jsonl"), tiny.records(6))
    command("audit", "--data.train", "train.jsonl", "--model.model_name_or_path", bases["t5"])
    model = yaml.safe_load((FIRST_RUN / "config.yaml").read_text())["model"]
    assert (model["class_path"], model["init_args"]["model_name_or_path"]) == (
        "lightning_lora.LoRASeq2SeqLM",
        bases["t5"],
    )


def test_reviews_and_checked_files_become_trusted_rows_and_later_ones_win():
    audit_labels()
    first, second, third = WRONG_ROWS[:3]
    write_review("review.json", {first: "keep", second: "keep", third: "drop", 0: "B"}, FIRST_RUN)
    write_csv(Path("checked.csv"), [labelled_records(wrong_rows=[])[second]])
    command("audit", "--config", FIRST_RUN / "config.yaml", "--audit.trusted", '["review.json", "checked.csv"]')
    lines = read_csv(SECOND_RUN / "audit/rows.csv")
    assert [(lines[row]["suspicion"], lines[row]["suggested_label"]) for row in (first, second, third, 0)] == [
        ("0", ""),
        ("1", "abc"[second % 3]),
        ("1", ""),
        ("1", "b"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--audit.trusted", "missing.csv"], "audit.trusted is 'missing.csv'"),
        (["--audit.trusted", "review-0123abcd.json"], "from your browser's folder of downloads"),
        (["--audit.trusted", "other.json"], "a review of other data"),
        (["--audit.trusted", "unlabelled.csv"], "unlabelled.csv, line 3: the row has no answer"),
        (["--data.train", "unclear.csv"], "not clear which to audit"),
        (["--data.train", "null"], "data.train is not set"),
    ],
)
def test_bad_input_is_refused_before_a_run_is_made(options, message, capsys):
    review = {"format": "lightning_lora.review", "version": 1, "fingerprint": "0", "decisions": []}
    Path("other.json").write_text(json.dumps(review))
    Path("unlabelled.csv").write_text("text,label\nklm,a\nnop,\n")
    Path("unclear.csv").write_text("x,y,z\n1,2,3\n")
    with pytest.raises(SystemExit):
        audit_labels(*options)
    assert message in capsys.readouterr().err
    assert not FIRST_RUN.exists()
