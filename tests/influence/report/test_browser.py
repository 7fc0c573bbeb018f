"""The report's script and its Content Security Policy, in the system's Chromium."""

from dataclasses import replace

import pytest

from lightning_lora.audit.report import render_audit_report
from lightning_lora.influence.report import render_report
from tests.helpers import audit_results, influence_results
from tests.helpers.browser import texts


@pytest.fixture
def page(open_page):
    return open_page(render_report(influence_results.awkward_result(45)))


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
    page.locator("#rows").get_by_label("Group").select_option(label=influence_results.ARABIC)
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


@pytest.mark.parametrize("has_audit", [False, True])
def test_a_held_out_row_is_found_by_search(open_page, has_audit):
    result = influence_results.audited_result()
    page = open_page(render_report(result if has_audit else replace(result, audit=None)))
    page.get_by_label("Search the rows").fill("number29")
    assert ids(page) == [29]
    assert texts(page, "#rows .place .badge") == ["held out" if has_audit else "not scored"]
    assert texts(page, "#rows td.number")[-4:] == [""] * 4


def test_the_text_column_and_the_trust_chart_fit_any_window(open_page):
    page = open_page(render_report(influence_results.audited_result()))
    for width in (375, 700, 900, 1100, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator("#rows dd").first.bounding_box()["width"] >= min(width - 60, 300)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        card = page.locator(".card:has(.scatter)").bounding_box()
        for part in page.locator(".scatter text, .scatter .rule").all():
            box = part.bounding_box()
            assert card["x"] <= box["x"] <= box["x"] + box["width"] <= card["x"] + card["width"]
        assert page.locator(".scatter text").first.bounding_box()["height"] >= 11


def test_the_audits_page_and_the_influence_page_share_their_decisions(open_page):
    result = influence_results.audited_result()
    first = open_page(render_audit_report(result.audit, result.run))
    second = open_page(render_report(result))
    first.locator(".review-card").nth(0).get_by_role("button", name="Accept").click()
    second.locator(".review-card.settled").wait_for()
    second.locator(".review-card").nth(1).get_by_role("button", name="Reject").click()
    first.get_by_text("2 of 4 decided").wait_for()
    assert texts(first, "#next code") == texts(second, "#next code")
    assert not second.page_errors()
    assert audit_results.LONG_LABEL in texts(second, ".review-card .label")
