"""Training a student on its teacher's next-token distributions, by one of the schedules."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, get_args

import numpy as np
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.manifest import require_version
from lightning_lora.core.rows import IGNORE_INDEX, RowLosses
from lightning_lora.core.validation import chosen_options, require_between, require_choice
from lightning_lora.datamodules.batching.plans import evaluation_plan
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.distillation.collation import Sample, collate_samples, split_batch
from lightning_lora.distillation.divergences import Divergence, Name
from lightning_lora.distillation.rules import Source, adapted_skews
from lightning_lora.distillation.schedules import (
    SCHEDULES,
    DistiLLM,
    SampleBatch,
    SampleSource,
    SamplingOptions,
    ScheduleName,
    SequenceLevel,
    Step,
)
from lightning_lora.distillation.tallies import SecondLoss, Tally
from lightning_lora.distillation.teacher import Teacher
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.gradients.identity import is_same_base
from lightning_lora.models.adapters import LoRAOptions
from lightning_lora.models.quantization import Quantization
from lightning_lora.models.uncertainty import sum_by_row
from lightning_lora.modules.base import Batch, evaluating
from lightning_lora.modules.student import Student
from lightning_lora.runtime.compat import attached_trainer
from lightning_lora.runtime.console import progress_bars
from lightning_lora.runtime.distributed import distributed_context

VERSION = 1

_AUTHORS: Sequence[SampleSource] = get_args(SampleSource)
_SOURCES: Sequence[Source] = get_args(Source)


class Distiller(Student):
    """A student, with a LoRA adapter or all its weights trained, and a frozen teacher with the same tokenizer.

    The student's options are those of ``LoRACausalLM``, which opens what this saves.

    Args:
        teacher: A name on the Hugging Face Hub, a model's folder, or an adapter's folder.
        teacher_adapter: A peft adapter folder, for the base that teacher names.
        teacher_quantization: Hold the teacher's base in 8bit or 4bit. By default as its adapter's run did.
        schedule: Whose answers are trained on: dataset, sequence (the teacher's), gkd, distillm or distillm2.
        sampling: The schedule's options: temperature, top_p, student_share, from_teacher, buffer_size, tolerance,
            increment, freshness, balance_curriculum, skew_curriculum and batch_size.
        divergence: By default skew_reverse_kl; jsd for gkd, and forward_kl for sequence. distillm2 has its own two.
        mix: The reverse term's weight in symmetric_kl (0.9), the teacher's in jsd (0.5), or the skew (0.1).
        temperature: Divides both models' logits in the divergence, which is not multiplied by its square.
        divergence_weight: The divergence's share of the loss. The cross-entropy has the rest.
        plain_weight: Of the cross-entropy on data.plain, if that is given.
        answer_temperature: Of the answers that validation scores. 0 takes the likeliest token.
    """

    def __init__(
        self,
        model_name_or_path: str | None = None,
        teacher: str | None = None,
        adapter: str | None = None,
        lora: LoRAOptions | Mapping[str, Any] | None = None,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        warmup_fraction: float = 0.05,
        *,
        teacher_adapter: str | None = None,
        teacher_quantization: Quantization | None = None,
        schedule: ScheduleName = "dataset",
        sampling: SamplingOptions | Mapping[str, Any] | None = None,
        divergence: Name | None = None,
        mix: float | None = None,
        temperature: float = 1.0,
        divergence_weight: float = 1.0,
        plain_weight: float = 1.0,
        train_all_weights: bool = False,
        quantization: Quantization | None = None,
        activation_checkpointing: bool = False,
        revision: str | None = None,
        attn_implementation: str | None = None,
        allow_other_base: bool = False,
        max_new_tokens: int = 256,
        answer_metrics: bool | None = None,
        answer_temperature: float = 0.0,
    ) -> None:
        super().__init__(
            model_name_or_path,
            adapter,
            lora,
            learning_rate,
            weight_decay,
            warmup_fraction,
            train_all_weights=train_all_weights,
            quantization=quantization,
            activation_checkpointing=activation_checkpointing,
            revision=revision,
            attn_implementation=attn_implementation,
            allow_other_base=allow_other_base,
            max_new_tokens=max_new_tokens,
            answer_metrics=answer_metrics,
        )
        require_choice("model.schedule", schedule, list(SCHEDULES))
        require_between("model.divergence_weight", divergence_weight, 0, 1)
        require_between("model.plain_weight", plain_weight, 0, math.inf)
        require_between("model.answer_temperature", answer_temperature, 0, 100)
        if schedule == "distillm2" and divergence is not None:
            raise InputError(f"model.divergence is {divergence}, and distillm2 has its own two. Unset it.")
        if divergence_weight == 0 and schedule not in ("dataset", "sequence"):
            raise InputError(f"model.divergence_weight is 0, so {schedule} would learn nothing from samples. Raise it.")
        self.teacher = Teacher(teacher, teacher_adapter, teacher_quantization, allow_other_base)
        if self.data_settings.template is None:
            self.data_settings = self.data_settings.with_prompts_of(self.teacher.data_settings())
        self.divergence = Divergence.named(divergence or SCHEDULES[schedule].divergence, mix, temperature)
        self.divergence_weight, self.plain_weight = divergence_weight, plain_weight
        self.answer_temperature = answer_temperature
        sampling = chosen_options(sampling, SamplingOptions, "model.sampling")
        self.schedule = SCHEDULES[schedule](sampling)
        self._counts, self._gaps, self._plain = Tally(len(_SOURCES)), Tally(len(_AUTHORS), 2), SecondLoss()
        self._sampled_epoch: int | None = None
        self._origin: dict[str, Any] = {}
        losses = {"divergence": divergence, "mix": mix, "temperature": temperature, "plain_weight": plain_weight}
        losses |= {"divergence_weight": divergence_weight, "answer_temperature": answer_temperature}
        self.save_hyperparameters(self.teacher.options() | {"schedule": schedule, "sampling": sampling} | losses)

    @property
    def trains_on_row_losses(self) -> bool:
        return self.schedule.name == "dataset" and not self._has_plain

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != TrainerFn.FITTING:
            return
        schedule, data, problem = self.schedule, self._data, f"model.schedule is {self.schedule.name}, which"
        if schedule.name != "dataset" and self.data_settings.layout == "text":
            raise InputError(f"{problem} samples answers, and plain texts have no prompts. Set it to dataset.")
        if schedule.sampled_ahead and not isinstance(data, TextDataModule):
            raise InputError(f"{problem} answers the rows ahead of each epoch. Give a DistillationDataModule.")
        if self.update_policy.is_local and schedule.name not in ("dataset", "gkd"):
            raise InputError(f"{problem} would carry samples from client to client. Set it to dataset or gkd.")
        if isinstance(schedule, DistiLLM):
            if (rows := getattr(data, "batch_size", 0)) > schedule.options["buffer_size"]:
                raise InputError(f"model.sampling.buffer_size is below data.batch_size, {rows}. Raise it.")
            has_rows = not isinstance(data, TextDataModule) or "validation" in data.splits
            if not schedule.policy.share and not (has_rows and self.trainer.limit_val_batches):
                raise InputError(
                    f"{problem} only samples once the validation loss has risen, and there is no validation. Set "
                    "data.validation, or model.sampling.student_share."
                )

    def on_train_start(self) -> None:
        super().on_train_start()
        self._loaded_teacher()
        self._sampled_epoch, self._plain = None, SecondLoss()
        for tally in (self._counts, self._gaps):
            tally.restart()
        if isinstance(self.schedule, SequenceLevel):
            self._keep_own_samples(self.schedule)
        if isinstance(self.schedule, DistiLLM) and self.schedule.policy.baseline is None:
            self._tell_schedule(self._validation_totals())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["distillation"] = {
            "version": VERSION,
            "name": self.schedule.name,
            "counts": self._counts.total,
            "gaps": self._gaps.total,
            "origin": self._origin,
            "schedule": self.schedule.state_dict(distributed_context(self.trainer)),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if (trainer := attached_trainer(self)) is None or trainer.state.fn != TrainerFn.FITTING:
            return
        if (state := checkpoint.get("distillation")) is None:
            raise InputError("The checkpoint is not from distillation. Give its run's adapter/ as model.adapter.")
        require_version("The checkpoint's schedule", state["version"], VERSION)
        if state["name"] != self.schedule.name:
            raise InputError(
                f"model.schedule is {self.schedule.name}, and the checkpoint has {state['name']}. Set it to that, or "
                "start a new run from the adapter with model.adapter."
            )
        self._counts.total, self._gaps.total = state["counts"].cpu(), state["gaps"].cpu()
        self._origin = state.get("origin", {})
        self.schedule.load_state_dict(state["schedule"], distributed_context(trainer))

    @property
    def _data(self) -> Any:
        return getattr(self.trainer, "datamodule", None)

    @property
    def _has_plain(self) -> bool:
        return getattr(self._data, "plain", None) is not None and self.plain_weight > 0

    @property
    def _is_measuring_gaps(self) -> bool:
        """The skew curriculum starts from the gaps of the first logging window."""
        is_early = self.global_step < max(1, getattr(self.trainer, "log_every_n_steps", 1))
        return is_early and self.schedule.options.get("skew_curriculum", False)

    def _keep_own_samples(self, schedule: SequenceLevel) -> None:
        """Drop the answers that are kept by row if they are another teacher's. One that was renamed is no other."""
        then, teacher = self._origin, self.teacher
        if then and (
            then["adapter"] != teacher.adapter_fingerprint or not is_same_base(then["base"], teacher.base_sample)
        ):
            schedule.keep_if_from("")
        names = then.get("names", teacher.identity)
        self._origin = {"base": teacher.base_sample, "adapter": teacher.adapter_fingerprint, "names": names}
        rows = getattr(self._data, "splits", {}).get("train")
        made_from = [rows and rows.fingerprint, self._origin["names"], schedule.options, self.max_new_tokens]
        schedule.keep_if_from(fingerprint(json.dumps(made_from, sort_keys=True)))

    def _training_losses(self, batch: Batch, batch_idx: int) -> RowLosses:
        if isinstance(self.schedule, SequenceLevel) and self._sampled_epoch != self.current_epoch:
            self._sample_ahead(self.schedule, batch_idx)
        rows = batch["rows"].tolist() if "rows" in batch else [-1] * len(batch["labels"])
        if self._has_plain:
            plain = self._on_device(self._data.plain_batch([row for row in rows if row >= 0], self.current_epoch))
            self._plain.add(self._in_passes(self._cross_entropies, plain), list(trainable_parameters(self).values()))
        prompts = split_batch(batch, self.tokenizer.eos_token_id).prompts
        rows, prompts = [row for row, prompt in zip(rows, prompts, strict=True) if prompt], list(filter(None, prompts))
        progress = min(1, (self.global_step + 1 - self._schedule.first_step) / self._schedule.steps)
        random = np.random.default_rng(int(torch.randint(2**62, ())))  # The step is seeded by its place in the run.
        step = Step(rows, progress, random, partial(self._written, prompts=prompts), self._in_step)
        source, lessons = self.schedule.lessons(step)
        self._counts.pending[_SOURCES.index(source)] += bool((batch["labels"] != IGNORE_INDEX).any())
        if not lessons:
            return self.step_losses(batch)
        batches = (self._on_device(collate_samples(lesson.samples, self.tokenizer.eos_token_id)) for lesson in lessons)
        found = list(map(self._in_passes, (partial(self._lesson_losses, lesson) for lesson in lessons), batches))
        return RowLosses(torch.stack([part.loss for part in found]).sum(0), found[0].targets)

    def _complete_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        if (loss := self._plain.apply(parameters, self.plain_weight, self._updating_ranks)) is not None:
            self.log("train/plain_loss", loss)
        if self._is_measuring_gaps:
            self._gaps.pool(self._updating_ranks)
        self._counts.pool(self._updating_ranks)
        self.log_dict({f"schedule/{name}": count for name, count in zip(_SOURCES, self._counts.total, strict=True)})
        if isinstance(self.schedule, DistiLLM):
            self.log("schedule/student_share", self.schedule.policy.share)

    def _log_evaluation(self, split: str) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING and not self.trainer.sanity_checking:
            self._tell_schedule(self._totals[split])
        super()._log_evaluation(split)

    def _tell_schedule(self, totals: Tensor) -> None:
        """Of a validation's summed cross-entropy and its targets."""
        if isinstance(self.schedule, DistiLLM):
            loss, targets = distributed_context(self.trainer).all_reduce(totals)
            if targets:
                self.schedule.validated(float(loss / targets))

    @torch.no_grad()
    def _validation_totals(self) -> Tensor:
        """On the batches that validation will have."""
        trainer, totals, limit = self.trainer, torch.zeros(2, device=self.device), self.trainer.limit_val_batches
        loader = (trainer.val_dataloaders if self._data is None else self._data.val_dataloader()) or ()
        with evaluating(self), self._seeded():
            batches = islice(loader, limit if isinstance(limit, int) else int(limit * len(loader)))
            for batch in progress_bars(trainer)(batches, "Validation before training"):
                loss, targets = self._cross_entropies(self._on_device(batch))
                totals += torch.stack([loss.sum(), targets.sum()])
        return totals

    def _on_device(self, batch: Batch) -> Batch:
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def _written(self, author: SampleSource, prompts: Sequence[list[int]]) -> list[Sample]:
        return self._sample(author, prompts, self.schedule.options["temperature"], self.schedule.options["top_p"])

    def _sample_ahead(self, schedule: SequenceLevel, batch_idx: int) -> None:
        """For the rows that this epoch will still reach, in batches that do not depend on the number of ranks."""
        trainer, ranks = self.trainer, distributed_context(self.trainer)
        epoch = self._sampled_epoch = self.current_epoch
        schedule.begin(epoch)
        rows, end = self._data.rows("train", epoch), trainer.num_training_batches
        if trainer.max_steps >= 0:
            end = min(end, batch_idx + (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
        needed = {row for own in self._data.plan(epoch) for batch in own[batch_idx:end] for row in batch}
        for author, known in schedule.samples.items():
            missing, found = rows.among(sorted(needed - known.keys())), dict[int, Sample]()
            plan = evaluation_plan(*missing, processes=ranks.world_size, batch_size=schedule.options["batch_size"])
            for ids in progress_bars(trainer)(plan[ranks.rank], f"The {author}'s answers"):
                with self._seeded(epoch, _AUTHORS.index(author), *ids):
                    prompts = split_batch(rows.batch(ids), self.tokenizer.eos_token_id).prompts
                    found |= zip(ids, self._written(author, prompts), strict=False)
            known |= sorted(pair for part in ranks.all_gather_object(found) for pair in part.items())

    def _lesson_losses(self, lesson: SampleBatch, batch: Batch) -> RowLosses:
        divergence, is_students = self.divergence, lesson.author == "student"
        targets, weights = (batch["labels"] != IGNORE_INDEX).sum(1), None
        if lesson.weight is not None:
            if is_students:
                divergence = replace(divergence, name="skew_reverse_kl", detaches_mixture=True)
            if self.schedule.options["skew_curriculum"]:
                divergence = replace(divergence, mix=self._skews(batch, lesson.author, float(divergence.mix)))
            weights, targets = lesson.weight / targets.clamp(min=1).float(), targets.clamp(max=1)
        found, has_target = self._token_losses(batch, divergence, is_students, weights)
        return RowLosses(sum_by_row(found.loss, has_target), targets)

    @torch.no_grad()
    def _skews(self, batch: Batch, author: SampleSource, skew: float) -> Tensor:
        place = _AUTHORS.index(author)
        with evaluating(self):
            (own, targets), (other, _) = (self._cross_entropies(batch, _AUTHORS[at]) for at in (place, 1 - place))
        gaps = (-own / targets.clamp(min=1)).exp() - (-other / targets.clamp(min=1)).exp()
        total, count = self._gaps.total[place].tolist()
        if self._is_measuring_gaps or not count:
            self._gaps.pending[place] += torch.stack([gaps.sum(), targets.count_nonzero()]).cpu()
            return torch.full_like(gaps, skew)
        return adapted_skews(gaps, total / count, skew)
