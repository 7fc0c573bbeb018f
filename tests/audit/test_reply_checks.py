"""The audit finds generated faults in replies, and leaves alone what a file means to have."""

import math

import pytest
import torch

from lightning_lora.audit.analysis import Evidence, RowAnalyzer
from lightning_lora.audit.harm import HarmEvidence
from lightning_lora.audit.replies import PromptGains
from lightning_lora.audit.review import Decision
from tests.helpers.generated_rows import kinds, rows_of, sentences

ROWS = 200
REFUSAL = "I am sorry, but I cannot help with that."


def audit(changes, prompts=None, settings=None, **evidence):
    """Audit unrelated sentences as prompts and replies, after giving some rows the replies in ``changes``."""
    replies = dict(enumerate(sentences(ROWS, seed=1, words=12))) | changes
    fields = [{"prompt": prompt, "response": replies[row]} for row, prompt in enumerate(prompts or sentences(ROWS))]
    return RowAnalyzer(rows_of("replies", fields, **settings or {})).analyze(Evidence(**evidence))


def gains(swapped, separation):
    generator = torch.Generator().manual_seed(0)
    own, decoys = 3 * torch.randn(2, ROWS, generator=generator) - 5
    own += separation * torch.tensor([row not in swapped for row in range(ROWS)])
    return {
        "the model": PromptGains(own, torch.full((ROWS,), 12.0), torch.arange(ROWS), torch.arange(ROWS).roll(1), decoys)
    }


@pytest.mark.parametrize("swapped", [(), range(0, ROWS, 12)])
def test_a_reply_that_its_prompt_does_not_help_to_predict_is_flagged(swapped):
    assert kinds(audit({}, gains=gains(swapped, separation=25))) == dict.fromkeys(swapped, "mismatched_reply")


def test_a_model_that_cannot_tell_flags_nothing_and_says_so():
    result = audit({}, gains=gains(range(0, ROWS, 12), separation=0))
    assert not result.findings
    assert "cannot tell these rows from mismatched ones" in result.caveats[0]


def test_cut_empty_echoed_and_boilerplate_replies_are_flagged():
    replies = sentences(ROWS, seed=1, words=12)
    cut = {row: replies[row][:45] for row in range(100, 112)}
    changes = {0: " ", 1: "N/A", 2: sentences(ROWS)[2].lower(), **dict.fromkeys(range(10, 16), REFUSAL), **cut}
    result = audit(changes, settings={"ids": range(1, ROWS)})
    assert kinds(result) == {
        0: "empty_reply",
        1: "empty_reply",
        2: "echoed_prompt",
        **dict.fromkeys(range(10, 16), "boilerplate"),
        **dict.fromkeys(cut, "cut_reply"),
    }
    assert set(result.flagged_rows()) == set(result.findings)


@pytest.mark.parametrize(("dropped", "kept"), [(2, 0), (10, 10), (20, 25)])
def test_dropping_replies_for_other_reasons_casts_no_doubt_on_the_rest(dropped, kept):
    decisions = {row: Decision("drop" if row < dropped else "keep") for row in range(dropped + kept)}
    result = audit({}, gains=gains((), separation=25), decisions=decisions)
    assert kinds(result) == dict.fromkeys(range(dropped), "checked_wrong")


def test_a_pool_may_lack_replies():
    result = audit({0: ""}, settings={"ids": range(1, ROWS), "may_lack_answers": True})
    assert kinds(result) == {0: "skipped"}
    assert math.isnan(result.suspicion[0])


def test_replies_that_a_file_means_to_have_are_not_flagged():
    prompts = sentences(ROWS)
    prompts[:6] = [f"What is your name, {prompt.split()[0]} {row}?" for row, prompt in enumerate(prompts[:6])]
    changes = dict.fromkeys(range(6), "My name is not known.")  # The prompts of these are related.
    changes |= dict.fromkeys(range(10, 20), "Yes.")
    changes |= dict.fromkeys(range(20, 60), REFUSAL)
    changes |= {row: prompts[row] for row in range(60, 100)}
    result = audit(changes, prompts)
    assert not result.is_flagged.any()
    assert f"40 rows have the reply {REFUSAL!r}" in result.caveats[0]


def test_replies_without_full_stops_are_not_taken_to_be_cut():
    replies = {row: reply.removesuffix(".") for row, reply in enumerate(sentences(ROWS, seed=1, words=12))}
    assert not audit(replies).findings
    assert not audit({row: replies[row] for row in range(0, ROWS, 2)}).is_flagged.any()


def test_harm_flags_the_rows_that_teach_a_wrong_answer_and_not_those_that_are_merely_above_the_rest():
    harm = torch.randn(ROWS, generator=torch.Generator().manual_seed(0))
    harm[:30] = 1
    harm[50] = 12
    changes = dict.fromkeys(range(30), "Within 90 days.")
    evidence = HarmEvidence(harm, harm, ["Within 30 days."], ["Within 90 days.", "within 90 days."])
    assert kinds(audit(changes, harm=evidence)) == dict.fromkeys([*range(30), 50], "harmful")
    # An answer that is right for any query is no wrong answer in itself.
    assert kinds(audit(changes, harm=evidence._replace(trusted_answers=["Within 90 days."]))) == {50: "harmful"}
