"""Reviewing rows on the audit's page, in the system's Chromium."""

import json
import random
from dataclasses import replace

import pytest

from lightning_lora.audit.findings import Finding
from lightning_lora.audit.report import render_audit_report
from lightning_lora.audit.report.commands import review_name
from lightning_lora.audit.result import Confusion, Leak, RowFinding
from lightning_lora.audit.review import Decision, is_review, read_review
from tests.helpers.audit_results import LONG_LABEL, RUN, all_flagged, labelled_audit
from tests.helpers.browser import save_review, shown_commands, texts
from tests.helpers.influence_results import ARABIC, AWKWARD, MARKUP

AUDIT = labelled_audit()
KEEP = Decision("keep")
DROP = Decision("drop")


@pytest.fixture
def start(open_page):
    """A function that opens an audit's page, and follows the link to its review."""

    def start(result=AUDIT, run=RUN, script=None):
        page = open_page(render_audit_report(result, run), script)
        page.locator("nav .start-review").click()
        return page

    return start


def saved(page, folder, result=AUDIT):
    path = save_review(page, folder)
    assert is_review(path)
    assert not page.page_errors()
    return read_review(path, "--review", result.fingerprint, len(result))


def card(page, row):
    return page.locator(f".review-card[data-row='{row}']")


def test_a_review_by_keyboard_survives_a_reload_and_is_saved_for_the_commands(start, tmp_path):
    page = start()
    assert texts(page, "[data-row='5'] :is(.where, dd, .label, .reason)") == [
        "Line 7",
        "Where is\nticket number5",
        LONG_LABEL,
        "card",
        "Reason 5.",
    ]
    assert not any("--review" in command for command in shown_commands(page))
    page.keyboard.type("adurac")  # The second row is dropped, and kept after an undo. The third has no suggestion.
    page.keyboard.type("REF\n")
    page.reload()
    assert texts(page, ".progress") == ["4 of 4 decided"]
    relabelled = {5: Decision("relabel", "card"), 12: Decision("relabel", "refund")}
    assert saved(page, tmp_path) == relabelled | {3: KEEP, 9: DROP}
    name = review_name(AUDIT, RUN)
    assert next(iter(json.loads((tmp_path / name).read_text()))) == "format"
    assert [name in command for command in shown_commands(page)] == [True] * 3

    # A browser would give a second file of that name another one, and the commands would read the first.
    card(page, 9).get_by_role("button", name="Clear").click()
    second = save_review(page, tmp_path).name
    assert second == name.replace(".json", "-2.json")
    assert [second in command for command in shown_commands(page)] == [True] * 3


def test_the_mouse_decides_about_any_row_wherever_it_is_shown(start, tmp_path):
    page = start()
    card(page, 3).get_by_role("button", name="Change").click()
    page.get_by_role("dialog").get_by_role("button", name="card_arrival").click()  # This is the row's own label.
    page.get_by_role("button", name="Improve the audit").click()
    assert texts(page, ".review-card .where") == ["Line 9", "Line 5", "Line 10"]
    card(page, 7).get_by_role("button", name="It is right").click()

    assert texts(page, "#leaks .where") == ["Test line 2", "Training line 16"]
    assert texts(page, "#conflicts .where") == ["Line 17", "Line 18"]
    assert texts(page, "#repeats .where") == ["Line 20", "Line 23"]
    page.locator("#conflicts summary").last.click()
    page.locator("#conflicts").get_by_role("button", name="Drop").click()
    page.get_by_label("Search the rows").press_sequentially("card #27")  # These letters are no shortcuts here.
    page.locator("#rows summary").click()
    page.keyboard.type("ccard\n")
    assert texts(page, "#rows summary") == ["Relabelled as card"]
    assert saved(page, tmp_path) == {3: KEEP, 7: KEEP, 16: DROP, 27: Decision("relabel", "card")}


def test_random_keys_give_the_decisions_of_a_plain_model(start, tmp_path):
    result = all_flagged("classes", {"text": "a", "label": "x"}, 23, "y", classes=["x", "y"])
    keys = "".join(random.Random(0).choices("aardjjku", k=45))
    position, expected, history = 0, {}, []
    for key in keys:
        if key in "jk":
            position = min(22, max(0, position + (1 if key == "j" else -1)))
        elif key == "u":
            position, expected = history.pop() if history else (position, expected)
        else:
            history.append((position, expected))
            expected = expected | {position: {"a": Decision("relabel", "y"), "r": KEEP, "d": DROP}[key]}
            position = next((row for row in range(position, 23) if row not in expected), position)
    page = start(result)
    page.keyboard.type(keys)
    assert position >= 10
    assert page.locator(":focus").get_attribute("data-row") == str(position)
    assert saved(page, tmp_path, result) == expected


