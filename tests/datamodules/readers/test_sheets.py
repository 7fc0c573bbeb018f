import gzip
from datetime import datetime

import openpyxl
import pytest

from lightning_lora.datamodules.readers import limits, read
from lightning_lora.errors import InputError, InputWarning

GRID = [["Text", "label"], ["a", "b"]]
ROWS = [{"text": "a", "label": "b"}]


@pytest.fixture
def workbook(tmp_path):
    def workbook(formats=(), **sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        for address, number_format in formats:
            sheet[address].number_format = number_format
        book.save(tmp_path / "rows.xlsx")
        return tmp_path / "rows.xlsx"

    return workbook


def test_cells_are_read_as_they_are_shown(workbook, records):
    values = [7, 3.0, 0.1 + 0.2, "NA", True, datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4), "a_x000D_\nb"]
    path = workbook([("A2", "000")], rows=[["text"], *([value] for value in values)])
    expected = ["007", "3", "0.3", "NA", True, "2024-01-02", "2024-01-02T03:04:00", "a\nb"]
    assert [record["text"] for record in records(path)] == expected


def test_a_table_under_a_title_keeps_the_row_numbers_of_its_sheet(workbook):
    path = workbook(rows=[["Tickets"], [], *([None, *row] for row in GRID)])
    with pytest.warns(InputWarning, match="passed over 1 row above the header: row 1"):
        table = read(path, "data.train")
    assert (list(table.records()), table.origin(0), table.place(0)) == (ROWS, (str(path), 4), "row 4")


def test_the_sheet_is_the_split_or_else_the_first_table(workbook, records):
    with pytest.warns(InputWarning, match="read the sheet 'rows', and passed over 1 sheet: 'cover'"):
        assert records(workbook(cover=[["Read me"]], rows=GRID)) == ROWS
    with pytest.warns(InputWarning, match="passed over 1 sheet: 'train'"):
        assert records(workbook(train=[*GRID, ["c", "d"]], Test=GRID), "data.test") == ROWS


@pytest.mark.parametrize(("value", "message"), [("=1+1", "a formula with no result"), ("#REF!", "an error")])
def test_cells_without_a_value_are_counted(workbook, records, value, message):
    with pytest.warns(InputWarning, match=f"{message}.* in 1 row: row 4"):
        records(workbook(rows=[*GRID, [None, "c"], ["d", value]]))


def test_gzip_and_a_wrong_suffix(workbook, write, records):
    assert records(write("rows.csv.gz", gzip.compress(workbook(rows=GRID).read_bytes()))) == ROWS


@pytest.mark.usefixtures("cache")
def test_workbooks_that_cannot_be_read(workbook, write, records, monkeypatch):
    path = workbook(rows=GRID)
    with pytest.raises(InputError, match="is not a whole xlsx workbook"):
        records(write("rows.xlsx", path.read_bytes()[:-100]))
    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 1000)
    with pytest.raises(InputError, match="the limit is 1,000"):
        records(path)
