"""Measuring how much each prompt helps the Trainer's language model to predict its reply.

This works on the tokens of the batches, so it follows whatever template made them. The tokens that all prompts start
and end with are that template's, and alone they make up the *empty prompt*.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lora.audit.duplicates import shared_start_length
from lightning_lora.audit.replies import PromptGains
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.rows import IGNORE_INDEX, RowLosses, Rows
from lightning_lora.datamodules.tokenization.encoders.base import Encoded, model_inputs, pad_right
from lightning_lora.datamodules.tokenization.encoders.generative import causal_batch
from lightning_lora.devices.out_of_memory import halving_on_out_of_memory
from lightning_lora.devices.transfers import send_batch
from lightning_lora.gradients.blocks import has_sharded_parameters
from lightning_lora.models.hf_losses import losses_from_labels
from lightning_lora.modules import LoRACausalLM, LoRASeq2SeqLM

_REPLY_TOKENS = 32
"""Only the start of a reply is measured. By then the reply itself has told the model what the prompt was about."""
_PROMPT_TOKENS = 128
"""A prompt that has more tokens than this, besides the template's, loses its middle."""
_MIN_DECOYS = 300
_MAX_DECOYS = 600
_ROWS_AT_ONCE = 256


class Dialogue(NamedTuple):
    """The token ids of a row's last reply, and of all that comes before it."""

    prompt: list[int]
    reply: list[int]


def split_dialogues(batch: Any, has_encoder: bool) -> list[Dialogue | None]:
    """Return the dialogue of each row of a right-padded batch, or ``None`` for a row with no prompt or no reply."""
    if not (isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys() and batch["labels"].ndim == 2):
        return []
    input_ids = batch["input_ids"]
    lengths = batch.get("attention_mask", torch.ones_like(input_ids)).sum(1).tolist()
    # This package's batches give the start of the last reply, which the labels do not show if prompts are trained.
    known_starts = batch["prompt_lengths"].tolist() if "prompt_lengths" in batch else [0] * len(lengths)
    dialogues = []
    for ids, labels, length, start in zip(
        input_ids.tolist(), batch["labels"].tolist(), lengths, known_starts, strict=True
    ):
        targets = [position for position, label in enumerate(labels) if label != IGNORE_INDEX]
        if has_encoder:
            dialogue = Dialogue(ids[:length], [labels[position] for position in targets])
        else:
            starts = [position for position in targets if position and labels[position - 1] == IGNORE_INDEX]
            start = start or max(starts, default=0)
            dialogue = Dialogue(ids[:start], [ids[position] for position in targets if position >= start])
        dialogues.append(dialogue if len(dialogue.prompt) > 1 and dialogue.reply else None)
    return dialogues


