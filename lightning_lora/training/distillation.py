"""The side of a distillation schedule that needs the Trainer: its checks, its data, its validation and its state.

A *schedule* (:mod:`lightning_lora.distillation.schedules`) decides whose answers each batch is trained on. A *sample*
is a prompt with an answer that the teacher or the student wrote.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, get_args

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.manifest import require_version
from lightning_lora.core.rows import RowLosses
from lightning_lora.datamodules.batching.plans import evaluation_plan
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.distillation.accumulators import DistributedSum
from lightning_lora.distillation.collation import Batch, Sample
from lightning_lora.distillation.rules import BatchOrigin
from lightning_lora.distillation.schedules import (
    SAMPLE_SOURCES,
    DistillationSchedule,
    DistiLLM,
    SampleBatch,
    SampleSource,
    SequenceLevel,
    StepContext,
)
from lightning_lora.distillation.teacher import Teacher
from lightning_lora.errors import InputError
from lightning_lora.runtime.console import progress_bars
from lightning_lora.runtime.distributed import distributed_context

VERSION = 1

Sampler = Callable[[SampleSource, Batch, Sequence[int]], list[Sample]]
"""A function that makes a model answer the prompts of a batch. Its last argument holds the numbers that seed it."""

_ORIGINS: Sequence[BatchOrigin] = get_args(BatchOrigin)


class ScheduleDriver:
    """Runs a distillation schedule within ``Trainer.fit``, and counts where its batches came from."""

    def __init__(self, schedule: DistillationSchedule) -> None:
        self._schedule = schedule
        self._batch_counts = DistributedSum(len(_ORIGINS))
        self._teacher_identity: dict[str, Any] = {}  # The teacher that wrote the kept samples.
        self._sampled_epoch: int | None = None

    def check(self, trainer: Trainer, has_plain_texts: bool, has_local_updates: bool) -> None:
        """Raise ``InputError`` if the schedule cannot work in the ``fit`` that is being set up.

        Args:
            trainer: The Trainer, with its datamodule.
            has_plain_texts: Whether the training rows are plain texts, and not prompts with answers.
            has_local_updates: Whether the module trains one federated client after another.
        """
        schedule = self._schedule
        data = _datamodule(trainer)
        subject = f"model.schedule is {schedule.name}, which"
        if schedule.is_sampling and has_plain_texts:
            raise InputError(f"{subject} samples answers, and plain texts have no prompts. Set it to dataset.")
        if schedule.sampled_ahead and not isinstance(data, TextDataModule):
            raise InputError(f"{subject} answers the rows ahead of each epoch. Give a DistillationDataModule.")
        if schedule.keeps_samples and has_local_updates:
            raise InputError(f"{subject} would carry samples from client to client. Set it to dataset or gkd.")
        if not isinstance(schedule, DistiLLM):
            return
        batch_size = getattr(data, "batch_size", 0)
        if batch_size > schedule.options["buffer_size"]:
            raise InputError(f"model.sampling.buffer_size is below data.batch_size, {batch_size}. Raise it.")
        has_validation_rows = not isinstance(data, TextDataModule) or "validation" in data.splits
        # `share` is the fraction of the batches that use the student's answers. Only validation can raise it from 0.
        if not schedule.policy.share and not (has_validation_rows and trainer.limit_val_batches):
            raise InputError(
                f"{subject} only samples once the validation loss has risen, and there is no validation. Set "
                "data.validation, or model.sampling.student_share."
            )

    def start(self, trainer: Trainer, teacher: Teacher, max_new_tokens: int) -> None:
        """Begin training. Kept samples are dropped if they are from another teacher, other rows or other options."""
        self._sampled_epoch = None
        self._batch_counts.clear_pending()
        schedule = self._schedule
        if not isinstance(schedule, SequenceLevel):
            return
        earlier = self._teacher_identity
        self._teacher_identity = teacher.identity()
        if earlier:
            if not teacher.has_weights_of(earlier):
                schedule.discard_samples()
            self._teacher_identity["names"] = earlier["names"]  # A teacher that was only renamed keeps its samples.
        rows = getattr(_datamodule(trainer), "splits", {}).get("train")
        rows_fingerprint = rows and rows.fingerprint
        inputs = [rows_fingerprint, self._teacher_identity["names"], schedule.options, max_new_tokens]
        schedule.discard_stale_samples(fingerprint(json.dumps(inputs, sort_keys=True)))

    @torch.no_grad()
    def measure_baseline(self, trainer: Trainer, cross_entropies: Callable[[Batch], RowLosses]) -> None:
        """Give the schedule the student's loss before training, on the batches that validation will have."""
        data = _datamodule(trainer)
        loader = (trainer.val_dataloaders if data is None else data.val_dataloader()) or ()
        limit = trainer.limit_val_batches
        batches = islice(loader, limit if isinstance(limit, int) else int(limit * len(loader)))
        totals = torch.zeros(2, device=trainer.lightning_module.device)
        for batch in progress_bars(trainer)(batches, "Validation before training"):
            loss, targets = cross_entropies(batch)
            totals += torch.stack([loss.sum(), targets.sum()])
        self.record_validation(trainer, totals)

    def record_validation(self, trainer: Trainer, totals: Tensor) -> None:
        """Give the schedule a validation loss, from this rank's summed cross-entropy and its number of targets."""
        if isinstance(self._schedule, DistiLLM):
            loss, targets = distributed_context(trainer).all_reduce(totals)
            if targets:
                self._schedule.record_validation_loss(float(loss / targets))

    def sample_ahead(self, trainer: Trainer, batch_idx: int, sample: Sampler) -> None:
        """Once per epoch, sample answers to the rows that the epoch will still train on, if the schedule needs them.

        The ranks share the work, in batches that do not depend on the number of ranks.
        """
        schedule = self._schedule
        epoch = trainer.current_epoch
        if not isinstance(schedule, SequenceLevel) or self._sampled_epoch == epoch:
            return
        self._sampled_epoch = epoch
        schedule.begin_epoch(epoch)
        ranks = distributed_context(trainer)
        rows = _datamodule(trainer).rows("train", epoch)
        needed = _remaining_rows(trainer, batch_idx)
        for source, kept in schedule.samples.items():
            missing = rows.ids_and_lengths(sorted(needed - kept.keys()))
            plan = evaluation_plan(*missing, processes=ranks.world_size, batch_size=schedule.options["batch_size"])
            sampled: dict[int, Sample] = {}
            for ids in progress_bars(trainer)(plan[ranks.rank], f"The {source}'s answers"):
                samples = sample(source, rows.batch(ids), [epoch, SAMPLE_SOURCES.index(source), *ids])
                sampled.update(zip(ids, samples, strict=False))  # A batch with no ids still has a placeholder row.
            kept.update(sorted(item for part in ranks.all_gather_object(sampled) for item in part.items()))

    def choose_samples(self, step: StepContext, has_targets: bool) -> list[SampleBatch]:
        """Return the samples to train on in place of the step's batch, if any. A batch with targets is counted."""
        origin, sample_batches = self._schedule.choose_samples(step)
        self._batch_counts.pending[_ORIGINS.index(origin)] += has_targets
        return sample_batches

    def finish_update(self, ranks: DistributedContext) -> dict[str, Tensor]:
        """Sum the batch counts over the ranks, and return the schedule's metrics. All ranks must call this."""
        self._batch_counts.reduce(ranks)
        counts = zip(_ORIGINS, self._batch_counts.total, strict=True)
        metrics = {f"schedule/{origin}": count for origin, count in counts}
        if isinstance(self._schedule, DistiLLM):
            metrics["schedule/student_share"] = torch.tensor(self._schedule.policy.share)
        return metrics

    def state_dict(self, trainer: Trainer) -> dict[str, Any]:
        """Return what a resumed run needs. All ranks must call this."""
        return {
            "version": VERSION,
            "name": self._schedule.name,
            "counts": self._batch_counts.total,
            "origin": self._teacher_identity,  # This key is not about a `BatchOrigin`.
            "schedule": self._schedule.state_dict(distributed_context(trainer)),
        }

    def load_state_dict(self, trainer: Trainer, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned. Raise ``InputError`` if it is the state of another schedule."""
        require_version("The checkpoint's schedule", state["version"], VERSION)
        if state["name"] != self._schedule.name:
            raise InputError(
                f"model.schedule is {self._schedule.name}, and the checkpoint has {state['name']}. Set it to that, or "
                "start a new run from the adapter with model.adapter."
            )
        self._batch_counts.total = state["counts"].cpu()
        self._teacher_identity = state.get("origin", {})
        self._schedule.load_state_dict(state["schedule"], distributed_context(trainer))


def _datamodule(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)


def _remaining_rows(trainer: Trainer, batch_idx: int) -> set[int]:
    """Return the ids of the rows that any rank trains on from this batch until the epoch or the run ends."""
    end = trainer.num_training_batches
    if trainer.max_steps >= 0:
        end = min(end, batch_idx + (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
    plan = _datamodule(trainer).plan(trainer.current_epoch)
    return {row for batches in plan for batch in batches[batch_idx:end] for row in batch}
