import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.errors import InputError
from lightning_lora.selection import read_pool
from lightning_lora.selection.files import save_pool
from lightning_lora.selection.pool import Pool


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ([5, 5], "row 5, more than once"),
        ([4], "row 4, which is labelled already"),
        ([10, -1], "row -1, 10, which is not in the pool"),
        ([0.5], "neither scores"),
        (np.array([True, False]), "nor a mask"),
    ],
)
def test_only_unlabelled_rows_can_be_labelled(chosen, message):
    pool = Pool(np.arange(10), "", [np.arange(5)])
    with pytest.raises(InputError, match=message):
        pool.add(chosen)
    assert pool.unlabeled.tolist() == [5, 6, 7, 8, 9]


@given(rows=st.lists(st.integers(0, 30), min_size=1, unique=True), cut=st.integers(0, 9), text=st.text())
def test_the_files_hold_the_pool(tmp_path_factory, rows, cut, text):
    folder, pool = tmp_path_factory.mktemp("pool"), Pool(np.sort(rows), "print")
    pool.add(rows[:cut:2])
    pool.add(rows[1:cut:2])
    save_pool(folder, pool, lambda row: {"id": row, "é": [text]}, {})
    for name, ids in (("labeled", rows[:cut]), ("unlabeled", rows[cut:])):
        expected = json.dumps([{"id": row, "é": [text]} for row in sorted(ids)], indent=4, ensure_ascii=False)
        assert (folder / f"{name}.json").read_bytes().decode() == expected + "\n"
    indices, again = np.load(folder / "labeled_idx.npy", allow_pickle=False), read_pool(folder)
    assert (indices.dtype, indices.tolist()) == (np.int64, sorted(rows[:cut]))
    assert [ids.tolist() for ids in (again.rows, *again.rounds)] == [ids.tolist() for ids in (pool.rows, *pool.rounds)]


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "no saved pool"), ("{", "damaged"), ('{"format": "lightning_lora.pool", "version": 9}', "Upgrade")],
)
def test_a_missing_or_damaged_manifest_raises(tmp_path, text, message):
    if text:
        (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_pool(tmp_path)
