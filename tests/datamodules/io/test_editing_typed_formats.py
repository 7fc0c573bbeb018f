import io
import random
import re
from datetime import date, datetime
from decimal import Decimal
from zipfile import ZipFile

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.styles import Font
from openpyxl.xml.constants import SHEET_MAIN_NS

from lightning_lora.datamodules.io import CellEdits, write_rows
from lightning_lora.errors import InputError, InputWarning
from tests.datamodules.io.workbooks import saved, workbook

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped")

NAMES = {name: name for name in ("b", "a", "=c", "007")}
CLASSES = datasets.ClassLabel(names=["no", "yes", "3"])
# Each column has a type, and pairs of a stored value and its cell. The last value is only ever written by an edit.
COLUMNS = [
    (pa.string(), NAMES.items()),
    (pa.string_view(), NAMES.items()),
    (pa.dictionary(pa.int8(), pa.string(), ordered=True), NAMES.items()),
    (pa.int8(), [(1, "1"), (None, None), (-2, "-2"), (3, "3.0")]),
    (pa.uint64(), [(1, "1"), (2**64 - 1, str(2**64 - 1))]),
    (pa.float32(), [(1.0, "1"), (0.1, "0.1"), (2.123456789, "2.123456789")]),
    (pa.decimal128(5, 2), [(Decimal("1.50"), "1.50"), (Decimal("2.50"), "2.5")]),
    (pa.bool_(), [(True, True), (False, False)]),
    (pa.date32(), [(date(2024, 3, day), f"2024-03-0{day}") for day in (1, 2)]),
    (pa.large_list(pa.string()), [(each, each) for each in (["a"], [], ["a", "b"])]),
    (pa.list_(pa.dictionary(pa.int32(), pa.string())), [(each, each) for each in (["a"], None, ["c", "b"])]),
    (pa.list_(pa.float32(), 2), [(each, each) for each in ([0.0, 1.0], [1, 1])]),
    (pa.struct({"a": pa.int8(), "b": pa.bool_()}), [(each, each) for each in ({"a": 1}, {"a": 0, "b": True})]),
    (pa.map_(pa.string(), pa.int8()), [([("a", 1)], {"a": 1}), ([("b", 0)], {"b": 0})]),
    *([(datasets.Json(), [('["a"]', ["a"]), ('{"b": 1}', {"b": 1})])] if hasattr(datasets, "Json") else []),
    (CLASSES, [(0, "no"), (1, "yes"), (2, "3")]),
    (datasets.List(CLASSES), [([0], ["no"]), ([2, 1], ["3", "yes"])]),
]


def _table(values, label_type):
    schema = pa.schema({"id": pa.int64(), "Label": label_type}, {"by": "me"}) if _is_arrow(label_type) else None
    schema = schema or datasets.Features(id=datasets.Value("int64"), Label=label_type).arrow_schema
    return pa.table({"id": range(len(values)), "Label": values}, schema)


def _is_arrow(label_type):
    return isinstance(label_type, pa.DataType)


def _save(table, kind):
    file = io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, file, row_group_size=7)
    else:
        with getattr(pa.ipc, f"new_{kind}")(file, table.schema) as writer:
            writer.write_table(table, max_chunksize=7)
    return file.getvalue()


def _load(content, kind):
    buffer = pa.py_buffer(content)
    return pq.read_table(buffer) if kind == "parquet" else getattr(pa.ipc, f"open_{kind}")(buffer).read_all()


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
@pytest.mark.parametrize(("label_type", "pairs"), COLUMNS, ids=[str(label_type)[:16] for label_type, _ in COLUMNS])
def test_arrow_formats_equal_a_table_that_was_built_with_the_new_values(rewritten, kind, label_type, pairs):
    rng = random.Random(f"{kind} {label_type}")
    *old_pairs, new_pair = pairs
    values = [stored for stored, _ in rng.choices(old_pairs, k=20)]
    edits = {row: rng.choice([*old_pairs, new_pair]) for row in rng.sample(range(20), 4)} | {9: new_pair}
    dropped = rng.sample(range(10, 20), rng.choice([0, 5]))
    name = "a.parquet" if kind == "parquet" else "a.arrow"
    labels = {row: cell for row, (_, cell) in edits.items()}
    new = _load(rewritten(name, _save(_table(values, label_type), kind), dropped, labels=labels), kind)

    changed = [edits[row][0] if row in edits else value for row, value in enumerate(values)]
    expected = _load(_save(_table(changed, label_type), kind), kind)
    assert new.schema.equals(expected.schema, check_metadata=True)
    assert new.to_pylist() == [row for row in expected.to_pylist() if row["id"] not in dropped]


def test_the_categories_of_pandas_keep_their_order(rewritten):
    labels = pd.Categorical(["high", "low"] * 200, categories=["low", "mid", "high"], ordered=True)
    file = io.BytesIO()
    pd.DataFrame({"label": labels}).to_feather(file)
    new = pd.read_feather(io.BytesIO(rewritten("a.feather", file.getvalue(), [], labels={300: "mid"})))
    labels[300] = "mid"
    pd.testing.assert_series_equal(new["label"], pd.Series(labels, name="label"))


