"""What causal and sequence-to-sequence models share: a loss over target tokens, and answers."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_lora.core.answer_metrics import exact_match, rouge_l, split_reasoning
from lightning_lora.core.data_settings import max_tokens
from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.rows import IGNORE_INDEX, RowFeatures, RowLogits, RowLosses
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.formatting.conversations import TOOL_CALL
from lightning_lora.datamodules.formatting.special_tokens import resolve_special_tokens
from lightning_lora.datamodules.formatting.templates import Prompter, prompter
from lightning_lora.errors import InputError
from lightning_lora.models.adapters import LoRAOptions
from lightning_lora.models.generation import Decoding, continue_prompts, generate_training_batch
from lightning_lora.models.lm_head import Head, HeadSplit
from lightning_lora.models.quantization import Quantization
from lightning_lora.models.uncertainty import features_of, mean_by_row, sum_by_row, uncertainty
from lightning_lora.modules.base import Batch, evaluating
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.compat import attached_trainer
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.signals import raise_if_interrupted

Prompt = str | list[dict[str, Any]]


class LanguageModel(TransformersModule):
    """A model that predicts tokens. Its head runs only where there is a target.

    Args:
        max_new_tokens: The most tokens in a generated answer.
        answer_metrics: Whether validation and testing generate answers, for ROUGE-L and exact match. By default
            testing does, and so does the validate command.
    """

    _readout = HeadSplit()
    _last_prompter: tuple[object, Prompter] | None = None

    def __init__(
        self,
        model_name_or_path: str | None = None,
        adapter: str | None = None,
        lora: LoRAOptions | Mapping[str, Any] | None = None,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        warmup_fraction: float = 0.05,
        *,
        train_all_weights: bool = False,
        quantization: Quantization | None = None,
        activation_checkpointing: bool = False,
        revision: str | None = None,
        attn_implementation: str | None = None,
        allow_other_base: bool = False,
        max_new_tokens: int = 256,
        answer_metrics: bool | None = None,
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
        )
        require_positive("model.max_new_tokens", max_new_tokens)
        self.max_new_tokens, self.answer_metrics = max_new_tokens, answer_metrics
        self.save_hyperparameters({"max_new_tokens": max_new_tokens, "answer_metrics": answer_metrics})

    @abstractmethod
    def _inputs(self, batch: Batch) -> dict[str, Tensor]:
        """The arguments of ``forward``."""

    @abstractmethod
    def _targets(self, batch: Batch) -> Tensor:
        """The token that each position of the logits should predict, or -100."""

    @abstractmethod
    def _positions(self, batch: Batch) -> Tensor:
        """Which positions of the logits are not padding."""

    @abstractmethod
    def _prompts(self, batch: Batch) -> list[list[int]]:
        """What each row gives the model to answer."""

    def row_losses(self, batch: Batch) -> RowLosses:
        hidden, targets = self._hidden_states(self._inputs(batch)), self._targets(batch)
        has_target = targets != IGNORE_INDEX
        losses = self._head.token_losses(hidden[has_target], targets[has_target])
        return RowLosses(sum_by_row(losses, has_target), has_target.sum(1))

    @torch.no_grad()
    def row_features(self, batch: Batch) -> RowFeatures:
        hidden, has_target = self._hidden_states(self._inputs(batch)), self._targets(batch) != IGNORE_INDEX
        first_targets = hidden[torch.arange(len(hidden), device=hidden.device), has_target.int().argmax(1)]
        is_real = self._positions(batch)
        with self._autocast():
            per_token = self._head.reduce_logits(hidden[has_target], uncertainty)
        return features_of(first_targets, mean_by_row(hidden[is_real], is_real), per_token, has_target)

    @torch.no_grad()
    def row_logits(self, batch: Batch) -> RowLogits:
        hidden, has_target = self._hidden_states(self._inputs(batch)), self._targets(batch) != IGNORE_INDEX
        with self._autocast():
            return RowLogits(self._head(hidden[has_target]), has_target)

    def self_answered(self, batch: Batch) -> Batch:
        """The batch with the model's greedy answers as its targets. A plain text has no answer, and stays."""
        if self.data_settings.layout == "text":
            return batch
        with evaluating(self), self._autocast():
            stops = self._prompter().stop_ids
            decoding = Decoding(self.max_new_tokens, after_token=self._heed_signals)
            return generate_training_batch(self.model, self._prompts(batch), stops, decoding, self._in_step)

    def row_answers(self, batch: Batch) -> list[str]:
        """The model's greedy answer to each row's prompt."""
        return self._answers(self._prompts(batch), Decoding(self.max_new_tokens))

    def short_answers(self, batch: Batch, max_new_tokens: int) -> list[tuple[str, bool] | None]:
        """The same with at most so many tokens, each with whether it was cut there.

        A conversation that was cut before its last reply has no prompt to answer, and gives ``None``.
        """
        limit, prompts = min(max_new_tokens, self.max_new_tokens), self._prompts(batch)
        answers = self._answer_ids(prompts, Decoding(limit))
        found = zip(prompts, self._decoded(answers, limit), answers, strict=True)
        return [(text, len(ids) == limit) if prompt else None for prompt, text, ids in found]

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
    ) -> list[str]:
        """Answer prompts in one batch, through the template that the model was trained with; or continue plain texts.

        Args:
            prompts: Each is a text, or a conversation so far as a list of messages.
            max_new_tokens: By default the module's.
            temperature: 0 takes the likeliest token, and more samples.
            top_p: When sampling, keep the likeliest tokens that add up to this probability.
        """
        if isinstance(prompts, str):
            raise InputError(f"prompts is one string, {prompts[:40]!r}. Give a list of prompts.")
        decoding = Decoding(self.max_new_tokens if max_new_tokens is None else max_new_tokens, temperature, top_p)
        template, limit, is_text = self._prompter(), max_tokens(self.config), self.data_settings.layout == "text"
        encoded = [
            template.opening_ids(prompt) if is_text and isinstance(prompt, str) else template.prompt_ids(prompt)
            for prompt in prompts
        ]
        if limit is not None and (longest := max(map(len, encoded), default=0)) >= limit:
            raise InputError(f"A prompt has {longest:,} tokens, and the model has room for {limit:,}. Shorten it.")
        self.configure_model()
        return self._answers(encoded, decoding)

    def predict_step(self, batch: Batch, batch_idx: int) -> list[dict[str, Any]]:
        answers = self._answers_by_row(batch)
        return [{"row": row, "prediction": answers.get(row)} for row in batch["rows"].tolist() if row >= 0]

    def _answers_by_row(self, batch: Batch) -> dict[int, str]:
        """An idle row has none, and nor has a conversation that was cut before its last reply."""
        found = zip(batch["rows"].tolist(), self._prompts(batch), self.row_answers(batch), strict=True)
        return {row: answer for row, prompt, answer in found if row >= 0 and prompt}

    def _evaluate(self, split: str, batch: Batch) -> None:
        super()._evaluate(split, batch)
        self._score_answers(split, batch)

    def _score_answers(self, split: str, batch: Batch) -> None:
        data = getattr(self.trainer, "datamodule", None)
        is_wanted = self.trainer.state.fn == TrainerFn.TESTING if self.answer_metrics is None else self.answer_metrics
        rows = getattr(data, "splits", {}).get("validation" if split == "val" else split)
        if not is_wanted or self.trainer.sanity_checking or rows is None:
            return
        if not rows.has_references:
            return
        scores = torch.zeros(3)
        for row, reply in self._answers_by_row(batch).items():
            written = list(map(self._prompter().reference, rows.references(row)))
            if any(TOOL_CALL in text for text in written):  # Each template writes a call in its own way.
                written.append(self._trained_reply(batch, row))
            answer, references = split_reasoning(reply)[1], [split_reasoning(text)[1] for text in written]
            scores += torch.tensor([rouge_l(answer, references), exact_match(answer, references), 1])
        self._totals["answers"] = self._totals.get("answers", 0) + scores

    def _trained_reply(self, batch: Batch, row: int) -> str:
        """A row's last reply as the model would answer if it gave every target token."""
        index = batch["rows"].tolist().index(row)
        start = int(batch["prompt_lengths"][index]) if "prompt_lengths" in batch else 0
        stops = self._prompter().stop_ids
        targets = [token for token in batch["labels"][index, start:].tolist() if token != IGNORE_INDEX]
        return self._prompter().answer(list(takewhile(lambda token: token not in stops, targets)))

    def _log_evaluation(self, split: str) -> None:
        super()._log_evaluation(split)
        if "answers" in self._totals:
            rouge, exact, rows = distributed_context(self.trainer).all_reduce(self._totals.pop("answers"))
            if rows:
                self._log_shared({f"{split}/rouge_l": rouge / rows, f"{split}/exact_match": exact / rows})

    def _answers(self, prompts: list[list[int]], decoding: Decoding) -> list[str]:
        return self._decoded(self._answer_ids(prompts, decoding), decoding.max_new_tokens)

    def _answer_ids(self, prompts: list[list[int]], decoding: Decoding) -> list[list[int]]:
        decoding = replace(decoding, after_token=self._heed_signals)
        with evaluating(self), torch.no_grad(), self._autocast():
            return continue_prompts(self.model, prompts, self._prompter().stop_ids, decoding, self._in_step)

    def _heed_signals(self) -> None:
        """Stop within an answer on a signal. A validation in ``fit`` finishes its batch, to save a checkpoint."""
        trainer = attached_trainer(self)
        if trainer is not None and not (trainer.state.fn == TrainerFn.FITTING and trainer.validating):
            raise_if_interrupted(trainer)

    def _decoded(self, answers: Sequence[list[int]], limit: int | None = None) -> list[str]:
        """The answers as text. One that has ``limit`` tokens was cut off there."""
        prompter = self._prompter()
        if self.data_settings.layout == "text":
            return list(map(prompter.decode, answers))
        return [prompter.answer(tokens, is_cut=len(tokens) == limit) for tokens in answers]

    def _prompter(self) -> Prompter:
        """It is made again only when the tokenizer or the settings have changed, since that probes the template."""
        tokenizer, settings = self.tokenizer, self.data_settings
        made_from = id(tokenizer), len(tokenizer), tokenizer.chat_template, settings
        if self._last_prompter is None or self._last_prompter[0] != made_from:
            settings = replace(
                settings, special_tokens=resolve_special_tokens(tokenizer, self, settings.special_tokens)
            )
            self._last_prompter = made_from, prompter(tokenizer, settings.template, self.kind, settings)
        return self._last_prompter[1]

    @property
    def _in_step(self) -> DistributedContext:
        return SINGLE_PROCESS if self._sharding is None else distributed_context(self.trainer)

    @property
    def _head(self) -> Head:
        return self._readout.head(self.model)

    def _hidden_states(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self._readout.hidden_states(self.model, self, inputs)

    def _check_model(self) -> None:
        ids = torch.arange(4, device=self.model.device)[None]
        inputs = self._inputs({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids})
        with self._autocast():
            self._readout = HeadSplit.tried(self.model, self, inputs)
