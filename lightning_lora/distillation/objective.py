"""The training objective of distillation: the losses of a batch between a student and its teacher.

A *sample* is a prompt with an answer that one of the two models wrote, and its *source* is that model.

The *skew* is a model's own share in the mixture that a skew KL divergence compares it with. The *skew curriculum* sets
it for each answer from the answer's *gap*: its geometric mean token probability under the model that wrote it, minus
that under the other. The *usual* gap is the mean over the first updates.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.core.rows import IGNORE_INDEX, RowLosses
from lightning_lora.core.validation import require_between
from lightning_lora.devices.transfers import on_host, send, send_batch
from lightning_lora.distillation.accumulators import DistributedSum
from lightning_lora.distillation.collation import Batch, split_batch
from lightning_lora.distillation.divergences import Divergence, DivergenceName
from lightning_lora.distillation.loss import DistillationLoss, TokenLosses
from lightning_lora.distillation.rules import adapted_skews
from lightning_lora.distillation.schedules import (
    SAMPLE_SOURCES,
    DistillationSchedule,
    DistiLLM2,
    SampleBatch,
    SampleSource,
)
from lightning_lora.distillation.teacher import Teacher
from lightning_lora.errors import InputError
from lightning_lora.models.lm_head import Head
from lightning_lora.models.modes import evaluating
from lightning_lora.models.positions import Positions


@dataclass(frozen=True)
class Student:
    """What the objective needs to run the model that is trained.

    Attributes:
        module: The module whose training mode controls the student's dropout.
        head: The student's output head.
        hidden_states: Maps ``input_ids`` and ``attention_mask`` to the head's input, ``(rows, tokens, width)``.
        autocast: Returns the mixed-precision context in which the heads run.
        vocabulary: The number of token ids that the tokenizer and both heads have in common.
        padding_id: The id that fills padded positions.
    """

    module: nn.Module
    head: Head
    hidden_states: Callable[[Mapping[str, Tensor]], Tensor]
    autocast: Callable[[], AbstractContextManager[Any]]
    vocabulary: int
    padding_id: int


class DistillationObjective:
    """Computes ``divergence_weight * divergence + (1 - divergence_weight) * cross-entropy`` for each target token.

    The student's own answers carry no cross-entropy. The teacher has to be loaded before any loss that needs it.

    Args:
        teacher: The frozen model to learn from.
        schedule: The schedule, which gives the default divergence and may ask for the skew curriculum.
        divergence: The name of the divergence between the two models' next-token distributions.
        mix: The divergence's mixing weight, if it is not the default.
        temperature: Divides both models' logits in the divergence.
        divergence_weight: The divergence's share of the loss, if it is not the schedule's default.
        shares_vocabulary: Whether the two models have the same tokens. If not, the loss is the cross-entropy alone.

    Attributes:
        has_skew_curriculum: Whether each answer of a weighted sample batch gets its own skew, as in DistiLLM-2.
        gaps: For the skew curriculum, the sum and the count of the answers' probability gaps, for each sample source.
    """

    def __init__(
        self,
        teacher: Teacher,
        schedule: DistillationSchedule,
        *,
        divergence: DivergenceName | None,
        mix: float | None,
        temperature: float,
        divergence_weight: float | None,
        shares_vocabulary: bool = True,
    ) -> None:
        if divergence_weight is None:
            divergence_weight = schedule.divergence_weight
        require_between("model.divergence_weight", divergence_weight, 0, 1)
        if divergence is not None and isinstance(schedule, DistiLLM2):
            raise InputError(f"model.divergence is {divergence}, and distillm2 has its own two. Unset it.")
        if divergence_weight == 0 and schedule.is_on_policy:
            raise InputError(
                f"model.divergence_weight is 0, so {schedule.name} would learn nothing from samples. Raise it."
            )
        self.teacher = teacher
        self.shares_vocabulary = shares_vocabulary
        self.divergence = Divergence.from_options(divergence or schedule.divergence, mix, temperature)
        self.divergence_weight = divergence_weight
        self.has_skew_curriculum: bool = schedule.options.get("skew_curriculum", False)
        self.gaps = DistributedSum(len(SAMPLE_SOURCES), 2)

    def token_losses(self, student: Student, batch: Batch) -> tuple[TokenLosses, Positions]:
        """Return the losses at each target of the data set's answers, and the targets' positions."""
        return self._token_losses(student, batch, self.divergence, 1 - self.divergence_weight)

    def row_losses(self, student: Student, batch: Batch) -> RowLosses:
        """Return each row's summed loss on the data set's answer, and its number of targets."""
        losses, positions = self.token_losses(student, batch)
        return RowLosses(positions.sum_by_row(losses.loss), positions.counts)

    def sample_losses(self, student: Student, samples: SampleBatch, is_measuring_gaps: bool, batch: Batch) -> RowLosses:
        """Return each row's loss on a sampled answer. A weighted answer counts as one target, with its mean loss.

        Args:
            student: The model that is trained.
            samples: The source and the weight of the answers.
            is_measuring_gaps: Whether the skew curriculum is still measuring the usual gap, and not yet adapting skews.
            batch: Some or all of the samples, collated.
        """
        is_students = samples.source == "student"
        divergence = self.divergence
        targets = (batch["labels"] != IGNORE_INDEX).sum(1)
        row_weights = None
        if samples.weight is not None:  # Only DistiLLM-2 weights its answers.
            if is_students:
                divergence = replace(divergence, name="skew_reverse_kl", detaches_mixture=True)
            if self.has_skew_curriculum:
                divergence = replace(divergence, mix=self._skews(student, batch, samples.source, is_measuring_gaps))
            row_weights = samples.weight / targets.clamp(min=1).float()
            targets = targets.clamp(max=1)
        cross_entropy_weight = 0 if is_students else 1 - self.divergence_weight
        losses, positions = self._token_losses(student, batch, divergence, cross_entropy_weight, row_weights)
        return RowLosses(positions.sum_by_row(losses.loss), targets)

    def cross_entropies(self, student: Student, batch: Batch, source: SampleSource = "student") -> RowLosses:
        """Return each row's summed cross-entropy under one of the two models, over the ids that they have in common."""
        losses, positions = self._token_cross_entropies(student, batch, source)
        return RowLosses(positions.sum_by_row(losses), positions.counts)

    def _token_cross_entropies(self, student: Student, batch: Batch, source: SampleSource) -> tuple[Tensor, Positions]:
        """Return one model's cross-entropy at each target, and the targets' positions."""
        inputs, targets, positions = _inputs_and_targets(batch, student.padding_id)
        model = student if source == "student" else self.teacher
        hidden = model.hidden_states(inputs)
        with student.autocast():
            return model.head.token_losses(positions.select(hidden), targets, student.vocabulary), positions

    def _token_losses(
        self,
        student: Student,
        batch: Batch,
        divergence: Divergence,
        cross_entropy_weight: float,
        row_weights: Tensor | None = None,
    ) -> tuple[TokenLosses, Positions]:
        """Return the losses at each target, and the targets' positions. ``divergence.mix`` may have a value per row."""
        if not self.shares_vocabulary:
            losses, positions = self._token_cross_entropies(student, batch, "student")
            return TokenLosses(losses, torch.zeros_like(losses), losses.detach()), positions
        inputs, targets, positions = _inputs_and_targets(batch, student.padding_id)
        target_rows = positions.rows
        loss = DistillationLoss(
            student=student.head,
            teacher=self.teacher.head,
            vocabulary=student.vocabulary,
            divergence=divergence.at(target_rows),
            divergence_weight=self.divergence_weight,
            cross_entropy_weight=cross_entropy_weight,
        )
        teacher_states = positions.select(self.teacher.hidden_states(inputs))
        student_states = positions.select(student.hidden_states(inputs))
        weights = None if row_weights is None else row_weights[target_rows]
        with student.autocast():
            return loss(student_states, teacher_states, targets, weights), positions

    @torch.no_grad()
    def _skews(self, student: Student, batch: Batch, source: SampleSource, is_measuring_gaps: bool) -> Tensor:
        """Return a skew for each answer, ``(rows,)``. Until the usual gap is known, measure it and use the default."""
        index = SAMPLE_SOURCES.index(source)
        with evaluating(student.module):
            own_loss, targets = self.cross_entropies(student, batch, source)
            other_source = SAMPLE_SOURCES[1 - index]
            other_loss, _ = self.cross_entropies(student, batch, other_source)
        gaps = (-own_loss / targets.clamp(min=1)).exp() - (-other_loss / targets.clamp(min=1)).exp()
        skew = float(self.divergence.mix)
        total, count = self.gaps.total[index].tolist()
        if is_measuring_gaps or not count:
            self.gaps.pending[index] += torch.stack([gaps.sum(), targets.count_nonzero()]).cpu()
            return torch.full_like(gaps, skew)
        return adapted_skews(gaps, total / count, skew)


def _inputs_and_targets(batch: Batch, padding_id: int) -> tuple[dict[str, Tensor], Tensor, Positions]:
    """Return the models' inputs, the target tokens and their positions. They are worked out on the host."""
    device = batch["input_ids"].device
    inputs, labels, _ = split_batch({name: on_host(tensor) for name, tensor in batch.items()}, padding_id)
    has_target = labels != IGNORE_INDEX
    targets = labels[has_target]
    return send_batch(inputs, device), send(targets, device), Positions.of(send(has_target, device), len(targets))
