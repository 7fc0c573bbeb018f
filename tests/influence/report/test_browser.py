import json
import os
import shutil

import pytest

from lightning_lora.influence.report import render_report
from tests.influence.report import made_up
from tests.influence.report.chromium import new_tab

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM or os.name != "posix", reason="needs chromium on PATH, and POSIX")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with new_tab(CHROMIUM, tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def tab(browser, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(render_report(made_up.awkward_findings(45)), encoding="utf-8")
    browser.open(path)
    return browser


def texts(tab, selector):
    return tab.run(f"[...document.querySelectorAll('{selector}')].map((node) => node.textContent)")


def ids(tab):
    return [int(text) for text in texts(tab, "#rows .place b")]


def enter(tab, selector, value, event="input"):
    tab.run(f"""const control = document.querySelector('#rows {selector}');
        control.value = {json.dumps(value)}; control.dispatchEvent(new Event('{event}'))""")


def press(tab, name):
    controls = "[...document.querySelectorAll('#rows :is(button, label)')]"
    tab.run(f"{controls}.find((node) => node.textContent.trim() == '{name}').click()")


def test_text_stays_text_and_the_policy_admits_only_the_pages_own_code(tab):
    assert set(made_up.AWKWARD) <= set(texts(tab, "#rows dd")) & set(texts(tab, "#queries .more dd"))
    assert tab.run("[document.title, document.scripts.length, document.images.length]") == ["Influence report", 2, 0]
    assert not tab.complaints()
    refused = tab.run("""new Promise((resolve) => {
        document.onsecuritypolicyviolation = (event) => resolve(event.effectiveDirective);
        Object.assign(new Image(), {src: "data:,", onerror: () => setTimeout(resolve, 1000)});
    })""")
    assert refused == "img-src"


def test_search_sorting_filters_and_paging(tab):
    assert ids(tab) == list(range(0, 40, 2))
    press(tab, "Next")
    assert ids(tab) == list(range(40, 80, 2))
    press(tab, "Loss")
    assert ids(tab) == list(range(98, 58, -2))
    press(tab, "Loss")
    for words, found in (
        ("<SCRIPT> ALERT(", [0]),
        ("بالعالم", [2]),
        ("reply44 question4", [98]),
        ("#6", [6]),
        ("?!", []),
    ):
        enter(tab, "[type=search]", words)
        assert ids(tab) == found
    enter(tab, "[type=search]", "")
    press(tab, "Flagged only")
    assert ids(tab) == [0, 2, 4, 6]
    group = tab.run(
        f"[...document.querySelector('#rows select')].find((node) => node.text == '{made_up.ARABIC}').value"
    )
    enter(tab, "select", group, "change")
    assert ids(tab) == [2]


def test_right_to_left_text_leaves_its_neighbours_alone(tab):
    directions = tab.run("[...document.querySelectorAll('#rows dd')].map((node) => getComputedStyle(node).direction)")
    assert directions[:6] == ["ltr", "ltr", "ltr", "rtl", "rtl", "ltr"]
    # The map's readout has a group's name, here with an override, in the middle of a sentence.
    lefts = tab.run("""
        document.querySelector('.map tbody').rows[0].cells[3].dispatchEvent(new Event('pointerover', {bubbles: true}));
        const words = document.querySelector('.readout').childNodes[2], range = new Range();
        [1, 2, 3].map((at) => (range.setStart(words, at), range.setEnd(words, at + 1), range.getBoundingClientRect().x))
    """)
    assert made_up.OVERRIDE in texts(tab, ".readout")[0]
    assert lefts[0] < lefts[1] < lefts[2]
