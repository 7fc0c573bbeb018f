import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.datamodules.io import read_table, write_rows
from lightning_lora.errors import InputError, InputWarning

ROWS = [{"text": "NA", "label": "007"}, {"text": "a, b", "label": "1.50"}]
CLEAN = 'text,label\nNA,007\n"a, b",1.50\n'

cells = st.text("ab é,;|\t\n\"'", max_size=8).map("x{}".format) | st.sampled_from(['"a"', '"', "NA"])


@given(
    st.integers(1, 3).flatmap(lambda n: st.lists(st.lists(cells, min_size=n, max_size=n), min_size=1, max_size=5)),
    st.sampled_from([("rows.csv", ","), ("rows.csv", ";"), ("rows.tsv", "\t")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_round_trips(write, records, rows, kind, quoting):
    header = ["text", "label", "note"][: len(rows[0])]
    name, delimiter = kind if len(header) > 1 or kind[1] != ";" else ("rows.csv", ",")
    csv.writer(content := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    assert records(write(name, content.getvalue())) == [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", ",\n"),
        "\n,\n" + CLEAN.replace("\n", "\n\n"),
        ' Text , LABEL\nNA, 007\n"a, b", 1.50',
        "text;label\nNA;007\na, b;1.50",
        "sep=:\ntext:label\nNA:007\na, b:1.50",
        "text\tlabel\nNA\t007\na, b\t1.50".encode("utf-16"),
        'text\tlabel\nNA\t007\n"a, b"\t1.50',
    ],
)
def test_files_as_people_save_them(write, records, content):
    assert records(write("rows.csv", content)) == ROWS


@pytest.mark.parametrize(
    "texts",
    [
        ['"Open', "plain", 'shut"'],
        ['"Whole"', '"With, a comma"'],
        ['"Yes," he said.', 'A 5" disk', '"All, of it"'],
        ['"Never closed', "plain"],
        ['"Well, yes"', "Well, no"],
    ],
)
def test_bare_quotes_in_tsv_are_text(write, records, texts):
    content = "\ufefflabel\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert records(write("rows.tsv", content)) == [{"label": "1", "text": text} for text in texts]


def test_excel_quotes_a_tsv_for_its_own_list_separator(write, records):
    content = 'text\tscore\n"a; b"\t1,5\nc, d\t2'
    assert [record["text"] for record in records(write("rows.tsv", content))] == ["a; b", "c, d"]


def test_one_column_is_not_split_at_its_punctuation(write, records):
    assert records(write("rows.csv", "text\na; b\nc; d\n")) == [{"text": "a; b"}, {"text": "c; d"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Tickets\nExported today,\n\n" + CLEAN, "skipped 2 rows above the header: line 1, line 2"),
        (CLEAN.replace("007\n", "007\ntext,label\n"), "a repeated header in 1 row: line 3"),
        (f"```csv\n{CLEAN}```", "Markdown fence in 2 rows: line 1, line 5"),
    ],
)
def test_what_is_passed_over_is_counted(write, records, content, message):
    with pytest.warns(InputWarning, match=message):
        assert records(write("rows.csv", content)) == ROWS


def test_a_short_last_row_is_kept_and_named(write, records):
    with pytest.warns(InputWarning, match=r"fewer cells .* in 1 row: line 4"):
        assert len(records(write("rows.csv", CLEAN + "cut"))) == 3


def test_a_spreadsheets_error_is_a_blank_cell(write, records):
    with pytest.warns(InputWarning, match="as a blank cell in 1 row: line 4"):
        assert records(write("rows.csv", CLEAN + "What is #N/A?,#DIV/0!"))[-1] == {"text": "What is #N/A?", "label": ""}


@pytest.mark.parametrize(
    ("more", "totals"),
    [
        ("Total,8.5", [2]),
        ('Grand total:,"8,50"\nAverage,4.3', [2, 3]),
        ("Total,2", [2]),
        ('Subtotal,8.5\nc,1000\nd,2\nSubtotal,"1,002"\nTOTAL,1010.5', [2, 5, 6]),
    ],
)
def test_totals_keep_their_ids_and_are_blank(write, more, totals):
    with pytest.warns(InputWarning, match="skipped a total"):
        table = read_table(path := write("rows.csv", CLEAN + more), "data.train")
    assert [row for row, record in enumerate(table.records()) if not any(record.values())] == table.totals == totals
    with pytest.warns(InputWarning) as warned:
        write_rows(path, bool, path.with_name("kept.csv"))
    assert "no longer add up" in str(warned[-1].message)
    assert "otal" not in path.with_name("kept.csv").read_text()


@pytest.mark.parametrize("more", ["total,the whole amount", "total,3\nc,1", "mean,-2", "Total,", "a total,1"])
def test_rows_that_only_resemble_totals_are_data(write, records, more):
    assert all(record["text"] for record in records(write("rows.csv", CLEAN + more)))


def test_an_unnamed_column_and_a_long_cell_over_several_lines(write):
    table = read_table(write("rows.csv", f',text\n0,"a\n{"b" * 200_000}"\n\n1,c\n'), "data.train")
    assert table.columns == ["column 1", "text"]
    assert [table.place(row) for row in range(2)] == ["line 2", "line 5"]
    assert csv.field_size_limit() < 200_000


@pytest.mark.usefixtures("short_rows")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "a, b,c", "line 4, has 3 cells, and the header on line 1 has 2"),
        ("text,label\na, b,c\nd, e,f", "line 2, has 3 cells"),
        (CLEAN + '"a,b\nc,d', "line 4, has a quote that is never closed"),
        (CLEAN + '"a,b\n"c",d', "line 4, has text after a closing quote, on line 5"),
        (CLEAN + '"a,b\n' + "c,d\n" * 1000, "line 4, is longer than .* a quote that is not closed"),
        (CLEAN + "Total,9", "line 4, starts with 'Total' as a total does, but"),
        (CLEAN + "first half\nsecond half,1", "line 4, has one cell .* line break"),
        ("text,Text\na,b", "line 2, has two different values for 'text'"),
        ("text,label\n", "has no rows"),
        (b"\x7fELF\x02\x01\x01\0\0", "is not a text file"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_bad_input(write, records, content, message):
    with pytest.raises(InputError, match=message):
        records(write("rows.csv", content))