@pytest.mark.parametrize(
    ("label_type", "old", "value", "message"),
    [
        (pa.int64(), [1], "2.5", r"row 0, cannot get the value '2.5' in the column 'Label', which has the type int64"),
        (pa.int8(), [1], "300", "which has the type int8"),
        (pa.decimal128(5, 2), [Decimal(1)], "2.125", "which has the type decimal"),
        (pa.int64(), [1], ["a"], "which has the type int64"),
        (pa.list_(pa.int8(), 2), [[0, 1]], [1], "which has the type fixed_size_list"),
        (pa.null(), [None], "a", "which has the type null"),
        (pa.dictionary(pa.int8(), pa.string()), list(map(str, range(128))), "a", "no room for another category"),
        (CLASSES, [0], "maybe", "whose classes are 'no', 'yes'"),
    ],
)
def test_a_value_that_the_column_cannot_hold_is_refused(rewritten, label_type, old, value, message):
    with pytest.raises(InputError, match=message):
        rewritten("a.arrow", _save(_table(old, label_type), "file"), [], labels={0: value})


@pytest.fixture
def splits():
    train = datasets.Dataset(_table([0, 1, 1], CLASSES))
    return datasets.DatasetDict(train=train, test=train.select([1]))


@pytest.mark.parametrize(("dropped", "expected"), [([], [0, 1, 0]), ([1], [0, 0])])
def test_a_saved_folder_gets_new_labels_in_its_training_split(tmp_path, splits, dropped, expected):
    splits.with_format("numpy", columns=["Label"]).save_to_disk(tmp_path / "old")
    write_rows(
        tmp_path / "old", lambda row: row not in dropped, tmp_path / "new", edits=[CellEdits("label", {2: "no"})]
    )
    old, new = (datasets.load_from_disk(tmp_path / name) for name in ("old", "new"))
    assert {name: split.data["Label"].to_pylist() for name, split in new.items()} == {"train": expected, "test": [1]}
    assert (new["train"].features, new["train"].format) == (old["train"].features, old["train"].format)
    assert new["train"]._fingerprint != old["train"]._fingerprint


def test_a_hub_data_set_gets_new_labels(tmp_path, splits, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: splits)
    with pytest.warns(InputWarning, match="written as Parquet"):
        write_rows("hf:owner/name", bool, tmp_path / "new.parquet", edits=[CellEdits("label", {2: "3"})])
    assert pq.read_table(tmp_path / "new.parquet").to_pydict() == {"id": [1, 2], "Label": [1, 2]}


def _sheet(content):
    return openpyxl.load_workbook(io.BytesIO(content)).active


def _labelled_book(cells):
    """A workbook whose labels have these values and number formats, and whose every other label is bold."""
    book = workbook([["Id", "Label", "Text"], *([row, value, "t"] for row, (value, _) in enumerate(cells))])
    for row, (_, code) in enumerate(cells):
        book.active.cell(row + 2, 2).number_format = code
        book.active.cell(row + 2, 2).font = Font(bold=row % 2 == 1)
    return book


def _with_prefixes(xml):
    return re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x=") if "<sheetData" in xml else xml


DISPLAYED = {
    "spam": ("spam", "General"),
    " <a&b> ": (" <a&b> ", "General"),
    "7": ("7", "@"),
    "3": (3, "General"),
    "26%": (0.255, "0%"),
    "00501": (501, "00000"),
    "TRUE": (True, "General"),
    "05/03/2024": (datetime(2024, 3, 5), "dd/mm/yyyy"),
}


@pytest.mark.parametrize("edit", [str, _with_prefixes, lambda xml: re.sub(r' r="[A-Z]*\d+"', "", xml)])
@pytest.mark.parametrize("drops", [0, 5])
def test_a_workbooks_cell_becomes_like_that_of_another_row(rewritten, edit, drops):
    rng = random.Random(drops)
    texts = rng.sample([*DISPLAYED] * 2, 2 * len(DISPLAYED))
    labels = dict(zip(rng.sample(range(len(texts)), len(DISPLAYED)), DISPLAYED, strict=True))
    dropped = rng.sample(range(len(texts)), drops)
    content = saved(_labelled_book([DISPLAYED[text] for text in texts]), edit)
    sheet = _sheet(rewritten("a.xlsx", content, dropped, labels=labels))
    written = [(row.value, label.value, label.number_format, text.value) for row, label, text in list(sheet)[1:]]
    expected = [(row, *DISPLAYED[labels.get(row, text)], "t") for row, text in enumerate(texts) if row not in dropped]
    assert written == expected


