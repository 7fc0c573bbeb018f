"""u16/ and u32/ were written and collated by DistiLLM's published code, from invented records."""

import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.datamodules import DistillationDataModule
from lightning_lora.datamodules.indexed.files import IndexedFiles, TokenRecord, write_split
from lightning_lora.datamodules.indexed.folders import TokenFileLocation, scan_tokens
from lightning_lora.datamodules.indexed.rows import IndexedRows
from lightning_lora.distillation.collation import split_batch
from lightning_lora.errors import InputError, InputWarning
from tests.helpers import tiny

HERE = Path(__file__).parent
WORDS = tiny.tokenizer()


class Vocabulary:
    """Of a tokenizer that ends with its end token, and has no start token."""

    def __init__(self, end):
        self.eos_token_id = end

    def __len__(self):
        return self.eos_token_id + 1

    def encode(self, _text):
        return [0]

    def __call__(self, _texts, **_options):
        return {"input_ids": [[0]]}


def published(name):
    return json.loads((HERE / name / "expected.json").read_text())


def loaded(*sources, **options):
    data = DistillationDataModule(*sources, **({"tokenizer": WORDS} | options))
    data.setup()
    return data


@pytest.mark.parametrize(("name", "shard_tokens"), [("u16", 23), ("u32", 999)])
def test_files_are_written_byte_for_byte(tmp_path, name, shard_tokens):
    expected = published(name)
    write_split(
        tmp_path, "train", (TokenRecord(**r) for r in expected["records"]), expected["pad_id"] + 1, shard_tokens
    )
    ours, theirs = ({f.name: f.read_bytes() for f in folder.glob("train_*")} for folder in (tmp_path, HERE / name))
    assert ours == theirs
    assert [record.tolist() for record in IndexedFiles(HERE / name, "train")] == expected["stored"]


@pytest.mark.parametrize(
    ("name", "ids", "batch"),
    [("u16", "batch_rows", "batch"), ("u32", "batch_rows", "batch"), ("u32", "defect_rows", "defect_batch_correct")],
)
def test_batches_are_the_published_ones_but_for_columns_of_padding(name, ids, batch):
    expected = published(name)
    padding, limits = expected["pad_id"], (expected["max_length"], expected["max_prompt_length"])
    rows = IndexedRows(TokenFileLocation(HERE / name, "train"), Vocabulary(padding), *limits)
    parts, theirs = split_batch(rows.batch(expected[ids]), padding), expected[batch]
    mask = parts.model["attention_mask"]
    ours = {
        "model": parts.model | {"position_ids": torch.arange(mask.shape[1]) * mask},
        "label": {"label": parts.labels, "loss_mask": parts.labels != -100},
        "generation": parts.generation,
    }
    for part, fields in theirs.items():
        for field, table in fields.items():
            found, filler = ours[part][field].long(), {"input_ids": padding, "label": -100}.get(field, 0)
            extra = len(table[0]) - found.shape[1]
            sides = (extra, 0) if part == "generation" else (0, extra)
            assert torch.nn.functional.pad(found, sides, value=filler).tolist() == table
    if "references" in expected:
        assert [rows.references(row) for row in rows.ids] == expected["references"]


@given(st.data(), st.sampled_from([300, 65535, 65536, 70001]), st.integers(1, 20))
def test_what_is_written_is_read(tmp_path_factory, data, vocabulary, shard_tokens):
    tokens = st.lists(st.sampled_from([0, 7, min(65535, vocabulary - 1), vocabulary - 1]), max_size=6)
    records = data.draw(st.lists(st.builds(TokenRecord, st.none() | tokens, tokens), min_size=1, max_size=8))
    write_split(folder := tmp_path_factory.mktemp("files"), "train", records, vocabulary, shard_tokens)
    files = pickle.loads(pickle.dumps(IndexedFiles(folder, "train")))
    lengths, prompts, _ = scan_tokens(files, vocabulary)
    assert files.shards[0].dtype.itemsize == (2 if vocabulary <= 65535 else 4)
    for index, (prompt, response) in zip(np.arange(len(files)), records, strict=True):
        assert prompts[index] == (-1 if prompt is None else len(prompt))
        found = files[index] if prompt is None else np.delete(files[index], prompts[index])
        assert (found.tolist(), lengths[index]) == ([*(prompt or ()), *response], len(found))
    with pytest.raises(IndexError):
        files[len(files)]


