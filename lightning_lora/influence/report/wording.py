"""The phrases and number formats that the HTML page, the terminal summary and TensorBoard's text have in common.

A *query* is an example that the user asks about. Its *role* says what its answer is: ``trusted`` (right), ``held_out``
(from the training file), ``own`` (the model's), or else unwanted. A training row *harms* a query by working against a
trusted or held-out answer, or by teaching another.
"""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple, SupportsFloat

from lightning_lora.core.answer_metrics import exact_match
from lightning_lora.core.class_names import class_key
from lightning_lora.influence.result import BASELINE_PREFIX, WANTED_ROLES, Queries

_ANSWER_NAMES = {"trusted": "trusted answer", "held_out": "held-out answer", "own": "model's answer"}
_CUT_MARK = " [...]"
"""What ends a model's answer that was stopped before its end."""


class Heading(NamedTuple):
    """The title of a group of queries, and a sentence about them."""

    title: str
    introduction: str


HEADINGS = {
    "unwanted": Heading(
        "Where the unwanted answers come from", "These are the unwanted answers that the model gives most readily."
    ),
    "own": Heading("Where the model's answers come from", "The model gave these answers itself."),
    "trusted": Heading("What the model gets wrong", "On these queries, the model's answer is not the trusted one."),
    "held_out": Heading(
        "Where the model disagrees with held-out rows",
        "These queries were split off the training file and share its faults, so it may be the model that is right.",
    ),
    "unsure": Heading(
        "Where the model is least sure",
        "These queries have a high loss compared with the others, but the model is not known to answer them wrongly.",
    ),
}
"""The groups of queries that the page shows in detail, in its order."""


class MetricWithBaseline(NamedTuple):
    """A metric's value in this run, and its value for the word-overlap baseline if it has one."""

    name: str
    value: float
    baseline: float | None


def metrics_with_baselines(metrics: Mapping[str, float]) -> list[MetricWithBaseline]:
    """Pair each of the estimator's own metrics with the baseline's value of it."""
    return [
        MetricWithBaseline(name, value, metrics.get(BASELINE_PREFIX + name))
        for name, value in metrics.items()
        if not name.startswith(BASELINE_PREFIX)
    ]


def format_number(value: SupportsFloat) -> str:
    """Return a number with three significant digits, or as a whole number if it is from 100 to a billion.

    Example:
        >>> [format_number(value) for value in (0.12345, -0.0, 12345.6, 3e12)]
        ['0.123', '0', '12,346', '3e+12']
    """
    number = float(value)
    return f"{number:,.0f}" if 100 <= abs(number) < 1e9 else f"{number:z.3g}"


def query_count(queries: Queries) -> str:
    """Return the number of queries with its noun, such as ``1 query`` or ``1,200 queries``."""
    return f"{len(queries):,} {'query' if len(queries) == 1 else 'queries'}"


def query_fields(queries: Queries, index: int) -> dict[str, str]:
    """Return a query's texts by heading, such as ``trusted answer``. The model's own answer comes last."""
    text = queries.rows.text(index)
    answer_name = _ANSWER_NAMES.get(queries.roles[index], "unwanted answer")
    fields = {answer_name if name == text.answer_field else name: value for name, value in text.fields.items()}
    if index in queries.answers:
        fields["model's answer"] = queries.answers[index]
    return fields


def is_answered_as_wanted(queries: Queries, index: int) -> bool | None:
    """Return whether the model gives a query's trusted or held-out answer, or ``None`` if that is not known."""
    text = queries.rows.text(index)
    answer = queries.answers.get(index)
    if answer is None or text.answer_field is None:
        return None
    wanted = text.fields[text.answer_field]
    if text.answer_field == "label":
        if answer.startswith("["):  # This is a list of classes, which the row may have in any order and notation.
            return _words(answer) == _words(wanted)
        return class_key(answer) == class_key(wanted)
    if answer.endswith(_CUT_MARK) and wanted.strip().startswith(answer.removesuffix(_CUT_MARK).strip()):
        return None
    return exact_match(answer, [wanted]) > 0


def _words(label: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", label.casefold()))


def card_heading(queries: Queries, index: int) -> Heading:
    """Return the heading under which the page shows a query in detail. Only a known mistake is called one."""
    role = queries.roles[index]
    if role not in WANTED_ROLES:
        return HEADINGS["own" if role == "own" else "unwanted"]
    if is_answered_as_wanted(queries, index) is False:
        return HEADINGS[role]
    return HEADINGS["unsure"]


def contributors_caption(queries: Queries, index: int) -> str:
    """Return the heading for the training rows that do the most harm on a query."""
    subject = "preference" if queries.rows.text(index).is_pair else "answer"
    if queries.roles[index] in WANTED_ROLES:
        return f"The rows that work most against this {subject}"
    return f"The rows that most taught this {subject}"


def base_model_note(queries: Queries, index: int) -> str:
    """Return a sentence if the model does badly on a query even with the adapter off, and otherwise nothing.

    The fault may then come from the base model, and not from the training data.
    """
    if queries.base_losses is None:
        return ""
    loss = float(queries.rows.losses[index])
    base_loss = float(queries.base_losses[index])
    tolerance = 0.05 + 0.1 * abs(loss)  # Two losses that differ by less than this count as about the same.
    if queries.roles[index] not in WANTED_ROLES:
        if base_loss <= loss + tolerance:
            return "The base model already gives this answer about as readily, so it may not come from the data."
        return ""

    is_answered_well = loss < math.log(2)  # The answer then has a probability above one half.
    is_worse_after_training = base_loss < loss - tolerance
    is_mostly_learnt = base_loss > 2 * loss
    if is_answered_well or is_worse_after_training or is_mostly_learnt:
        return ""
    if base_loss > loss + tolerance:
        return "The base model is worse on this query. Training helped a little, so the data may not be the cause."
    return "The base model is about as bad on this query, so the fault may come from it and not from the data."
