import json

import pytest
from datasets import ClassLabel, Dataset, DatasetDict

from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError, InputWarning
from tests import tiny

ROWS = [{"prompt": "café?", "response": "007"}, {"prompt": "a\u2028b", "response": "null"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "rows.jsonl"
        if isinstance(content, list):
            tiny.write_jsonl(path, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tiny.rows_of(path, **options)

    return read


def fields(rows):
    return [dict(rows.describe(row).fields) for row in rows.ids]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n \n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace('"prompt"', '" Prompt "', 1),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ],
)
def test_files_as_people_save_them(read, content):
    assert fields(read(content)) == ROWS


def test_windows_1252_is_read_with_a_warning(read):
    with pytest.warns(InputWarning, match="line 1 has the byte 0xe9.*Windows-1252"):
        assert fields(read(CLEAN.splitlines()[0].replace("?", "").encode("cp1252")))[0]["prompt"] == "café"


def test_numbers_stay_as_typed(read):
    rows = read('{"prompt": 1e3, "response": 1.50}\n{"prompt": 12345678901234567890, "response": true}')
    assert fields(rows) == [
        {"prompt": "1e3", "response": "1.50"},
        {"prompt": "12345678901234567890", "response": "true"},
    ]


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"question": "q", "answer": "a", "id": 1}, {}, {"prompt": "q", "response": "a"}),
        ({"input": "q", "output": "a"}, {}, {"prompt": "q", "response": "a"}),
        ({"instruction": "q", "input": "c", "output": "a"}, {}, {"prompt": "q\n\nc", "response": "a"}),
        ({"instruction": "q", "context": "", "response": "a"}, {}, {"prompt": "q", "response": "a"}),
        ({"text": "all", "source": "s"}, {}, {"text": "all"}),
        ({"Body": "all", "prompt": "q"}, {"text_column": "Body"}, {"text": "all"}),
        ({"x": "q", "y": "a"}, {"prompt_column": "x", "response_column": "y"}, {"prompt": "q", "response": "a"}),
        ({"text": "q", "answer": "a"}, {"prompt_column": "text"}, {"prompt": "q", "response": "a"}),
        ({"prompt": "q", "answer": "a"}, {"group_column": "answer"}, {"prompt": "q", "response": "a"}),
    ],
)
def test_layouts(read, record, options, expected):
    assert fields(read([record], **options)) == [expected]


def test_ids_and_lines_outlast_drops_and_blank_lines(read):
    lines = [
        '{"prompt": "a", "response": "b"}',
        "",
        '{"prompt": "a", "response": null}',
        '{"response": "b"}',
        '{"prompt": "a very long prompt", "response": "b"}',
        '{"prompt": "a", "response": "a very long response"}',
        '{"prompt": "</s>", "response": "b"}',
        '{"prompt": "a", "response": "b"}',
    ]
    with pytest.warns(InputWarning) as caught:
        rows = read("\n".join(lines), max_length=8, max_rows=3)
    assert [(row, rows.describe(row).line) for row in rows.ids] == [(0, 1), (4, 6), (5, 7)]
    assert rows.lengths == [4, 8, 4]
    assert [str(warning.message).split("rows.jsonl: ")[1] for warning in caught] == [
        "dropped 1 row with no response: line 3.",
        "dropped 1 row with no prompt: line 4.",
        "dropped 1 row with no target in the first 8 tokens (data.max_length): line 5.",
        "cut 1 row to 8 tokens (data.max_length): line 6.",
        "read the names of special tokens as those tokens in 1 row: line 7.",
        "left out 1 row beyond data.max_rows: line 8.",
    ]


def test_the_end_token_is_trained_and_padding_is_not_although_they_are_one_token(read):
    batch = read([{"prompt": "a", "response": "b"}, {"prompt": "a", "response": "bcd"}]).batch([1, 0])
    _, _, b, c, d, end = batch["input_ids"][0].tolist()
    assert end == tiny.tokenizer().pad_token_id
    assert batch["labels"].tolist() == [[-100, -100, b, c, d, end], [-100, -100, b, end, -100, -100]]
    assert batch["attention_mask"].tolist() == [[1] * 6, [1, 1, 1, 1, 0, 0]]
    assert batch["rows"].tolist() == [1, 0]


