"""Rows for models that give a text, or a pair of texts, a class, several classes or a number."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.labels import Classes, number_in
from lightning_lora.datamodules.formatting.remarks import Remark
from lightning_lora.datamodules.formatting.templates.fidelity import TokenizerCheck
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer
from lightning_lora.datamodules.formatting.templates.protecting import protected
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
from lightning_lora.models.tokenizer import padding_id


class ClassifierEncoder:
    """Encodes rows as the ``settings`` say. Of a pair that is too long, the longer text is cut first.

    With ``counts_ends``, special tokens stay text even in a row that is laid out as a chat, since an encoder-decoder
    needs as many end tokens in every row of a batch.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: DataSettings, counts_ends: bool) -> None:
        self._tokenizer, self._counts_ends = tokenizer, counts_ends
        self._literal = LiteralTokenizer(tokenizer, settings.special_tokens or ())
        self._check = TokenizerCheck(self._literal)
        self._classes = None if settings.labels is None else Classes(settings.labels)
        self._multi_label, self._max_length = bool(settings.multi_label), settings.max_length or 0
        if (padding := padding_id(tokenizer)) is None:
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} has no padding token; name another in data.tokenizer."
            )
        self._padding = padding
        single, pair = (tokenizer.num_special_tokens_to_add(pair=is_pair) for is_pair in (False, True))
        if self._max_length < pair + 2:
            raise InputError(
                f"data.max_length is {self._max_length}, which leaves no room for text; give {pair + 2} or more."
            )
        # Most decoders' tokenizers put nothing between the texts of a pair.
        self._separator = "" if pair > single else "\n\n"
        self._has_types = "token_type_ids" in tokenizer("a")

    def encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        examples = [self._prepared(example) for example in examples]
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
        return batch | {"labels": self._labels(rows)}

    def _labels(self, rows: Sequence[Encoded]) -> Tensor:
        """Numbers, or classes' indices, or a 0 or a 1 for each class. NaN or -100 stands for no label."""
        labels = torch.tensor([row.label for row in rows], dtype=torch.float32)
        if self._classes is None:
            return labels
        if not self._multi_label:
            return labels.nan_to_num(IGNORE_INDEX).long()
        indicators = torch.zeros(len(rows), len(self._classes.names))
        for line, row in zip(indicators, rows, strict=True):
            line[list(row.classes)] = 1
        return indicators.masked_fill(labels.isnan()[:, None], math.nan)

    def _prepared(self, example: Example) -> Example:
        example = clipped(example, self._literal, self._max_length)
        return protected(example, self._literal, may_be_rendered=not self._counts_ends)

    def _outcome(self, example: Example, ids: list[int], types: list[int], needs_answers: bool) -> Outcome:
        if not example.is_trained:
            return UNTRAINED
        needed = (field for field in example.fields if field != "label" or needs_answers)
        if empty := next((field for field in needed if not example.fields[field].strip()), None if ids else "text"):
            if empty == "label" and self._multi_label:
                return Outcome(None, [Remark("dropped {} with no label", advice="Write [] for a row with no class.")])
            return dropped(f"with no {empty}")
        remarks = self._check.losses(example.texts(), ids, is_target=False)
        if len(ids) > self._max_length:
            ((ids, types),) = self._tokenized([example], truncation=True, max_length=self._max_length)
            remarks.insert(0, cut_remark(self._max_length))
        encoded = Encoded(ids, second=types)
        outcome = self._labelled(encoded, example.fields["label"].strip()) if needs_answers else Outcome(encoded)
        return with_remarks(outcome, [*remarks, *example.remarks])

    def _tokenized(self, examples: Sequence[Example], **cutting: Any) -> list[tuple[list[int], list[int]]]:
        rows = [example.fields for example in examples]
        seconds = [self._separator + row["text_pair"] for row in rows] if "text_pair" in rows[0] else None
        encodings = self._literal([row["text"] for row in rows], seconds, **cutting)
        return [(found["input_ids"], found["token_type_ids"] if self._has_types else []) for found in encodings]

    def _labelled(self, encoded: Encoded, label: str) -> Outcome:
        if self._classes is None:
            return Outcome(encoded._replace(label=_number(label)))
        names = self._classes.all_names(label) if self._multi_label else [self._classes.one_name(label)]
        indices = sorted(set(map(self._classes.index, names)))
        encoded = encoded._replace(label=min(indices, default=-1), classes=indices if self._multi_label else ())
        respelt = list(filter(self._classes.is_respelt, names))
        advice = "To keep such classes apart, name them all in model.labels."
        text = "read a label as the class that differs only in case, spacing or Unicode form in {}"
        return Outcome(encoded, [Remark(text, respelt, advice)] if respelt else [])


def _number(label: str) -> float:
    number = number_in(label)
    if number is None:
        raise InputError(
            f"the label is {label!r}, and regression needs a number, written as in 1234.5. Mend it, or leave it blank "
            "to drop the row. If the labels are classes, set data.regression to false."
        )
    return number
