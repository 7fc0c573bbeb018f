import io
import random
import re
from zipfile import ZipFile

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.comments import Comment
from openpyxl.styles import Font
from openpyxl.worksheet.datavalidation import DataValidation
from openpyxl.worksheet.table import Table

from lightning_lora.datamodules.io import write_rows
from lightning_lora.errors import InputError, InputWarning
from tests.datamodules.io.workbooks import saved, workbook

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped")


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_arrow_formats_keep_their_types_and_metadata(rewritten, kind):
    ids = range(600)
    columns = {
        "Text": pa.array(map(str, ids), pa.string_view()),
        "label": pa.array(["ab"[row % 2] for row in ids]).dictionary_encode(),
        "blob": [[{"bytes": bytes([row % 256])}] for row in ids],
        "weight": pa.array(ids, pa.float32()),
    }
    table, file = pa.table(columns, metadata={"by": "me"}), io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, file, row_group_size=250, compression="zstd")
    else:
        with getattr(pa.ipc, f"new_{kind}")(file, table.schema) as writer:
            writer.write_table(table, max_chunksize=250)
    dropped = {*random.Random(0).sample(ids, 100), *range(250, 512)}
    new = pa.py_buffer(rewritten("a.parquet" if kind == "parquet" else "a.arrow", file.getvalue(), dropped))

    load = pq.read_table if kind == "parquet" else lambda data: getattr(pa.ipc, f"open_{kind}")(data).read_all()
    assert load(new).schema.equals(load(pa.py_buffer(file.getvalue())).schema, check_metadata=True)
    assert load(new).to_pylist() == [row for index, row in enumerate(table.to_pylist()) if index not in dropped]
    if kind == "parquet":
        assert pq.read_metadata(new).row_group(0).column(0).compression == "ZSTD"


@pytest.fixture
def splits():
    train = datasets.Dataset.from_dict({"Text": ["a", "b", "c"], "label": [0, 1, 1]})
    train = train.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    return datasets.DatasetDict(train=train, test=train.select([1]))


def test_a_saved_folder_keeps_its_other_splits(tmp_path, splits):
    splits.save_to_disk(tmp_path / "old")
    write_rows(tmp_path / "old", lambda row: row != 1, tmp_path / "new")
    new = datasets.load_from_disk(tmp_path / "new")
    assert {name: list(split["Text"]) for name, split in new.items()} == {"train": ["a", "c"], "test": ["b"]}
    assert new["train"].features == splits["train"].features
    write_rows(tmp_path / "old" / "train", lambda row: row == 1, tmp_path / "one")
    assert list(datasets.load_from_disk(tmp_path / "one")["Text"]) == ["b"]


def test_a_hub_data_set_becomes_parquet(tmp_path, splits, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: splits)
    with pytest.raises(InputError, match=r"as Parquet. Name it .*new\.parquet"):
        write_rows("hf:owner/name", bool, tmp_path / "new.csv")
    with pytest.warns(InputWarning, match="written as Parquet"):
        write_rows("hf:owner/name", bool, tmp_path / "new.parquet")
    new = pq.read_table(tmp_path / "new.parquet")
    assert new.to_pydict() == {"Text": ["b", "c"], "label": [1, 1]}
    assert datasets.Features.from_arrow_schema(new.schema) == splits["train"].features


@pytest.mark.parametrize("seed", range(3))
def test_a_sheet_closes_up(rewritten, seed):
    rng = random.Random(seed)
    rows = [("Text", "Id"), *(("".join(rng.choices('a<>&"\n é', k=8)) + "</row>", row) for row in range(12))]
    dropped = rng.sample(range(12), 5)
    # Rows and cells need not state their addresses.
    content = saved(workbook(rows), lambda xml: re.sub(r' r="[A-Z]*\d+"', "", xml) if seed == 0 else xml)
    sheet = openpyxl.load_workbook(io.BytesIO(rewritten("a.xlsx", content, dropped))).active
    assert list(sheet.values) == [row for row in rows if row[1] not in dropped]


