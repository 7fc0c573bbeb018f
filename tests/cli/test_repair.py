import json
import random
import subprocess
import sys
import warnings
from pathlib import Path

import openpyxl
import pytest

from lightning_lora.cli.commands import repair as repair_command
from lightning_lora.cli.commands.filter import main as run_filter
from lightning_lora.core.files import write_csv
from lightning_lora.datamodules.io import read_table
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.results.flags import read_flags
from tests.helpers.audited_runs import edit_table, save_audit_of, write_review
from tests.helpers.outputs import read_csv

pytestmark = pytest.mark.usefixtures("command_line")

TABLE = Path("run/audit/rows.csv")
INFLUENCE = Path("run/influence/rows.csv")


def audit(labels, flagged, **options):
    """Audit a file whose rows have these labels, and their ids as their texts."""
    write_csv(Path("train.csv"), [{"text": row, "label": label} for row, label in enumerate(labels)])
    save_audit_of("train.csv", flagged, **options)


def repair(*options, run="run", output="new.csv"):
    """Return the label of each row that the repaired file has, by its id in the original."""
    repair_command.main([run, "--output", output, *options])
    return {int(record["text"]): record["label"] for record in read_table(output, "data.train").records()}


def add_influence(flagged, scored=range(1, 6)):
    source = json.loads(Path("run/audit/manifest.json").read_text())["source"]
    manifest = {"format": "lightning_lora.influence", "version": 1, "source": source, "flagged": len(flagged)}
    labels = [line["label"] for line in read_csv("train.csv")]
    lines = [{"row": row, "harm": -row, "flagged": int(row in flagged), "label": labels[row]} for row in scored]
    write_csv(INFLUENCE, lines)
    INFLUENCE.with_name("manifest.json").write_text(json.dumps(manifest | {"labels": ["a", "b", "c"]}))


def test_flagged_rows_are_relabelled_or_dropped_and_listed(capsys):
    Path("train.csv").write_text(
        "Text;Label;action\r\n0;A;x\r\n1;b;=1\r\n2;b;y\r\n3;c;z\r\n4;A;\r\n5;c;\r\n", newline=""
    )
    save_audit_of("train.csv", {1: "a", 3: None})
    Path("run/config.yaml").touch()
    repair("--review", write_review("my review.json", {4: "c"}))
    assert Path("new.csv").read_bytes() == b"Text;Label;action\r\n0;A;x\r\n1;A;=1\r\n2;b;y\r\n4;c;\r\n5;c;\r\n"
    assert Path("new.changes.csv").read_text(encoding="utf-8-sig").splitlines() == [
        "row,file,line,action,old_label,new_label,finding,decided_by,text,text_action",
        "1,train.csv,3,relabel,b,A,wrong_label,audit,1,'=1",
        "3,train.csv,5,drop,c,,wrong_label,audit,3,z",
        "4,train.csv,6,relabel,A,c,,review,4,",
    ]
    printed = capsys.readouterr().out
    assert "5 of 6 rows.\nRelabelled 2 rows: 1 by the audit, 1 by your review.\nDropped 1 row: 1 by the" in printed
    assert printed.endswith("lightning-lora retrain run --review 'my review.json' --data.validation 0.1\n")


