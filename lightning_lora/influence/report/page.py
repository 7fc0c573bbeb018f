"""Rendering ``report.html``. The template shows the main results without a script, and the script browses all rows.

A *query* is an example that the user asked about. A *card* is the page's detailed view of one query, and the query's
*contributors* are the training rows that do it the most harm. The *suspects* are the rows of highest harm overall.
"""

from base64 import b64encode
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from lightning_lora.core.text import counted, listing, one_line
from lightning_lora.influence.report import comparison, shading, wording
from lightning_lora.influence.report.duplicates import group_near_duplicates
from lightning_lora.influence.report.embedded import choose_rows, embedded_json
from lightning_lora.influence.report.excerpts import ROW_CHARACTERS, Excerpts, shorten
from lightning_lora.influence.result import SIGN, InfluenceResult, Ranking

MAX_ROWS = 100_000
MAX_QUERIES = 5_000
_CHARACTERS_OF_ALL_ROWS = 24_000_000
_CHARACTERS_OF_ALL_QUERIES = 3_000_000
_SUSPECTS = 200
_WORST_QUERY_CARDS = 6
_MAX_CARDS = 30
_CONTRIBUTORS_PER_QUERY = 5
_HELPFUL_ROWS_PER_QUERY = 3
_PACKAGE = "lightning_lora.influence.report"


def render_report(result: InfluenceResult) -> str:
    """Return the result as one HTML page, which loads nothing from elsewhere."""
    worst = result.queries.worst_first()[:MAX_QUERIES]
    contributors = {query: _first_pairs(result.top_contributors(query), _CONTRIBUTORS_PER_QUERY) for query in worst}
    cards = _queries_with_cards(result, worst)
    helpful = {query: _helpful_rows(result, query) for query in cards}
    suspects = result.most_harmful(_SUSPECTS)

    # The template itself shows the featured rows. The script can show all the embedded rows.
    featured = suspects + [row for query in cards for row, _ in contributors[query] + helpful[query]]
    all_contributors = [row for pairs in contributors.values() for row, _ in pairs]
    embedded_rows = choose_rows(result, featured + all_contributors, MAX_ROWS)

    train = result.train
    queries = result.queries
    row_texts = Excerpts(train, len(embedded_rows), _CHARACTERS_OF_ALL_ROWS, set(train.ids[featured].tolist()))
    query_texts = Excerpts(queries.rows, len(worst), _CHARACTERS_OF_ALL_QUERIES, set(queries.rows.ids[cards].tolist()))
    result = replace(result, train=row_texts.rows, queries=replace(queries, rows=query_texts.rows))
    data = embedded_json(result, embedded_rows, contributors)
    duplicates = group_near_duplicates([result.train.text(row).fields for row in suspects])

    page = _template().render(
        result=result,
        train=result.train,
        queries=result.queries,
        data=Markup(data),
        suspects=[[suspects[position] for position in group] for group in duplicates],
        loss_ranks=comparison.average_ranks(train.losses),
        flagged=int(result.flags.is_flagged.sum()),
        cards=cards,
        contributors=contributors,
        helpful=helpful,
        embedded_rows=len(embedded_rows),
        row_texts=row_texts,
        query_texts=query_texts,
    )
    # A lone surrogate in a row would keep the page from being written as UTF-8.
    return page.encode(errors="replace").decode()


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


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(_PACKAGE, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
    )
    environment.filters.update(
        counted=counted,
        format_number=wording.format_number,
        listing=listing,
        one_line=one_line,
        shorten=partial(shorten, characters=ROW_CHARACTERS),
        thousands="{:,}".format,
    )
    style = (files(_PACKAGE) / "page.css").read_text(encoding="utf-8")
    script = (files(_PACKAGE) / "page.js").read_text(encoding="utf-8")
    # The Content Security Policy lets the browser use this style sheet and this script, and nothing else.
    policy = (
        f"default-src 'none'; style-src {_policy_hash(style)}; script-src {_policy_hash(script)}; base-uri 'none'; "
        "form-action 'none'; require-trusted-types-for 'script'"
    )
    assets = {"style": Markup(style), "script": Markup(script), "policy": Markup(policy)}
    helpers = {"sign": SIGN, "wording": wording, "shading": shading, "comparison": comparison}
    return environment.get_template("page.html.jinja", globals=assets | helpers)


def _policy_hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
