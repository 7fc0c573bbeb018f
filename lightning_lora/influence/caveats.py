"""Reasons, found in a result itself, why its scores may mislead.

A row's *harm* is the sum of its scores over the queries, signed so that a higher value is worse. The metric ``cover``
measures how well the scores find the rows of a query's own group, as :mod:`.metrics` defines.

A *query* is an example that the user asks about, and is *trusted* if its answer is right. A row's *self-influence* is
its score for itself. The *baseline* scores rows by their word overlap with the query.
"""

from collections.abc import Iterator

from lightning_lora.core.text import counted
from lightning_lora.influence.estimator import Estimator
from lightning_lora.influence.result import BASELINE_PREFIX, WANTED_ROLES, InfluenceResult

_FEW_QUERIES = 10


def find_caveats(result: InfluenceResult, estimator: Estimator) -> Iterator[str]:
    """Yield a message for the user about each weakness of the result that ``estimator`` gave."""
    queries = result.queries
    metrics = result.metrics
    rows = len(result.train)

    are_all_wanted = all(role in WANTED_ROLES for role in queries.roles)
    if not estimator.measures_harm:
        yield (
            f"{estimator.name} measures similarity, and not a row's effect on the loss, so its harm says little. "
            "To find harmful rows, use an estimator that takes gradients, such as ekfac."
        )
    elif are_all_wanted and 0 < len(queries) < _FEW_QUERIES:
        noun = "held-out row" if "held_out" in queries.roles else "trusted answer"
        yield (
            f"Harm is measured on only {counted(len(queries), noun)}, so it misses any fault in the data "
            "that does not affect these queries."
        )

    # The defaults make this false if the run lacks either metric.
    if metrics.get("cover", 1) <= metrics.get(f"{BASELINE_PREFIX}cover", -1):
        yield (
            f"By the metric cover, {estimator.name} finds the rows of a query's own group no better than word "
            "overlap does."
        )
    dense_queries = len(result.influence.dense_queries)  # These queries keep their scores for every row.
    if "cover" in metrics and dense_queries < len(queries):
        yield f"To save memory, top1, cover and auc are computed from only {dense_queries:,} of the queries."

    self_influence = result.influence.self_influence
    share_of_top_percent = self_influence.topk(max(1, rows // 100)).values.sum() / self_influence.sum()
    if rows >= 100 and share_of_top_percent > 0.5:
        yield (
            f"1% of the rows have {share_of_top_percent:.0%} of all self-influence. Their gradients are so large that "
            "they can top the ranking by harm for any queries. Compare with cosine harm, which does not depend on the "
            "size of a gradient. The automatic flagging rule checks both."
        )

    if (projection_dim := result.settings.get("projection")) is not None:
        yield (
            f"Each gradient matrix was randomly projected to at most {projection_dim} x {projection_dim} values, "
            "which adds noise to the scores."
        )
    curvature_rows = result.settings.get("curvature_rows", rows)
    if estimator.has_curvature and curvature_rows < rows:
        yield f"The curvature was estimated from a random sample of {counted(curvature_rows, 'row')}."
