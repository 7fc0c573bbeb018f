"""The encoders for models that generate their answer: causal models, and sequence-to-sequence models.

A *reply* is a turn of the assistant, and is *masked* if the row marks it as not to be trained. In the text of a
``RowWarning``, ``{}`` stands for a number of rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse

import torch
from torch import Tensor

from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.datamodules.formatting.conversations import trim_to_last_trained_reply, turn_as_text
from lightning_lora.datamodules.formatting.example import Example, conversation_texts, is_target
from lightning_lora.datamodules.formatting.row_warnings import DropReason, RowWarning
from lightning_lora.datamodules.formatting.templates import Template
from lightning_lora.datamodules.formatting.templates.base import Dialogue, end_token, strip_end_token, with_start_ids
from lightning_lora.datamodules.formatting.templates.escaping import escape_special_tokens
from lightning_lora.datamodules.formatting.templates.fidelity import TokenizerCheck, template_warnings
from lightning_lora.datamodules.formatting.templates.literal import Span
from lightning_lora.datamodules.formatting.templates.thinking import ThinkingFormat
from lightning_lora.datamodules.tokenization.encoders.base import (
    MASKED_ROW,
    Encoded,
    EncodeResult,
    add_warnings,
    drop_row,
    model_inputs,
    pad_right,
    truncation_warning,
)
from lightning_lora.datamodules.tokenization.encoders.clipping import clip_long_example
from lightning_lora.errors import InputError

_PROMPT_MASK_WARNING = RowWarning(
    "did not train the prompts that are marked for training in {}",
    advice="To train all prompts, set data.train_on_prompts.",
)
_EARLIEST_EXCHANGES_WARNING = RowWarning("left out the earliest exchanges of {}, to fit data.max_length")
_NO_RESPONSE = drop_row(DropReason.NO_ANSWER, "with no response")


class _PromptEncoder(ABC):
    """The steps that both encoders share: deciding which turns count, and dropping rows that lack what they need."""

    def __init__(self, template: Template, max_length: int) -> None:
        self._template = template
        self._max_length = max_length
        # The template's tokenizer is a wrapper that keeps the names of special tokens as text, around the model's own.
        self._literal = template.tokenizer
        self._tokenizer = template.tokenizer.tokenizer
        self._end = end_token(self._tokenizer)
        self._check = TokenizerCheck(self._literal)

    def encode(self, examples: Sequence[Example], needs_answers: bool) -> list[EncodeResult]:
        screened = [self._screen(example, needs_answers) for example in examples]
        usable = [self._prepare(example) for example in screened if isinstance(example, Example)]
        results = self._encode_usable(usable, needs_answers) if usable else []
        # The usable examples were encoded together. Their results now go back between those of the dropped ones.
        encoded = map(add_warnings, results, (example.warnings for example in usable))
        return [next(encoded) if isinstance(item, Example) else item for item in screened]

    @abstractmethod
    def _encode_usable(self, examples: Sequence[Example], needs_answers: bool) -> list[EncodeResult]:
        """Encode one or more examples that lack nothing, and whose special tokens are escaped."""

    def _prepare(self, example: Example) -> Example:
        example = clip_long_example(example, self._literal, self._max_length)
        ends = (self._end, self._template.end) if example.turns else (self._end,)
        return escape_special_tokens(example, self._literal, ends)

    def _screen(self, example: Example, needs_answers: bool) -> Example | EncodeResult:
        """Return the example as far as it is of use, or else the result that drops it."""
        if not example.is_trained:
            return MASKED_ROW
        if "text" in example.fields:
            return example if example.fields["text"].strip() else drop_row(DropReason.NO_INPUT, "with no text")
        if needs_answers:
            example = _trim_with_warning(example)
        elif example.is_answered and not turn_as_text(example.turns[-1]).strip():
            example = replace(example, turns=example.turns[:-1])  # A blank reply only holds the answer's place.

        turns = example.turns
        replies = example.replies
        prompt_turns = turns[: replies[-1]] if replies and (needs_answers or example.is_answered) else turns
        if not any(turn["content"].strip() for turn in prompt_turns):
            return drop_row(DropReason.NO_INPUT, "with no prompt")
        if not needs_answers:
            # The reply of a row to predict is only shown, whatever its loss mask says.
            return example.with_answer(example.fields["response"]) if _ends_with_masked_reply(example) else example
        if not example.trained_replies:
            # A reply that is neither trained nor a part of the prompt must have been masked.
            is_masked = any(not turns[index].get("in_prompt") for index in replies)
            return MASKED_ROW if is_masked else _NO_RESPONSE
        if any(not turn_as_text(turns[index]).strip() for index in example.trained_replies):
            return _NO_RESPONSE
        return example

    def _tokenizer_warnings(self, example: Example, ids: Sequence[int], target_ids: Sequence[int]) -> list[RowWarning]:
        targets = conversation_texts(filter(is_target, example.turns))
        inputs = conversation_texts(filterfalse(is_target, example.turns), example.tools)
        return [
            *self._check.find_changes(inputs, ids, is_target=False),
            *self._check.find_changes(targets, target_ids, is_target=True),
        ]


def _trim_with_warning(example: Example) -> Example:
    """Return the example without the turns after its last trained reply, and with a warning if there were any."""
    shorter = trim_to_last_trained_reply(example)
    if shorter is example:
        return example
    is_minor = example.is_answered  # The row's own loss masks then ask for the trimming.
    which = "reply that is marked for training in" if is_minor else "reply of"
    warning = RowWarning(f"left out the turns after the last {which} {{}}", is_minor=is_minor)
    return replace(shorter, warnings=[*example.warnings, warning])


def _ends_with_masked_reply(example: Example) -> bool:
    return example.is_answered and not is_target(example.turns[-1])


class CausalEncoder(_PromptEncoder):
    """Encodes rows for a causal model. A row is truncated on the right, and dropped if that leaves it no target.

    Args:
        template: Lays out prompts and replies.
        max_length: The most tokens in a row.
        train_on_prompts: Whether prompts are targets too. The first token never is, since nothing predicts it.
        max_prompt_length: The most tokens before the last reply. A longer prompt loses its start.
    """

    def __init__(
        self, template: Template, max_length: int, train_on_prompts: bool, max_prompt_length: int | None = None
    ) -> None:
        super().__init__(template, max_length)
        self._train_on_prompts = train_on_prompts
        self._max_prompt_length = max_prompt_length

    def length(self, row: Encoded) -> int:
        return len(row.ids)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        return causal_batch(rows, self._tokenizer.eos_token_id)

    def _encode_usable(self, examples: Sequence[Example], needs_answers: bool) -> list[EncodeResult]:
        if "text" not in examples[0].fields:
            return list(map(self._encode_dialogue, examples, self._template.dialogues(examples)))
        texts = [strip_end_token(example.fields["text"], self._end) for example in examples]
        return list(map(self._encode_text, texts, self._literal.long_ids(texts)))

    def _encode_text(self, text: str, ids: list[int]) -> EncodeResult:
        ids = [*with_start_ids(ids, self._literal.start_ids), self._tokenizer.eos_token_id]
        result = self._truncate(ids, spans=[(1, len(ids))], prompt_length=min(len(ids) - 1, self._max_length))
        return add_warnings(result, self._check.find_changes([text], ids, is_target=True, where="text"))

    def _encode_dialogue(self, example: Example, dialogue: Dialogue) -> EncodeResult:
        ids, reply_spans, text = dialogue
        warnings = [*template_warnings(example, text), *self._tokenizer_warnings(example, ids, ids)]
        asks_to_train_prompt = any(turn["role"] != "assistant" and turn.get("weight") for turn in example.turns)
        if asks_to_train_prompt and not self._train_on_prompts:
            warnings.append(_PROMPT_MASK_WARNING)

        limit = self._max_prompt_length
        prompt_length = reply_spans[-1][0] if example.is_answered else len(ids)
        if limit is not None and prompt_length > limit:
            excess = prompt_length - limit
            # The replies' spans move left with the tokens, but never into the start tokens, which stay in front.
            earliest_start = min(len(self._literal.start_ids), limit - 1)
            reply_spans = [(max(start - excess, earliest_start), stop - excess) for start, stop in reply_spans]
            ids = shorten_prompt(ids, prompt_length, limit, self._literal.start_ids)
            warnings.insert(0, prompt_shortening_warning(limit))
        return add_warnings(self._from_ids(example, ids, reply_spans), warnings)

    def _from_ids(self, example: Example, ids: list[int], reply_spans: list[Span]) -> EncodeResult:
        if not example.is_answered:
            if len(ids) >= self._max_length:
                return drop_row(
                    DropReason.TOO_LONG, f"whose prompt fills all {self._max_length} tokens (data.max_length)"
                )
            return EncodeResult(Encoded(ids, prompt_length=len(ids)))
        turns = [example.turns[index] for index in example.replies]
        start, stop = reply_spans[-1]
        if self._train_on_prompts:
            untrained = [span for span, turn in zip(reply_spans, turns, strict=True) if turn.get("weight") == 0]
            # Everything from the second token to the end of the last reply is trained, except the masked replies.
            bounds = [1, *(bound for span in untrained if span[0] < span[1] for bound in span), stop]
            spans = list(zip(bounds[::2], bounds[1::2], strict=True))
        else:
            spans = [span for span, turn in zip(reply_spans, turns, strict=True) if is_target(turn)]
        # A prompt length of 0 records that the last reply is cut off altogether.
        return self._truncate(ids, spans, prompt_length=start if start < self._max_length else 0)

    def _truncate(self, ids: list[int], spans: list[Span], prompt_length: int) -> EncodeResult:
        limit = self._max_length
        kept = ((max(1, start), min(stop, limit)) for start, stop in spans)
        bounds = [bound for start, stop in kept if start < stop for bound in (start, stop)]
        if not bounds:
            return drop_row(DropReason.TOO_LONG, f"with no target in the first {limit} tokens (data.max_length)")
        warnings = [truncation_warning(limit)] if spans[-1][1] > limit else []
        return EncodeResult(Encoded(ids[:limit], bounds, prompt_length), warnings)


def causal_batch(rows: Sequence[Encoded], padding: int) -> dict[str, Tensor]:
    """Return a batch: ``input_ids``, ``attention_mask`` and ``labels``, each ``(rows, tokens)``, and prompt lengths."""
    rows = rows or [Encoded([padding] * 2)]  # An idle process gets a placeholder row, with no target.
    batch = model_inputs(rows, padding)
    is_trained = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    for index, row in enumerate(rows):
        for start, stop in row.spans:
            is_trained[index, start:stop] = True
    labels = batch["input_ids"].where(is_trained, IGNORE_INDEX)
    return batch | {"labels": labels, "prompt_lengths": torch.tensor([row.prompt_length for row in rows])}


def shorten_prompt(ids: list[int], prompt_length: int, max_prompt_length: int, start_ids: list[int]) -> list[int]:
    """Remove tokens from the start of a row's prompt until it fits. The tokenizer's ``start_ids`` stay in front.

    Example:
        >>> shorten_prompt([1, 10, 11, 12, 20], prompt_length=4, max_prompt_length=3, start_ids=[1])
        [1, 11, 12, 20]
    """
    excess = max(prompt_length - max_prompt_length, 0)
    has_start = ids[: len(start_ids)] == start_ids
    kept = min(len(start_ids), max_prompt_length - 1) if has_start else 0
    return ids[:kept] + ids[kept + excess :]


def prompt_shortening_warning(max_prompt_length: int) -> RowWarning:
    """Return the warning for a row whose prompt was shortened."""
    return RowWarning(
        f"shortened the prompt of {{}} from the left, to {max_prompt_length} tokens (data.max_prompt_length)"
    )


class Seq2SeqEncoder(_PromptEncoder):
    """Encodes rows for a sequence-to-sequence model, whose target is the last trained reply.

    A conversation that is too long first loses its earliest exchanges. The input and the target are then truncated on
    the right, and keep their end tokens.
    """

    def length(self, row: Encoded) -> int:
        return len(row.ids) + len(row.second)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        end = self._tokenizer.eos_token_id
        padding = self._tokenizer.pad_token_id
        rows = rows or [Encoded([end] * 2)]  # An idle process gets a placeholder row, with no target.
        labels = pad_right([row.second for row in rows], IGNORE_INDEX)
        return model_inputs(rows, end if padding is None else padding) | {"labels": labels}

    def _encode_usable(self, examples: Sequence[Example], needs_answers: bool) -> list[EncodeResult]:
        if "text" in examples[0].fields:
            if needs_answers:
                raise InputError(
                    "there is only a text, and a sequence-to-sequence model needs a prompt and a response. "
                    "Set data.prompt_column and data.response_column, or use --config finetune with a causal model."
                )
            examples = [Example({}, [{"role": "user", "content": example.fields["text"]}]) for example in examples]
        fitting = [self._keep_latest_exchanges(example) for example in examples]
        warnings = [
            [] if new is old else [_EARLIEST_EXCHANGES_WARNING] for new, old in zip(fitting, examples, strict=True)
        ]
        return list(map(add_warnings, self._encode_whole(fitting), warnings))

    def _keep_latest_exchanges(self, example: Example) -> Example:
        """Leave out a conversation's earliest exchanges until it fits, since the target answers its last prompt."""
        turns = example.turns
        prompts = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        # An exchange starts at a prompt that follows a reply. The turns before the first prompt always stay.
        starts = [index for index in prompts[1:] if turns[index - 1]["role"] == "assistant"]
        shorter = example
        for start in starts:
            if len(self._literal([self._template.source(shorter)])[0]["input_ids"]) <= self._max_length:
                break
            shorter = replace(example, turns=[*turns[: prompts[0]], *turns[start:]])
        return shorter

    def _encode_whole(self, examples: Sequence[Example]) -> list[EncodeResult]:
        sources = [self._template.source(example) for example in examples]
        targets = [self._target(example) for example in examples]
        source_ids = (row["input_ids"] for row in self._literal(sources))
        target_ids = (row["input_ids"] for row in self._literal(targets, as_targets=True))
        rendered = map("\n".join, zip(sources, targets, strict=True))
        return list(map(self._from_ids, examples, source_ids, target_ids, rendered))

    def _target(self, example: Example) -> str:
        if not example.is_answered:
            return ""
        reply = ThinkingFormat().place_reasoning(example.turns[-1])
        return strip_end_token(turn_as_text(reply), self._end)

    def _from_ids(self, example: Example, source: list[int], target: list[int], rendered: str) -> EncodeResult:
        end = self._tokenizer.eos_token_id
        if not example.is_answered:
            target = []
        elif end not in target[-2:]:  # mBART's language code follows its end token.
            target = [*target, end]
        warnings = []
        if max(len(source), len(target)) > self._max_length:
            warnings.append(truncation_warning(self._max_length))
        if example.is_answered and len(example.trained_replies) > 1:
            warnings.append(RowWarning("only the last reply is a target in {}"))
        warnings += [*template_warnings(example, rendered), *self._tokenizer_warnings(example, source, target)]
        return EncodeResult(Encoded(self._truncate(source, end), second=self._truncate(target, end)), warnings)

    def _truncate(self, ids: list[int], end: int) -> list[int]:
        """Cut ``ids`` to the maximum length, but keep the ``end`` token that closes them."""
        if len(ids) <= self._max_length:
            return ids
        if ids[-1] == end:
            kept = 1
        elif ids[-2] == end and self._max_length > 1:  # mBART's language code follows its end token.
            kept = 2
        else:
            kept = 0
        return ids[: self._max_length - kept] + ids[len(ids) - kept :]
