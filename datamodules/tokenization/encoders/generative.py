"""Rows for models that write their answer: causal ones, and encoders with a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.datamodules.formatting.conversations import spoken, to_last_trained_reply
from lightning_lora.datamodules.formatting.example import Example, is_target, turn_texts
from lightning_lora.datamodules.formatting.remarks import Remark
from lightning_lora.datamodules.formatting.templates import Template
from lightning_lora.datamodules.formatting.templates.base import Dialogue, end_token, started, without
from lightning_lora.datamodules.formatting.templates.fidelity import TokenizerCheck, template_losses
from lightning_lora.datamodules.formatting.templates.literal import Span
from lightning_lora.datamodules.formatting.templates.protecting import protected
from lightning_lora.datamodules.formatting.templates.thinking import Thinking
from lightning_lora.datamodules.tokenization.encoders.base import (
    UNTRAINED,
    Encoded,
    Outcome,
    cut_remark,
    dropped,
    model_inputs,
    padded,
    with_remarks,
)
from lightning_lora.datamodules.tokenization.encoders.clipping import clipped
from lightning_lora.errors import InputError

_MARKED_PROMPTS = Remark(
    "did not train the prompts that are marked for training in {}",
    advice="To train all prompts, set data.train_on_prompts.",
)
_SHORTENED = Remark("left out the earliest exchanges of {}, to fit data.max_length")


class _PromptEncoder(ABC):
    """What causal and sequence-to-sequence models share: which turns count, and which rows have too few."""

    def __init__(self, template: Template, max_length: int) -> None:
        self._template, self._max_length = template, max_length
        self._literal, self._tokenizer = template.tokenizer, template.tokenizer.tokenizer
        self._end = end_token(self._tokenizer)
        self._check = TokenizerCheck(self._literal)

    def encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        screened = [self._screened(example, needs_answers) for example in examples]
        usable = [self._prepared(example) for example in screened if isinstance(example, Example)]
        outcomes = self._encode(usable, needs_answers) if usable else []
        made = iter(map(with_remarks, outcomes, (example.remarks for example in usable)))
        return [next(made) if isinstance(found, Example) else found for found in screened]

    @abstractmethod
    def _encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        """The same for one or more examples that lack nothing, and whose special tokens are escaped."""

    def _prepared(self, example: Example) -> Example:
        example = clipped(example, self._literal, self._max_length)
        ends = (self._end, self._template.end) if example.turns else (self._end,)
        return protected(example, self._literal, ends)

    def _screened(self, example: Example, needs_answers: bool) -> Example | Outcome:
        """The example as far as it is of use, or the reason to drop it."""
        if not example.is_trained:
            return UNTRAINED
        if "text" in example.fields:
            return example if example.fields["text"].strip() else dropped("with no text")
        if needs_answers:
            example = _up_to_last_target(example)
        elif example.is_answered and not spoken(example.turns[-1]).strip():
            example = replace(example, turns=example.turns[:-1])  # A blank for the answer.

        turns, replies = example.turns, example.replies
        asked = turns[: replies[-1]] if replies and (needs_answers or example.is_answered) else turns
        if not any(turn["content"].strip() for turn in asked):
            return dropped("with no prompt")
        if not needs_answers:
            # The reply of a row to predict is only shown, whatever its marks say.
            return example.with_answer(example.fields["response"]) if _ends_untrained(example) else example
        if not example.trained_replies:
            is_marked = any(not turns[index].get("in_prompt") for index in replies)
            return UNTRAINED if is_marked else dropped("with no response")
        if any(not spoken(turns[index]).strip() for index in example.trained_replies):
            return dropped("with no response")
        return example

    def _tokenizer_losses(self, example: Example, ids: Sequence[int], target_ids: Sequence[int]) -> list[Remark]:
        targets = [text for turn in example.turns if is_target(turn) for text in turn_texts(turn)]
        inputs = replace(example, turns=[turn for turn in example.turns if not is_target(turn)], fields={}).texts()
        return [*self._check.losses(inputs, ids, False), *self._check.losses(targets, target_ids, True)]


def _up_to_last_target(example: Example) -> Example:
    shorter = to_last_trained_reply(example)
    if shorter is example:
        return example
    is_minor = example.is_answered  # Then the row's own marks ask for it.
    which = "reply that is marked for training in" if is_minor else "reply of"
    remark = Remark(f"left out the turns after the last {which} {{}}", is_minor=is_minor)
    return replace(shorter, remarks=[*example.remarks, remark])


def _ends_untrained(example: Example) -> bool:
    return example.is_answered and not is_target(example.turns[-1])


class CausalEncoder(_PromptEncoder):
    """Rows are cut on the right. One that is left without a target is dropped. The first token is never a target."""

    def __init__(
        self, template: Template, max_length: int, train_on_prompts: bool, max_prompt_length: int | None = None
    ) -> None:
        super().__init__(template, max_length)
        self._max_prompt_length, self._train_on_prompts = max_prompt_length, train_on_prompts

    def length(self, row: Encoded) -> int:
        return len(row.ids)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        return causal_batch(rows, self._tokenizer.eos_token_id)

    def _encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        if "text" not in examples[0].fields:
            return list(map(self._of_conversation, examples, self._template.dialogues(examples)))
        texts = [without(example.fields["text"], self._end) for example in examples]
        return list(map(self._of_text, texts, self._literal.long_ids(texts)))

    def _of_text(self, text: str, ids: list[int]) -> Outcome:
        ids = [*started(ids, self._literal.start_ids), self._tokenizer.eos_token_id]
        outcome = self._cut(ids, [(1, len(ids))], min(len(ids) - 1, self._max_length))
        return with_remarks(outcome, self._check.losses([text], ids, is_target=True, where="text"))

    def _of_conversation(self, example: Example, dialogue: Dialogue) -> Outcome:
        ids, replies, text = dialogue
        remarks = [*template_losses(example, text), *self._tokenizer_losses(example, ids, ids)]
        if not self._train_on_prompts and any(
            turn["role"] != "assistant" and turn.get("weight") for turn in example.turns
        ):
            remarks.append(_MARKED_PROMPTS)

        start = self._literal.start_ids
        most, length = self._max_prompt_length, replies[-1][0] if example.is_answered else len(ids)
        if most is not None and length > most:
            excess, first = length - most, min(len(start), most - 1)
            replies = [(max(begin - excess, first), stop - excess) for begin, stop in replies]
            ids = shortened(ids, most, excess, start)
            remarks.insert(0, Remark(shortened_remark(most)))
        return with_remarks(self._of_ids(example, ids, replies), remarks)

    def _of_ids(self, example: Example, ids: list[int], replies: list[Span]) -> Outcome:
        if not example.is_answered:
            if len(ids) >= self._max_length:
                return dropped(f"whose prompt fills all {self._max_length} tokens (data.max_length)")
            return Outcome(Encoded(ids, prompt_length=len(ids)))
        turns = [example.turns[index] for index in example.replies]
        start, stop = replies[-1]
        if self._train_on_prompts:
            untrained = [span for span, turn in zip(replies, turns, strict=True) if turn.get("weight") == 0]
            bounds = [1, *(bound for span in untrained if span[0] < span[1] for bound in span), stop]
            spans = list(zip(bounds[::2], bounds[1::2], strict=True))
        else:
            spans = [span for span, turn in zip(replies, turns, strict=True) if is_target(turn)]
        return self._cut(ids, spans, start if start < self._max_length else 0)

    def _cut(self, ids: list[int], spans: list[Span], prompt_length: int) -> Outcome:
        limit = self._max_length
        kept = ((max(1, start), min(stop, limit)) for start, stop in spans)
        bounds = [bound for start, stop in kept if start < stop for bound in (start, stop)]
        if not bounds:
            return dropped(f"with no target in the first {limit} tokens (data.max_length)")
        return Outcome(Encoded(ids[:limit], bounds, prompt_length), [cut_remark(limit)] if spans[-1][1] > limit else [])


def causal_batch(rows: Sequence[Encoded], padding: int) -> dict[str, Tensor]:
    rows = rows or [Encoded([padding] * 2)]
    batch = model_inputs(rows, padding)
    is_trained = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    for index, row in enumerate(rows):
        for start, stop in row.spans:
            is_trained[index, start:stop] = True
    labels = batch["input_ids"].where(is_trained, IGNORE_INDEX)
    return batch | {"labels": labels, "prompt_lengths": torch.tensor([row.prompt_length for row in rows])}


def shortened(ids: list[int], most: int, excess: int, start: list[int]) -> list[int]:
    """Without the first ``excess`` tokens of a prompt that may have ``most``. The tokenizer's ``start`` stays."""
    kept = min(len(start), most - 1) if ids[: len(start)] == start else 0
    return ids[:kept] + ids[kept + max(excess, 0) :]


