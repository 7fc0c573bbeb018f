"""Influence results with invented scores, for testing the reports."""

from dataclasses import replace

import torch

from lightning_lora.core.rows import RowText
from lightning_lora.influence.result import (
    Attribution,
    Flags,
    GroupMap,
    Influence,
    InfluenceResult,
    Queries,
    Ranking,
    ScoredRows,
    TokenSpan,
)
from tests.helpers import audit_results

MARKUP = "</script><script>document.title = 'ran'</script><img src=x onerror=alert(1)><!--<script>"
ARABIC = "مرحبا بالعالم"
OVERRIDE = "\u2069\u202eoverride"
AWKWARD = [MARKUP, ARABIC, OVERRIDE, 'a | "b" *c* `d` [e](f) &amp; {{ 7 * 7 }} $\\frac$', "\x1b[2J 日本語"]


def scored_rows(texts, losses=None):
    """Return scored rows whose ids leave gaps: the row at index ``i`` has the id ``2 i``."""
    losses = torch.ones(len(texts)) if losses is None else torch.as_tensor(losses, dtype=torch.float32)
    return ScoredRows(2 * torch.arange(len(texts)), losses, torch.ones(len(texts)), lambda row: texts[row // 2])


def plain_texts(count):
    """Return the texts of ordinary rows, in three groups."""
    return [
        RowText("train.jsonl", 2 * at + 1, f"group {at % 3}", {"prompt": f"Question{at}", "response": f"Reply{at}"})
        for at in range(count)
    ]


def make_result(train, queries, scores, **others):
    """Return a result with these scores, in which the rows with a harm above 2 are flagged."""
    scores = torch.as_tensor(scores, dtype=torch.float32).reshape(len(queries), len(train))
    self_influence = 1.0 + torch.arange(len(train)) % 7
    harm = queries.signs @ scores if len(queries) else self_influence
    highest, lowest = (scores.topk(min(10, len(train)), largest=largest) for largest in (True, False))
    rankings = [Ranking(top.indices, top.values) for top in (highest, lowest)]
    whole = torch.arange(len(queries))
    influence = Influence(harm, harm / 2, self_influence, *rankings, scores, whole, torch.zeros(len(queries), 0))
    flags = Flags(harm > 2, "A row is flagged if its harm is above 2.")
    return InfluenceResult(influence, train, queries, flags, {"estimator": "dot"}, **others)


def one_query(role="trusted", loss=4.0, base_loss=1.0, **others):
    """Return a result for four rows, of which the second and the last harm a trusted query."""
    queries = Queries(scored_rows(plain_texts(1), [loss]), [role], torch.tensor([base_loss]), {0: "Wrong"})
    return make_result(scored_rows(plain_texts(4), [4, 1, 3, 2]), queries, [1, -3, 2, -1], **others)


def awkward_result(plain_rows=0):
    """Return a result with awkward text wherever a user's text can go. Harm falls from row to row, and loss rises."""
    texts = [RowText(MARKUP, 1, text, {"prompt": text, "response": text, MARKUP: "x"}) for text in AWKWARD]
    count = len(texts) + plain_rows
    train = scored_rows(texts + plain_texts(plain_rows), range(count))
    queries = Queries(scored_rows(texts[:1]), ["trusted"], torch.ones(1), {0: MARKUP})
    result = make_result(
        train,
        queries,
        -10 / (1 + torch.arange(count)),
        group_map=GroupMap(AWKWARD[:3], AWKWARD, torch.linspace(-1, 1, 15).reshape(3, 5)),
        attributions={(0, 0): Attribution([TokenSpan(MARKUP, AWKWARD, [-1.0, -2.0, 1.0, 0.0, -8.0])], 0.0)},
        caveats=[MARKUP],
    )
    return replace(result, settings={"estimator": "dot", "model": MARKUP})


def audited_result():
    """Return a result with an audit, whose last row is held out and is its query. Harm is highest for right rows."""
    audit = audit_results.labelled_audit()
    count = len(audit) - 1
    train = ScoredRows(
        torch.arange(count), torch.arange(count).float(), torch.ones(count), audit.describe, (), len(audit)
    )
    held_out = ScoredRows(torch.tensor([count]), torch.ones(1), torch.ones(1), audit.describe)
    queries = Queries(held_out, ["held_out"], answers={0: "refund"})
    result = make_result(train, queries, -torch.arange(count), audit=audit, run=audit_results.RUN)
    return replace(result, flags=Flags(torch.from_numpy(audit.is_flagged[:count]), "The audit flags the rows."))