def test_what_belongs_to_a_row_moves_or_goes_with_it(rewritten):
    book = workbook([["Text", "Twice"], ["secret", 1], ["b", "=B2*2"], ["c", 3]])
    sheet = book.active
    sheet["A2"].comment, sheet["A4"].comment = Comment("gone", ""), Comment("stays", "")
    sheet["A2"].hyperlink, sheet["A4"].font = "#A1", Font(bold=True)
    sheet.merge_cells("C4:D4")
    sheet.add_table(Table(displayName="Rows", ref="A1:B4"))
    sheet.add_data_validation(DataValidation(type="custom", formula1='B4<>"B4"', sqref="B2 B4"))
    book.create_sheet("Sums").append(["=SUM('My rows'!$B$2:$B$4)", "='My rows'!A2", "=A4"])
    content = saved(book, lambda xml: re.sub(r"(B2\*2</f>)<v\s*(/>|></v>)", r"\1<v>2</v>", xml))
    with pytest.warns(InputWarning, match="replaced 1 formula in the sheet 'My rows'"):
        new = io.BytesIO(rewritten("a.xlsx", content, [0]))

    sheet, sums = openpyxl.load_workbook(new)
    assert [row[:2] for row in sheet.values] == [("Text", "Twice"), ("b", 2), ("c", 3)]
    assert (sheet["A2"].comment, sheet["A2"].hyperlink) == (None, None)
    assert (sheet["A3"].comment.text, sheet["A3"].font.b) == ("stays", True)
    (rule,) = sheet.data_validations.dataValidation
    assert (str(rule.sqref), rule.formula1) == ("B3", 'B3<>"B4"')
    assert (str(sheet.merged_cells), sheet.tables["Rows"].ref) == ("C3:D3", "A1:B3")
    assert list(sums.values) == [("=SUM('My rows'!$B$2:$B$3)", "='My rows'!#REF!", "=A4")]
    with ZipFile(new) as archive:
        everything = b"".join(map(archive.read, archive.namelist()))
    assert not re.search(rb"secret|<hyperlinks", everything)
    assert re.findall(rb":Row>(\d+)", everything) == [b"2"]


def test_titles_go_if_they_would_outnumber_the_rows(rewritten):
    book = workbook([["One"], ["Two"], ["Three"], ["Text", "Id"], *(["a", row] for row in range(4))])
    with pytest.warns(InputWarning, match="rows above the header were left out"):
        new = rewritten("a.xlsx", saved(book), [0, 1, 2])
    assert list(openpyxl.load_workbook(io.BytesIO(new)).active.values) == [("Text", "Id"), ("a", 3)]


def test_no_trace_is_left_of_excels_shared_formulas_and_their_list(rewritten):
    edits = {
        r"<v>7</v>": '<f t="shared" ref="B2:B3" si="0">ROW()+5</f><v>7</v>',
        r"<v>8</v>": '<f t="shared" si="0"/><v>8</v>',
        "</Types>": '<Override PartName="/xl/calcChain.xml" ContentType="application/xml"/></Types>',
    }
    book = workbook([["Text", "Id"], ["a", 7], ["b", 8]])
    content = io.BytesIO(saved(book, lambda xml: re.sub("|".join(edits), lambda found: edits[found[0]], xml)))
    with ZipFile(content, "a") as archive:
        archive.writestr("xl/calcChain.xml", '<calcChain><c r="B2"/><c r="B3"/></calcChain>')
    with pytest.warns(InputWarning, match="replaced 1 formula"):
        new = io.BytesIO(rewritten("a.xlsx", content.getvalue(), [0]))
    assert list(openpyxl.load_workbook(new).active.values) == [("Text", "Id"), ("b", 8)]
    with ZipFile(new) as archive:
        assert b"calcChain" not in b"".join(map(archive.read, archive.namelist()))
