"""A few lines for the terminal."""

from lightning_lora.core.text import counted, one_line
from lightning_lora.influence.report import wording
from lightning_lora.influence.report.wording import figure
from lightning_lora.influence.result import InfluenceResult, ScoredRows


def summarize(findings: InfluenceResult) -> str:
    train, queries = findings.train, findings.queries
    figures = "".join(
        f", {name} {value:.3g}" + ("" if floor is None else f" (lexical floor {floor:.3g})")
        for name, value, floor in wording.checks(findings.metrics)
    )
    sizes = f"{counted(len(train), 'training row')} for {wording.query_count(queries)}"
    lines = [f"Scored {sizes} with {findings.settings['estimator']}{figures}."]
    for query in queries.worst_first()[:1]:
        lines += ["", *_query_lines(findings, query)]
    suspects = findings.most_harmful(5)
    lines += ["", findings.harm_meaning, "The most suspect training rows:" if suspects else "No row does harm."]
    lines += [_row_line(train, row, f"harm {figure(findings.influence.harm[row])}") for row in suspects]
    lines.append(f"Flagged {counted(int(findings.flags.is_flagged.sum()), 'row')}. {findings.flags.rule}")
    return "\n".join(lines)


def _query_lines(findings: InfluenceResult, query: int) -> list[str]:
    queries = findings.queries
    loss = figure(queries.rows.losses[query])
    if queries.base_losses is not None:
        loss += f", and {figure(queries.base_losses[query])} with the adapter off"
    lines = [f"The query that went worst is {one_line(queries.rows.place(query), 300)}:"]
    for name, text in (*wording.query_fields(queries, query).items(), ("loss", loss)):
        lines.append(f"  {one_line(name, 30) + ':':<16} {one_line(text, 100)}")
    if note := wording.base_note(queries, query):
        lines.append(f"  {note}")
    rows, scores = (part[:3].tolist() for part in findings.blamed(query))
    if rows:
        lines.append(f"{wording.behind_caption(queries, query)}:")
    return lines + [
        _row_line(findings.train, row, f"score {figure(score)}") for row, score in zip(rows, scores, strict=True)
    ]


def _row_line(train: ScoredRows, index: int, value: str) -> str:
    text = " -> ".join(one_line(text, 52) for text in train.text(index).fields.values())
    return f"  {one_line(train.place(index), 300)}, {value}: {text}".removesuffix(": ")
