"""Going on in smaller batches when an accelerator runs out of memory, and saying what to change if that fails."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")

_OPENING = "To need less memory, "
TRAINING_ADVICE = (
    "lower data.batch_size and raise trainer.accumulate_grad_batches by the same factor, which gives the same updates; "
    "set model.activation_checkpointing to true; lower data.max_length; or set model.quantization to 4bit."
)
PASS_ADVICE = (
    "set model.activation_checkpointing to true, lower data.max_length, or set model.quantization to 4bit. If rows "
    "are being scored, you can also lower influence.projection or influence.tokens_per_batch, or give fewer queries."
)


def add_advice(error: BaseException, advice: str) -> None:
    """Add a note with the options that save memory to an error, unless it has such a note already."""
    if not any(note.startswith(_OPENING) for note in getattr(error, "__notes__", ())):
        error.add_note(_OPENING + advice)


def halving_on_out_of_memory(
    work: Callable[[list[int]], T], batches: Iterable[list[int]], can_halve: bool = True
) -> Iterator[tuple[list[int], T]]:
    """Yield each batch of row ids with ``work(batch)``. After running out of memory, halve it and all later batches.

    A part is only ever divided, and never joined to another. ``can_halve`` must be false for a sharded model, whose
    ranks all have to make the same calls.
    """
    parts = 1
    for batch in batches:
        pending = [batch]
        while pending:
            ids = pending.pop()
            if len(ids) <= math.ceil(len(batch) / parts):
                try:
                    result = work(ids)
                except torch.OutOfMemoryError as error:
                    if len(ids) <= 1 or not can_halve:
                        add_advice(error, PASS_ADVICE)
                        raise
                else:
                    yield ids, result
                    del result  # Otherwise it would stay in memory during the next batch.
                    continue
                parts *= 2
                gc.collect()  # The error is gone by now, and with it the references to the batch's activations.
            middle = math.ceil(len(ids) / 2)
            pending += [ids[middle:], ids[:middle]]
