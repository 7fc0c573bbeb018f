"""Facts about a whole table that must be known before any row is tokenised. Each takes one pass, and is cached."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from lightning_lora.cache import lock_for_writing
from lightning_lora.core.answer_metrics import split_reasoning
from lightning_lora.core.files import write_json
from lightning_lora.datamodules.formatting.example import REASONING, Example, Pair, Turn, error_in_row
from lightning_lora.datamodules.formatting.labels import label_text
from lightning_lora.datamodules.formatting.layouts import ColumnLayout
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import InputError

T = TypeVar("T")

MAX_DISTINCT_LABELS = 1_000_000

_VERSION = 2
"""Part of the key of every cached answer. Raise it when a scan would answer differently for the same table."""


def label_counts(table: Table, column: str) -> dict[str, int]:
    """Return how many rows have each label, as it is written. Counting stops beyond ``MAX_DISTINCT_LABELS``."""

    def count() -> dict[str, int]:
        counts = Counter[str]()
        for label in filter(None, _map_records(table, partial(label_text, column=column))):
            counts[label] += 1
            if len(counts) > MAX_DISTINCT_LABELS:
                break
        return dict(counts)

    return _cached(table, f"labels in {column}", count)


def has_reasoning(table: Table, layout: ColumnLayout) -> bool:
    """Return whether any trained reply has reasoning, in a field of its own or in ``<think>`` tags."""

    def row_has_reasoning(record: Mapping[str, Any]) -> bool:
        return any(map(_has_reasoning, _trained_replies(layout, record)))

    return _cached(table, f"reasoning in {layout.origins}", lambda: any(_map_records(table, row_has_reasoning)))


def trains_earlier_replies(table: Table, layout: ColumnLayout, with_reasoning: bool) -> bool:
    """Return whether any row trains a reply before its last trained one.

    If ``with_reasoning`` is set, only an earlier reply that has reasoning counts.
    """

    def row_trains_earlier_reply(record: Mapping[str, Any]) -> bool:
        return any(not with_reasoning or _has_reasoning(reply) for reply in _trained_replies(layout, record)[:-1])

    return _cached(
        table,
        f"earlier replies in {layout.origins}, {with_reasoning}",
        lambda: any(_map_records(table, row_trains_earlier_reply)),
    )


def shared_arguments(table: Table, layout: ColumnLayout) -> dict[str, Any]:
    """Return the arguments for the chat template to which every row gives the same value."""
    if "template_arguments" not in layout.columns:
        return {}

    def find_common() -> dict[str, Any]:
        row_arguments = _map_records(table, lambda record: layout.example(record).template_arguments)
        common = dict(next(row_arguments, {}))
        for arguments in row_arguments:
            common = {name: value for name, value in common.items() if arguments.get(name) == value}
        return common

    return _cached(table, f"arguments in {layout.origins}", find_common)


def _trained_replies(layout: ColumnLayout, record: Mapping[str, Any]) -> list[Turn]:
    example = layout.example(record)
    if isinstance(example, Pair):  # The side with more reasoning, or else with more replies, needs more of a template.
        sides = [_replies_of(side) for side in example.sides()]
        return max(sides, key=lambda replies: (sum(map(_has_reasoning, replies)), len(replies)))
    return _replies_of(example)


def _replies_of(example: Example) -> list[Turn]:
    return [example.turns[index] for index in example.trained_replies if example.is_trained]


def _has_reasoning(reply: Turn) -> bool:
    if REASONING in reply:
        return True
    reasoning, _ = split_reasoning(reply["content"])
    return bool(reasoning)


def _map_records(table: Table, read: Callable[[Mapping[str, Any]], T]) -> Iterator[T]:
    """Yield ``read(record)`` for each row, and add the row's place to any ``InputError``."""
    for row, record in enumerate(table.records()):
        try:
            yield read(record)
        except InputError as error:
            raise error_in_row(table, row, error) from error


def _cached(table: Table, question: str, compute: Callable[[], T]) -> T:
    """Return the cached answer to a question about the table, after computing it if need be."""
    # "labels" is the name of the cache's folder, which holds the answers to all questions.
    path = table.cache_entry("labels", str(_VERSION), question, suffix=".json").path
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads(path.read_text(encoding="utf-8"))["answer"]
    answer = compute()
    with lock_for_writing(path):
        write_json(path, {"answer": answer})
    return answer
