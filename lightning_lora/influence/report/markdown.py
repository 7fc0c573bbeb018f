"""The most harmful rows as a table for TensorBoard's text panel."""

from lightning_lora.core.markdown import table
from lightning_lora.influence.report.wording import format_number
from lightning_lora.influence.result import InfluenceResult

_SHOWN_ROWS = 20


def top_rows_markdown(result: InfluenceResult) -> str:
    """Return Markdown that says what harm means, and lists the most harmful training rows."""
    train = result.train
    suspects = result.most_harmful(_SHOWN_ROWS)
    if not suspects:
        return f"{result.harm_meaning}\n\nNo row does harm."
    texts = [train.text(row) for row in suspects]
    field_names = list(dict.fromkeys(name for text in texts for name in text.fields))
    lines = [
        [
            str(int(train.ids[row])),
            train.line(text),
            format_number(result.influence.harm[row]),
            format_number(train.losses[row]),
            "yes" if result.flags.is_flagged[row] else "no",
            *(text.fields.get(name, "") for name in field_names),
        ]
        for row, text in zip(suspects, texts, strict=True)
    ]
    header = ["row", "line", "harm", "loss", "flagged", *field_names]
    return f"{result.harm_meaning}\n\n{table(header, lines)}"
