"""Rows for models that write their answer: causal ones, and encoders with a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.datamodules.conversations import spoken, to_last_reply
from lightning_lora.datamodules.encoders.base import Encoded, Outcome, cut_remark, model_inputs, padded
from lightning_lora.datamodules.example import Example, Turn
from lightning_lora.datamodules.templates import Template
from lightning_lora.datamodules.templates.base import (
    Dialogue,
    Span,
    end_token,
    marker_pattern,
    start_ids,
    started,
    text_ids,
    without,
)
from lightning_lora.errors import InputError
from lightning_lora.rows import IGNORED


class _PromptEncoder(ABC):
    """What causal and sequence-to-sequence models share: which turns count, and which rows have too few."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Template, max_length: int) -> None:
        self._tokenizer, self._template, self._max_length = tokenizer, template, max_length
        self._end = end_token(tokenizer)
        self._specials = marker_pattern(tokenizer, special_only=True)

    def encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        screened = [self._screened(example, needs_answers) for example in examples]
        usable = [example for example, _ in screened if example is not None]
        outcomes = iter(self._encode(usable, needs_answers) if usable else ())
        merged = []
        for example, remarks in screened:
            encoded, more = Outcome(None, remarks) if example is None else next(outcomes)
            merged.append(Outcome(encoded, more if encoded is None else [*more, *remarks]))
        return merged

    @abstractmethod
    def _encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        """The same for one or more examples that lack nothing."""

    def _screened(self, example: Example, needs_answers: bool) -> tuple[Example | None, list[str]]:
        if "text" in example.fields:
            return (example, []) if example.fields["text"].strip() else (None, ["dropped {} with no text"])
        if not needs_answers and example.is_answered and not spoken(example.turns[-1]).strip():
            example = replace(example, turns=example.turns[:-1])  # A blank for the answer.
        turns, replies, remarks = example.turns, example.replies, []
        asked = turns[: replies[-1]] if replies and (needs_answers or example.is_answered) else turns
        if not any(turn["content"].strip() for turn in asked):
            return None, ["dropped {} with no prompt"]
        is_blank = any(not turns[index]["content"].strip() and "tool_calls" not in turns[index] for index in replies)
        if is_blank or (needs_answers and not replies):
            return None, ["dropped {} with no response"]
        if needs_answers and not example.is_answered:
            example = to_last_reply(example)
            remarks.append("left out the turns after the last reply of {}")
        if any(self._specials.search(turn["content"]) for turn in turns):
            remarks.append("read the names of special tokens as those tokens in {}")
        return example, remarks


class CausalEncoder(_PromptEncoder):
    """Rows are cut on the right. One that is left without a target is dropped. The first token is never a target."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: Template,
        max_length: int,
        train_on_prompts: bool,
        max_prompt_length: int | None = None,
    ) -> None:
        super().__init__(tokenizer, template, max_length)
        self._max_prompt_length = max_prompt_length
        self._train_on_prompts, self._start = train_on_prompts, start_ids(tokenizer)

    def length(self, row: Encoded) -> int:
        return len(row.ids)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        return causal_batch(rows, self._tokenizer.eos_token_id)

    def _encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        if "text" not in examples[0].fields:
            return list(map(self._with_short_prompt, examples, self._template.dialogues(examples)))
        texts = text_ids(self._tokenizer, [without(example.fields["text"], self._end) for example in examples])
        rows = ([*started(ids, self._start), self._tokenizer.eos_token_id] for ids in texts)
        return [self._cut(ids, [(1, len(ids))], min(len(ids) - 1, self._max_length)) for ids in rows]

    def _with_short_prompt(self, example: Example, dialogue: Dialogue) -> Outcome:
        ids, replies, is_whole = dialogue
        most, length = self._max_prompt_length, replies[-1][0] if example.is_answered else len(ids)
        if most is None or length <= most:
            return self._of_dialogue(example, dialogue)
        excess, first = length - most, min(len(self._start), most - 1)
        replies = [(max(start - excess, first), stop - excess) for start, stop in replies]
        encoded, remarks = self._of_dialogue(
            example, Dialogue(shortened(ids, most, excess, self._start), replies, is_whole)
        )
        return Outcome(encoded, remarks if encoded is None else [shortened_remark(most), *remarks])

    def _of_dialogue(self, example: Example, dialogue: Dialogue) -> Outcome:
        ids, replies, is_whole = dialogue
        if not example.is_answered:
            if len(ids) >= self._max_length:
                return Outcome(
                    None, [f"dropped {{}} whose prompt fills all {self._max_length} tokens (data.max_length)"]
                )
            return Outcome(Encoded(ids, prompt_length=len(ids)))
        weights = (_weight(example.turns[index]) for index in example.replies)
        spans = [span for span, weight in zip(replies, weights, strict=True) if weight != 0]
        if not spans:
            return Outcome(None, ["dropped {} whose replies all have a weight of 0"])
        start, stop = replies[-1]
        encoded, remarks = self._cut(
            ids, [(1, stop)] if self._train_on_prompts else spans, start if start < self._max_length else 0
        )
        if encoded is not None and not is_whole:
            remarks = [*remarks, "the template left out part of the response of {}"]
        return Outcome(encoded, remarks)

    def _cut(self, ids: list[int], spans: list[Span], prompt_length: int) -> Outcome:
        limit = self._max_length
        kept = ((max(1, start), min(stop, limit)) for start, stop in spans)
        bounds = [bound for start, stop in kept if start < stop for bound in (start, stop)]
        if not bounds:
            return Outcome(None, [f"dropped {{}} with no target in the first {limit} tokens (data.max_length)"])
        return Outcome(Encoded(ids[:limit], bounds, prompt_length), [cut_remark(limit)] if spans[-1][1] > limit else [])


def causal_batch(rows: Sequence[Encoded], padding: int) -> dict[str, Tensor]:
    rows = rows or [Encoded([padding] * 2)]
    batch = model_inputs(rows, padding)
    is_trained = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    for index, row in enumerate(rows):
        for start, stop in row.spans:
            is_trained[index, start:stop] = True
    labels = batch["input_ids"].where(is_trained, IGNORED)
    return batch | {"labels": labels, "prompt_lengths": torch.tensor([row.prompt_length for row in rows])}


def shortened(ids: list[int], most: int, excess: int, start: list[int]) -> list[int]:
    """Without the first ``excess`` tokens of a prompt that may have ``most``. The tokenizer's ``start`` stays."""
    kept = min(len(start), most - 1) if ids[: len(start)] == start else 0
    return ids[:kept] + ids[kept + max(excess, 0) :]


