import pytest

from lightning_lora.audit.report import summarize_audit
from lightning_lora.influence.report import summarize
from tests.helpers import influence_results


def test_the_summary_answers_the_worst_query_and_then_lists_the_suspects():
    assert summarize(influence_results.one_query(metrics={"top1": 1.0, "lexical/top1": 0.5})).splitlines() == [
        "Scored 4 training rows for 1 query with dot. "
        "How well the scores find the rows of each query's own group: top1 1 (lexical baseline 0.5).",
        "",
        "The query that went worst is row 0 (line 1):",
        "  prompt:          Question0",
        "  trusted answer:  Reply0",
        "  model's answer:  Wrong",
        "  loss:            4, and 1 with the adapter off",
        "The rows that work most against this answer:",
        "  row 2 (line 3), score -3: Question1 -> Reply1",
        "  row 6 (line 7), score -1: Question3 -> Reply3",
        "",
        "Harm estimates how much training on a row raises the loss of the trusted answers, summed over the queries.",
        "The most suspect training rows:",
        "  row 2 (line 3), harm 3: Question1 -> Reply1",
        "  row 6 (line 7), harm 1: Question3 -> Reply3",
        "Flagged 1 row. A row is flagged if its harm is above 2.",
    ]


@pytest.mark.parametrize(
    ("role", "loss", "base_loss", "note"),
    [
        ("trusted", 4, 6, "is worse"),
        ("trusted", 4, 30, None),
        ("trusted", 4, 3.9, "is about as bad"),
        ("trusted", 4, 1, None),
        ("trusted", 0.01, 30, None),
        ("unwanted", 1, 1.1, "already gives"),
        ("own", 1, 0.2, "already gives"),
        ("corrected", -5, -4.8, "already gives"),
        ("unwanted", 1, 9, None),
    ],
)
def test_a_fault_of_the_base_model_is_named(role, loss, base_loss, note):
    summary = summarize(influence_results.one_query(role, loss, base_loss))
    assert f"The base model {note}" in summary if note else "The base model" not in summary


def test_no_control_character_reaches_the_terminal():
    assert summarize(influence_results.awkward_result()).replace("\n", "").isprintable()


def test_an_audits_summary_takes_the_place_of_the_rows_of_highest_harm():
    result = influence_results.audited_result()
    summary = summarize(result)
    assert summary.endswith(summarize_audit(result.audit, result.run))
    assert "The most suspect training rows" not in summary
