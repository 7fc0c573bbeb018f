"""Rendering ``report.html``. The template shows the main results without a script, and the script browses all rows.

A *query* is an example that the user asked about. A *card* is the page's detailed view of one query, and the query's
*contributors* are the training rows that do it the most harm. The *suspects* are the rows of highest harm overall.
"""

from dataclasses import replace

from lightning_lora.audit.report.commands import filter_steps
from lightning_lora.audit.report.embedded import featured_rows
from lightning_lora.audit.report.overview import make_overview
from lightning_lora.audit.report.page import REVIEW_ASSETS
from lightning_lora.influence.report import comparison, shading, wording
from lightning_lora.influence.report.duplicates import group_near_duplicates
from lightning_lora.influence.report.embedded import embedded_data, row_priority
from lightning_lora.influence.result import SIGN, InfluenceResult, Queries, Ranking
from lightning_lora.pages.columns import CHARACTERS_OF_ALL_ROWS, choose_rows
from lightning_lora.pages.excerpts import Excerpts
from lightning_lora.pages.rendering import render_page

MAX_QUERIES = 5_000
_CHARACTERS_OF_ALL_QUERIES = 3_000_000
_SUSPECTS = 200
_WORST_QUERY_CARDS = 6
_MAX_CARDS = 30
_CONTRIBUTORS_PER_QUERY = 5
_HELPFUL_ROWS_PER_QUERY = 3
_ASSETS = ("influence/report/page.css", "influence/report/page.js")


def render_report(result: InfluenceResult) -> str:
    """Return the result as one HTML page, which loads nothing from elsewhere. It opens with the audit, if any."""
    worst = result.queries.worst_first()[:MAX_QUERIES]
    contributors = {query: _first_pairs(result.top_contributors(query), _CONTRIBUTORS_PER_QUERY) for query in worst}
    cards = _queries_with_cards(result, worst)
    helpful = {query: _helpful_rows(result, query) for query in cards}
    suspects = result.most_harmful(_SUSPECTS)

    # The template itself shows the featured rows. The script can show all the embedded rows.
    featured = suspects + [row for query in cards for row, _ in contributors[query] + helpful[query]]
    all_contributors = [row for pairs in contributors.values() for row, _ in pairs]
    ids = choose_rows(row_priority(result, featured + all_contributors))

    train = result.train
    queries = result.queries
    audit = result.audit
    run = result.run
    # The first and the last row tell whether there are several files.
    featured_ids = {*train.ids[[0, -1, *featured]].tolist(), *(() if audit is None else featured_rows(audit))}
    describe = train.describe if audit is None else audit.describe
    row_texts = Excerpts(describe, len(ids), CHARACTERS_OF_ALL_ROWS, featured_ids)
    card_ids = set(queries.rows.ids[cards].tolist())
    query_texts = Excerpts(queries.rows.describe, len(worst), _CHARACTERS_OF_ALL_QUERIES, card_ids)
    shown_queries = replace(queries, rows=replace(queries.rows, describe=query_texts))
    shown = replace(result, train=replace(train, describe=row_texts), queries=shown_queries)

    duplicates = group_near_duplicates([shown.train.text(row).fields for row in suspects])
    overview = None if audit is None or run is None else make_overview(audit, run, row_texts)
    flagged = int(result.flags.is_flagged.sum())
    return render_page(
        "influence/report/page.html.jinja",
        _ASSETS if overview is None else REVIEW_ASSETS + _ASSETS,
        embedded_data(shown, ids, contributors),
        result=shown,
        train=shown.train,
        queries=shown.queries,
        overview=overview,
        steps=filter_steps(run) if run is not None and flagged else [],
        suspects=[[suspects[position] for position in group] for group in duplicates],
        loss_ranks=comparison.average_ranks(train.losses),
        flagged=flagged,
        card_groups=_group_by_heading(queries, cards),
        contributors=contributors,
        helpful=helpful,
        embedded_rows=len(ids),
        total_rows=max(len(train), train.span) if audit is None else len(audit),
        row_texts=row_texts,
        query_texts=query_texts,
        sign=SIGN,
        wording=wording,
        format_number=wording.format_number,
        shading=shading,
        comparison=comparison,
    )


def _group_by_heading(queries: Queries, cards: list[int]) -> dict[wording.Heading, list[int]]:
    groups: dict[wording.Heading, list[int]] = {heading: [] for heading in wording.HEADINGS.values()}
    for query in cards:
        groups[wording.card_heading(queries, query)].append(query)
    return {heading: group for heading, group in groups.items() if group}


def _queries_with_cards(result: InfluenceResult, worst_first: list[int]) -> list[int]:
    """Return the queries that are shown in detail: the worst few, and any others that have scores by token."""
    explained = {query for query, _ in result.attributions}
    others = [query for query in worst_first[_WORST_QUERY_CARDS:] if query in explained]
    return (worst_first[:_WORST_QUERY_CARDS] + others)[:_MAX_CARDS]


def _first_pairs(ranking: Ranking, count: int) -> list[tuple[int, float]]:
    """Return the index and the score of the first rows of one query's ranking."""
    return list(zip(ranking.indices[:count].tolist(), ranking.scores[:count].tolist(), strict=True))


def _helpful_rows(result: InfluenceResult, query: int) -> list[tuple[int, float]]:
    """Return the rows that most support a query's answer if it is right, or that most suppress it if it is not."""
    sign = float(result.queries.signs[query])  # A score times this is its harm, so it is -1 for a right answer.
    indices, scores = result.influence.highest if sign < 0 else result.influence.lowest
    pairs = _first_pairs(Ranking(indices[query], scores[query]), _HELPFUL_ROWS_PER_QUERY)
    return [(row, score) for row, score in pairs if score * sign < 0]
