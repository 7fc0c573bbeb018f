"""The most harmful rows as a table for TensorBoard's text panel."""

from lightning_lora.core.markdown import table
from lightning_lora.influence.report.wording import figure
from lightning_lora.influence.result import InfluenceResult

_ROWS = 20


def top_rows_markdown(findings: InfluenceResult) -> str:
    train, suspects = findings.train, findings.most_harmful(_ROWS)
    if not suspects:
        return f"{findings.harm_meaning}\n\nNo row does harm."
    texts = [train.text(row) for row in suspects]
    names = list(dict.fromkeys(name for text in texts for name in text.fields))
    head = ["row", "line", "harm", "loss", "flagged", *names]
    lines = []
    for row, text in zip(suspects, texts, strict=True):
        place = [str(int(train.ids[row])), train.line(text)]
        figures = [figure(findings.influence.harm[row]), figure(train.losses[row])]
        flag = "yes" if findings.flags.is_flagged[row] else "no"
        lines.append([*place, *figures, flag, *(text.fields.get(name, "") for name in names)])
    return f"{findings.harm_meaning}\n\n{table(head, lines)}"
