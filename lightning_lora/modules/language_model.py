"""The base class of the modules that predict tokens: a loss over target tokens, and generated answers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch.trainer.states import TrainerFn
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from lightning_lora.compat.lightning import attached_trainer
from lightning_lora.core.answer_metrics import exact_match, rouge_l, split_reasoning
from lightning_lora.core.data_settings import max_tokens
from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.rows import IGNORE_INDEX, RowFeatures, RowLogits, RowLosses
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.formatting.conversations import TOOL_CALL
from lightning_lora.datamodules.formatting.special_tokens import resolve_special_tokens
from lightning_lora.datamodules.formatting.templates import Prompter, make_prompter
from lightning_lora.datamodules.formatting.templates.chat import ChatTemplate
from lightning_lora.errors import InputError
from lightning_lora.models.batch_layouts import BatchLayout, causal_attention_mask
from lightning_lora.models.builder import ModelBuilder
from lightning_lora.models.card_snippet import PromptFrame
from lightning_lora.models.generation import Decoding, continue_prompts, end_tokens, generate_training_batch
from lightning_lora.models.lm_head import Head, HeadSplit
from lightning_lora.models.modes import evaluating, without_waiting
from lightning_lora.models.positions import Positions
from lightning_lora.models.uncertainty import collect_row_features, uncertainty
from lightning_lora.modules.base import Batch
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.signals import raise_if_interrupted

Prompt = str | list[dict[str, Any]]
"""A text, or a conversation so far as a list of messages."""


class LanguageModel(TransformersModule):
    """A model that predicts tokens. Its output head runs only at the positions that have a target.

    A subclass sets ``kind``, and ``_batch_layout``, which says where a batch holds its inputs and targets. Its
    ``forward`` takes what ``_batch_layout.model_inputs`` returns, and gives the logits.
    """

    _batch_layout: ClassVar[BatchLayout]

    def __init__(
        self,
        builder: ModelBuilder,
        *,
        learning_rate: float | None,
        weight_decay: float,
        warmup_fraction: float,
        max_new_tokens: int,
        answer_metrics: bool | None,
    ) -> None:
        super().__init__(
            builder, learning_rate=learning_rate, weight_decay=weight_decay, warmup_fraction=warmup_fraction
        )
        require_positive("model.max_new_tokens", max_new_tokens)
        self.max_new_tokens = max_new_tokens
        self.answer_metrics = answer_metrics
        self._head_split = HeadSplit()
        self._cached_prompter: tuple[object, Prompter] | None = None
        self.save_hyperparameters({"max_new_tokens": max_new_tokens})

    def row_losses(self, batch: Batch) -> RowLosses:
        positions, losses = self._token_losses(batch)
        return RowLosses(positions.sum_by_row(losses), positions.counts)

    @torch.no_grad()
    def row_features(self, batch: Batch) -> RowFeatures:
        hidden = self._batch_hidden_states(batch)
        positions = self._batch_layout.target_positions(batch)
        has_target = positions.mask
        at_first_target = hidden[torch.arange(len(hidden), device=hidden.device), has_target.int().argmax(1)]
        is_real = self._batch_layout.output_mask(batch)[..., None]
        pooled = hidden.where(is_real, 0).sum(1) / is_real.sum(1).clamp(min=1)
        with self._autocast():
            per_token = self._head.reduce_logits(positions.select(hidden), uncertainty)
        return collect_row_features(at_first_target, pooled, per_token, has_target)

    @torch.no_grad()
    def row_logits(self, batch: Batch) -> RowLogits:
        """Return the logits at each target, ``(targets, vocabulary)``, and the targets' mask, ``(rows, positions)``."""
        hidden = self._batch_hidden_states(batch)
        positions = self._batch_layout.target_positions(batch)
        with self._autocast():
            return RowLogits(self._head(positions.select(hidden)), positions.mask)

    def token_masks(self, batch: Batch) -> Sequence[Tensor]:
        """Return a padding mask for each sequence that the layers process, such as an encoder's and a decoder's."""
        return self._batch_layout.token_masks(batch, self.model)

    def self_answered(self, batch: Batch) -> Batch:
        """Return the batch with the model's greedy answers as its targets. A batch of plain texts is unchanged."""
        if self._continues_texts:
            return batch
        prompts = self._batch_layout.prompts(batch)
        decoding = Decoding(self.max_new_tokens, after_token=self._stop_if_signalled)
        with evaluating(self), self._autocast():
            return generate_training_batch(self.model, prompts, self.prompter().stop_ids, decoding, self._shard_ranks)

    def row_answers(self, batch: Batch) -> list[str]:
        """Return the model's greedy answer to each row's prompt."""
        return self._generate_texts(self._batch_layout.prompts(batch), Decoding(self.max_new_tokens))

    def short_answers(self, batch: Batch, max_new_tokens: int) -> list[tuple[str, bool] | None]:
        """Return each row's greedy answer of at most ``max_new_tokens`` tokens, and whether it was cut off there.

        A conversation that was cut before its last reply has no prompt to answer, and gives ``None``.
        """
        limit = min(max_new_tokens, self.max_new_tokens)
        prompts = self._batch_layout.prompts(batch)
        answers = self._generate_ids(prompts, Decoding(limit))
        rows = zip(prompts, self._decode(answers, limit), answers, strict=True)
        return [(text, len(ids) == limit) if prompt else None for prompt, text, ids in rows]

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
    ) -> list[str]:
        """Answer prompts in one batch, through the template that the model was trained with, or continue plain texts.

        The module moves to the accelerator, unless ``to`` has put it somewhere.

        Args:
            prompts: The prompts. Each is a text, or a conversation so far as a list of messages.
            max_new_tokens: The most tokens in an answer. By default the module's max_new_tokens.
            temperature: The sampling temperature. 0 always takes the likeliest token.
            top_p: When sampling, keep only the likeliest tokens that add up to this probability.
        """
        if isinstance(prompts, str):
            raise InputError(f"prompts is one string, {prompts[:40]!r}. Give a list of prompts.")
        decoding = Decoding(self.max_new_tokens if max_new_tokens is None else max_new_tokens, temperature, top_p)
        template = self.prompter()
        encoded = []
        for prompt in prompts:
            if self._continues_texts and isinstance(prompt, str):
                encoded.append(template.opening_ids(prompt))
            else:
                encoded.append(template.prompt_ids(prompt))
        longest = max(map(len, encoded), default=0)
        limit = max_tokens(self.config)
        if limit is not None and longest >= limit:
            raise InputError(f"A prompt has {longest:,} tokens, and the model has room for {limit:,}. Shorten it.")
        self._prepare_to_generate()
        return self._generate_texts(encoded, decoding)

    def predict_step(self, batch: Batch, batch_idx: int) -> list[dict[str, Any]]:
        answers = self._answers_by_row(batch)
        # The id -1 marks a placeholder row, which only keeps the ranks in step.
        return [{"row": row, "prediction": answers.get(row)} for row in batch["rows"].tolist() if row >= 0]

    def _prepare_to_generate(self) -> None:
        self._move_to_accelerator(is_built=hasattr(self, "model"))
        self.configure_model()

    def _evaluate(self, split: str, batch: Batch) -> None:
        super()._evaluate(split, batch)
        self._score_answers(split, batch)

    def _log_evaluation(self, split: str) -> None:
        super()._log_evaluation(split)
        if "answers" in self._totals:  # `_score_answers` adds this total, if the answers are scored.
            rouge, exact, rows = self._pop_total("answers")
            if rows:
                self._log_reduced({f"{split}/rouge_l": rouge / rows, f"{split}/exact_match": exact / rows})

    def _probe_model(self) -> None:
        """Find out, on a row of four arbitrary tokens, whether the head can run apart from the rest of the model."""
        ids = torch.arange(4, device=self.model.device)[None]
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
        inputs = self._batch_layout.model_inputs(batch, self.model)
        with self._autocast():
            self._head_split = HeadSplit.detect(self.model, self, inputs)

    def _save(self, folder: Path, model: PeftModel | PreTrainedModel) -> None:
        has_template = self.data_settings.template is not None
        if self._batch_layout.is_causal and has_template and isinstance(model, PreTrainedModel):
            # Without this, plain transformers would generate past the template's end token.
            ends = dict.fromkeys([*self.prompter().stop_ids, *end_tokens(model)])
            model.generation_config.eos_token_id = list(ends)
        super()._save(folder, model)

    def _prompt_frame(self) -> PromptFrame:
        # A tokenizer with no end token, or a template that needs more, must not stop a save.
        with suppress(InputError):
            prompter = self.prompter()
            if self._continues_texts:
                return PromptFrame(("", ""), adds_special_tokens=True, stop_ids=prompter.stop_ids)
            adds_special_tokens = self.kind == "seq2seq" or not isinstance(prompter.template, ChatTemplate)
            return PromptFrame(prompter.text_around_prompt(), adds_special_tokens, prompter.stop_ids)
        return PromptFrame(("", ""), adds_special_tokens=True, stop_ids=end_tokens(self.model))

    @property
    def _continues_texts(self) -> bool:
        """Whether the model was trained on plain texts, and not on prompts with answers."""
        return self.data_settings.layout == "text"

    @property
    def _shard_ranks(self) -> DistributedContext:
        """The processes over which the model is sharded, which have to run it at the same time."""
        return SINGLE_PROCESS if self._sharding is None else distributed_context(self.trainer)

    @property
    def _head(self) -> Head:
        return self._head_split.head(self.model)

    def _logits(self, **inputs: Tensor | None) -> Tensor:
        if self._batch_layout.is_causal:
            inputs["attention_mask"] = causal_attention_mask(inputs.get("attention_mask"))
        with self._autocast(), without_waiting(self.model):
            return self.model(**inputs, use_cache=False).logits

    def _hidden_states(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the input of the output head, ``(rows, positions, width)``, given the arguments of ``forward``."""
        return self._head_split.hidden_states(self.model, self, inputs)

    def _batch_hidden_states(self, batch: Batch) -> Tensor:
        return self._hidden_states(self._batch_layout.model_inputs(batch, self.model))

    def _token_losses(self, batch: Batch) -> tuple[Positions, Tensor]:
        """Return the positions that have a target, and the cross-entropy at each of them."""
        hidden = self._batch_hidden_states(batch)
        positions = self._batch_layout.target_positions(batch)
        targets = positions.select(self._batch_layout.targets(batch))
        return positions, self._head.token_losses(positions.select(hidden), targets)

    def _answers_by_row(self, batch: Batch) -> dict[int, str]:
        """Return the answers by row id.

        A placeholder row, which has the id -1 and only keeps the ranks in step, is left out. So is a conversation that
        was cut before its last reply, which has no prompt.
        """
        rows = zip(batch["rows"].tolist(), self._batch_layout.prompts(batch), self.row_answers(batch), strict=True)
        return {row: answer for row, prompt, answer in rows if row >= 0 and prompt}

    def _score_answers(self, split: str, batch: Batch) -> None:
        """Add the batch's ROUGE-L, exact matches and number of answers to the totals, if those metrics are wanted."""
        is_wanted = self.trainer.state.fn == TrainerFn.TESTING if self.answer_metrics is None else self.answer_metrics
        splits = getattr(getattr(self.trainer, "datamodule", None), "splits", {})
        rows = splits.get("validation" if split == "val" else split)
        if not is_wanted or self.trainer.sanity_checking or rows is None or not rows.has_references:
            return
        scores = torch.zeros(3)  # The sums of ROUGE-L and of exact matches, and the number of answers.
        for row, reply in self._answers_by_row(batch).items():
            texts = [self.prompter().reference(reference) for reference in rows.references(row)]
            if any(TOOL_CALL in text for text in texts):  # Each template writes a tool call in its own way.
                texts.append(self._target_reply(batch, row))
            _reasoning, answer = split_reasoning(reply)
            references = [reference for _reasoning, reference in map(split_reasoning, texts)]
            scores += torch.tensor([rouge_l(answer, references), exact_match(answer, references), 1])
        self._accumulate("answers", scores)

    def _target_reply(self, batch: Batch, row: int) -> str:
        """Return a row's last reply as the model would give it if it predicted every target token."""
        index = batch["rows"].tolist().index(row)
        start = int(batch["prompt_lengths"][index]) if "prompt_lengths" in batch else 0
        stops = self.prompter().stop_ids
        targets = [token for token in batch["labels"][index, start:].tolist() if token != IGNORE_INDEX]
        return self.prompter().answer(list(takewhile(lambda token: token not in stops, targets)))

    def _generate_texts(self, prompts: list[list[int]], decoding: Decoding) -> list[str]:
        return self._decode(self._generate_ids(prompts, decoding), decoding.max_new_tokens)

    def _generate_ids(self, prompts: list[list[int]], decoding: Decoding) -> list[list[int]]:
        decoding = replace(decoding, after_token=self._stop_if_signalled)
        with evaluating(self), torch.no_grad(), self._autocast():
            return continue_prompts(self.model, prompts, self.prompter().stop_ids, decoding, self._shard_ranks)

    def _stop_if_signalled(self) -> None:
        """Stop in the middle of generating if SIGTERM or Ctrl-C has arrived.

        A validation during ``fit`` is the exception. It finishes its batch, so that a checkpoint can be saved.
        """
        trainer = attached_trainer(self)
        if trainer is not None and not (trainer.state.fn == TrainerFn.FITTING and trainer.validating):
            raise_if_interrupted(trainer)

    def _decode(self, answers: Sequence[list[int]], limit: int | None = None) -> list[str]:
        """Return the answers as text. An answer of ``limit`` tokens counts as cut off."""
        template = self.prompter()
        if self._continues_texts:
            return [template.decode(tokens) for tokens in answers]
        return [template.answer(tokens, is_cut=len(tokens) == limit) for tokens in answers]

    def prompter(self) -> Prompter:
        """Return the prompt formatter. Making one is slow, so it is kept until the tokenizer or the settings change."""
        tokenizer = self.tokenizer
        settings = self.data_settings
        key = id(tokenizer), len(tokenizer), tokenizer.chat_template, settings
        if self._cached_prompter is None or self._cached_prompter[0] != key:
            settings = replace(
                settings, special_tokens=resolve_special_tokens(tokenizer, self, settings.special_tokens)
            )
            self._cached_prompter = key, make_prompter(tokenizer, settings.template, self.kind, settings)
        return self._cached_prompter[1]
