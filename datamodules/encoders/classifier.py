"""Rows for models that give a text, or a pair of texts, a class or a number."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.datamodules.encoders.base import Encoded, Outcome, cut_remark, model_inputs, padded
from lightning_lora.datamodules.example import Example
from lightning_lora.datamodules.labels import class_name, number_in
from lightning_lora.errors import InputError, listing, suggestion
from lightning_lora.rows import IGNORED
from lightning_lora.tokenizer import padding_id


class ClassifierEncoder:
    """``classes`` is ``None`` for regression. Of a pair that is too long, the longer text is cut first.

    With ``is_literal``, the name of a special token stays text: an encoder-decoder counts a row's end tokens.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int, classes: Sequence[str] | None, is_literal: bool
    ) -> None:
        self._options = {"split_special_tokens": True} if is_literal else {}
        self._tokenizer, self._max_length = tokenizer, max_length
        self._indices = None if classes is None else {class_name(name): index for index, name in enumerate(classes)}
        if (padding := padding_id(tokenizer)) is None:
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} has no padding token; name another in data.tokenizer."
            )
        self._padding = padding
        single, pair = (tokenizer.num_special_tokens_to_add(pair=is_pair) for is_pair in (False, True))
        if max_length < pair + 2:
            raise InputError(
                f"data.max_length is {max_length}, which leaves no room for text; give {pair + 2} or more."
            )
        # Most decoders' tokenizers put nothing between the texts of a pair.
        self._separator = "" if pair > single else "\n\n"
        self._has_types = "token_type_ids" in tokenizer("a")

    def encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        tokenized = self._tokenized(examples)
        return [self._outcome(example, *row, needs_answers) for example, row in zip(examples, tokenized, strict=True)]

    def length(self, row: Encoded) -> int:
        return len(row.ids)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        if not rows:
            ((ids, types),) = self._tokenized([Example({"text": "a"})])
            rows = [Encoded(ids, second=types)]
        batch = model_inputs(rows, self._padding)
        if self._has_types:
            batch["token_type_ids"] = padded([row.second for row in rows], self._tokenizer.pad_token_type_id)
        labels = torch.tensor([row.label for row in rows], dtype=torch.float32)
        return batch | {"labels": labels if self._indices is None else labels.nan_to_num(IGNORED).long()}

    def _outcome(self, example: Example, ids: list[int], types: list[int], needs_answers: bool) -> Outcome:
        needed = (field for field in example.fields if field != "label" or needs_answers)
        if empty := next((field for field in needed if not example.fields[field].strip()), None if ids else "text"):
            return Outcome(None, [f"dropped {{}} with no {empty}"])
        remarks = []
        if len(ids) > self._max_length:
            ((ids, types),) = self._tokenized([example], truncation=True, max_length=self._max_length)
            remarks.append(cut_remark(self._max_length))
        label = self._value(example.fields["label"]) if needs_answers else math.nan
        return Outcome(Encoded(ids, second=types, label=label), remarks)

    def _tokenized(self, examples: Sequence[Example], **cutting: Any) -> list[tuple[list[int], list[int]]]:
        rows = [example.fields for example in examples]
        seconds = [self._separator + row["text_pair"] for row in rows] if "text_pair" in rows[0] else None
        encoding = self._tokenizer([row["text"] for row in rows], seconds, verbose=False, **self._options, **cutting)
        types = encoding["token_type_ids"] if self._has_types else [[]] * len(rows)
        return list(zip(encoding["input_ids"], types, strict=True))

    def _value(self, label: str) -> float:
        if self._indices is None:
            if (number := number_in(label)) is None:
                raise InputError(
                    f"the label is {label!r}, and regression needs a number. Mend or remove the row, or set "
                    "data.regression to false."
                )
            return number
        if (index := self._indices.get(class_name(label))) is None:
            raise InputError(
                f"the label is {label!r}, which is not among the classes that training has: "
                f"{listing(map(repr, self._indices))}. Mend or remove the row.{suggestion(label, self._indices)}"
            )
        return index