@pytest.mark.parametrize("seed", range(8))
def test_later_reviews_win_over_earlier_ones_and_those_over_the_table(seed):
    generator = random.Random(seed)
    labels = list("abc" * 8)

    def some(choices):
        return {row: generator.choice(choices) for row in generator.sample(range(3, 24), 8)}

    flagged = some(["a", "b", None])
    audit(labels, flagged)
    edits = some(["keep", "drop", "c"])
    cells = {row: "C " if choice == "c" else "" for row, choice in edits.items()}
    edit_table(TABLE, flagged={row: choice != "keep" for row, choice in edits.items()}, suggested_label=cells)
    reviews = [some(["keep", "drop", "a", "c"]) for _ in range(2)]

    decisions = {row: label or "drop" for row, label in flagged.items()} | edits | reviews[0] | reviews[1]
    expected = {row: decisions.get(row, "keep") for row in range(24) if decisions.get(row) != "drop"}
    expected = {row: labels[row] if choice == "keep" else choice for row, choice in expected.items()}
    names = [write_review(f"{number}.json", review) for number, review in enumerate(reviews)]
    assert repair("--review", *names) == expected
    changes = {int(line["row"]): line["decided_by"] for line in read_csv("new.changes.csv")}
    assert changes.keys() == {row for row in range(24) if expected.get(row) != labels[row]}
    for row, decider in changes.items():
        is_audits = row in flagged and decisions[row] == (flagged[row] or "drop")
        assert decider == ("review" if row in reviews[0] | reviews[1] else "audit" if is_audits else "table")


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("=x;-y", None),
        ("-1", None),
        ("+1", "1"),
        ("'tis", None),
        ("007", "7"),
        ("1.50", "1,5"),
        ("50%", "0.5"),
        ("true", "WAHR"),
        ("card_lost", "Card lost"),
    ],
)
def test_a_class_is_recognised_however_a_spreadsheet_has_spelled_it(name, saved):
    Path("train.csv").write_text(f'text,label\n0,"{name}"\n1,other\n2,other\n')
    save_audit_of("train.csv", {1: name}, classes=[name, "other"])
    if saved:
        edit_table(TABLE, suggested_label={1: saved})
    assert repair() == {0: name, 1: name, 2: "other"}
    assert read_csv("new.changes.csv")[0]["decided_by"] == "audit"


@pytest.mark.parametrize(
    ("options", "cell", "message"),
    [
        ({"classes": ["1", "2", "three"]}, "tree", "line 3, has 'tree' in the .*Did you mean 'three'"),
        ({"classes": ["1", "2", "1.1", "1.10"]}, "1.1", "where the audit wrote '1.10'"),
        ({"task": "multi_label", "classes": ["1", "2"]}, "1; 4", "is not a list of the classes"),
        ({"task": "scores", "classes": []}, "1,234", "is not a number"),
        ({"task": "replies", "classes": []}, "Hello", "have no column of labels"),
    ],
)
def test_a_suggestion_that_is_no_label_is_refused_by_line(options, cell, message):
    audit("122", {1: "1.10"}, **options)
    edit_table(TABLE, suggested_label={1: cell})
    with pytest.raises(InputError, match=message):
        repair()
    assert not list(Path().glob("new*"))


def test_edits_that_have_no_effect_are_pointed_out():
    audit("abcabc", {0: "b"})
    edit_table(TABLE, flagged={0: 0}, suggested_label={1: "c"}, label={2: "a", 3: "A"})
    with pytest.warns(InputWarning) as caught:
        assert repair() == dict(enumerate("abcabc"))
    assert [str(warning.message).split(": ")[1][:6] for warning in caught] == ["row 1.", "row 2."]


def test_a_table_that_was_saved_as_a_workbook_counts():
    audit(["true", "false", "false"], {}, classes=["false", "true"])
    book = openpyxl.Workbook()
    for line in (["row", "flagged", "suggested_label"], [2, True, True], [1, 0, None], [0, 0, None]):
        book.active.append(line)
    book.save(TABLE.with_suffix(".xlsx"))
    assert repair(run="run/audit/rows.xlsx") == {0: "true", 1: "false", 2: "true"}


@pytest.mark.parametrize(
    ("decisions", "kept", "is_spared"),
    [
        ({}, {0: "a"}, False),
        ({1: "keep", 3: "keep"}, {0: "a"}, False),
        ({0: "b"}, {0: "b"}, False),
        ({0: "b", 1: "b"}, {0: "b"}, False),
        ({0: "drop"}, {1: "a"}, True),
        ({0: "drop", 1: "drop", 2: "drop"}, {}, False),
        ({2: "c"}, {0: "a", 2: "c"}, True),
    ],
)
def test_deduplication_keeps_one_copy_of_a_row_and_none_of_a_leak(decisions, kept, is_spared):
    """Rows 1 and 2 repeat row 0, rows 3 and 4 leak, and row 5 has the input of row 0 with another label."""
    audit("aaabbbac", {}, duplicate_of={1: 0, 2: 0, 4: 3, 5: 0}, redundant={1, 2, 3, 4})
    with warnings.catch_warnings(record=True, action="always") as caught:
        rows = repair("--deduplicate", "--review", write_review("review.json", decisions))
    assert rows == kept | {5: "b", 6: "a", 7: "c"}
    assert len(caught) == is_spared


