import gzip
import json
from unittest import mock

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.datamodules.io import json_scanner, read_table, streams
from lightning_lora.errors import InputError, InputWarning

ROWS = [{"prompt": "café?", "response": "007"}, {"prompt": "a\u2028b", "response": "null"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)

scalars = st.none() | st.booleans() | st.text()
values = st.recursive(
    scalars | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
rows = st.fixed_dictionaries({"text": st.text()}, optional={"other": scalars | st.lists(values, max_size=3)})


@given(st.lists(rows, min_size=1, max_size=4), st.sampled_from([None, 1]), st.booleans(), st.integers(1, 40))
def test_round_trips_wherever_the_buffer_is_cut(write, records, expected, indent, escaped, chunk):
    def dump(value):
        return json.dumps(value, indent=indent, ensure_ascii=escaped)

    with mock.patch.object(json_scanner, "_CHUNK_CHARACTERS", chunk):
        for content in (dump(expected), dump({"test": ROWS, "train": expected}), "\n".join(map(dump, expected))):
            assert records(write("rows.json", content)) == expected


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.txt", "rows"])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ""),
        "\n \n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("{", "\ufeff{") + "\x1a",
        CLEAN.replace('"prompt"', '" Prompt "', 1),
        json.dumps(ROWS, indent=2),
        gzip.compress(CLEAN.encode("utf-16"), mtime=0),
        *(CLEAN.encode(codec) for codec in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ],
)
def test_files_as_people_save_them(write, records, name, content):
    assert records(write(name, content)) == ROWS


@pytest.mark.parametrize("text", ["café", "I haven\u2019t got it", "Größe", "£5 or €6", "10\u00a0kg", "el niño"])
def test_windows_1252_is_read_with_a_warning(write, records, text):
    with pytest.warns(InputWarning, match="line 2 has the byte 0x.*Windows-1252"):
        assert records(write("rows.jsonl", f'\n{{"text": "{text}"}}'.encode("cp1252"))) == [{"text": text}]


@pytest.mark.parametrize(
    ("text", "codec"),
    [
        ("Dziękuję bardzo", "cp1250"),
        ("çok güzel değil", "cp1254"),
        ("хорошо", "cp1251"),
        ("café", "mac-roman"),
        ("Größe für Männer", "mac-roman"),
        ("早上好", "gbk"),
    ],
)
def test_another_code_page_is_refused_among_english_rows(write, records, text, codec):
    with pytest.raises(InputError, match=r"line 41 has the byte 0x.*CSV UTF-8"):
        records(write("rows.jsonl", ('{"text": "Where is it?"}\n' * 40 + f'{{"text": "{text}"}}').encode(codec)))


def test_a_bad_byte_beyond_the_sample_is_found(write, records, monkeypatch):
    monkeypatch.setattr(streams, "_CHUNK_BYTES", 7)
    with pytest.raises(InputError, match="line 201 has the byte 0xe9"):
        records(write("rows.jsonl", CLEAN.encode() * 100 + b'{"text": "\xe9"}'))


def test_cells_stay_as_typed_and_nested_numbers_stay_numbers(write, records):
    path = write("rows.jsonl", '{"A": 1e3, "b": 1.50, "c": true, "d": NaN, "e": "\\ud83d", "f": {"Key": [2, 1.50]}}')
    assert records(path) == [{"a": "1e3", "b": "1.50", "c": True, "d": None, "e": "\ud83d", "f": {"Key": [2, 1.5]}}]


def test_rows_of_an_array_know_their_lines(write):
    table = read_table(write("rows.json", json.dumps({"train": ROWS}, indent=2)), "data.train")
    assert [table.place(row) for row in range(2)] == ["line 3", "line 7"]
    assert read_table(write("rows.json", json.dumps(ROWS)), "data.train").place(1) == "line 1 (row 1)"


def test_the_option_picks_the_split(write, records):
    path = write("rows.json", json.dumps({"Train": ROWS, "dev": ROWS[:1], "test": ROWS[1:]}))
    options = ("data.train", "data.validation", "influence.queries", "data.test", "data.predict")
    assert [records(path, option) for option in options] == [ROWS, ROWS[:1], ROWS[:1], ROWS[1:], ROWS[1:]]


def test_rows_under_a_key(write, records):
    with pytest.warns(InputWarning, match="under 'questions', and skipped 1 key: 'version'"):
        assert records(write("rows.json", json.dumps({"version": 1, "questions": ROWS}))) == ROWS
    with pytest.warns(InputWarning, match="'schema'"):
        assert records(write("rows.json", pd.DataFrame(ROWS).to_json(orient="table", index=False))) == ROWS


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
def test_one_conversation_is_one_row(write, records, name):
    row = {"messages": [{"role": "user", "content": "a"}], "tools": [{"name": "b"}]}
    assert records(write(name, json.dumps(row))) == [row]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "values"])
def test_other_orients_of_pandas_are_refused_with_the_right_one(write, records, orient):
    with pytest.raises(InputError, match="orient='records'"):
        records(write("rows.json", pd.DataFrame(ROWS).to_json(orient=orient)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + '{"prompt": "a", "resp', "rows.jsonl, line 3, is not valid JSON"),
        ('{"prompt": "a", "resp\n' + CLEAN, "line 1, is not valid JSON"),
        (CLEAN + "[1, 2]", "line 3, is not a JSON object"),
        (CLEAN + "[" * 100_000, "line 3, is nested too deeply"),
        ("[" * 100_000, "line 1, is nested too deeply"),
        (CLEAN + '{"a": ' + "[" * 101 + "]" * 101 + "}", "line 3, is nested too deeply: the limit is 100"),
        (CLEAN + '{"prompt": "a", "Prompt": "b"}', "line 3, has two different values for 'Prompt'"),
        (CLEAN.encode() + b'{"prompt": "\xe9"}', "line 3 has the byte 0xe9, and its encoding is not clear"),
        (CLEAN.encode("utf-16")[:-1], "starts as utf-16 text and then breaks off"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "is a damaged gzip file"),
        ("\n", "has no rows"),
        ("[]", "has no rows"),
        ('[\n{"a": 1},\n]', "line 3, is not valid JSON"),
        ('[\n{"a": 1}', "line 2, ends before its JSON is complete"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2, follows the end of the JSON array"),
        (json.dumps({"test": ROWS}), "has the splits test and no train"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_bad_input(write, records, content, message):
    with pytest.raises(InputError, match=message):
        records(write("rows.jsonl", content))


@pytest.mark.usefixtures("short_rows")
def test_the_limit_is_on_a_row_and_not_on_a_document(write, records):
    assert records(write("rows.json", json.dumps({"train": ROWS * 100}))) == ROWS * 100
    for start in (CLEAN, "[\n\n"):
        with pytest.raises(InputError, match="line 3, is longer than the 1,000 characters"):
            records(write("rows.json.gz", gzip.compress((start + '{"a": "' + "a" * 10**6).encode())))
