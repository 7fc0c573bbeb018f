"""What has to be known of a whole table before any row is tokenised. It is cached, to spare a second start the pass."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from lightning_lora.answers import split_reasoning
from lightning_lora.cache import writing
from lightning_lora.datamodules.example import REASONING, fault_in
from lightning_lora.datamodules.layouts import Layout, label_text
from lightning_lora.datamodules.readers import Table
from lightning_lora.errors import InputError
from lightning_lora.files import write_json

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
        example = layout.example(record)
        replies = [example.turns[index] for index in example.trained_replies if example.is_trained]
        return any(REASONING in reply or split_reasoning(reply["content"])[0] for reply in replies)

    return _cached(table, f"reasoning in {layout.origins}", lambda: any(_each(table, reasons)))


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
    with writing(path):
        write_json(path, {"answer": answer})
    return answer
