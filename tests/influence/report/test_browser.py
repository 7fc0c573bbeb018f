"""The report's script and its Content Security Policy, in the system's Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from lightning_lora.influence.report import render_report
from tests.helpers import influence_results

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
    executable = shutil.which("chromium")
    if executable is None:
        stop = pytest.fail if os.environ.get("LIGHTNING_LORA_REQUIRE_BROWSER") else pytest.skip
        stop("These tests need chromium on PATH.")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(render_report(influence_results.awkward_result(45)), encoding="utf-8")
    with browser.new_page() as page:
        page.goto(path.as_uri())
        yield page


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def ids(page):
    return [int(text) for text in texts(page, "#rows .place b")]


def press(page, name):
    page.locator("#rows").get_by_role("button", name=name).click()


def test_text_stays_text_and_the_policy_admits_only_the_pages_own_code(page):
    assert set(influence_results.AWKWARD) <= set(texts(page, "#rows dd")) & set(texts(page, "#queries .more dd"))
    assert (page.title(), page.locator("script").count(), page.locator("img").count()) == ("Influence report", 2, 0)
    # The console gets a message for everything that the policy refuses.
    assert not page.console_messages()
    assert not page.page_errors()
    refused = page.evaluate("""() => new Promise((resolve) => {
        document.onsecuritypolicyviolation = (event) => resolve(event.effectiveDirective);
        Object.assign(new Image(), {src: "data:,", onerror: () => setTimeout(resolve, 1000)});
    })""")
    assert refused == "img-src"
    assert page.console_messages()


def test_search_sorting_filters_and_paging(page):
    search = page.get_by_label("Search the rows")
    assert ids(page) == list(range(0, 40, 2))
    press(page, "Next")
    assert ids(page) == list(range(40, 80, 2))
    press(page, "Loss")
    assert ids(page) == list(range(98, 58, -2))
    press(page, "Loss")
    for words, found in (
        ("<SCRIPT> ALERT(", [0]),
        ("بالعالم", [2]),
        ("reply44 question4", [98]),
        ("#6", [6]),
        ("?!", []),
    ):
        search.fill(words)
        assert ids(page) == found
    search.fill("")
    page.get_by_label("Flagged only").check()
    assert ids(page) == [0, 2, 4, 6]
    page.locator("#rows select").select_option(label=influence_results.ARABIC)
    assert ids(page) == [2]


def test_right_to_left_text_leaves_its_neighbours_alone(page):
    directions = page.locator("#rows dd").evaluate_all(
        "(nodes) => nodes.map((node) => getComputedStyle(node).direction)"
    )
    assert directions[:6] == ["ltr", "ltr", "ltr", "rtl", "rtl", "ltr"]
    # The map's readout has a group's name, here with a right-to-left override, in the middle of a sentence.
    page.locator(".map tbody td").nth(2).hover()
    lefts = page.locator(".readout").evaluate("""(readout) => [1, 2, 3].map((index) => {
        const range = new Range();
        range.setStart(readout.childNodes[2], index);
        range.setEnd(readout.childNodes[2], index + 1);
        return range.getBoundingClientRect().x;
    })""")
    assert influence_results.OVERRIDE in texts(page, ".readout")[0]
    assert lefts[0] < lefts[1] < lefts[2]
