"""Findings for people: a self-contained page, and a few lines for the terminal."""

from typing import SupportsFloat

from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_lora.errors import counted
from lightning_lora.influence.findings import SIGN, Findings, notable_queries

_ROWS_PER_QUERY = 3


def render_report(findings: Findings) -> str:
    environment = Environment(
        loader=PackageLoader("lightning_lora.influence", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = _figure
    queries = []
    for index in notable_queries(findings.queries.losses, findings.query_kind):
        scores = findings.scores[index]
        order = scores.argsort(descending=True, stable=True).tolist()
        queries.append(
            {
                "index": index,
                "against": [row for row in order[::-1][:_ROWS_PER_QUERY] if scores[row] < 0],
                "towards": [row for row in order[:_ROWS_PER_QUERY] if scores[row] > 0],
            }
        )
    return environment.get_template("report.html.jinja").render(findings=findings, queries=queries, sign=SIGN)


def summarize(findings: Findings) -> str:
    train, queries = findings.train, findings.queries
    figures = "".join(f", {name} {value:.3g}" for name, value in findings.metrics.items())
    sizes = f"{counted(len(train), 'training row')} for {len(queries):,} {'query' if len(queries) == 1 else 'queries'}"
    lines = [f"Scored {sizes} with {findings.settings['estimator']}{figures}."]
    for index in notable_queries(queries.losses, findings.query_kind, most=1):
        lines += ["", f"The query that went worst is {queries.place(index)}:"]
        shown = {**queries.texts[index].fields}
        if index in findings.answers and (field := queries.texts[index].answer_field):
            shown |= {f"{findings.query_kind} answer": shown.pop(field), "model's answer": findings.answers[index]}
        lines += [f"  {name + ':':<17}{_one_line(text, 100)}" for name, text in shown.items()]
    suspects = findings.most_harmful(5)
    lines += ["", findings.harm_meaning, "The most suspect training rows:" if suspects else "No row does harm."]
    for index in suspects:
        text = " -> ".join(_one_line(text, 52) for text in train.texts[index].fields.values())
        lines.append(f"  {train.place(index)}, harm {_figure(findings.harm[index])}: {text}".removesuffix(": "))
    return "\n".join(lines)


def _figure(value: SupportsFloat) -> str:
    number = float(value)
    return f"{number:,.0f}" if 100 <= abs(number) < 1e9 else f"{number:.3g}"


def _one_line(text: str, width: int) -> str:
    """The user's text without what a terminal would act on."""
    text = "".join(character if character.isprintable() else " " for character in " ".join(text.split()))
    return text if len(text) <= width else text[: width - 3] + "..."
