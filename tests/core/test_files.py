import codecs
import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.core.files import spreadsheet_text, write_csv


@given(st.lists(st.text('a=+-@;,|\t\r\n" ', max_size=6), min_size=1, max_size=4))
def test_no_separator_makes_a_formula_of_any_text(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "formulas.csv"
    write_csv(path, [{"row": 0, "text": text, "again": text, "listed": [text]} for text in texts])
    content = path.read_bytes()
    assert content.startswith(codecs.BOM_UTF8)
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), delimiter=separator)
        assert not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@"))]


@pytest.mark.parametrize("text", ["a = b - c", "a, -b", "x@y.org; z", "-1.5", "-1e-05", "-20%", "早上好\nbye"])
def test_text_that_cannot_be_a_formula_is_left_alone(text):
    assert spreadsheet_text(text) == text


def test_the_apostrophe_goes_where_a_cell_could_start():
    assert spreadsheet_text("=1;=2\n- 3") == "'=1;'=2\n'- 3"
