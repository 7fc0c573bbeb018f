from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import spearmanr

from lightning_lora.core.rows import RowText
from lightning_lora.influence.caveats import find_caveats
from lightning_lora.influence.registry import make_estimator
from lightning_lora.influence.report import page, render_report, summarize, top_rows_markdown
from lightning_lora.influence.report.comparison import compare_with_loss
from lightning_lora.influence.report.duplicates import group_near_duplicates
from lightning_lora.influence.report.shading import shade_spans
from lightning_lora.influence.report.wording import HEADINGS
from lightning_lora.influence.result import Attribution, Flags, GroupMap, Queries, TokenSpan
from lightning_lora.pages import columns
from tests.helpers import audit_results, influence_results
from tests.helpers.browser import StaticPage
from tests.helpers.influence_results import make_result, plain_texts, scored_rows

NO_QUERIES = Queries(scored_rows([]), [])


class Page(StaticPage):
    def __init__(self, result):
        super().__init__(render_report(result))


def test_text_stays_text():
    shown = Page(influence_results.awkward_result())
    assert (shown.tags["script"], shown.tags["img"]) == (2, 0)
    assert set(influence_results.AWKWARD) <= set(shown.texts)
    assert [texts[0] for texts in shown.data["rows"]["texts"]] == influence_results.AWKWARD
    assert "Model's answer" + influence_results.MARKUP in shown.text


def test_a_lone_surrogate_does_not_stop_the_page_from_being_written():
    result = make_result(scored_rows([RowText(fields={"text": "a\ud800b"})]), NO_QUERIES, [])
    assert Page(result).data["rows"]["texts"] == [["a?b"]]


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
@pytest.mark.parametrize("queries", [0, 2])
def test_rows_without_text_and_metrics_of_any_size(queries, size):
    def rows(count):
        return scored_rows([RowText()] * count, size * torch.arange(count))

    group_map = GroupMap(["a"], ["a"], torch.full((1, 1), size))
    scores = size * torch.arange(3.0 * queries)
    result = make_result(rows(3), Queries(rows(queries), ["own"] * queries), scores, group_map=group_map)
    shown = Page(result)
    assert sorted(shown.data["rows"]["loss"]) == pytest.approx([0, size, 2 * size], abs=0)
    for text in (shown.text, summarize(result), top_rows_markdown(result)):
        assert not {"nan", "inf", "None"} & set(text.replace(",", " ").replace(".", " ").split())
        assert ("No row does harm." in text) == (queries > 0 and size == 0)


def test_each_row_is_read_once():
    result, reads = influence_results.awkward_result(30), Counter()

    def describe(row):
        reads[row] += 1
        return result.train.describe(row)

    render_report(replace(result, train=replace(result.train, describe=describe)))
    assert reads == Counter(result.train.ids.tolist())


def test_beyond_the_limit_the_rows_that_stand_out_stay(monkeypatch):
    monkeypatch.setattr(columns, "MAX_ROWS", 20)
    monkeypatch.setattr(page, "_SUSPECTS", 2)
    train = scored_rows(plain_texts(100), torch.arange(100) == 40)
    result = make_result(train, Queries(scored_rows(plain_texts(1)), ["trusted"]), torch.linspace(1, -1, 100))
    shown = Page(replace(result, flags=Flags(torch.arange(100) == 50, "")))
    ids = shown.data["rows"]["id"]
    assert len(ids) == 20
    assert {0, 80, 100, 198} <= set(ids)
    assert [ids[position] for position, _ in shown.data["queries"]["contributors"][0]] == [198, 196, 194, 192, 190]
    assert "The other 80 are only in rows.csv" in shown.text


def test_long_texts_lose_their_middle_and_suspects_keep_more(monkeypatch):
    monkeypatch.setattr(page, "CHARACTERS_OF_ALL_ROWS", 300)
    texts = [RowText(fields={"text": "start" + "x" * 1000 + "end", "label": "short"})] * 3
    shown = Page(make_result(scored_rows(texts), Queries(scored_rows(plain_texts(1)), ["trusted"]), [-1, 0, 0]))
    suspect, (text, label), _ = shown.data["rows"]["texts"]
    assert suspect == list(texts[0].fields.values())
    assert (text[:5], text[-3:], label) == ("start", "end", "short")
    assert 90 <= len(text) <= 100
    assert "The middle of 1 long text is cut" in shown.text


def test_the_trust_section_gives_the_evidence_of_the_run():
    result = influence_results.one_query(metrics={"top1": 0.5, "lexical/top1": 0.75}, caveats=["A caveat."])
    text = Page(replace(result, train=replace(result.train, non_finite=[5, 9]))).text.split("can be trusted")[1]
    assert "rank correlation of harm and loss is -0.80" in text
    assert "Of the 1 flagged row, sorting by loss would also have put 0" in text
    assert "0.5not above the baseline 0.75" in text
    assert "non-finite loss or gradient: 5, 9." in text
    assert "A caveat." in text


