"""Correcting the private counters of Lightning's fit loop, as a checkpoint holds them, before they are restored."""

from collections.abc import Mapping
from typing import Any

_SCOPES = ("total", "current")
_BATCHES = "epoch_loop.batch_progress"
_VALIDATION = "epoch_loop.val_loop.batch_progress"

Counters = dict[str, Any]
"""The state of Lightning's fit loop. Each counter says how many are ready, started, processed and completed."""


def correct_position(checkpoint: Mapping[str, Any], accumulation: int, needs_validation: bool | None) -> bool:
    """Change the checkpoint's counters so that no batch is lost or repeated, and return whether an epoch starts next.

    Args:
        checkpoint: A checkpoint of ``fit``.
        accumulation: The number of batches in an update when the checkpoint was saved.
        needs_validation: Whether a validation was due after the last batch. With ``None``, the run is not sent on to
            what was still to follow that batch.
    """
    counters = checkpoint["loops"]["fit_loop"]
    epochs = counters["epoch_progress"]["total"]
    batches = counters[_BATCHES]
    if batches["is_last_batch"] and epochs["processed"] == epochs["started"]:
        _complete(counters["epoch_progress"])
        return True
    if batches["current"]["ready"]:
        _reopen_epoch(counters)
    unstepped = batches["current"]["ready"] % accumulation
    if unstepped and not batches["is_last_batch"]:
        _rewind(counters, unstepped)
    elif needs_validation is not None:
        _finish_batch(counters, needs_validation)
    return False


def _complete(counter: Counters) -> None:
    """Count everything that was processed as completed."""
    for scope in _SCOPES:
        counter[scope]["completed"] = counter[scope]["processed"]


def _reopen_epoch(counters: Counters) -> None:
    """Count the epoch as under way, also if ``max_steps``, ``max_time`` or a callback has ended it early."""
    for scope in _SCOPES:
        epochs = counters["epoch_progress"][scope]
        epochs["processed"] = epochs["completed"] = epochs["started"] - 1


def _rewind(counters: Counters, batches: int) -> None:
    """Go back to the start of the unfinished update, since checkpoints do not hold gradients."""
    for scope in _SCOPES:
        counter = counters[_BATCHES][scope]
        counter.update(dict.fromkeys(counter, counter["ready"] - batches))


def _finish_batch(counters: Counters, needs_validation: bool) -> None:
    """Have Lightning run what was still to follow the last batch: its validation, and the end of the epoch."""
    batches = counters[_BATCHES]
    validation = counters[_VALIDATION]
    # The batch is open if the checkpoint was saved after its training step, but before Lightning counted it as done.
    is_open = batches["total"]["completed"] < batches["total"]["processed"]
    is_validating = validation["total"]["completed"] < validation["total"]["ready"]
    if is_validating or (is_open and needs_validation):
        _complete(batches)
        # These counts say that the first validation batch has started and not ended, so Lightning resumes there.
        done = validation["total"]["completed"]
        validation["total"] = {"ready": done + 1, "started": done + 1, "processed": done, "completed": done}
        validation["current"] = {"ready": 1, "started": 1, "processed": 0, "completed": 0}
        validation["is_last_batch"] = False
    elif is_open and batches["is_last_batch"]:
        _complete(batches)
        # This is the step at which loggers write. The checkpoint was saved before Lightning had raised it.
        counters["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