@pytest.mark.parametrize(
    ("old", "code", "value", "stored", "data_type"),
    [
        ("a", "General", "=SUM(A1)", "=SUM(A1)", "s"),
        ("a", "General", " x<y\n", " x<y\n", "s"),
        ("1", "General", "2", "2", "s"),
        ("a", "General", ["a", "b"], '["a", "b"]', "s"),
        (1, "General", "2.5", 2.5, "n"),
        (1, "General", "other", "other", "s"),
        (3.4, "0", "3", 3, "n"),
        (0.5, "0%", "0.255", 0.255, "n"),
        (0.5, "0%", "30%", 0.3, "n"),
        (1, '"$"#,##0.00;("$"#,##0.00)', "($1,200.50)", -1200.5, "n"),
        (True, "General", "FALSE", False, "b"),
        (True, "General", False, False, "b"),
    ],
)
def test_a_new_value_takes_the_cells_type_and_style(rewritten, old, code, value, stored, data_type):
    cell = _sheet(rewritten("a.xlsx", saved(_labelled_book([(old, code)] * 2)), [], labels={1: value}))["B3"]
    assert (cell.value, cell.data_type, cell.number_format, cell.font.b) == (stored, data_type, code, True)


def test_a_cell_that_the_sheet_lacks_is_added(rewritten):
    rows = [["Id", "Note", "Label", "Text"], [0, "n", 1, "t"], [1, None, None, "t"], [2], [3, "n", 1, "t"]]
    sheet = _sheet(rewritten("a.xlsx", saved(workbook(rows)), [], labels={1: "1", 2: "2"}))
    assert list(sheet.values)[2:4] == [(1, None, 1, "t"), (2, None, 2, None)]


@pytest.mark.filterwarnings("ignore:.*spreadsheet error")
def test_an_error_in_a_column_of_numbers_is_replaced_by_a_number(rewritten):
    content = saved(workbook([["Id", "Label"], [0, "#N/A"], [1, 4]]))
    assert _sheet(rewritten("a.xlsx", content, [], labels={0: "2"}))["B2"].value == 2


def _with_shared_strings(book):
    """Save a workbook whose texts are shared strings, as Excel does."""
    strings = {}
    content_type = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"

    def share(xml):
        inline = r't="inlineStr"><is>(.*?)</is>'
        xml = re.sub(inline, lambda found: f't="s"><v>{strings.setdefault(found[1], len(strings))}</v>', xml)
        entry = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{content_type}"/>'
        return xml.replace("</Types>", f"{entry}</Types>")

    content = io.BytesIO(saved(book, share))
    assert strings
    with ZipFile(content, "a") as archive:
        items = "".join(f"<si>{text}</si>" for text in strings)
        archive.writestr("xl/sharedStrings.xml", f'<sst xmlns="{SHEET_MAIN_NS}">{items}</sst>')
    return content.getvalue()


def test_a_shared_string_stays_for_the_cells_that_use_it(rewritten):
    book = workbook([["Text", "Label"], ["dropped", "rare"], ["ham", "ham"], ["b", "secret"]])
    new = rewritten("a.xlsx", _with_shared_strings(book), [0], labels={1: "rare", 2: "ham"})
    assert list(_sheet(new).values)[1:] == [("ham", "rare"), ("b", "ham")]
    with ZipFile(io.BytesIO(new)) as archive:
        assert not re.search(b"secret|dropped", b"".join(map(archive.read, archive.namelist())))


@pytest.mark.parametrize(("row", "dropped"), [(0, []), (1, []), (2, [0]), (1, [0, 3])])
def test_a_merged_label_changes_for_one_row_only(rewritten, row, dropped):
    book = workbook([["Id", "Label"], [0, "a"], [1], [2], [3, "b"], [4]])
    book.active.merge_cells("B2:B4")
    book.active.merge_cells("B5:B6")
    with pytest.warns(InputWarning, match="unmerged 1 range with a new value: B2:B4"):
        sheet = _sheet(rewritten("a.xlsx", saved(book), dropped, labels={row: "b"}))
    kept = [(each, "b" if each == row else "a") for each in range(3) if each not in dropped]
    assert list(sheet.values)[1 : len(kept) + 2] == [*kept, (4 if 3 in dropped else 3, "b")]
    assert len(sheet.merged_cells.ranges) == 1


def test_a_label_under_another_columns_merged_cell_is_refused(rewritten):
    book = workbook([["Text", "Label"], ["a", "x"], ["b"], ["c", "y"]])
    book.active.merge_cells("A3:B3")
    with pytest.raises(InputError, match="inside the merged cells A3:B3"):
        rewritten("a.xlsx", saved(book), [], labels={1: "x"})


def _with_results(xml):
    return re.sub(r"</f><v\s*(/>|></v>)", "</f><v>2</v>", xml)


def test_the_formulas_of_other_columns_stay_if_no_row_is_dropped(rewritten):
    book = workbook([["Id", "Label"], [1, "a"], ["=A2+1", "b"]])
    sheet = _sheet(rewritten("a.xlsx", saved(book, _with_results), [], labels={1: "a"}))
    assert list(sheet.values)[1:] == [(1, "a"), ("=A2+1", "a")]


def test_a_label_that_a_formula_copies_does_not_spread(rewritten):
    book = workbook([["Id", "Label"], [0, "=1+1"], [1, "=B2"], [2, 5]])
    with pytest.warns(InputWarning, match="replaced 2 formulas"):
        sheet = _sheet(rewritten("a.xlsx", saved(book, _with_results), [], labels={0: "5", 2: "2"}))
    assert list(sheet.values)[1:] == [(0, 5), (1, 2), (2, 2)]