def shortened_remark(most: int) -> str:
    return f"shortened the prompt of {{}} from the left, to {most} tokens (data.max_prompt_length)"


class Seq2SeqEncoder(_PromptEncoder):
    """The target is the last reply that is trained.

    A conversation that is too long loses its earliest exchanges. Then both sides are cut on the right, and keep their
    end token.
    """

    def length(self, row: Encoded) -> int:
        return len(row.ids) + len(row.second)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        end, padding = self._tokenizer.eos_token_id, self._tokenizer.pad_token_id
        rows = rows or [Encoded([end] * 2)]
        labels = padded([row.second for row in rows], IGNORE_INDEX)
        return model_inputs(rows, end if padding is None else padding) | {"labels": labels}

    def _encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        if "text" in examples[0].fields:
            if needs_answers:
                raise InputError(
                    "there is only a text, and a sequence-to-sequence model needs a prompt and a response. "
                    "Set data.prompt_column and data.response_column, or use --config finetune with a causal model."
                )
            examples = [Example({}, [{"role": "user", "content": example.fields["text"]}]) for example in examples]
        fitting = [self._latest_exchanges(example) for example in examples]
        shortened_rows = [[_SHORTENED] * (new is not old) for new, old in zip(fitting, examples, strict=True)]
        return list(map(with_remarks, self._encode_whole(fitting), shortened_rows))

    def _latest_exchanges(self, example: Example) -> Example:
        """Leave out a conversation's earliest exchanges until it fits, since the target answers its last prompt."""
        turns = example.turns
        prompts = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        starts = [index for index in prompts[1:] if turns[index - 1]["role"] == "assistant"]
        shorter = example
        for start in starts:
            if len(self._literal([self._template.source(shorter)])[0]["input_ids"]) <= self._max_length:
                break
            shorter = replace(example, turns=[*turns[: prompts[0]], *turns[start:]])
        return shorter

    def _encode_whole(self, examples: Sequence[Example]) -> list[Outcome]:
        sources = [self._template.source(example) for example in examples]
        targets = [self._target(example) for example in examples]
        source_ids = (row["input_ids"] for row in self._literal(sources))
        target_ids = (row["input_ids"] for row in self._literal(targets, as_targets=True))
        rendered = map("\n".join, zip(sources, targets, strict=True))
        return list(map(self._of_ids, examples, source_ids, target_ids, rendered))

    def _target(self, example: Example) -> str:
        return without(spoken(Thinking().placed(example.turns[-1])), self._end) if example.is_answered else ""

    def _of_ids(self, example: Example, source: list[int], target: list[int], rendered: str) -> Outcome:
        end = self._tokenizer.eos_token_id
        if not example.is_answered:
            target = []
        elif end not in target[-2:]:
            target = [*target, end]
        remarks = []
        if max(len(source), len(target)) > self._max_length:
            remarks.append(cut_remark(self._max_length))
        if example.is_answered and len(example.trained_replies) > 1:
            remarks.append(Remark("only the last reply is a target in {}"))
        remarks += [*template_losses(example, rendered), *self._tokenizer_losses(example, source, target)]
        return Outcome(Encoded(self._shortened(source, end), second=self._shortened(target, end)), remarks)

    def _shortened(self, ids: list[int], end: int) -> list[int]:
        if len(ids) <= self._max_length:
            return ids
        # mBART's language code follows its end token.
        kept = 1 if ids[-1] == end else 2 if ids[-2] == end and self._max_length > 1 else 0
        return ids[: self._max_length - kept] + ids[len(ids) - kept :]
