import csv
import gzip
import io
import json
import random
from functools import partial

import pytest

from lightning_lora.datamodules.io import CellEdits, json_edits, write_rows
from lightning_lora.errors import InputError, InputWarning

PIECES = ["a", "é", "😀", " ", ",", ";", "\t", '"', "\n", "\\", "}", "]", '"Label": 1']
NAMES = ["spam", "=1+1", 'say "hi"', "a,b;c|d\te", "two\nlines", "thé", "007"]


def _delimited(rows, delimiter, quoting):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=quoting)
    writer.writerows([rows[0].keys(), *(row.values() for row in rows)])
    return text.getvalue()


SAVERS = {
    "comma.csv": partial(_delimited, delimiter=",", quoting=csv.QUOTE_MINIMAL),
    "semicolon.csv": partial(_delimited, delimiter=";", quoting=csv.QUOTE_MINIMAL),
    "bar.csv": partial(_delimited, delimiter="|", quoting=csv.QUOTE_ALL),
    "rows.tsv": partial(_delimited, delimiter="\t", quoting=csv.QUOTE_NONNUMERIC),
    "rows.jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows),
    "compact.jsonl": lambda rows: "\n".join(json.dumps(row, separators=",:", ensure_ascii=False) for row in rows),
    "jq.jsonl": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "array.json": lambda rows: json.dumps(rows, ensure_ascii=False),
    "splits.json": lambda rows: json.dumps({"test": [{"Label": 1}], "Train": rows}, indent=2),
}
LABELS = {
    "name": lambda rng: rng.choice(NAMES),
    "number": lambda rng: rng.choice([0, 1, -3, 2.5, 1e-07]),
    "bool": lambda rng: rng.random() < 0.5,
    "list": lambda rng: rng.sample(NAMES, rng.randint(1, 3)),
}


@pytest.mark.parametrize("name", SAVERS)
def test_the_output_is_what_saving_the_changed_rows_gives(rewritten, name):
    rng = random.Random(name)
    for kind in LABELS if ".json" in name else ["name", "number"]:
        for ending in ("\n", "\r\n", "\r"):
            rows = []
            order = rng.sample(["Text", "Label", "Id"], 3)
            for row in range(rng.randint(3, 8)):
                cells = {"Text": "é" + "".join(rng.choices(PIECES, k=5)), "Label": LABELS[kind](rng), "Id": row}
                rows.append({key: cells[key] for key in order})
            dropped = rng.sample(range(len(rows)), rng.randrange(len(rows) - 1))
            labels = {row: LABELS[kind](rng) for row in rng.sample(range(len(rows)), 3)}
            changed = [row | {"Label": labels.get(row["Id"], row["Label"])} for row in rows if row["Id"] not in dropped]
            mark = rng.choice(["\ufeff", ""])
            encoding = rng.choice(["utf-8", "utf-16-le", "utf-16-be"])
            before, after = (
                (mark + SAVERS[name](each).replace("\n", ending)).encode(encoding) for each in (rows, changed)
            )
            # The line break in a new cell is a line feed, and that in a copied cell is the file's own.
            if kind == "name" and "two\nlines" in set(labels.values()) - {row["Label"] for row in rows}:
                after = after.replace(f"two{ending}".encode(encoding), "two\n".encode(encoding))
            cells = {row: str(label) if kind == "number" else label for row, label in labels.items()}
            assert rewritten(name, before, dropped, labels=cells) == after


