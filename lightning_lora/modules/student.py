"""A causal language model beside its teacher: the loss between them, sampling from either, and evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_lora.core.data_settings import max_tokens
from lightning_lora.core.markdown import table
from lightning_lora.core.rows import IGNORE_INDEX, RowLosses
from lightning_lora.distillation.collation import Sample, split_batch
from lightning_lora.distillation.divergences import Divergence
from lightning_lora.distillation.loss import DistillationLoss, TokenLosses
from lightning_lora.distillation.schedules import SampleSource
from lightning_lora.distillation.teacher import Teacher
from lightning_lora.errors import InputError
from lightning_lora.models.generation import Decoding, continue_prompts
from lightning_lora.models.uncertainty import sum_by_row
from lightning_lora.modules.base import Batch, evaluating
from lightning_lora.modules.causal_lm import LoRACausalLM
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.tensorboard import tensorboard_writers
from lightning_lora.training.sharding import shard

_SHOWN_ROWS, _SHOWN_CHARACTERS = 4, 1000


class Student(LoRACausalLM):
    """The part of ``Distiller`` that does not depend on its schedule. That class sets the attributes."""

    teacher: Teacher
    divergence: Divergence
    divergence_weight: float
    answer_temperature: float
    _shown: Sequence[tuple[int, list[int], str]] = ()

    def row_losses(self, batch: Batch) -> RowLosses:
        """The loss that training has on the data set's own answers."""
        found, has_target = self._token_losses(batch, self.divergence)
        return RowLosses(sum_by_row(found.loss, has_target), has_target.sum(1))

    def row_answers(self, batch: Batch) -> list[str]:
        """The student's answer to each row's prompt, at ``answer_temperature``."""
        prompts = self._prompts(batch)
        decoding = Decoding(self.max_new_tokens, self.answer_temperature, vocabulary=self._vocabulary)
        with self._seeded(*(token for prompt in prompts for token in prompt)):
            return self._answers(prompts, decoding)

    def check_teacher(self) -> None:
        """Refuse one that does not suit the student or the rows, before any weights are fetched."""
        self.teacher.check(self.tokenizer)
        limit, length = max_tokens(self.teacher.config), self.data_settings.max_length
        if limit is not None and length is not None and length > limit:
            raise InputError(f"data.max_length is {length}, and the teacher has {limit} positions. Lower it.")
        if self._sharding is not None and self.teacher.recipe.is_quantized(self.teacher.config):
            raise InputError(
                "A quantised teacher does not work with ModelParallelStrategy. Set trainer.strategy to ddp."
            )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != TrainerFn.PREDICTING and not self.teacher.is_loaded:
            self.check_teacher()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"teacher": self.teacher.unloaded()}

    @property
    def _vocabulary(self) -> int:
        """A head may be padded beyond the tokenizer, or lack its last tokens."""
        models = (self.model, *([self.teacher.model] if self.teacher.is_loaded else []))
        return min(len(self.tokenizer), *(model.config.get_text_config().vocab_size for model in models))

    def _loaded_teacher(self) -> Teacher:
        """Exporting and generating need none, so it is loaded when it is first asked for."""
        if not self.teacher.is_loaded:
            self.check_teacher()
            sharding = self._sharding
            is_shared = sharding is None and self.teacher.can_share(self._recipe)
            self.teacher.load(self._autocast_dtype, self.model.device, self.model if is_shared else None)
            if sharding is not None:
                shard(self.teacher.base, sharding, distributed_context(self.trainer))
        self.teacher.to(self.model.device)
        return self.teacher

    def _token_losses(
        self, batch: Batch, divergence: Divergence, is_students: bool = False, row_weights: Tensor | None = None
    ) -> tuple[TokenLosses, Tensor]:
        """Of each target, and where the targets are. The student's own answers carry no cross-entropy.

        A tensor as the divergence's ``mix``, like ``row_weights``, has a value for each row.
        """
        (inputs, labels, _), teacher = split_batch(batch, self.tokenizer.eos_token_id), self._loaded_teacher()
        has_target = labels != IGNORE_INDEX
        owners = has_target.nonzero()[:, 0]
        if isinstance(divergence.mix, Tensor):
            divergence = replace(divergence, mix=divergence.mix[owners])
        shares = self.divergence_weight, 0 if is_students else 1 - self.divergence_weight
        loss = DistillationLoss(self._head, teacher.head, self._vocabulary, divergence, *shares)
        taught, own = teacher.hidden_states(inputs)[has_target], self._hidden_states(inputs)[has_target]
        weights = None if row_weights is None else row_weights[owners]
        with self._autocast():
            return loss(own, taught, labels[has_target], weights), has_target

    def _cross_entropies(self, batch: Batch, of: SampleSource = "student") -> RowLosses:
        """Over the tokenizer's ids, as in the divergence."""
        inputs, labels, _ = split_batch(batch, self.tokenizer.eos_token_id)
        has_target = labels != IGNORE_INDEX
        if of == "student":
            head, hidden = self._head, self._hidden_states(inputs)
        else:
            head, hidden = self._loaded_teacher().head, self.teacher.hidden_states(inputs)
        with self._autocast():
            losses = head.token_losses(hidden[has_target], labels[has_target], self._vocabulary)
        return RowLosses(sum_by_row(losses, has_target), has_target.sum(1))

    @torch.no_grad()
    def _sample(
        self, author: SampleSource, prompts: Sequence[list[int]], temperature: float, top_p: float
    ) -> list[Sample]:
        """Answers that fit in a row, each with the very prompt that it was sampled from."""
        limit = self.data_settings.max_length or max_tokens(self.teacher.config) or 2**31
        room = min(self.max_new_tokens, limit - (self.data_settings.max_prompt_length or 0))
        model = self.model if author == "student" else self._loaded_teacher().model
        decoding = Decoding(room, temperature, top_p, self._vocabulary, keeps_stop=True)
        with evaluating(self), self._autocast():
            answers = continue_prompts(model, prompts, self._prompter().stop_ids, decoding, self._in_step)
        return [Sample(prompt, answer[: limit - len(prompt)]) for prompt, answer in zip(prompts, answers, strict=True)]

    def _evaluate(self, split: str, batch: Batch) -> None:
        found, has_target = self._token_losses(batch, self.divergence)
        self._add(split, RowLosses(found.cross_entropy, has_target))
        self._add("divergence", RowLosses(found.divergence, has_target))
        self._score_answers(split, batch)

    def _answers_by_row(self, batch: Batch) -> dict[int, str]:
        answers = super()._answers_by_row(batch)
        if not self.trainer.predicting:
            prompts = dict(zip(batch["rows"].tolist(), self._prompts(batch), strict=True))
            found = [*self._shown, *((row, prompts[row], answer) for row, answer in answers.items())]
            self._shown = sorted(found)[:_SHOWN_ROWS]
        return answers

    def _log_evaluation(self, split: str) -> None:
        has_answers = "answers" in self._totals
        super()._log_evaluation(split)
        divergence, targets = distributed_context(self.trainer).all_reduce(self._totals.pop("divergence"))
        if targets:
            self._log_shared({f"{split}/divergence": divergence / targets})
        if has_answers:
            self._show_answers(split)

    def _show_answers(self, split: str) -> None:
        """The first rows' prompts, with the teacher's greedy answers and the student's."""
        parts, self._shown = distributed_context(self.trainer).all_gather_object(self._shown), ()
        if not (shown := sorted(found for part in parts for found in part)[:_SHOWN_ROWS]):
            return
        rows, prompts, answers = zip(*shown, strict=True)
        stops, samples = self._prompter().stop_ids, self._sample("teacher", prompts, 0, 1)
        taught = self._decoded([[token for token in answer if token not in stops] for _, answer in samples])
        lines = zip(map(str, rows), map(self._prompter().decode, prompts), taught, answers, strict=True)
        text = table(["row", "prompt", "teacher", "student"], lines, _SHOWN_CHARACTERS)
        for board in tensorboard_writers(self.trainer):
            board.add_text(f"{split}/answers", text, self.trainer.global_step)
