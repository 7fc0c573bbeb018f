from datetime import date, datetime, time, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.datamodules.io.excel.number_formats import format_cell

ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
MOMENT = datetime(2024, 3, 5, 14, 7, 9)
SHOWN = [
    (0.2, "0%", "20%"),
    (0.255, "0%", "26%"),
    (-0.255, "0.00%", "-25.50%"),
    (2.675, "0.00", "2.68"),
    (-0.001, "0.0", "0.0"),
    (0.5, "#.##", ".5"),
    (0.00001, "General", "0.00001"),
    (-1200, 'General" kg"', "-1200 kg"),
    (7, "@", "7"),
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (-1234.5, "[$£-809]#,##0", "-£1,235"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (-5, "0;[Red](0)", "(5)"),
    (-1234.5, ACCOUNTING, "$(1,234.50)"),
    (0, ACCOUNTING, "$-"),
    (" as typed ", ACCOUNTING, " as typed "),
    ("why?", '"Q: "@', "Q: why?"),
    (1_250_000, '0.0,,"M"', "1.3M"),
    (501, "00000", "00501"),
    (123456789, "000-00-0000", "123-45-6789"),
    (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
    (2025551234, "[<=9999999]###-####;(###) ###-####", "(202) 555-1234"),
    (1, '"yes";;"no"', "yes"),
    (0, '"yes";;"no"', "no"),
    (12345, "0.00E+00", "1.23E+04"),
    (0.009999, "0.0E+00", "1.0E-02"),
    (12345, "##0.0E+0", "12.3E+3"),
    (0.5, "# ?/?", "1/2"),
    (2.3, "# ??/16", "2 5/16"),
    (1.5, "?/?", "3/2"),
    (False, "0%", "FALSE"),
    (MOMENT, "dd/mm/yyyy", "05/03/2024"),
    (MOMENT, "d-mmm-yy", "5-Mar-24"),
    (MOMENT, "[$-409]dddd, mmmm d, yyyy;@", "Tuesday, March 5, 2024"),
    (MOMENT, "DD.MM.YYYY HH:MM", "05.03.2024 14:07"),
    (MOMENT, 'yyyy"年"m"月"d"日"', "2024年3月5日"),
    (MOMENT, "h:mm AM/PM", "2:07 PM"),
    (time(0, 1, 2, 560_000), "mm:ss.0", "01:02.6"),
    (time(9, 29, 59, 999_999), "h:mm", "9:30"),
    (timedelta(hours=26, minutes=3), "[h]:mm:ss", "26:03:00"),
    # These depend on regional settings, which a workbook does not record.
    (date(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
    (MOMENT, "m/d/yy h:mm", "2024-03-05 14:07:09"),
    (datetime(2024, 3, 5), "[$-407]d. mmmm yyyy", "2024-03-05"),
]


def test_cells_read_as_a_spreadsheet_shows_them():
    assert [(value, code, format_cell(value, code)) for value, code, _ in SHOWN] == SHOWN


@given(st.integers(-(10**12), 10**12))
def test_thousands_and_decimals_agree_with_python(cents):
    assert format_cell(cents / 100, "#,##0.00") == f"{cents / 100:,.2f}"


@pytest.mark.parametrize("value", [-1e300, 0, 0.37, MOMENT, "a"])
@given(st.text('0#?.,%/E+;"[]<=1$-\\_*@ymdhs ', max_size=8))
def test_any_format_gives_some_text(value, code):
    assert isinstance(format_cell(value, code), str)