@pytest.mark.filterwarnings("ignore:.*(skipped|Windows-1252|fewer cells)")
@pytest.mark.parametrize(
    ("name", "before", "labels", "after"),
    [
        ("a.csv", b'a,label\n"1",x\n2,"y"\n', {0: "y"}, b'a,label\n"1","y"\n2,"y"\n'),
        ("a.csv", b'a,label\n1,"x,y"\n2,"y"\n', {0: "z"}, b'a,label\n1,"z"\n2,"y"\n'),
        ("a.csv", b'a,label\n1,"x,y"\n2,y\n', {0: "z"}, b"a,label\n1,z\n2,y\n"),
        ("a.csv", b'a, label\n"1, 2",  x\n2, y', {0: "p, q", 1: "x"}, b'a, label\n"1, 2",  "p, q"\n2, x'),
        ("a.csv", b"sep=;\nT\n\nA;Label\n1;x\n2;th\xe9", {0: "thé"}, b"sep=;\nT\n\nA;Label\n1;th\xe9\n2;th\xe9"),
        ("a.csv", b"a,label\r\r\n1,x\r\r\n2,y\x1a", {0: "y", 1: "x"}, b"a,label\r\r\n1,y\r\r\n2,x\x1a"),
        ("a.csv", b"a,b,c,label\n1,2,3,x\n1,2\n4,5,6,y\n", {1: "x"}, b"a,b,c,label\n1,2,3,x\n1,2,,x\n4,5,6,y\n"),
        ("a.csv", b"label,a,Label\nx,1,x\ny,2,\n", {0: "y"}, b"label,a,Label\ny,1,y\ny,2,\n"),
        ("a.csv", b"a,label\n1,x\n2,y\n", {0: True, 1: ["a"]}, b'a,label\n1,true\n2,"[""a""]"\n'),
        ("a.tsv", b'a\tlabel\n"x" y\t1\n"z\t2\n', {1: "1"}, b'a\tlabel\n"x" y\t1\n"z\t1\n'),
        ("a.jsonl", b'{"label":"1"}\n{"label":2}\n', {0: "2", 1: "1"}, b'{"label":2}\n{"label":"1"}\n'),
        ("a.jsonl", b'{"label":"1"}\n{"label":2}\n', {0: "7", 1: "07"}, b'{"label":"7"}\n{"label":"07"}\n'),
        ("a.jsonl", b'{"label":"a\\/b"}\n{"label" : "c" }', {1: "a/b"}, b'{"label":"a\\/b"}\n{"label" : "a\\/b" }'),
        ("a.jsonl", b'{"label":1}\n{"label":NaN}', {1: "2.50"}, b'{"label":1}\n{"label":2.50}'),
        ("a.jsonl", b'{"Label":1}\n{"a":1}\n{}', {1: "2", 2: "1"}, b'{"Label":1}\n{"a":1,"Label":2}\n{"Label": 1}'),
        ("a.json", b'[{"m":{"label":1},"label":1}]', {0: "2"}, b'[{"m":{"label":1},"label":2}]'),
        ("a.json", b'[{"label":"th\xe9"}]', {0: "\u4e2d"}, b'[{"label":"\\u4e2d"}]'),
    ],
)
def test_only_the_cell_changes(rewritten, name, before, labels, after):
    assert rewritten(name, before, [], labels=labels) == after


def test_a_column_without_a_name_in_a_gzip_file(rewritten):
    new = rewritten("a.csv.gz", gzip.compress(b"a,,c\n1,x,3\n4,y,6\n"), [], labels={0: "y"}, column="column 2")
    assert gzip.decompress(new) == b"a,,c\n1,y,3\n4,y,6\n"


def test_a_file_without_quoting_gets_it_for_a_cell_that_needs_it(rewritten):
    with pytest.warns(InputWarning, match="in quotes"):
        new = rewritten("a.tsv", "a\tlabel\n1\tx\n2\ty\n", [0], labels={1: "p\tq"})
    assert new == b'"a"\t"label"\n"2"\t"p\tq"\n'


def test_each_of_several_files_keeps_its_own_types(tmp_path):
    files = {"a.jsonl": '{"label": 1}\n{"label": 2}\n', "b.csv": "t,label\nx,3\ny,4\n", "c.jsonl": '{"label": "5"}\n'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    edits = CellEdits("label", {1: "3", 2: "1", 3: "1", 4: "2"})
    write_rows([tmp_path / name for name in files], lambda row: row != 2, tmp_path / "new", edits=[edits])
    written = [(tmp_path / "new" / name).read_text() for name in files]
    assert written == ['{"label": 1}\n{"label": 3}\n', "t,label\ny,1\n", '{"label": "2"}\n']


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize(
    ("name", "content", "edits", "message"),
    [
        ("a.csv", "a,label\n1,x\n", CellEdits("class", {0: "y"}), "no column 'class'. Name one of a"),
        ("a.csv", "a,label\n1,x\n", CellEdits("label", {1: "y"}), "no row 1 to change"),
        ("a.csv", "a,label\n1,x\n", CellEdits("label", {0: "#N/A"}), "new values of 'label': read back"),
        ("a.csv", b"a,label\n1,th\xe9\n", CellEdits("label", {0: "\u4e2d"}), "cannot hold the '\u4e2d'"),
        ("a.txt", "a\nb\n", CellEdits("text", {0: "c"}), "is plain text"),
    ],
)
def test_a_refused_edit_writes_nothing(write, name, content, edits, message):
    path = write(name, content)
    with pytest.raises(InputError, match=message):
        write_rows(path, lambda _: True, path.with_stem("new"), edits=[edits])
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("written", ['{"a": 1, "label": 1}', '{"a": 2, "label": 2}'])
def test_reading_back_finds_a_missing_edit_and_a_stray_one(rewritten, monkeypatch, written):
    monkeypatch.setattr(json_edits.JsonEditor, "edit", lambda *_: written)
    with pytest.raises(InputError, match="would differ from them at its row 0"):
        rewritten("a.jsonl", '{"a": 1, "label": 1}', [], labels={0: "2"})
