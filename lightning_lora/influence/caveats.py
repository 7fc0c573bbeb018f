"""Reasons, found in a run itself, not to take its scores as they stand."""

from collections.abc import Iterator

from lightning_lora.core.text import counted
from lightning_lora.influence.estimators import SIMILARITIES
from lightning_lora.influence.result import InfluenceResult

_FEW_QUERIES = 10
_LEADERS = 100


def doubts(findings: InfluenceResult) -> Iterator[str]:
    influence, queries, settings, metrics = findings.influence, findings.queries, findings.settings, findings.metrics
    name, rows = settings["estimator"], len(findings.train)
    if name in SIMILARITIES:
        yield f"{name} measures likeness, and not the effect on a loss, so its harm says little. Use ekfac for that."
    elif 0 < queries.roles.count("trusted") == len(queries) < _FEW_QUERIES:
        yield f"Harm rests on {counted(len(queries), 'trusted answer')}, and misses any fault that they do not touch."
    if name != "lexical" and metrics.get("cover", 1) <= metrics.get("lexical/cover", -1):
        yield f"On these groups, {name} covers no more than word overlap does."
    if "cover" in metrics and len(influence.whole_queries) < len(queries):
        yield f"The metrics of groups are from {len(influence.whole_queries):,} of the queries, to save memory."
    leaders = influence.self_influence.topk(max(1, rows // _LEADERS)).values.sum() / influence.self_influence.sum()
    if rows >= _LEADERS and leaders > 0.5:
        yield (
            f"1% of the rows have {leaders:.0%} of all self-influence. Such rows lead harm whatever the queries are; "
            "cosine harm, and so the flagging rule, does not depend on a gradient's size."
        )
    if settings.get("projection") is not None:
        yield f"Gradients were projected at random, to sides of {settings['projection']}, which adds noise."
    if "damping" in settings and settings.get("curvature_rows", rows) < rows:
        yield f"The curvature is from a sample of {counted(settings['curvature_rows'], 'row')}."