def shortened_remark(most: int) -> str:
    return f"shortened the prompt of {{}} from the left, to {most} tokens (data.max_prompt_length)"


def _weight(reply: Turn) -> int:
    weight = reply.get("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise InputError(f"a reply has the weight {weight!r}. Give 1 to train it, or 0 not to.")
    return int(weight)


class Seq2SeqEncoder(_PromptEncoder):
    """The target is the last reply. Both sides are cut on the right, and keep their end token."""

    def length(self, row: Encoded) -> int:
        return len(row.ids) + len(row.second)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        end, padding = self._tokenizer.eos_token_id, self._tokenizer.pad_token_id
        rows = rows or [Encoded([end] * 2)]
        labels = padded([row.second for row in rows], IGNORED)
        return model_inputs(rows, end if padding is None else padding) | {"labels": labels}

    def _encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        if "text" in examples[0].fields:
            if needs_answers:
                raise InputError(
                    "there is only a text, and a sequence-to-sequence model needs a prompt and a response. "
                    "Set data.prompt_column and data.response_column, or use --config finetune with a causal model."
                )
            examples = [Example({}, [{"role": "user", "content": example.fields["text"]}]) for example in examples]
        responses = [without(spoken(row.turns[-1]), self._end) if row.is_answered else "" for row in examples]
        sources = self._tokenizer([self._template.source(example) for example in examples], verbose=False)
        targets = self._tokenizer(text_target=responses, verbose=False)
        return list(map(self._of_ids, examples, sources["input_ids"], targets["input_ids"]))

    def _of_ids(self, example: Example, source: list[int], target: list[int]) -> Outcome:
        end, unknown = self._tokenizer.eos_token_id, self._tokenizer.unk_token_id
        if not example.is_answered:
            target = []
        elif end not in target[-2:]:
            target = [*target, end]
        applies = {
            cut_remark(self._max_length): max(len(source), len(target)) > self._max_length,
            "the tokenizer has no token for part of the response of {}": unknown != end and unknown in target,
            "only the last reply is a target in {}": example.is_answered and len(example.replies) > 1,
        }
        encoded = Encoded(self._shortened(source, end), second=self._shortened(target, end))
        return Outcome(encoded, [remark for remark, is_so in applies.items() if is_so])

    def _shortened(self, ids: list[int], end: int) -> list[int]:
        if len(ids) <= self._max_length:
            return ids
        # mBART's language code follows its end token.
        kept = 1 if ids[-1] == end else 2 if ids[-2] == end and self._max_length > 1 else 0
        return ids[: self._max_length - kept] + ids[len(ids) - kept :]