def test_several_classes_and_scores_can_be_given(start, tmp_path):
    tagged = all_flagged("multi_label", {"text": "a", "label": "ui, bug"}, classes=["bug", "ui", 'a, "b"'])
    page = start(tagged)
    page.keyboard.type('cui\n"b"\n\n')
    assert json.loads(saved(page, tmp_path, tagged)[0].label) == ["bug", 'a, "b"']

    scored = all_flagged("scores", {"text": "a", "label": "5"}, suggestion="1.2")
    page = start(scored)
    page.keyboard.type("c2,5\n")
    assert "Type a number" in page.get_by_role("dialog").text_content()
    page.get_by_label("New score").fill(" -2.5")
    page.keyboard.press("Enter")
    assert saved(page, tmp_path, scored) == {0: Decision("relabel", "-2.5")}


def test_a_saved_review_is_loaded_back_and_a_faulty_one_changes_nothing(start, tmp_path):
    def load(content):
        page.locator("[type=file]").set_input_files({"name": "r.json", "mimeType": "text/plain", "buffer": content})

    page = start()
    page.keyboard.type("ar")
    text = save_review(page, tmp_path).read_text()
    page.keyboard.type("uud")
    review = json.loads(text)
    for faulty, message in (
        (text[:-9], "not JSON"),
        ("null", "not a review"),
        (json.dumps(review | {"fingerprint": "other"}), "other data"),
        (json.dumps(review | {"version": 2}), "Another version"),
        (json.dumps(review | {"decisions": [*review["decisions"], {"row": 30, "action": "keep"}]}), "3 is damaged"),
    ):
        load(faulty.encode())
        page.locator("#review .note", has_text=message).wait_for()
        assert texts(page, ".review-card .outcome") == ["Dropped", "", "", ""]
    load(text.encode("utf-16"))
    page.get_by_text("Loaded 2 decisions. They replace 1").wait_for()
    assert saved(page, tmp_path) == {5: Decision("relabel", "card"), 3: KEEP}


def test_the_next_audit_shows_checked_rows_as_checked_and_other_data_starts_afresh(start, tmp_path):
    start().keyboard.type("ar")
    page = start(replace(AUDIT, trusted={5}), replace(RUN, folder="next"))
    assert texts(page, ".review-card .where") == ["Line 5", "Line 11", "Line 14", "Line 7"]
    assert "already checked" in card(page, 5).text_content()
    assert texts(page, ".progress") == ["2 of 4 decided"]
    assert saved(page, tmp_path) == {3: KEEP}
    assert texts(start(replace(AUDIT, fingerprint="other")), ".progress") == ["0 of 4 decided"]


def test_rejecting_every_flag_leaves_only_the_next_audit_to_run(start):
    page = start(replace(AUDIT, redundant=set()))
    page.keyboard.type("rrrr")
    assert [command.split()[1] for command in shown_commands(page)] == ["audit"]
    page.keyboard.type("u")
    assert [command.split()[1] for command in shown_commands(page)] == ["repair", "retrain", "audit"]


def test_without_storage_the_page_says_so_and_still_saves(start, tmp_path):
    page = start(script="Storage.prototype.setItem = () => { throw new DOMException('full'); }")
    page.keyboard.type("rr")
    assert page.get_by_text("a reload would lose them").is_visible()
    assert saved(page, tmp_path) == {5: KEEP, 3: KEEP}


def test_text_stays_text_and_a_command_is_copied_as_it_is(start, tmp_path):
    result = all_flagged("classes", {"text": ARABIC, "label": MARKUP}, 3, MARKUP + "!", classes=AWKWARD)
    result = replace(
        result,
        findings={0: RowFinding(Finding.WRONG_LABEL, MARKUP), 1: RowFinding(Finding.CONFLICT, MARKUP)},
        duplicate_of={1: 0},
        leaks=[Leak("test", 0, replace(result.describe(0), file=MARKUP), 0)],
        confusions=[Confusion(MARKUP, MARKUP, 1)],
        evidence=[MARKUP],
        caveats=[MARKUP],
    )
    script = "navigator.clipboard.writeText = async (text) => { window.copied = text; }"
    page = start(result, replace(RUN, folder=f"two  spaces {MARKUP}"), script)
    page.keyboard.type("ac")
    assert texts(page, "dialog .classes bdi") == AWKWARD
    page.keyboard.type("document.title\n")  # This finds the row's own label.
    assert (page.title(), page.locator("script").count(), page.locator("img").count()) == ("Audit report", 2, 0)
    assert card(page, 0).locator("dd").evaluate("(node) => getComputedStyle(node).direction") == "rtl"
    assert saved(page, tmp_path, result) == {0: Decision("relabel", MARKUP + "!"), 1: KEEP}
    page.get_by_role("button", name="Copy the command: Repair").click()
    assert page.evaluate("window.copied") == shown_commands(page)[0]
    assert "'two  spaces </script>" in shown_commands(page)[0]
    assert not page.console_messages()
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