def test_the_comparison_with_loss_counts_ties_as_scipy_does():
    result = make_result(scored_rows(plain_texts(8), [0, 0, 5, 4, 4, 1, 3, 9]), NO_QUERIES, [])
    expected = spearmanr(result.influence.harm, result.train.losses).statistic
    assert compare_with_loss(result) == (pytest.approx(expected), 5, 4)


@pytest.mark.parametrize("sign", [1, -1])
def test_turns_share_out_the_score_whatever_its_sign(sign):
    spans = [TokenSpan("prompt", "ab", [-sign, 0]), TokenSpan("reply", "cde", [4 * sign, 4 * sign, 2 * sign])]
    assert shade_spans(Attribution(spans, sign)) == [
        ("prompt", -0.1, [("a", "cool2"), ("b", "")]),
        ("reply", 1.0, [("cd", "warm8"), ("e", "warm4")]),
        ("whole row", 0.1, []),
    ]


def test_a_long_turn_keeps_its_strongest_token():
    tokens = ["."] * 3000 + ["here"] + ["."] * 3000
    (turn,) = shade_spans(Attribution([TokenSpan("text", tokens, [float(token == "here") for token in tokens])], 0))
    assert ("here", "warm8") in turn.runs
    assert sum(len(text) for text, _ in turn.runs) < 500


def test_near_duplicates_are_alike_in_every_field():
    rows = [
        {"text": "How long do I have to return the kettle?", "label": "returns"},
        {"text": "Where is my parcel?", "label": "returns"},
        {"text": "Hi. HOW LONG do I have to return the rug?", "label": "returns"},
        {"text": "How long do I have to return the kettle?", "label": "warranty"},
        {"text": "这个水壶可以在几天之内退货"},
        {"text": "这个台灯可以在几天之内退货"},
        {},
        {},
    ]
    assert group_near_duplicates(rows) == [[0, 2], [1], [3], [4, 5], [6], [7]]


def test_with_an_audit_the_page_opens_with_its_suspects_and_not_with_the_rows_of_highest_harm():
    opening = Page(influence_results.audited_result()).text.split("What to do next")[0]
    assert f"number5 line 7 {audit_results.LONG_LABEL} → card" in opening
    assert "number28" not in opening


def test_without_an_audit_the_page_opens_with_the_flags_and_the_commands():
    result = replace(influence_results.audited_result(), audit=None)
    opening = Page(result).text.split("Suspect rows")[0]
    assert "4 of 29 training rows are flagged." in opening
    for text in (opening, summarize(result)):
        assert "lightning-lora filter run --output tickets_filtered.csv" in text
        assert "lightning-lora retrain run" in text
    unflagged = replace(result, flags=Flags(torch.zeros(29, dtype=torch.bool), ""))
    assert "lightning-lora" not in Page(unflagged).text + summarize(unflagged)


@pytest.mark.parametrize("has_audit", [False, True])
def test_a_split_of_the_training_file_is_scored_like_trusted_rows_and_never_called_trusted(has_audit):
    result = influence_results.audited_result()
    result = replace(result, audit=result.audit if has_audit else None)
    result = replace(result, caveats=list(find_caveats(result, make_estimator("dot"))))
    shown = Page(result)
    assert result.queries.signs.tolist() == [-1]
    assert "only 1 held-out row" in shown.text
    everything = shown.text + str(shown.data["queries"]) + summarize(result) + top_rows_markdown(result)
    assert "trusted" not in everything.replace("can be trusted", "").replace("become trusted", "").replace(
        ".trusted", ""
    )


@pytest.mark.parametrize(
    ("role", "field", "wanted", "answer", "heading"),
    [
        ("trusted", "response", "Two years.", "One year.", "What the model gets wrong"),
        ("trusted", "response", "Two years.", " two years", "Where the model is least sure"),
        ("trusted", "response", "Two years at most.", "Two years [...]", "Where the model is least sure"),
        ("trusted", "response", "Two years.", None, "Where the model is least sure"),
        ("trusted", "label", "Card arrival", "card_arrival", "Where the model is least sure"),
        ("trusted", "label", "ui, bug", '["bug", "ui"]', "Where the model is least sure"),
        ("trusted", "label", "ui, bug", '["bug"]', "What the model gets wrong"),
        ("trusted", "label", "-1", "1", "What the model gets wrong"),
        ("held_out", "label", "a", "b", "Where the model disagrees with held-out rows"),
        ("unwanted", "response", "One year.", "Two years.", "Where the unwanted answers come from"),
    ],
)
def test_only_a_wrong_answer_is_listed_as_wrong(role, field, wanted, answer, heading):
    rows = scored_rows([RowText(fields={"prompt": "How long?", field: wanted})])
    queries = Queries(rows, [role], answers={} if answer is None else {0: answer})
    text = Page(make_result(scored_rows(plain_texts(2)), queries, [1, -1])).text
    assert [title for title, _ in HEADINGS.values() if title in text] == [heading]
