import json
import os
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from lightning_lora.datamodules.io import delimited, read_table, store
from lightning_lora.errors import InputError, InputWarning

pytestmark = pytest.mark.usefixtures("cache")
ROWS = [{"text": f"row {row}"} for row in range(1000)]


@pytest.fixture
def path(write):
    return write("rows.jsonl", "\n".join(map(json.dumps, ROWS)))


@pytest.fixture
def progress():
    """Is called once for each parsing."""
    return mock.Mock(side_effect=lambda items, _: items)


def test_a_pickled_table_is_small_and_finds_every_row(path, monkeypatch):
    monkeypatch.setattr(store, "_BATCH_CHARACTERS", 1000)
    pickled = pickle.dumps(read_table(path, "data.train"))
    table = pickle.loads(pickled)
    assert len(pickled) < 2000
    assert [table.record(row) for row in range(len(table))] == list(table.records()) == ROWS
    assert table.origin(999) == (str(path), 1000)
    with pytest.raises(IndexError):
        table.record(1000)


def test_a_second_start_skips_the_parsing_and_repeats_the_warnings(write, progress):
    for name in ("rows.csv", "moved.csv"):
        with pytest.warns(InputWarning, match=f"{name}: skipped 1 row above the header"):
            read_table(write(name, "Title\na,b\nc,d"), "data.train", progress=progress).keep_cached()
    assert progress.call_count == 1


def test_an_edit_is_seen_although_size_and_time_are_the_same(path):
    before, status = read_table(path, "data.train"), path.stat()
    path.write_text(path.read_text().replace("row 500", "new 500"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = read_table(path, "data.train")
    assert (after.record(500), before.record(500)) == ({"text": "new 500"}, ROWS[500])
    assert after.fingerprint != before.fingerprint
    assert after.cache_key != before.cache_key


@pytest.mark.parametrize("suffix", ["arrow", "json"])
@pytest.mark.parametrize("damage", [lambda data: data[:50], lambda data: data.replace(b"text", b"test")])
def test_a_damaged_entry_is_made_again(path, cache, suffix, damage):
    read_table(path, "data.train").keep_cached()
    (entry,) = cache.rglob(f"*.{suffix}")
    entry.write_bytes(damage(entry.read_bytes()))
    table = read_table(path, "data.train")
    assert (table.columns, list(table.records())) == (["text"], ROWS)


def test_of_several_that_start_together_one_parses(path, progress):
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(lambda _: read_table(path, "data.train", progress=progress), range(4)))
    assert all(list(table.records()) == ROWS for table in tables)
    assert progress.call_count == 1


def test_a_file_that_grows_while_it_is_read_leaves_nothing(path, cache):
    def grow(items, _):
        path.write_text(path.read_text() + "\n{}")
        return items

    with pytest.raises(InputError, match="changed while it was being read"):
        read_table(path, "data.train", progress=grow)
    assert {entry.suffix for entry in cache.rglob("*") if entry.is_file()} <= {".lock", ".lease", ".temporary"}


def test_a_cache_that_cannot_be_written(path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(path / "cache"))
    with pytest.raises(InputError, match=r"cannot be written.*LIGHTNING_LORA_CACHE"):
        read_table(path, "data.train")


def test_a_cache_that_was_cleared(path, cache):
    table = read_table(path, "data.train")
    shutil.rmtree(cache)
    assert table.record(1) == ROWS[1]
    with pytest.raises(InputError, match="no longer in the cache"):
        pickle.loads(pickle.dumps(table)).record(1)


def test_a_large_array_is_not_held_in_memory(write):
    path = write("rows.json", json.dumps({"train": [{"text": "a" * 10_000}] * 3000}))
    tracemalloc.start()
    try:
        read_table(path, "data.train")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize(("name", "form"), [("rows.csv", "a,b\nc,{}\n"), ("rows.jsonl", '{{"a": "{}"}}\n{{}}\n')])
def test_a_long_row_is_in_memory_only_a_few_times(write, monkeypatch, name, form):
    monkeypatch.setattr(delimited, "_START_CHARACTERS", 10_000)
    text = "a" * 1_000_000 + "\N{GRINNING FACE}"  # With that, Python takes four bytes for each character.
    path = write(name, form.format(text))
    tracemalloc.start()
    try:
        list(read_table(path, "data.train").records())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * 4 * len(text)