def test_only_a_persons_decisions_may_empty_a_class():
    audit("aabbcc", {4: "a", 5: None})
    with pytest.raises(InputError, match="would leave no row of the class 'c'"):
        repair()
    with pytest.warns(InputWarning, match="Your decisions leave no row of the class 'c'"):
        assert repair("--review", write_review("review.json", {5: "drop"})) == dict(enumerate("aabba"))


def test_with_nothing_to_change_the_data_is_copied(capsys):
    audit("abca", {}, duplicate_of={3: 0}, redundant={3})
    repair()
    assert Path("new.csv").read_bytes() == Path("train.csv").read_bytes()
    assert read_csv("new.changes.csv") == []
    printed = capsys.readouterr().out
    assert printed.startswith("There is nothing to change.")
    assert "add --deduplicate" in printed


@pytest.mark.parametrize("name", ["new.csv", "new.changes.csv"])
def test_nothing_is_overwritten(name):
    audit("abca", {0: None})
    Path(name).write_text("mine")
    with pytest.raises(InputError, match=f"{name}'?, which exists"):
        repair()
    assert [path.read_text() for path in Path().glob("new*")] == ["mine"]


def test_no_output_is_left_without_its_list_of_changes(monkeypatch):
    def fill_the_disk(*_):
        raise OSError("No space left on device")

    audit("abca", {0: None})
    monkeypatch.setattr(repair_command, "write_csv_rows", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        repair()
    assert sorted(path.name for path in Path().iterdir()) == ["run", "train.csv"]


def test_a_run_without_an_audit_is_repaired_by_dropping_rows():
    audit("aabbcc", {})
    add_influence({1, 4}, scored=range(6))
    Path("run/audit").rename("moved")
    assert repair() == {0: "a", 2: "b", 3: "b", 5: "c"}
    for option in (["--deduplicate"], ["--review", "review.json"]):
        with pytest.raises(InputError, match=f"{option[0]} is set, and this run has no audit"):
            repair(*option, output="other.csv")
    edit_table(INFLUENCE, flagged={5: 1})
    with pytest.raises(InputError, match="no row of the class 'c'"):
        repair(output="other.csv")
    assert repair(run="moved", output="other.csv") == dict(enumerate("aabbcc"))


@pytest.mark.parametrize("run", ["run", "run/audit", "run/influence", "run/influence/rows.csv"])
def test_an_edit_counts_in_either_table(run):
    audit("abcabc", {0: None, 1: "a", 2: None, 3: "c"})
    add_influence({1, 2, 3})
    assert read_flags(run).ids == [0, 1, 2, 3]
    edit_table(TABLE, flagged={1: 0, 4: 1}, suspicion={3: 0.5})
    edit_table(INFLUENCE, flagged={2: 0, 5: 1})
    assert read_flags(run).ids == [0, 3, 4, 5]


def test_tables_that_flag_by_different_rules_are_not_mixed():
    audit("abcabc", {1: None})
    add_influence({2, 3})
    with pytest.warns(InputWarning, match="give run/influence as RUN"):
        assert read_flags("run").ids == [1]
    assert (read_flags("run/audit").ids, read_flags("run/influence").ids) == ([1], [2, 3])


def test_filter_drops_an_audits_flagged_rows_or_its_most_suspect(capsys):
    audit("abcabc", {0: "b", 2: None})
    run_filter(["run", "--output", "new.csv"])
    assert [line["text"] for line in read_csv("new.csv")] == list("1345")
    assert "suggests a label for 1 of those" in capsys.readouterr().out
    edit_table(TABLE, suspicion={5: ""})
    assert read_flags("run", 3).ids == [0, 2, 4]
    add_influence({2})
    assert (read_flags("run", 1).ids, read_flags("run/audit", 1).ids) == ([1], [2])


def test_repairing_imports_no_slow_library():
    audit("abca", {0: "b"})
    script = (
        "import sys; from lightning_lora.cli import main; main(['repair', 'run', '--output', 'new.csv']); "
        "sys.exit(', '.join({'torch', 'lightning', 'transformers', 'datasets'} & sys.modules.keys()) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert read_csv("new.csv")[0]["label"] == "b"
