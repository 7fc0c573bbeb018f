import pytest

from lightning_lora.datamodules.io import read_table
from lightning_lora.errors import InputError


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", [(2, " [a]"), (3, "b"), (6, "c")]),
        ("paragraph", [(2, " [a]\nb"), (6, "c")]),
        ("file", [(2, " [a]\nb\n \n\nc")]),
    ],
)
def test_units(write, unit, expected):
    table = read_table(write("book.txt", "\r\n [a]\r\nb\r\n \r\n\r\nc\r\n\r\n"), "data.train", unit)
    assert [(table.origin(row)[1], table.record(row)["text"]) for row in range(len(table))] == expected


@pytest.mark.parametrize("separator", "\t,;")
def test_a_table_that_was_saved_as_txt_is_read_as_one(write, records, separator):
    content = f'Prompt{separator}Reply\r\n"a\nb"{separator}c\r\n'.encode("utf-16")
    assert records(write("rows.txt", content)) == [{"prompt": "a\nb", "reply": "c"}]


def test_text_that_may_be_a_table_is_refused_unless_its_name_says_it_is_text(write, records):
    with pytest.raises(InputError, match=r"end its name in \.tsv.*end its name in \.text"):
        records(write("rows.txt", "a\tb\nc\td"))
    assert records(write("rows.text", "a\tb\nc\td")) == [{"text": "a\tb"}, {"text": "c\td"}]


@pytest.mark.usefixtures("short_rows")
def test_units_that_cannot_be_read(write, records):
    path = write("book.txt", "line\n" * 1000)
    with pytest.raises(InputError, match=r"line 1, is longer than .* data\.text_unit"):
        records(path, text_unit="paragraph")
    with pytest.raises(InputError, match="Did you mean 'line'"):
        records(path, text_unit="lines")
