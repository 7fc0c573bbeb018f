import gzip
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image, Value
from pyarrow import parquet

from lightning_lora.datamodules.io import read_table
from lightning_lora.errors import InputError, InputWarning

ROWS = [{"text": "a"}, {"text": "b"}]
FRAME = pd.DataFrame(
    {
        " Count": [3, None],
        "share": np.array([0.1, 2.5], dtype=np.float32),
        "id": pd.array([2**60 + 1, None], dtype="Int64"),
        "day": pd.to_datetime(["2024-01-02", None]),
        "price": [Decimal("1.50"), None],
        "flag": [True, False],
        "blob": [b"abc", None],
        "text": ["NA", None],
    }
)
CELLS = {"count": "3", "share": "0.1", "id": str(2**60 + 1), "day": "2024-01-02", "price": "1.50", "flag": True}
FIRST = CELLS | {"blob": {"bytes": 3}, "text": "NA"}


def test_typed_cells_become_the_text_that_a_user_expects(tmp_path, write, records):
    FRAME.to_parquet(tmp_path / "rows.parquet")
    FRAME.to_feather(tmp_path / "rows.arrow")
    packed = write("rows.parquet.gz", gzip.compress((tmp_path / "rows.parquet").read_bytes()))
    rows = [{name: FRAME[name].array[row] for name in FRAME} for row in range(2)]
    for source in (FRAME, rows, Dataset.from_pandas(FRAME), tmp_path / "rows.parquet", tmp_path / "rows.arrow", packed):
        assert records(source) == [FIRST, dict.fromkeys(FIRST) | {"share": "2.5", "flag": False}]


def test_the_padding_of_structs_invents_no_keys(tmp_path, records):
    rows = [{"calls": [{"arguments": {"City": "a"}}, {"arguments": {"days": 2.5}, "id": 1}]}]
    parquet.write_table(table := pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for source in (rows, tmp_path / "rows.parquet", Dataset(table), table.to_pandas()):
        assert records(source) == rows


def test_a_null_that_the_user_wrote_stays(records):
    rows = [{"call": {"city": None}}]
    assert records(rows) == rows


def test_classes_are_named_and_images_are_not_decoded(tmp_path):
    features = Features({"Label": ClassLabel(names=["no", "yes"]), "pictures": datasets.List(Image())})
    pictures = [[{"bytes": b"not an image", "path": None}], []]
    dataset = Dataset.from_dict({"Label": [1, -1], "pictures": pictures}, features)
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in (dataset, tmp_path / "saved", tmp_path / "rows.parquet"):
        table = read_table(source, "data.train")
        assert table.class_names == {"label": ["no", "yes"]}
        assert list(table.records()) == [
            {"label": "yes", "pictures": [{"type": "image"}]},
            {"label": None, "pictures": []},
        ]
        assert (table.origin(1)[1], table.place(1)) == (None, "row 1")


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="Needs the Json feature")
def test_a_json_feature_is_decoded(records):
    rows = [{"text": "a", "call": {"days": 2, "city": None}}]
    assert records(Dataset.from_list(rows, Features({"text": Value("string"), "call": datasets.Json()}))) == rows


def test_a_dataset_is_read_in_its_order_whatever_its_format(records):
    dataset = Dataset.from_list(ROWS)
    assert records(dataset) == ROWS
    assert records(dataset.select([1, 0]).with_transform(lambda _: {})) == ROWS[::-1]


def test_splits(tmp_path, records):
    splits = DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(ROWS[1:]))
    splits.save_to_disk(tmp_path)
    for source in (splits, tmp_path):
        assert (records(source), records(source, "data.test")) == (ROWS, ROWS[1:])
        with pytest.warns(InputWarning, match="its test split is used"):
            assert records(source, "data.validation") == ROWS[1:]
    assert records(tmp_path / "test") == ROWS[1:]


def test_a_named_index_is_a_column(records):
    assert records(pd.DataFrame([{"text": "a", 0: "b"}]).set_index("text")) == [{"text": "a", "0": "b"}]


@pytest.mark.usefixtures("short_rows")
def test_bad_input(tmp_path, write, records):
    DatasetDict(part=Dataset.from_list(ROWS)).save_to_disk(tmp_path)
    next(tmp_path.glob("part/*.arrow")).write_bytes(b"cut")
    loop = {}
    loop["self"] = loop
    for source, message in (
        (tmp_path, "has the splits part and no train"),
        (tmp_path / "part", "is damaged or empty"),
        (write("rows.parquet", FRAME.to_parquet()[:-20]), "is not a whole Parquet file"),
        ([*ROWS, "c"], "data.train, row 2, is 'c', not a dict"),
        ([loop], "row 0, is nested too deeply"),
        ([{"text": "a" * 1001}], "row 0, is longer than"),
        ([dict.fromkeys(range(20_001), "")], "row 0, brings the columns to more than 20,000"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"),
        (pd.DataFrame(), "data.train has no rows"),
    ):
        with pytest.raises(InputError, match=message):
            records(source)
