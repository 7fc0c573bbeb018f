import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.datamodules.tokenization import job
from lightning_lora.datamodules.tokenization.encoders import CausalEncoder
from lightning_lora.errors import InputWarning
from tests.helpers import tiny
from tests.helpers.stand_ins import StandIn, load_data, mark_targets

ROWS = tiny.records(30)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def tokenized(monkeypatch):
    """The examples that have been tokenised so far."""
    seen, encode = [], CausalEncoder.encode

    def recording(self, examples, needs_answers):
        seen.extend(examples)
        return encode(self, examples, needs_answers)

    monkeypatch.setattr(CausalEncoder, "encode", recording)
    return seen


def texts(rows):
    return [mark_targets(rows, row) for row in rows.ids]


def test_a_second_start_skips_the_work(tokenized):
    used = tiny.tokenizer()
    used("a b c", truncation=True, max_length=2, padding=True)
    first, second = (load_data(ROWS, tokenizer=tokenizer).rows("train") for tokenizer in (tiny.tokenizer(), used))
    assert len(tokenized) == len(ROWS)
    assert (first.fingerprint, texts(first)) == (second.fingerprint, texts(second))


def test_starts_at_the_same_time_do_the_work_once(tokenized):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: load_data(ROWS).rows("train"), range(2))
    assert (len(tokenized), texts(first)) == (len(ROWS), texts(second))


@pytest.mark.filterwarnings("ignore::lightning_lora.errors.InputWarning")
def test_whatever_changes_the_rows_is_part_of_the_key():
    grown = tiny.tokenizer()
    grown.add_tokens(["aa"])
    tokenizers = [
        grown,
        tiny.tokenizer(adds_start=True),
        tiny.tokenizer(tiny.CHATML),
        tiny.tokenizer(tiny.CHATML + "!"),
    ]
    options = [{}, {"template": "alpaca"}, {"train_on_prompts": True}, {"max_length": 9}, {"max_rows": 5}]
    options += [{"response_column": "kind"}, *({"tokenizer": tokenizer} for tokenizer in tokenizers)]
    made = [load_data(ROWS, **option) for option in options] + [
        load_data(ROWS[::-1]),
        load_data(ROWS, StandIn("seq2seq")),
    ]
    assert len({data.rows("train").fingerprint for data in made}) == len(made)


@pytest.mark.parametrize("pattern", ["*.arrow", "*.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:700] + b"\xff\x01" + data[702:], lambda _: b""]
)
def test_a_damaged_cache_is_made_again(cache, pattern, damage):
    expected = texts(load_data(ROWS).rows("train"))
    (path,) = (cache / "tokens").glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert texts(load_data(ROWS).rows("train")) == expected


def test_chunks_do_not_show(cache, monkeypatch):
    records = [row if index % 8 > 3 else {"prompt": "a"} for index, row in enumerate(ROWS)]
    made = []
    for size in (1000, 3):
        monkeypatch.setattr(job, "_CHUNK_ROWS", size)
        with pytest.warns(InputWarning):
            made.append(load_data(records, max_rows=10).rows("train"))
        shutil.rmtree(cache)
    whole, chunked = ((rows.ids, rows.lengths, rows.fingerprint, rows.warnings, texts(rows)) for rows in made)
    assert whole == chunked
    with pytest.raises(KeyError):
        made[1].batch([8])


def test_the_fingerprint_is_of_ids_spans_and_tokens():
    rows = load_data([{"prompt": "a", "response": "b"}]).rows("train")
    assert rows.fingerprint == fingerprint(f"0 2 4 {rows.batch([0])['input_ids'][0].tolist()}")


def test_a_pickle_holds_no_tokens():
    short, long = (load_data([{"text": "a" * length}] * 50).rows("train") for length in (1, 1000))
    assert len(pickle.dumps(long)) < len(pickle.dumps(short)) + 100
    assert texts(pickle.loads(pickle.dumps(short))) == texts(short)
