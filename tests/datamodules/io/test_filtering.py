import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from lightning_lora.datamodules.io import FilterResult, read_table, write_rows
from lightning_lora.errors import InputError, InputWarning

FILES = {"parts/2.txt": "a\nb\n", "parts/10.txt": "c\n", "parts/more/2.txt": "d\ne\n"}


def _files(folder="."):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts/more").mkdir(parents=True)
    for name, text in FILES.items():
        Path(name).write_text(text)


@pytest.mark.parametrize("source", ["parts", "parts/**/*.txt", list(FILES)])
def test_several_files_become_a_folder(source):
    with pytest.warns(InputWarning, match="Left out 1 file with no rows left: parts/10.txt"):
        assert write_rows(source, lambda row: row in (1, 3, 4), Path("new")) == FilterResult(3, ["new"])
    assert _files("new") == {"2.txt": "b\n", "more/2.txt": "d\ne\n"}


def test_a_file_may_be_a_row():
    with pytest.warns(InputWarning, match="Left out 2 files"):
        write_rows("parts", lambda row: row == 2, Path("new"), "file")
    assert _files("new") == {"more/2.txt": "d\ne\n"}


def test_the_files_are_named_where_their_folder_would_give_another_order():
    written = write_rows(["parts/10.txt", "parts/2.txt", "parts/2.txt"], lambda row: row in (0, 2, 3), Path("new"))
    assert written.source == ["new/10.txt", "new/2.txt", "new/2_2.txt"]
    assert [record["text"] for record in read_table(written.source, "data.train").records()] == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("parts/2.txt", "parts/10.txt", "which exists"),
        ("parts/2.txt", "new.csv", r"in its own format\. Name it new\.txt"),
        ("parts", "new.txt", r"as a folder\. Name one, such as new\."),
        ("parts", "parts/new", "inside the source"),
        ("parts/10.txt", "new.txt", "None of the 1 row"),
        ("parts/2.txt", "parts/10.txt/new.txt", "could not be written"),
        ([{"text": "a"}], "new.jsonl", "a Python object"),
    ],
)
def test_a_refusal_changes_nothing(source, output, message):
    with pytest.raises(InputError, match=message):
        write_rows(source, bool, Path(output))
    assert _files() == FILES


def test_a_path_that_appears_meanwhile_is_not_overwritten():
    with pytest.raises(InputError, match="which exists"):
        write_rows("parts/2.txt", lambda _: Path("new.txt").write_text("mine"), Path("new.txt"))
    assert _files() == FILES | {"new.txt": "mine"}


def test_an_output_that_would_be_misread_is_not_kept():
    Path("a.txt").write_text('prose\n{"text": "code"}\n')
    with pytest.raises(InputError, match=r"a\.txt cannot be written with only these rows: .* at its row 0"):
        write_rows("a.txt", bool, Path("new.txt"))
    assert sorted(path.name for path in Path().iterdir()) == ["a.txt", "parts"]


def test_files_are_read_and_written_without_the_heavy_libraries(tmp_path):
    rows = pd.DataFrame([{"text": "a", "label": "x"}, {"text": "b", "label": "y"}])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    rows.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.to_excel(tmp_path / "rows.xlsx", index=False)
    script = """
import sys
from pathlib import Path
from lightning_lora.datamodules.io import read_table, write_rows
for path in sorted(Path(sys.argv[1]).glob("rows.*")):
    write_rows(path, bool, path.with_stem("kept"))
    assert len(read_table(path.with_stem("kept"), "data.train")) == 1
print(sorted({"torch", "lightning", "transformers", "datasets"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "[]"
    assert len(list(tmp_path.glob("kept.*"))) == 4
