import gzip
from datetime import datetime

import openpyxl
import pytest

from lightning_lora import LoRAClassifier
from lightning_lora.datamodules import ClassificationDataModule
from lightning_lora.datamodules.io import limits, read_table, write_rows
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
    expected = ["007", "3", "0.3", "NA", "TRUE", "2024-01-02 0:00:00", "2024-01-02 3:04:00", "a\nb"]
    assert [record["text"] for record in records(path)] == expected


def test_a_table_under_a_title_keeps_the_row_numbers_of_its_sheet(workbook):
    path = workbook(rows=[["Tickets"], [], *([None, *row] for row in GRID)])
    with pytest.warns(InputWarning, match="skipped 1 row above the header: row 1"):
        table = read_table(path, "data.train")
    assert (list(table.records()), table.origin(0), table.place(0)) == (ROWS, (str(path), 4), "row 4")


def test_the_sheet_is_the_split_or_else_the_first_table(workbook, records):
    with pytest.warns(InputWarning, match="read the sheet 'rows', and skipped 1 sheet: 'cover'"):
        assert records(workbook(cover=[["Read me"]], rows=GRID)) == ROWS
    with pytest.warns(InputWarning, match="skipped 1 sheet: 'train'"):
        assert records(workbook(train=[*GRID, ["c", "d"]], Test=GRID), "data.test") == ROWS


@pytest.mark.parametrize(("value", "message"), [("=1+1", "a formula with no result"), ("#REF!", "a spreadsheet error")])
def test_cells_without_a_value_are_counted(workbook, records, value, message):
    with pytest.warns(InputWarning, match=f"{message}.* in 1 row: row 4"):
        assert not records(workbook(rows=[*GRID, [None, "c"], ["d", value]]))[-1]["label"]


def test_scores_keep_their_digits_and_classes_are_named_as_shown(workbook, base):
    def labels(values, number_format, **options):
        formats = [(f"B{row}", number_format) for row in (2, 3)]
        path = workbook(formats, rows=[GRID[0], *zip("ab", values, strict=True)])
        data = ClassificationDataModule(path, **options)
        data.load_for(LoRAClassifier(base))
        return data.rows("train").settings.labels or data.rows("train").batch([0, 1])["labels"].tolist()

    assert labels([0.255, 0.2], "0%") == pytest.approx([0.255, 0.2])
    assert labels([1234.56, -3], '"$"#,##0;("$"#,##0)') == pytest.approx([1234.56, -3])
    assert labels([0.1, 0.2], "0%") == ["10%", "20%"]
    assert labels([0.1, 0.2], "0%", regression=True) == pytest.approx([0.1, 0.2])
    assert labels([3.4, 2], "0") == pytest.approx([3.4, 2])
    assert labels([1000, 2000], "#,##0") == ["1,000", "2,000"]
    assert labels([1, 2], '"Tier "0') == ["Tier 1", "Tier 2"]


def test_the_fingerprint_is_that_of_the_stored_values(workbook):
    formatted = read_table(workbook([("B2", "0%")], rows=[GRID[0], ["a", 0.2]]), "data.train")
    assert formatted.record(0) == {"text": "a", "label": "20%"}
    assert formatted.fingerprint == read_table([{"text": "a", "label": 0.2}], "data.train").fingerprint


@pytest.mark.parametrize("gone", [0, 1])
def test_a_merged_cell_counts_for_all_its_rows_and_survives_their_filtering(workbook, records, gone):
    book = openpyxl.load_workbook(path := workbook(rows=[*GRID, ["c"], ["d"], ["e", "f"]]))
    book["rows"].merge_cells("B2:B4")
    book.save(path)
    expected = [{"text": text, "label": label} for text, label in zip("acde", "bbbf", strict=True)]
    assert records(path) == expected
    write_rows(path, lambda row: row != gone, path.with_name("kept.xlsx"))
    assert records(path.with_name("kept.xlsx")) == expected[:gone] + expected[gone + 1 :]


def test_a_header_that_is_merged_over_two_rows_gives_no_data(workbook, records):
    book = openpyxl.load_workbook(path := workbook(rows=[GRID[0], [None, "(one word)"], GRID[1]]))
    book["rows"].merge_cells("A1:A2")
    book.save(path)
    with pytest.warns(InputWarning, match="the header's second row, row 2"):
        assert records(path) == [{"text": "", "label": ""}, *ROWS]


def test_sheets_with_the_same_columns_are_refused(workbook, records):
    with pytest.raises(InputError, match=r"same columns in the sheets 'May', 'June'.*rename .* to 'train'"):
        records(workbook(May=GRID, June=[["June"], *GRID, ["c", "d"]]))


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
