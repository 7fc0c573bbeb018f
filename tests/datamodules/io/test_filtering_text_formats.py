import csv
import gzip
import io
import json
import random

import pytest

from lightning_lora.errors import InputWarning

PIECES = ["a", "é", "😀", " ", ",", ";", "\t", '"', "\n", "\\", "}", "]", "\u2028", "1.50"]


def _delimited(rows, ending, delimiter):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([["Text", "Id"], *(row.values() for row in rows)])
    return text.getvalue().replace("\n", ending)


def _json(value, ending, **options):
    return json.dumps(value, ensure_ascii=False, **options).replace("\n", ending)


SAVERS = {
    "rows.csv": lambda rows, ending: _delimited(rows, ending, ";"),
    "rows.tsv": lambda rows, ending: _delimited(rows, ending, "\t"),
    "rows.jsonl": lambda rows, ending: "".join(_json(row, ending) + ending for row in rows),
    "jq.jsonl": lambda rows, ending: ending.join(_json(row, ending, indent=1) for row in rows),
    "array.json": lambda rows, ending: _json(rows, ending),
    "splits.json": lambda rows, ending: _json({"test": [{"a": 1}], "Train": rows, "dev": [{}]}, ending, indent=2),
    "rows.txt": lambda rows, ending: "".join("- " + row["Text"].replace("\n", "") + ending for row in rows),
}


@pytest.mark.parametrize("name", SAVERS)
def test_the_output_is_what_saving_only_the_kept_rows_gives(rewritten, name):
    rng = random.Random(name)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-be"):
        for ending in ("\n", "\r\n", "\r"):
            rows = [{"Text": "".join(rng.choices(PIECES, k=6)), "Id": row} for row in range(rng.randint(2, 8))]
            dropped = rng.sample(range(len(rows)), rng.randrange(1, len(rows)))
            kept = [row for row in rows if row["Id"] not in dropped]
            mark = "\ufeff" if encoding == "utf-32-be" else rng.choice(["\ufeff", ""])
            before, after = ((mark + SAVERS[name](each, ending)).encode(encoding) for each in (rows, kept))
            assert rewritten(name, before, dropped) == after


@pytest.mark.parametrize("name", ["rows.csv", "array.json"])
def test_a_file_larger_than_the_readers_buffers(rewritten, name):
    rows = [{"Text": "é\n" * 200, "Id": row} for row in range(300)]
    assert rewritten(name, SAVERS[name](rows, "\r\n"), range(0, 300, 2)).decode() == SAVERS[name](rows[1::2], "\r\n")


@pytest.mark.filterwarnings("ignore:.*(skipped|Windows-1252)")
@pytest.mark.parametrize(
    ("name", "before", "dropped", "after"),
    [
        ("a.csv", b"sep=;\nTitle\n\nA;B\n1;x\nA;B\nth\xe9;07\n3;y", [0, 2], b"sep=;\nTitle\n\nA;B\nA;B\nth\xe9;07\n"),
        ("a.csv", b"a,b\r\r\n1,2\r\r\n3,4\r\r\n", [0], b"a,b\r\r\n3,4\r\r\n"),
        ("a.tsv", b'a\tb\n"x" y\t1\n"z\t2\nw\t3\n', [1], b'a\tb\n"x" y\t1\nw\t3\n'),
        ("a.jsonl", b'{"a":1.50}\n{"a":2}{"A": 1E3}\n\n{"a":NaN}\n', [1], b'{"a":1.50}\n{"A": 1E3}\n\n{"a":NaN}\n'),
        ("a.json", b'{"n":2, "data":[ {"a":1} ,{"a":2} ], "z":[]}', [1], b'{"n":2, "data":[ {"a":1} ], "z":[]}'),
        ("a.txt", b"a\nb\n\nc\n", [1], b"a\n\nc\n"),
    ],
)
def test_what_surrounds_the_rows_stays(rewritten, name, before, dropped, after):
    assert rewritten(name, before, dropped) == after


def test_paragraphs_keep_one_gap_between_them(rewritten):
    assert rewritten("a.txt", "a\nb\n\nc\nd\n\ne\n\nf\n", [0, 2], "paragraph") == b"c\nd\n\nf\n"


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv"])
def test_gzip_stays_whether_or_not_the_name_shows_it(rewritten, name):
    assert gzip.decompress(rewritten(name, gzip.compress(b"a,b\n1,2\n3,4\n"), [0])) == b"a,b\n3,4\n"


@pytest.mark.parametrize(
    ("name", "before", "after", "message"),
    [
        ("a.tsv", 'a\tb\n"x" y\t1\n"p, q"\t2\n', '"a"\t"b"\n"""p, q"""\t"2"\n', "in quotes"),
        ("a.jsonl", '{"a":[1]}\n{"a":[2]}\n', '[{"a":[2]}\n]', "in an array"),
    ],
)
def test_rows_that_alone_would_be_misread_are_spelled_out(rewritten, name, before, after, message):
    with pytest.warns(InputWarning, match=message):
        assert rewritten(name, before, [0]).decode() == after


def test_long_cells_leave_the_limit_of_the_csv_module_as_it_was(rewritten):
    limit = csv.field_size_limit()
    row = "1," + "x" * (limit + 1) + "\n"
    assert rewritten("a.csv", "a,b\n" + row * 2, [0]).decode() == "a,b\n" + row
    assert csv.field_size_limit() == limit
