import pytest

from lightning_lora.datamodules.readers import read
from lightning_lora.errors import InputError, InputWarning


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", [(2, " [a]"), (3, "b"), (6, "c")]),
        ("paragraph", [(2, " [a]\nb"), (6, "c")]),
        ("file", [(2, " [a]\nb\n \n\nc")]),
    ],
)
def test_units(write, unit, expected):
    table = read(write("book.txt", "\r\n [a]\r\nb\r\n \r\n\r\nc\r\n\r\n"), "data.train", unit)
    assert [(table.origin(row)[1], table.record(row)["text"]) for row in range(len(table))] == expected


def test_text_that_looks_like_a_table_is_pointed_out(write, records):
    with pytest.warns(InputWarning, match="end the name in .tsv"):
        assert records(write("rows.txt", "a\tb\nc\td")) == [{"text": "a\tb"}, {"text": "c\td"}]


@pytest.mark.usefixtures("short_rows")
def test_units_that_cannot_be_read(write, records):
    path = write("book.txt", "line\n" * 1000)
    with pytest.raises(InputError, match=r"line 1, is longer than .* data\.text_unit"):
        records(path, text_unit="paragraph")
    with pytest.raises(InputError, match="Did you mean 'line'"):
        records(path, text_unit="lines")
