import json
import os
from pathlib import Path
from unittest import mock

import datasets
import pytest
from datasets import Dataset, DatasetDict

from lightning_lora.datamodules.io import check_source, read_table
from lightning_lora.errors import InputError, InputWarning


@pytest.fixture(autouse=True)
def load_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", load := mock.Mock())
    return load


def make(*names):
    """Files whose one row is their name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps({"text": name}) if ".json" in name else f"text\n{name}")


def texts(source, option="data.train"):
    return [record["text"] for record in read_table(source, option).records()]


def test_rows_count_across_files_and_lead_back_to_them():
    make("part-10.jsonl", "part-2.jsonl")
    Path("more.csv").write_text("label,text\n\na,b\n")
    table = read_table(["part-*.jsonl", Path("more.csv")], "data.train")
    assert [table.record(row)["text"] for row in range(3)] == ["part-2.jsonl", "part-10.jsonl", "b"]
    assert table.columns == ["text", "label"]
    assert (table.origin(2), table.place(1)) == (("more.csv", 3), "part-10.jsonl line 1")


def test_an_empty_file_among_others_is_named():
    make("a.jsonl", "c.jsonl")
    Path("b.jsonl").touch()
    with pytest.warns(InputWarning, match="b.jsonl: it has no rows"):
        assert read_table("*.jsonl", "data.train").origin(1) == ("c.jsonl", 1)


def test_patterns():
    make("rows[1].jsonl", "rows1.jsonl", "deep/er/a.jsonl")
    assert texts("rows[1].jsonl") == ["rows[1].jsonl"]
    assert texts("deep/**") == ["deep/er/a.jsonl"]


def test_a_file_of_the_package():
    assert len(read_table("package:tickets/validation.jsonl", "data.validation")) == 36


@pytest.mark.parametrize(
    ("names", "option", "expected"),
    [
        (["train.csv", "dev.csv", "labels.json"], "data.validation", ["dev.csv"]),
        (["x/train-1.jsonl", "x/train-0.jsonl", "x/test.jsonl"], "data.train", ["x/train-0.jsonl", "x/train-1.jsonl"]),
        (["rows.jsonl", "test.jsonl"], "data.train", ["rows.jsonl"]),
        (["a.jsonl", "b.jsonl", "README.md", ".c.jsonl"], "data.test", ["a.jsonl", "b.jsonl"]),
    ],
)
def test_plain_folders(names, option, expected):
    make(*names)
    with pytest.warns(InputWarning, match=r"skipped \d file"):
        assert texts(".", option) == expected


def test_folders_that_cannot_be_read():
    with pytest.raises(InputError, match="a folder that save_to_disk did not write"):
        texts(".")
    make("train.csv", "train.jsonl")
    with pytest.raises(InputError, match=r"several formats \(.csv, .jsonl\)"):
        texts(".")
    with pytest.raises(InputError, match="has the splits train and no test"):
        texts(".", "data.test")


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ("owner/name-2.5", ("owner/name-2.5", None, None)),
        ("owner/name:main", ("owner/name", "main", None)),
        ("owner/name::train[:5%]", ("owner/name", None, "train[:5%]")),
        ("hf:owner/name.en:main:extra", ("owner/name.en", "main", "extra")),
    ],
)
def test_hub_names(load_dataset, source, arguments):
    rows = Dataset.from_list([{"text": "a"}])
    load_dataset.return_value = rows if arguments[2] else DatasetDict(train=rows)
    check_source(source, "data.train")
    load_dataset.assert_not_called()
    assert texts(source) == ["a"]
    load_dataset.assert_called_once_with(*arguments[:2], split=arguments[2], revision=None)


def test_a_failure_of_the_hub_is_passed_on(load_dataset):
    load_dataset.side_effect = ValueError("Config name is missing.\nPick one of ['main']")
    with pytest.raises(InputError, match=r"owner/name is not a file here.*\['main'\].*owner/name:CONFIG:SPLIT"):
        texts("owner/name")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("corpus/rows.jsnl", "does not exist.*Did you mean 'rows.jsonl'"),
        ("corpus/rows", "does not exist"),
        ("elsewhere/rows.jsonl", "does not exist"),
        ("elsewhere/train", "does not exist"),
        ("corpsu/saved", "does not exist"),
        (Path("owner/name"), "does not exist"),
        ("corpus/*.csv", "matches no file"),
        ("rows.pkl", "a pickle can run code"),
        ("rows.*", "matches rows.pkl"),
        ("https://example.invalid/rows.csv", "URLs are not read"),
        (os.devnull, "not a regular file"),
        ("", "is empty"),
        ([], "an empty list"),
        ({"text": ["a"]}, "a value of type dict"),
    ],
)
def test_sources_that_are_refused_without_the_network(load_dataset, source, message):
    make("corpus/rows.jsonl", "corpus/saved/a.jsonl", "rows.pkl")
    for function in (check_source, read_table):
        with pytest.raises(InputError, match=f"^data.test .*{message}"):
            function(source, "data.test")
    load_dataset.assert_not_called()