class GainMeter:
    """Measures the gains of the same rows and decoys under the module's current weights, as often as it is asked.

    Args:
        runner: Runs the module.
        source: The rows.
        ids: The ids of all the audited rows.
        measured: The indices among ``ids`` of the rows to measure.
    """

    def __init__(self, runner: LightningRunner, source: Rows, ids: Sequence[int], measured: Sequence[int]) -> None:
        self._runner = runner
        self._row_count = len(ids)
        self._has_encoder = runner.adapter.is_encoder_decoder
        dialogues = {}
        for start in range(0, len(measured), _ROWS_AT_ONCE):
            indices = measured[start : start + _ROWS_AT_ONCE]
            batch = runner.load(source, [ids[index] for index in indices])
            for index, dialogue in zip(indices, split_dialogues(batch, self._has_encoder), strict=False):
                if dialogue is not None:
                    dialogues[index] = dialogue._replace(reply=dialogue.reply[:_REPLY_TOKENS])
        self._indices = torch.tensor(list(dialogues), dtype=torch.int64)

        opening, closing = _shared_ends([dialogue.prompt for dialogue in dialogues.values()])
        tokenizer = runner.tokenizer
        self._empty_prompt = [*opening, *closing] or [tokenizer.bos_token_id or tokenizer.eos_token_id or 0]
        self._dialogues = [
            Dialogue(_without_middle(prompt, len(opening), len(closing)), reply) for prompt, reply in dialogues.values()
        ]
        # A decoy is one row's reply after another row's prompt. The tensors hold positions in `_dialogues`.
        count = len(dialogues)
        generator = torch.Generator().manual_seed(0)
        decoys = min(max(count, _MIN_DECOYS), _MAX_DECOYS) if count > 1 else 0
        self._decoy_replies = torch.randperm(count, generator=generator)[torch.arange(decoys) % max(count, 1)]
        offsets = torch.randint(1, max(count, 2), (decoys,), generator=generator)
        self._decoy_prompts = (self._decoy_replies + offsets) % max(count, 1)

    def measure(self, description: str) -> PromptGains:
        """Return the gains on every rank. ``description`` is the title of the progress bar."""
        own = self._dialogues
        pairs = zip(self._decoy_prompts.tolist(), self._decoy_replies.tolist(), strict=True)
        decoys = [Dialogue(own[prompt].prompt, own[reply].reply) for prompt, reply in pairs]
        unprompted = [Dialogue(self._empty_prompt, reply) for _, reply in own]
        losses = self._losses([*own, *unprompted, *decoys], description)
        own_losses, unprompted_losses, decoy_losses = losses.split([len(own), len(own), len(decoys)])

        def by_index(values: Tensor) -> Tensor:
            return torch.full((self._row_count,), math.nan).index_put((self._indices,), values)

        return PromptGains(
            own=by_index(unprompted_losses - own_losses),
            tokens=by_index(torch.tensor([len(reply) for _, reply in own], dtype=torch.float32)),
            decoy_replies=self._indices[self._decoy_replies],
            decoy_prompts=self._indices[self._decoy_prompts],
            decoys=unprompted_losses[self._decoy_replies] - decoy_losses,
        )

    @torch.no_grad()
    def _losses(self, dialogues: list[Dialogue], description: str) -> Tensor:
        """Return each reply's summed loss. The batches are made here, so they skip the user's batch-transfer hooks."""
        runner = self._runner
        rows = _DialogueRows(dialogues, self._has_encoder)
        losses = torch.zeros(len(dialogues))
        device = runner.module.device

        def summed_losses(ids: list[int]) -> Tensor:
            return self._cross_entropy(send_batch(rows.batch(ids), device)).loss[: len(ids)].float().cpu()

        batches = runner.progress(runner.plan(rows, rows.ids), description)
        for ids, values in halving_on_out_of_memory(summed_losses, batches, not has_sharded_parameters(runner.module)):
            losses[ids] = values
        return runner.ranks.all_reduce(losses)

    def _cross_entropy(self, batch: Mapping[str, Tensor]) -> RowLosses:
        module = self._runner.module
        with self._runner.trainer.precision_plugin.forward_context():
            if isinstance(module, LoRACausalLM | LoRASeq2SeqLM):  # These compute the logits of the targets alone.
                return module.row_losses(batch)
            return losses_from_labels(self._runner.adapter.hf_model, batch)


class _DialogueRows(Rows):
    """Dialogues as rows that can be planned and batched."""

    def __init__(self, dialogues: Sequence[Dialogue], has_encoder: bool) -> None:
        self.ids = range(len(dialogues))
        self.lengths = [len(prompt) + len(reply) for prompt, reply in dialogues]
        self._dialogues = dialogues
        self._has_encoder = has_encoder

    def batch(self, ids: Sequence[int]) -> dict[str, Tensor]:
        dialogues = [self._dialogues[row] for row in ids or [0]]  # A rank that has run out of rows repeats one.
        if self._has_encoder:
            inputs = model_inputs([Encoded(prompt) for prompt, _ in dialogues], padding=0)
            return inputs | {"labels": pad_right([reply for _, reply in dialogues], IGNORE_INDEX)}
        rows = [Encoded(prompt + reply, [len(prompt), len(prompt + reply)], len(prompt)) for prompt, reply in dialogues]
        return causal_batch(rows, padding=0)


def _shared_ends(prompts: Sequence[list[int]]) -> tuple[Sequence[int], Sequence[int]]:
    """Return the tokens that all prompts start with, and the further tokens that they all end with.

    Example:
        >>> _shared_ends([[1, 5, 6, 2, 3], [1, 7, 2, 3]])
        ([1], [2, 3])
    """
    first = prompts[0] if prompts else []
    opening = shared_start_length(prompts)
    closing = shared_start_length([prompt[opening:][::-1] for prompt in prompts])
    return first[:opening], first[len(first) - closing :]


def _without_middle(prompt: list[int], opening: int, closing: int) -> list[int]:
    """Shorten a prompt that has this many of the template's tokens at its start and at its end."""
    if len(prompt) <= opening + _PROMPT_TOKENS + closing:
        return prompt
    return prompt[: opening + _PROMPT_TOKENS // 2] + prompt[-closing - _PROMPT_TOKENS // 2 :]
