"""Fixtures that open a report in the system's Chromium, and a reader of a report that runs no script."""

import json
import os
import shutil
from collections import Counter
from html.parser import HTMLParser

import pytest

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    if executable is None:
        stop = pytest.fail if os.environ.get("LIGHTNING_LORA_REQUIRE_BROWSER") else pytest.skip
        stop("These tests need chromium on PATH.")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser, tmp_path):
    """A function that opens some HTML as a local file in a new tab. A test's tabs share their storage."""

    def open_page(html, script=None):
        path = tmp_path / f"page_{len(context.pages)}.html"
        path.write_text(html, encoding="utf-8")
        page = context.new_page()
        if script is not None:
            page.add_init_script(script)
        page.goto(path.as_uri())
        return page

    with browser.new_context() as context:
        yield open_page


def texts(page, selector):
    """Return the text of each element that matches."""
    return page.locator(selector).all_text_contents()


def save_review(page, folder):
    """Save the page's decisions into a folder, under the name that the page gives them, and return that path."""
    with page.expect_download() as download:
        page.locator("#review .save").click()
    path = folder / download.value.suggested_filename
    download.value.save_as(path)
    return path


def shown_commands(page):
    """Return the commands that the reader can see."""
    return texts(page, ".command code:visible")


class StaticPage(HTMLParser):
    """What a reader without JavaScript gets, and the embedded data."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self._open = Counter(), [], None
        self.feed(html.encode().decode())
        self.text = " ".join("".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self._open = dict(attributes).get("id", tag)

    def handle_data(self, text):
        if self._open == "data" and text.strip():
            self.data = json.loads(text)
        elif self._open not in ("script", "style"):
            self.texts.append(text)
