"""What has to be known of a whole table before any row is tokenised. It is cached, to spare a second start the pass."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from lightning_lora.cache import lock_for_writing
from lightning_lora.core.answer_metrics import split_reasoning
from lightning_lora.core.files import write_json
from lightning_lora.datamodules.formatting.example import REASONING, Turn, fault_in
from lightning_lora.datamodules.formatting.layouts import Layout, label_text
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import InputError

T = TypeVar("T")

MOST_LABELS = 1_000_000

_VERSION = 2


def label_counts(table: Table, column: str) -> dict[str, int]:
    """How many rows have each label, as it is written. The count stops after :data:`MOST_LABELS` different ones."""

    def count() -> dict[str, int]:
        counts = Counter[str]()
        for label in filter(None, _each(table, partial(label_text, column=column))):
            counts[label] += 1
            if len(counts) > MOST_LABELS:
                break
        return dict(counts)

    return _cached(table, f"labels in {column}", count)


def has_reasoning(table: Table, layout: Layout) -> bool:
    """Whether any reply that is trained has reasoning, in a field of its own or in ``<think>`` tags."""

    def reasons(record: Mapping[str, Any]) -> bool:
        return any(map(_reasons, _trained_replies(layout, record)))

    return _cached(table, f"reasoning in {layout.origins}", lambda: any(_each(table, reasons)))


def trains_earlier_replies(table: Table, layout: Layout, with_reasoning: bool) -> bool:
    """Whether any row trains a reply before its last one; or, ``with_reasoning``, such a reply that has reasoning."""

    def trains(record: Mapping[str, Any]) -> bool:
        return any(not with_reasoning or _reasons(reply) for reply in _trained_replies(layout, record)[:-1])

    return _cached(table, f"earlier replies in {layout.origins}, {with_reasoning}", lambda: any(_each(table, trains)))


def shared_arguments(table: Table, layout: Layout) -> dict[str, Any]:
    """The arguments for the chat template that every row gives, with the same value."""
    if "template_arguments" not in layout.columns:
        return {}

    def shared() -> dict[str, Any]:
        of_rows = _each(table, lambda record: layout.example(record).template_arguments)
        found = dict(next(of_rows, {}))
        for arguments in of_rows:
            found = {name: value for name, value in found.items() if arguments.get(name) == value}
        return found

    return _cached(table, f"arguments in {layout.origins}", shared)


def _trained_replies(layout: Layout, record: Mapping[str, Any]) -> list[Turn]:
    example = layout.example(record)
    return [example.turns[index] for index in example.trained_replies if example.is_trained]


def _reasons(reply: Turn) -> bool:
    return REASONING in reply or bool(split_reasoning(reply["content"])[0])


def _each(table: Table, read: Callable[[Mapping[str, Any]], T]) -> Iterator[T]:
    for row, record in enumerate(table.records()):
        try:
            yield read(record)
        except InputError as error:
            raise fault_in(table, row, error) from error


def _cached(table: Table, question: str, find: Callable[[], T]) -> T:
    path = table.cache_entry("labels", str(_VERSION), question, suffix=".json").path
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads(path.read_text(encoding="utf-8"))["answer"]
    answer = find()
    with lock_for_writing(path):
        write_json(path, {"answer": answer})
    return answer