def test_rows_are_cut_to_what_the_model_can_take(base, tmp_path):
    data = PromptDataModule(tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "a" * 300}]))
    with pytest.warns(InputWarning, match="cut 1 row to 128 tokens"):
        data.load_for(tiny.module(base))
    assert data.rows("train").lengths == [128]


def test_another_model_brings_its_own_tokenizer(base, train_file):
    data, first, second = PromptDataModule(train_file), tiny.module(base), tiny.module(base)
    second.tokenizer = tiny.tokenizer(tiny.CHATML)
    for module, template in ((first, "plain"), (second, "chat")):
        data.load_for(module)
        assert data.rows("train").template == template


def test_text_that_the_template_leaves_out_is_counted(read):
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    with pytest.warns(InputWarning, match="left out part of the response of 1 row: line 2"):
        read([{"prompt": "a", "response": "b"}, {"prompt": "a", "response": "<think>hm</think>b"}], tokenizer=tokenizer)


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(base, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["brandnew"])
    data = PromptDataModule(tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "a brandnew"}]), tokenizer=tokenizer)
    with pytest.raises(InputError, match="token id 261, and the model has 261 embeddings"):
        data.load_for(tiny.module(base))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN + '{"prompt": "a", "resp', {}, "rows.jsonl, line 3, is not valid JSON"),
        (CLEAN + "[1, 2]", {}, "line 3, is not a JSON object"),
        (CLEAN + "[" * 100_000, {}, "line 3, is nested too deeply"),
        (CLEAN + '{"prompt": "a", "Prompt": "b"}', {}, "line 3, has two different values for 'Prompt'"),
        (CLEAN + '{"prompt": "a", "response": ["b"]}', {}, "line 3, has a list in the column 'response'"),
        (CLEAN + '{"prompt": "a", "response": "\\ud83d"}', {}, "line 3, has half a character"),
        (CLEAN.encode() + b'{"prompt": "\xe9"}', {}, "line 3 has the byte 0xe9. Save it as UTF-8"),
        ("\n", {}, "has no rows"),
        (json.dumps(ROWS, indent=2), {}, "is a JSON array"),
        (CLEAN, {"max_length": 2}, "no usable row; dropped 2 rows"),
        (CLEAN, {"prompt_column": "promt"}, "data.prompt_column is 'promt'.*Did you mean 'prompt'"),
        (CLEAN, {"group_column": "kind"}, "data.group_column is 'kind'.*columns 'prompt', 'response'"),
        (CLEAN, {"text_column": "prompt", "response_column": "response"}, "set together"),
        (CLEAN, {"batch_size": 0}, "data.batch_size is 0"),
        ([{"x": "a", "y": "b"}], {}, "columns 'x', 'y'.*data.prompt_column and data.response_column"),
        ([{"prompt": "a", "answer": "b", "output": "c"}], {}, "Set data.response_column"),
        ([{"text": "a", "answer": "b"}], {}, "Set data.prompt_column"),
    ],
)
def test_bad_input(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_save_to_disk_folders(tmp_path):
    DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(ROWS[1:])).save_to_disk(tmp_path)
    data = PromptDataModule(tmp_path, tmp_path, tmp_path / "test", tokenizer=tiny.tokenizer())
    with pytest.warns(InputWarning, match="its test split is used"):
        data.setup()
    assert [fields(data.rows(split)) for split in ("train", "validation", "test")] == [ROWS, ROWS[1:], ROWS[1:]]


def test_a_saved_class_label_is_its_name(tmp_path):
    dataset = Dataset.from_list([{"prompt": "a", "answer": 1}]).cast_column("answer", ClassLabel(names=["no", "yes"]))
    dataset.save_to_disk(tmp_path)
    assert fields(tiny.rows_of(tmp_path)) == [{"prompt": "a", "response": "yes"}]


def test_folders_that_cannot_be_read(tmp_path):
    with pytest.raises(InputError, match="a folder that save_to_disk did not write"):
        tiny.rows_of(tmp_path)
    DatasetDict(part=Dataset.from_list(ROWS)).save_to_disk(tmp_path)
    with pytest.raises(InputError, match="has the splits part and no train"):
        tiny.rows_of(tmp_path)
