"""The summary of a result that is printed in the terminal.

A *query* is an example that the user asked about, and a row's *harm* is its estimated effect on all queries, signed so
that a higher value is worse.
"""

from lightning_lora.audit.report import summarize_audit
from lightning_lora.audit.report.commands import filter_steps
from lightning_lora.audit.report.summary import step_lines
from lightning_lora.core.text import counted, one_line
from lightning_lora.influence.report import wording
from lightning_lora.influence.report.wording import format_number
from lightning_lora.influence.result import InfluenceResult, ScoredRows

_SUSPECTS = 5
_CONTRIBUTORS = 3


def summarize(result: InfluenceResult) -> str:
    """Return a few lines that show the worst query, the rows that harm it, and the most suspect rows overall.

    Those are the audit's if the run has one, and otherwise the rows of highest harm.
    """
    train = result.train
    lines = [_headline(result)]
    if len(result.queries):
        lines += ["", *_query_lines(result, result.queries.worst_first()[0])]
    if result.audit is not None and result.run is not None:
        return "\n".join([*lines, "", summarize_audit(result.audit, result.run)])
    suspects = result.most_harmful(_SUSPECTS)
    lines += ["", result.harm_meaning, "The most suspect training rows:" if suspects else "No row does harm."]
    lines += [_row_line(train, row, f"harm {format_number(result.influence.harm[row])}") for row in suspects]
    lines.append(f"Flagged {counted(int(result.flags.is_flagged.sum()), 'row')}. {result.flags.rule}")
    if result.run is not None and result.flags.is_flagged.any():
        lines += ["", *step_lines(filter_steps(result.run))]
    return "\n".join(lines)


def _headline(result: InfluenceResult) -> str:
    """Return a sentence with the numbers of rows and queries and the estimator, and one with any group metrics."""
    sizes = f"{counted(len(result.train), 'training row')} for {wording.query_count(result.queries)}"
    headline = f"Scored {sizes} with {result.settings['estimator']}."
    metrics = []
    for name, value, baseline in wording.metrics_with_baselines(result.metrics):
        comparison = "" if baseline is None else f" (lexical baseline {baseline:.3g})"
        metrics.append(f"{name} {value:.3g}{comparison}")
    if not metrics:
        return headline
    return f"{headline} How well the scores find the rows of each query's own group: {', '.join(metrics)}."


def _query_lines(result: InfluenceResult, query: int) -> list[str]:
    """Return lines with a query's texts and loss, and with the training rows that do it the most harm."""
    queries = result.queries
    loss = format_number(queries.rows.losses[query])
    if queries.base_losses is not None:
        loss += f", and {format_number(queries.base_losses[query])} with the adapter off"
    lines = [f"The query that went worst is {one_line(queries.rows.place(query), 300)}:"]
    for name, text in (*wording.query_fields(queries, query).items(), ("loss", loss)):
        lines.append(f"  {one_line(name, 30) + ':':<16} {one_line(text, 100)}")
    if queries.signs[query] < 0 and wording.is_answered_as_wanted(queries, query):
        lines.append("  The model gives this answer, but is less sure of it than of any other.")
    if note := wording.base_model_note(queries, query):
        lines.append(f"  {note}")

    rows, scores = result.top_contributors(query)
    if len(rows):
        lines.append(f"{wording.contributors_caption(queries, query)}:")
    for row, score in zip(rows[:_CONTRIBUTORS].tolist(), scores[:_CONTRIBUTORS].tolist(), strict=True):
        lines.append(_row_line(result.train, row, f"score {format_number(score)}"))
    return lines


def _row_line(train: ScoredRows, index: int, value: str) -> str:
    """Return a line such as ``row 2 (line 3), harm 3: prompt -> response``."""
    row = train.text(index)
    texts = [one_line(text, 300 if name == "label" else 52) for name, text in row.fields.items()]
    text = "{} -> {} (not: {})".format(*texts) if row.is_pair else " -> ".join(texts)
    return f"  {one_line(train.place(index), 300)}, {value}: {text}".removesuffix(": ")