@given(st.sampled_from(["train_0.bin", "train_0.idx", "train_1.bin", "train_1.idx"]), st.data())
def test_a_cut_file_or_a_changed_index_is_refused_by_name(tmp_path_factory, name, data):
    path = shutil.copytree(HERE / "u16", tmp_path_factory.mktemp("files") / "copy") / name
    content = bytearray(path.read_bytes())
    if name.endswith("idx") and data.draw(st.booleans()):
        content[data.draw(st.integers(0, len(content) - 9))] ^= 0x40  # The last 8 bytes are never used.
    else:
        del content[data.draw(st.integers(0, len(content) - 1)) :]
    path.write_bytes(content)
    with pytest.raises(InputError, match=path.stem):
        IndexedFiles(path.parent, "train")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train_0.idx", None, "train_0.idx is missing"),
        ("train_3.idx", b"", "train_2.idx is missing"),
        ("train.jsonl", b"{}\n", "1 line for 6 records"),
        ("train.jsonl", b"{}\n[]\n", "line 2 is no JSON object"),
        ("train_1.bin", np.array([1, 65535, 2, 65535, *range(6)], "<u2").tobytes(), "record 0 has two separators"),
        ("train_1.bin", np.array([*range(9), 60000], "<u2").tobytes(), "record 1: the token id 60000"),
    ],
)
def test_other_faults_are_named(tmp_path, name, content, message):
    path = shutil.copytree(HERE / "u16", tmp_path / "copy") / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        IndexedRows(TokenFileLocation(path.parent, "train"), Vocabulary(50256), 8, 4)


def test_an_id_beyond_the_vocabulary_is_not_wrapped_round(tmp_path):
    with pytest.raises(InputError, match="70000"):
        write_split(tmp_path, "train", [TokenRecord([1], [70000])], 50257)


def test_records_without_a_prompt_or_a_target_are_named_and_prompts_lose_their_left(tmp_path):
    write_split(
        tmp_path, "train", [TokenRecord([], [1]), TokenRecord([1, 2, 3, 4], [5, 6, 7]), TokenRecord([1], [])], 9
    )
    rows = IndexedRows(TokenFileLocation(tmp_path, "train"), Vocabulary(8), 4, 2)
    assert [warning.split()[0] + warning[-1] for warning in rows.warnings] == [
        "dropped0",
        "dropped2",
        "shortened1",
        "cut1",
    ]
    parts = split_batch(rows.batch(rows.ids), 8)
    assert (parts.prompts, parts.labels.tolist(), list(rows.lengths)) == ([[3, 4]], [[-100, 5, 6]], [4])


@pytest.mark.filterwarnings("ignore:.*(shortened|no response)")
@pytest.mark.parametrize("adds_start", [False, True])
def test_token_files_give_the_batches_of_their_text_and_lead_back_to_it(tmp_path, adds_start):
    records = tiny.records(12)
    records[2]["response"] = ""
    file, words = tiny.write_jsonl(tmp_path / "rows.jsonl", records), tiny.tokenizer(adds_start=adds_start)
    text = loaded(file, 0.25, tokenizer=words, max_length=20, max_prompt_length=6, group_column="kind")
    text.write_tokens(tmp_path / "tokens", shard_tokens=30)
    tokens = loaded(str(tmp_path / "tokens"), tokenizer=words)
    for split in ("train", "validation"):
        theirs, ours = text.rows(split), tokens.rows(split)
        expected, found = (rows.batch(rows.ids) | {"rows": 0} for rows in (theirs, ours))
        torch.testing.assert_close(found, expected)
        assert found["prompt_lengths"].max() <= 6
        assert (found["input_ids"][:, 0] == words.bos_token_id).all() == adds_start
        places = ([(t.file, t.line, t.group) for t in map(rows.describe, rows.ids)] for rows in (theirs, ours))
        assert next(places) == next(places)
    words.add_tokens(["new"])
    with pytest.raises(InputError, match="were made by the tokenizer"):
        loaded(str(tmp_path / "tokens"), tokenizer=words)
    with pytest.raises(InputError, match="in use"):
        text.write_tokens(tmp_path / "tokens")


def test_plain_texts_are_joined_and_cycled_in_a_new_order_each_time(tmp_path, train_file):
    (path := tmp_path / "plain.txt").write_text("abcdefghijklmnopqrstuvwxz" * 5 + "\n" + "0123456789" * 9 + "\n")
    with warnings.catch_warnings(action="error", category=InputWarning):
        DistillationDataModule(str(path), tokenizer=WORDS, max_length=32).write_tokens(tmp_path / "tokens")
    pieces = [record.tolist() for record in IndexedFiles(tmp_path / "tokens", "train")]
    assert list(map(len, pieces)) == [32] * 6 + [25]
    assert "".join(map(WORDS.decode, pieces)) == path.read_text().replace("\n", "</s>")
    for plain in (path, tmp_path / "tokens"):
        cycles = loaded(train_file, plain=str(plain), max_length=32).plain_batch(range(21), 1)["rows"].view(3, 7)
        assert (cycles.sort().values == torch.arange(7)).all()
        assert len(cycles.unique(dim=0)) == 3
