"""The most harmful rows as a table for TensorBoard's text panel."""

from collections.abc import Iterable
from string import punctuation

from lightning_lora.errors import one_line
from lightning_lora.influence.findings import Findings
from lightning_lora.influence.report.wording import figure

_ROWS = 20
# Markdown has no backslash escape for "<" or "&", and acts on no character reference.
_REFERENCES = {ord(mark): f"&#{ord(mark)};" for mark in punctuation}


def top_rows_markdown(findings: Findings) -> str:
    train, suspects = findings.train, findings.most_harmful(_ROWS)
    if not suspects:
        return f"{findings.harm_meaning}\n\nNo row does harm."
    texts = [train.text(row) for row in suspects]
    names = list(dict.fromkeys(name for text in texts for name in text.fields))
    head = ["row", "line", "harm", "loss", "flagged", *names]
    lines = [findings.harm_meaning, "", _table_row(head), "|" + " --- |" * len(head)]
    for row, text in zip(suspects, texts, strict=True):
        place = [str(int(train.ids[row])), train.line(text)]
        figures = [figure(findings.influence.harm[row]), figure(train.losses[row])]
        flag = "yes" if findings.flags.is_flagged[row] else "no"
        lines.append(_table_row([*place, *figures, flag, *(text.fields.get(name, "") for name in names)]))
    return "\n".join(lines)


def _table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(one_line(cell, 300).translate(_REFERENCES) for cell in cells) + " |"
