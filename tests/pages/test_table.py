"""The table that both reports have, in the system's Chromium."""

import csv
import random

import numpy as np

from lightning_lora.audit.report import render_audit_report
from lightning_lora.audit.result import AuditResult
from lightning_lora.core.rows import RowText
from lightning_lora.datamodules.io import read_table
from tests.helpers.audit_results import RUN, labelled_audit
from tests.helpers.browser import texts


def ids(page):
    return [int(text) for text in texts(page, "#rows .place b")]


def test_search_takes_lines_phrases_and_labels(open_page):
    page = open_page(render_audit_report(labelled_audit(), RUN))
    for search, expected in {
        "line:9": [7],
        "Line 9 line 10": [7, 8],
        "tickets.csv:9": [7],
        "9": [7, 9, 19, 29],
        "#9": [9],
        '"is ticket NUMBER27"': [27],
        "“ticket number27": [27],
        '"number27 ticket"': [],
        "number27 ticket": [27],
        '"number27 card"': [],
        "label:card number2": [22, 25, 28],
        'label:"card_arr" number2': [21, 24, 27],
        "label:ticket": [],
        "number20": [20],
        "( [ \\": [],
    }.items():
        page.get_by_label("Search the rows").fill(search)
        assert ids(page) == expected, search
    page.get_by_label("Search the rows").fill("")
    for kind, expected in {"Held out": [29], "Skipped": [20], "Wrong label": [5, 3, 9]}.items():
        page.get_by_label("Kind of rows").select_option(label=kind)
        assert ids(page) == expected
    assert not page.page_errors()


def test_paging_keeps_the_focus_in_view_even_on_the_last_page(open_page):
    page = open_page(render_audit_report(labelled_audit(), RUN))
    for name, last_row in (("Next", 20), ("Previous", 19)):
        page.locator("#rows").get_by_role("button", name=name).focus()
        page.keyboard.press("Enter")
        page.keyboard.press("Enter")
        assert ids(page)[-1] == last_row
        focused = page.locator(":focus")
        assert focused.text_content() == name
        assert 0 < focused.bounding_box()["y"] < page.viewport_size["height"]


def test_the_lines_on_the_page_are_those_of_the_files(open_page, tmp_path):
    draw = random.Random(0)
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path in paths:
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["text", "label"])
            for number in range(5):
                writer.writerow([f"{path.stem}{number}" + "\nmore" * draw.randrange(3), "x"])
                file.write("\r\n" * draw.randrange(2))
    table = read_table(paths, "data.train")

    def describe(row):
        return RowText(*table.origin(row), None, table.record(row))

    page = open_page(render_audit_report(AuditResult("classes", np.linspace(0.6, 0.9, 10), describe, "f"), RUN))
    for places, starts in (
        ("#rows .place small", "#rows dd:nth-of-type(1)"),
        (".review-card .where", ".review-card dd"),
        (".lead .where", ".lead .excerpt"),
    ):
        assert texts(page, places)
        for place, text in zip(texts(page, places), texts(page, starts), strict=True):
            name, _, line = place.rpartition(":")
            assert (tmp_path / name).read_text().splitlines()[int(line) - 1].lstrip('"').startswith(text[:2])
