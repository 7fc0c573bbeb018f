"""Training a student on its teacher's next-token distributions.

A *schedule* decides whose answers each batch is trained on: the data set's, the teacher's or the student's. A *sample*
is a prompt with an answer that one of the two models wrote. The *plain loss* is the student's cross-entropy on ordinary
texts, which is added to the distillation loss. :mod:`lightning_lora.distillation.rules` explains *skews* and *gaps*.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lightning_lora.compat.lightning import attached_trainer, logging_interval
from lightning_lora.core.data_settings import max_tokens
from lightning_lora.core.rows import IGNORE_INDEX, RowLosses
from lightning_lora.core.validation import chosen_options, require_between
from lightning_lora.devices.transfers import on_host, send_batch
from lightning_lora.distillation.accumulators import AuxiliaryLoss
from lightning_lora.distillation.collation import Sample, collate_samples, split_batch
from lightning_lora.distillation.divergences import DivergenceName
from lightning_lora.distillation.objective import DistillationObjective, Student
from lightning_lora.distillation.schedules import (
    SampleSource,
    SamplingOptions,
    ScheduleName,
    StepContext,
    create_schedule,
)
from lightning_lora.distillation.teacher import Teacher
from lightning_lora.errors import InputError, warn
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.models.batch_layouts import CausalLayout
from lightning_lora.models.generation import Decoding, continue_prompts
from lightning_lora.models.lora_options import LoRAOptions
from lightning_lora.models.modes import evaluating
from lightning_lora.models.quantization import Quantization
from lightning_lora.modules.base import Batch
from lightning_lora.modules.fine_tuning import FineTuningModule
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.training.answer_examples import AnswerExample, AnswerExamples, log_examples
from lightning_lora.training.distillation import ScheduleDriver
from lightning_lora.training.sharding import shard
from lightning_lora.training.text_teacher import (
    TextTeacher,
    require_no_comparison,
    require_suitable_fit,
)


class Distiller(FineTuningModule):
    """A student, with a LoRA adapter or all its weights trained, and a frozen teacher.

    The student's options are those of ``LoRACausalLM``, which can open what this module saves. The options below choose
    the teacher, then the answers that are trained on, and then the loss.

    Args:
        teacher: The teacher: a model's folder, an adapter's folder, or NAME or NAME@REVISION on the Hugging Face Hub.
        teacher_adapter: A peft adapter for the base model that teacher names.
        teacher_quantization: Hold the teacher's base in 8bit or 4bit. By default as its adapter's run did.
        schedule: Whose answers are trained on: dataset, sequence (the teacher's), gkd, distillm or distillm2. By
            default dataset. A teacher with another tokenizer takes sequence, and teaches by its answers' text alone.
        sampling: The schedule's options: temperature, top_p, student_share, from_teacher, buffer_size, tolerance,
            increment, freshness, balance_curriculum, skew_curriculum and batch_size.
        divergence: Divergence between the teacher's and the student's next-token distributions. By default
            skew_reverse_kl; jsd for gkd, and forward_kl for sequence. distillm2 has its own two, and takes none.
        mix: Mixing weight of the divergence: the reverse term's weight in symmetric_kl (by default 0.9), the teacher's
            weight in jsd (0.5), or the skew in skew_kl and skew_reverse_kl (0.1).
        temperature: Divides both models' logits in the divergence. The divergence is not multiplied by its square.
        divergence_weight: Weight of the divergence in the loss, from 0 to 1. The cross-entropy has 1 minus this. By
            default 0.5 for the schedule dataset, and 1 for the others.
        plain_weight: Weight of the student's cross-entropy on the texts of data.plain, if those are given.
        answer_temperature: Sampling temperature of the answers that validation scores. 0 takes the likeliest token.
    """

    kind = "causal"
    _batch_layout = CausalLayout()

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
        schedule: ScheduleName | None = None,
        sampling: SamplingOptions | Mapping[str, Any] | None = None,
        divergence: DivergenceName | None = None,
        mix: float | None = None,
        temperature: float = 1.0,
        divergence_weight: float | None = None,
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
            model_name_or_path=model_name_or_path,
            adapter=adapter,
            lora=lora,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            warmup_fraction=warmup_fraction,
            train_all_weights=train_all_weights,
            quantization=quantization,
            activation_checkpointing=activation_checkpointing,
            revision=revision,
            attn_implementation=attn_implementation,
            allow_other_base=allow_other_base,
            max_new_tokens=max_new_tokens,
            answer_metrics=answer_metrics,
        )
        require_between("model.plain_weight", plain_weight, 0, math.inf)
        require_between("model.answer_temperature", answer_temperature, 0, 100)
        self.plain_weight = plain_weight
        self.answer_temperature = answer_temperature
        self.teacher = Teacher(
            teacher, adapter=teacher_adapter, quantization=teacher_quantization, allow_other_base=allow_other_base
        )
        if (
            self.data_settings.template is None
            and self.teacher.data_settings().template
            and self._teacher_knows_all_tokens()
        ):
            self.data_settings = self.data_settings.with_prompts_of(self.teacher.data_settings())
        self._given_schedule = schedule
        self._sampling = chosen_options(sampling, SamplingOptions, "model.sampling")
        self._loss_options: dict[str, Any] = {
            "divergence": divergence,
            "mix": mix,
            "temperature": temperature,
            "divergence_weight": divergence_weight,
        }
        # With no schedule named, the teacher's tokenizer will decide which one the sampling options are for.
        self._use_schedule(schedule or "dataset", self._sampling if schedule else {})
        self._text_teacher: TextTeacher | None = None  # This is set once the teacher's tokenizer proves to be another.
        self._plain_loss = AuxiliaryLoss()
        self._examples = AnswerExamples()
        self.save_hyperparameters(
            self.teacher.hyperparameters()
            | {"schedule": schedule, "sampling": self._sampling}
            | self._loss_options
            | {"plain_weight": plain_weight, "answer_temperature": answer_temperature}
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return the full logits, ``(rows, tokens, vocabulary)``. Training avoids holding them all at once."""
        return self._logits(input_ids=input_ids, attention_mask=attention_mask)

    @property
    def trains_on_row_losses(self) -> bool:
        return not self.schedule.is_sampling and not self._has_plain_loss

    def row_losses(self, batch: Batch) -> RowLosses:
        """Return each row's summed distillation loss on the data set's own answer, and its number of targets."""
        student = self._student()  # This comes first, since it may replace the objective.
        return self.objective.row_losses(student, batch)

    def row_answers(self, batch: Batch) -> list[str]:
        """Return the student's answer to each row's prompt, sampled at ``answer_temperature``."""
        prompts = self._batch_layout.prompts(batch)
        decoding = Decoding(self.max_new_tokens, self.answer_temperature, vocabulary=self._common_vocabulary)
        # Seeding by the prompts makes the answers to a batch the same each time, if the weights are the same.
        with self._seeded(*(token for prompt in prompts for token in prompt)):
            return self._generate_texts(prompts, decoding)

    def check_teacher(self) -> None:
        """Raise ``InputError`` if the teacher does not suit the student or the rows. This loads no weights."""
        difference = self.teacher.vocabulary_difference(self.tokenizer)
        if difference is not None and self._text_teacher is None:
            self._learn_from_text(difference)
        if difference is None and self._given_schedule is None:
            create_schedule("dataset", self._sampling)  # This raises if any sampling option is set.
        max_length = self.data_settings.max_length if difference is None else None
        self.teacher.check(max_length, is_sharded=self._sharding is not None)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != TrainerFn.PREDICTING and not self.teacher.is_loaded:
            self.check_teacher()
        if stage == TrainerFn.FITTING:
            if self._text_teacher is not None:
                require_suitable_fit(self.trainer, self._continues_texts, self.update_policy.is_local)
            self._driver.check(self.trainer, self._continues_texts, self.update_policy.is_local)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._load_teacher()
        self._plain_loss = AuxiliaryLoss()
        self.objective.gaps.clear_pending()
        self._driver.start(self.trainer, self.teacher, self.max_new_tokens)
        if self.schedule.needs_baseline_loss:
            with evaluating(self), self._seeded():
                self._driver.measure_baseline(self.trainer, self._cross_entropies)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["distillation"] = self._driver.state_dict(self.trainer) | {"gaps": self.objective.gaps.total}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        trainer = attached_trainer(self)
        if trainer is None or trainer.state.fn != TrainerFn.FITTING:
            return
        if (state := checkpoint.get("distillation")) is None:
            raise InputError("The checkpoint is not from distillation. Give its run's adapter/ as model.adapter.")
        self._driver.load_state_dict(trainer, state)
        saved_weight = checkpoint["hyper_parameters"].get("divergence_weight")
        if self._loss_options["divergence_weight"] is None and saved_weight is not None:
            self.objective.divergence_weight = saved_weight
            self.hparams["divergence_weight"] = saved_weight
        self.objective.gaps.total = state["gaps"].cpu()

    def _training_losses(self, batch: Batch, batch_idx: int) -> RowLosses:
        padding_id = self.tokenizer.eos_token_id
        self._driver.sample_ahead(self.trainer, batch_idx, self._sample_for_rows)
        # A negative id stands for a row that is not in the data set, or whose id is not known.
        rows = on_host(batch["rows"]).tolist() if "rows" in batch else [-1] * len(batch["labels"])
        if self._has_plain_loss:
            self._accumulate_plain_loss([row for row in rows if row >= 0])

        prompts = self._batch_layout.prompts(batch)
        step = StepContext(
            rows=[row for row, prompt in zip(rows, prompts, strict=True) if prompt],
            progress=min(1, (self.global_step + 1 - self._lr_schedule.first_step) / self._lr_schedule.steps),
            random=np.random.default_rng(int(torch.randint(2**62, ()))),  # The step is seeded by its place in the run.
            sample=partial(self._sample_for_training, prompts=[prompt for prompt in prompts if prompt]),
            shard_ranks=self._shard_ranks,
        )
        has_targets = bool((on_host(batch["labels"]) != IGNORE_INDEX).any())
        sample_batches = self._driver.choose_samples(step, has_targets)
        if not sample_batches:  # The schedule chose the data set's own answers.
            return self.step_losses(batch)
        parts = []
        for samples in sample_batches:
            row_losses = partial(self.objective.sample_losses, self._student(), samples, self._is_measuring_gaps)
            collated = self._to_device(collate_samples(samples.samples, padding_id))
            parts.append(self._in_micro_batches(row_losses, collated))
        # Several batches, such as the teacher's and the student's, answer the same prompts. A row's losses in them are
        # added, and its targets are counted once.
        return RowLosses(torch.stack([part.loss for part in parts]).sum(0), parts[0].targets)

    def _on_mean_gradients(self, parameters: Sequence[nn.Parameter]) -> dict[str, Tensor]:
        """Add the plain loss's gradient before an update, and return that loss and the schedule's metrics."""
        ranks = self._updating_ranks
        metrics = {}
        if (loss := self._plain_loss.apply(parameters, self.plain_weight, ranks)) is not None:
            metrics["train/plain_loss"] = loss
        if self._is_measuring_gaps:
            self.objective.gaps.reduce(ranks)
        return metrics | self._driver.finish_update(ranks)

    def _evaluation_losses(self, split: str, batch: Batch) -> RowLosses:
        """Return the cross-entropy of each token, and add the divergence to a total of its own."""
        losses, positions = self.objective.token_losses(self._student(), batch)
        self._accumulate_losses("divergence", RowLosses(losses.divergence, positions.mask))
        return RowLosses(losses.cross_entropy, positions.mask)

    def _log_evaluation(self, split: str) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING and not self.trainer.sanity_checking:
            self._driver.record_validation(self.trainer, self._totals[split])
        has_answers = "answers" in self._totals
        super()._log_evaluation(split)
        divergence, targets = self._pop_total("divergence")
        if targets and self._text_teacher is None:
            self._log_reduced({f"{split}/divergence": divergence / targets})
        if has_answers:
            self._log_examples(split)

    def _answers_by_row(self, batch: Batch) -> dict[int, str]:
        answers = super()._answers_by_row(batch)
        if not self.trainer.predicting:
            prompts = dict(zip(batch["rows"].tolist(), self._batch_layout.prompts(batch), strict=True))
            self._examples.add(AnswerExample(row, prompts[row], answer) for row, answer in answers.items())
        return answers

    def _teacher_knows_all_tokens(self) -> bool:
        """Return whether the teacher's tokenizer is the student's, perhaps with more tokens added."""
        return self.tokenizer.get_vocab().items() <= self.teacher.tokenizer.get_vocab().items()

    def _use_schedule(self, name: ScheduleName, sampling: Mapping[str, Any], shares_vocabulary: bool = True) -> None:
        self.schedule = create_schedule(name, sampling)
        self.objective = DistillationObjective(
            self.teacher, self.schedule, **self._loss_options, shares_vocabulary=shares_vocabulary
        )
        self._driver = ScheduleDriver(self.schedule)

    def _learn_from_text(self, difference: str) -> None:
        """Train on the text of the teacher's greedy answers. ``difference`` says how its tokenizer differs."""
        require_no_comparison(difference, self._given_schedule, self._loss_options)
        message = f"{difference}. The student is therefore trained on the text of the teacher's answers."
        if self._teacher_knows_all_tokens():
            warn(f"{message} To learn from its distributions, give the teacher's tokenizer as data.tokenizer.")
        else:
            rank_zero_info(message)
        self._use_schedule("sequence", {"temperature": 0.0} | self._sampling, shares_vocabulary=False)
        self._text_teacher = TextTeacher(self.teacher)

    @property
    def _has_plain_loss(self) -> bool:
        return getattr(self._datamodule, "plain", None) is not None and self.plain_weight > 0

    @property
    def _datamodule(self) -> Any:
        return getattr(self.trainer, "datamodule", None)

    @property
    def _is_measuring_gaps(self) -> bool:
        """Whether the skew curriculum is measuring the usual gaps, which it does until the first logged step."""
        return self.objective.has_skew_curriculum and self.global_step < logging_interval(self.trainer)

    @property
    def _common_vocabulary(self) -> int:
        """The number of ids that the tokenizer and the heads all have. A head may be padded, or lack the last ids."""
        models = (
            [self.model, self.teacher.model] if self.teacher.is_loaded and self._text_teacher is None else [self.model]
        )
        return min(len(self.tokenizer), *(model.config.get_text_config().vocab_size for model in models))

    def _load_teacher(self) -> Teacher:
        """Return the teacher on the student's device. Load it on first use, as export and generation do not need it."""
        if not self.teacher.is_loaded:
            self.check_teacher()
            if self._sharding is None:
                shared = self.model if self.teacher.can_share_base(self._builder) else None
                self.teacher.load(self._base_dtype, self.model.device, shared)
            else:
                ranks = distributed_context(self.trainer)
                shard_model = partial(shard, strategy=self._sharding, ranks=ranks, dtype=self._base_dtype)
                self.teacher.load_sharded(self._base_dtype, shard_model)
        self.teacher.to(self.model.device)
        return self.teacher

    def _student(self) -> Student:
        """Load the teacher, and return this model in the form that the objective takes."""
        self._load_teacher()
        return Student(
            module=self,
            head=self._head,
            hidden_states=self._hidden_states,
            autocast=self._autocast,
            vocabulary=self._common_vocabulary,
            padding_id=self.tokenizer.eos_token_id,
        )

    def _to_device(self, batch: Batch) -> Batch:
        return send_batch(batch, self.device)

    def _cross_entropies(self, batch: Batch) -> RowLosses:
        return self.objective.cross_entropies(self._student(), self._to_device(batch))

    def _accumulate_plain_loss(self, rows: list[int]) -> None:
        """Differentiate the student's cross-entropy on the plain texts that go with these training rows."""
        batch = self._to_device(self._datamodule.plain_batch(rows, self.current_epoch))
        losses = self._in_micro_batches(partial(self.objective.cross_entropies, self._student()), batch)
        self._plain_loss.add(losses, list(trainable_parameters(self).values()))

    @torch.no_grad()
    def _sample(
        self, source: SampleSource, prompts: Sequence[list[int]], temperature: float, top_p: float
    ) -> list[Sample]:
        """Return each prompt with an answer from the student or the teacher, cut so that the two fit in one row."""
        limit = self.data_settings.max_length or max_tokens(self.teacher.config) or 2**31  # That is, no limit.
        max_new_tokens = min(self.max_new_tokens, limit - (self.data_settings.max_prompt_length or 0))
        model = self.model if source == "student" else self._load_teacher().model
        decoding = Decoding(max_new_tokens, temperature, top_p, self._common_vocabulary, keeps_stop=True)
        with evaluating(self), self._autocast():
            answers = continue_prompts(model, prompts, self.prompter().stop_ids, decoding, self._shard_ranks)
        return [Sample(prompt, answer[: limit - len(prompt)]) for prompt, answer in zip(prompts, answers, strict=True)]

    def _sample_for_training(self, source: SampleSource, prompts: Sequence[list[int]]) -> list[Sample]:
        return self._sample(source, prompts, self.schedule.options["temperature"], self.schedule.options["top_p"])

    def _sample_for_rows(self, source: SampleSource, batch: Batch, position: Sequence[int]) -> list[Sample]:
        """Answer the prompts of a batch, under a random state that depends on ``position``."""
        with self._seeded(*position):
            if self._text_teacher is None:
                return self._sample_for_training(source, split_batch(batch, self.tokenizer.eos_token_id).prompts)
            rows = self._datamodule.rows("train", self.current_epoch)
            ids = [row for row in batch["rows"].tolist() if row >= 0]
            options = self.schedule.options
            decoding = Decoding(self.max_new_tokens, options["temperature"], options["top_p"])
            with self._autocast():
                return self._text_teacher.samples(rows, ids, decoding, self._shard_ranks, self.prompter().stop_ids[0])

    def _teacher_answers(self, split: str, ids: Sequence[int], prompts: Sequence[list[int]]) -> list[str]:
        """Return the teacher's greedy answers to some rows of ``val`` or ``test``, given their ids and prompts."""
        if self._text_teacher is None:
            stops = self.prompter().stop_ids
            samples = self._sample("teacher", prompts, temperature=0, top_p=1)
            return self._decode([[token for token in answer if token not in stops] for _, answer in samples])
        rows = self._datamodule.splits["validation" if split == "val" else split]
        with self._autocast():
            return self._text_teacher.texts(rows, ids, Decoding(self.max_new_tokens), self._shard_ranks)

    def _log_examples(self, split: str) -> None:
        """Write the first rows' prompts to TensorBoard, with the teacher's greedy answers and the student's."""
        examples = self._examples.pop_first(distributed_context(self.trainer))
        if examples:
            rows, prompts, _ = zip(*examples, strict=True)
            teacher_answers = self._teacher_answers(split, rows, prompts)
            log_examples(self.trainer, f"{split}/answers", examples, teacher_answers, self.prompter().decode)
