"""``report.html``: the template shows the main findings without a script, and the script browses all rows."""

from base64 import b64encode
from dataclasses import replace
from functools import cache
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from lightning_lora.core.text import counted, listing, one_line
from lightning_lora.influence.report import comparison, shading, wording
from lightning_lora.influence.report.duplicates import group_near_duplicates
from lightning_lora.influence.report.embedded import choose_rows, embedded_json
from lightning_lora.influence.report.excerpts import ROW_CHARACTERS, Excerpts, cut
from lightning_lora.influence.result import SIGN, InfluenceResult, Ranking

MOST_ROWS = 100_000
MOST_QUERIES = 5_000
_ROWS_CHARACTERS = 24_000_000
_QUERIES_CHARACTERS = 3_000_000
_SUSPECTS = 200
_CARDS, _MOST_CARDS = 6, 30
_ROWS_PER_QUERY = 5
_PACKAGE = "lightning_lora.influence.report"


def render_report(findings: InfluenceResult) -> str:
    worst = findings.queries.worst_first()[:MOST_QUERIES]
    behind = {query: _pairs(findings.blamed(query), _ROWS_PER_QUERY) for query in worst}
    explained = {query for query, _ in findings.attributions}
    cards = (worst[:_CARDS] + [query for query in worst[_CARDS:] if query in explained])[:_MOST_CARDS]
    opposed = {query: _opposed(findings, query) for query in cards}
    suspects = findings.most_harmful(_SUSPECTS)
    featured = suspects + [row for query in cards for row, _ in behind[query] + opposed[query]]
    rows = choose_rows(findings, featured + [row for pairs in behind.values() for row, _ in pairs], MOST_ROWS)

    train, queries = findings.train, findings.queries
    row_texts = Excerpts(train, len(rows), _ROWS_CHARACTERS, set(train.ids[featured].tolist()))
    query_texts = Excerpts(queries.rows, len(worst), _QUERIES_CHARACTERS, set(queries.rows.ids[cards].tolist()))
    findings = replace(findings, train=row_texts.rows, queries=replace(queries, rows=query_texts.rows))
    data = embedded_json(findings, rows, behind)
    alike = group_near_duplicates([findings.train.text(row).fields for row in suspects])

    page = _template().render(
        findings=findings,
        train=findings.train,
        queries=findings.queries,
        data=Markup(data),
        suspects=[[suspects[position] for position in group] for group in alike],
        loss_ranks=comparison.ranks(train.losses),
        flagged=int(findings.flags.is_flagged.sum()),
        cards=cards,
        behind=behind,
        opposed=opposed,
        embedded_rows=len(rows),
        row_texts=row_texts,
        query_texts=query_texts,
    )
    # A lone surrogate in a row would keep the page from being written.
    return page.encode(errors="replace").decode()


def _pairs(ranking: Ranking, most: int) -> list[tuple[int, float]]:
    return list(zip(ranking.indices[:most].tolist(), ranking.scores[:most].tolist(), strict=True))


def _opposed(findings: InfluenceResult, query: int) -> list[tuple[int, float]]:
    """The rows that pull the other way from those behind the query."""
    sign = float(findings.queries.signs[query])
    indices, scores = findings.influence.highest if sign < 0 else findings.influence.lowest
    return [(row, score) for row, score in _pairs(Ranking(indices[query], scores[query]), 3) if score * sign < 0]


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
    environment.filters.update(figure=wording.figure, counted=counted, listing=listing, thousands="{:,}".format)
    environment.filters.update(one_line=one_line)
    environment.filters["cut"] = lambda text: cut(text, ROW_CHARACTERS)
    style, script = ((files(_PACKAGE) / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; base-uri 'none'; "
        "form-action 'none'; require-trusted-types-for 'script'"
    )
    assets = {"style": Markup(style), "script": Markup(script), "policy": Markup(policy)}
    helpers = {"sign": SIGN, "wording": wording, "shading": shading, "comparison": comparison}
    return environment.get_template("page.html.jinja", globals=assets | helpers)


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
