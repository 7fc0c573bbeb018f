import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from safetensors.numpy import save_file

from lightning_lora.cli.commands.filter import main as run_filter
from lightning_lora.datamodules.io import read_table
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.results.flags import read_flags

DATA = "Text,Label\na,0\nb,1\nc,0\nd,1\ne,0\n"
ROWS = "row,harm,flagged,text\n0,0.5,0,a\n1,-2,1,b\n2,1e-05,0,c\n4,3,1,e\n"
RESULTS = Path("logs/run/influence")


@pytest.fixture(autouse=True)
def manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RESULTS.mkdir(parents=True)
    Path("train.csv").write_text(DATA)
    source = {
        "train": ["train.csv"],
        "text_unit": "line",
        "fingerprint": read_table("train.csv", "data.train").fingerprint,
    }
    manifest = {"format": "lightning_lora.influence", "version": 1, "source": source}
    (RESULTS / "manifest.json").write_text(json.dumps(manifest))
    (RESULTS / "rows.csv").write_text(ROWS)
    return manifest


@pytest.mark.parametrize(
    ("options", "rows", "printed"),
    [
        ([], "a,0\nc,0\nd,1\n", "3 of 5 rows, without the 2 flagged.\nNot scored, and so kept: 1 row.\n"),
        (["--only_flagged"], "b,1\ne,0\n", "the 2 rows flagged, of 5.\nNot scored, and so left out: 1 row.\n"),
        (["--count", "3"], "b,1\nd,1\n", "2 of 5 rows, without the 3 of highest harm.\n"),
    ],
)
def test_the_data_is_written_without_the_flagged_rows_or_with_only_them(capsys, options, rows, printed):
    run_filter(["logs/run", "--output", "new.csv", *options])
    assert Path("new.csv").read_text() == "Text,Label\n" + rows
    assert capsys.readouterr().out.startswith("Wrote new.csv with " + printed)


def test_the_data_is_found_from_another_folder(monkeypatch):
    monkeypatch.chdir(RESULTS)
    run_filter([".", "--output", "new.csv", "--only_flagged"])
    assert Path("new.csv").read_text() == "Text,Label\nb,1\ne,0\n"


def test_data_that_has_moved_is_taken_only_if_it_is_the_same():
    Path("train.csv").rename("moved.csv")
    Path("edited.csv").write_text(DATA.replace("a,0\n", ""))
    with pytest.raises(InputError, match=r"name it with --data.*'train.csv', which does not exist"):
        run_filter(["logs/run", "--output", "new.csv"])
    with pytest.raises(InputError, match=r"edited\.csv is not the data that the run scored"):
        run_filter(["logs/run", "--output", "new.csv", "--data", "edited.csv"])
    run_filter(["logs/run", "--output", "new.csv", "--data", "moved.csv"])
    assert Path("new.csv").read_text() == "Text,Label\na,0\nc,0\nd,1\n"


def test_a_table_that_a_spreadsheet_sorted_and_saved():
    text = "\ufeffFlagged;Row;Harm\r\nTRUE;4;0,25\r\n x ;2,0;1,5E-05\r\n;1;-2\r\nFALSCH;3;0,25\r\nYes;0;0,5\r\n"
    (RESULTS / "rows.csv").write_bytes(text.encode())
    assert read_flags(str(RESULTS), None).ids == [0, 2, 4]
    assert read_flags(str(RESULTS), 2).ids == [0, 3]


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("-2,1", "-2,maybe", [], "line 3, has 'maybe' in the column flagged"),
        ("-2,1", "-2,#N/A", [], "line 3, has '#N/A' in the column flagged"),
        ("\n4,", "\n1,", [], "line 5, repeats the row 1 of line 3"),
        ("\n4,", "\n5,", [], "line 5, has '5' in the column row"),
        ("\n4,", "\n4.000,", [], "line 5, has '4.000' in the column row"),
        ("flagged", "flag", [], "has no column 'flagged'"),
        (",1,", ",0,", ["--only_flagged"], "flags no row"),
        (",3,", ',"3,000",', ["--count", "1"], "line 5, has '3,000' in the column harm"),
        ("", "", ["--count", "5"], "--count is 5, and .* has 4 rows"),
        ("", "", ["--count", "0"], "--count is 0"),
    ],
)
def test_a_table_that_is_ambiguous_is_refused(old, new, options, message):
    (RESULTS / "rows.csv").write_text(ROWS.replace(old, new))
    with pytest.raises(InputError, match=message):
        run_filter(["logs/run", "--output", "new.csv", *options])
    assert not Path("new.csv").exists()


def test_the_ids_are_compared_with_those_that_were_scored():
    save_file({"train_rows": np.array([0, 1, 4])}, RESULTS / "scores.safetensors")
    with pytest.raises(InputError, match="line 4, has '2' in the column row"):
        read_flags("logs/run", None)
    save_file({"train_rows": np.arange(5)}, RESULTS / "scores.safetensors")
    with pytest.warns(InputWarning, match="lacks 1 scored row, taken as not scored: 3"):
        read_flags("logs/run", None)


def test_flags_that_were_saved_to_a_workbook_count():
    book = openpyxl.Workbook()
    for row in (["row", "flagged"], [0, True], [1, 0]):
        book.active.append(row)
    book.save(RESULTS / "rows.xlsx")
    os.utime(RESULTS / "rows.csv", (1, 1))
    assert read_flags("logs/run", None).ids == [0]
    (RESULTS / "rows.xlsx").rename(RESULTS / "rows.ods")
    with pytest.raises(InputError, match=r"rows\.ods may have your flags"):
        read_flags("logs/run", None)
    assert read_flags(str(RESULTS / "rows.csv"), None).ids == [1, 4]


@pytest.mark.parametrize(
    ("run", "change", "message"),
    [
        ("logs", {}, "Name one of its runs: logs/run"),
        ("logs/run", {"version": 2}, "has format version 2"),
        ("logs/run", {"format": "lightning_lora.gradients"}, "is not the manifest of influence results"),
        ("logs/run", {"source": {"train": None}}, "trained on rows from Python"),
    ],
)
def test_runs_that_cannot_be_filtered(manifest, run, change, message):
    (RESULTS / "manifest.json").write_text(json.dumps(manifest | change))
    with pytest.raises(InputError, match=message):
        run_filter([run, "--output", "new.csv"])


def test_filtering_imports_no_slow_library():
    script = (
        "import sys; from lightning_lora.cli import main; main(['filter', 'logs/run', '--output', 'new.csv']); "
        "sys.exit(', '.join({'torch', 'lightning', 'transformers', 'datasets'} & sys.modules.keys()) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert Path("new.csv").is_file()
