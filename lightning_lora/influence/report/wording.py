"""What the page, the terminal and TensorBoard say alike."""

import math
from collections.abc import Mapping
from typing import NamedTuple, SupportsFloat

from lightning_lora.influence.result import Queries

_FLOOR = "lexical/"
_ANSWER_NAMES = {"trusted": "trusted answer", "own": "model's answer"}


class Check(NamedTuple):
    """A metric, and what plain word matching gets on it."""

    name: str
    value: float
    floor: float | None


def checks(metrics: Mapping[str, float]) -> list[Check]:
    return [
        Check(name, value, metrics.get(_FLOOR + name)) for name, value in metrics.items() if not name.startswith(_FLOOR)
    ]


def figure(value: SupportsFloat) -> str:
    number = float(value) + 0.0  # No "-0".
    return f"{number:,.0f}" if 100 <= abs(number) < 1e9 else f"{number:.3g}"


def query_count(queries: Queries) -> str:
    return f"{len(queries):,} {'query' if len(queries) == 1 else 'queries'}"


def query_fields(queries: Queries, index: int) -> dict[str, str]:
    """A query's text, with its answer named for its role, and then the model's own answer."""
    text = queries.rows.text(index)
    answer_name = _ANSWER_NAMES.get(queries.roles[index], "unwanted answer")
    fields = {answer_name if name == text.answer_field else name: value for name, value in text.fields.items()}
    if index in queries.answers:
        fields["model's answer"] = queries.answers[index]
    return fields


def behind_caption(queries: Queries, index: int) -> str:
    if queries.roles[index] == "trusted":
        return "The rows that work most against this answer"
    return "The rows that most taught this answer"


def base_note(queries: Queries, index: int) -> str:
    """A sentence if the model does as badly on this query with the adapter off; otherwise empty."""
    if queries.base_losses is None:
        return ""
    loss, base = float(queries.rows.losses[index]), float(queries.base_losses[index])
    slack = 0.05 + 0.1 * abs(loss)
    if queries.roles[index] != "trusted":
        note = "The base model already gives this answer about as readily, so it may not come from the data."
        return note if base <= loss + slack else ""
    # Below log 2 the trusted answer is the likeliest one, and there is no fault to explain.
    if loss < math.log(2) or base < loss - slack:
        return ""
    if base > 2 * loss:  # Training has made this answer its own.
        return ""
    if base > loss + slack:
        return "The base model is worse here: training helped a little, and the data may not be the cause."
    return "The base model is about as bad here, so the fault may be its own and not the data's."
