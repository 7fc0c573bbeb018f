"""The encoder for models that give a text, or a pair of texts, a class, several classes or a number."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.labels import Classes, parse_number
from lightning_lora.datamodules.formatting.row_warnings import DropReason, RowWarning
from lightning_lora.datamodules.formatting.templates.escaping import escape_special_tokens
from lightning_lora.datamodules.formatting.templates.fidelity import TokenizerCheck
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer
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
from lightning_lora.models.tokenizer import padding_id


class ClassifierEncoder:
    """Encodes rows for a classifier. If a pair is too long, its longer text is truncated first.

    Args:
        tokenizer: The model's tokenizer.
        settings: The classes, the maximum length and the special tokens.
        is_encoder_decoder: Whether the model needs the same number of end tokens in every row of a batch. The names of
            special tokens then stay text even in a row that is laid out as a chat.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: DataSettings, is_encoder_decoder: bool) -> None:
        self._tokenizer = tokenizer
        self._is_encoder_decoder = is_encoder_decoder
        self._literal = LiteralTokenizer(tokenizer, settings.special_tokens or ())
        self._check = TokenizerCheck(self._literal)
        self._classes = None if settings.labels is None else Classes(settings.labels)  # Regression has none.
        self._multi_label = bool(settings.multi_label)
        self._max_length = settings.max_length or 0
        padding = padding_id(tokenizer)
        if padding is None:
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} has no padding token; name another in data.tokenizer."
            )
        self._padding = padding
        added_to_single = tokenizer.num_special_tokens_to_add(pair=False)
        added_to_pair = tokenizer.num_special_tokens_to_add(pair=True)
        min_length = added_to_pair + 2  # Each text of a pair needs at least one token.
        if self._max_length < min_length:
            raise InputError(
                f"data.max_length is {self._max_length}, which leaves no room for text; give {min_length} or more."
            )
        # Most decoders' tokenizers put nothing between the texts of a pair.
        self._separator = "" if added_to_pair > added_to_single else "\n\n"
        self._has_types = "token_type_ids" in tokenizer("a")  # Any text shows which keys the tokenizer returns.

    def encode(self, examples: Sequence[Example], needs_answers: bool) -> list[EncodeResult]:
        examples = [self._prepare(example) for example in examples]
        tokenized = self._tokenize(examples)
        return [
            self._encode_one(example, *row, needs_answers) for example, row in zip(examples, tokenized, strict=True)
        ]

    def length(self, row: Encoded) -> int:
        return len(row.ids)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        if not rows:  # This process's rows have run out, so it gets a placeholder without a label.
            ((ids, types),) = self._tokenize([Example({"text": "a"})])
            rows = [Encoded(ids, second=types)]
        batch = model_inputs(rows, self._padding)
        if self._has_types:
            batch["token_type_ids"] = pad_right([row.second for row in rows], self._tokenizer.pad_token_type_id)
        return batch | {"labels": self._label_tensor(rows)}

    def _label_tensor(self, rows: Sequence[Encoded]) -> Tensor:
        """Return the batch's labels.

        Regression has floats of shape ``(rows,)``, and a multi-label task has zeros and ones of shape ``(rows,
        classes)``, both with NaN for a row without a label. Otherwise the labels are class indices of shape
        ``(rows,)``, with -100 for a row without a label.
        """
        labels = torch.tensor([row.label for row in rows], dtype=torch.float32)
        if self._classes is None:
            return labels
        if not self._multi_label:
            return labels.nan_to_num(IGNORE_INDEX).long()
        indicators = torch.zeros(len(rows), len(self._classes.names))
        for row_indicators, row in zip(indicators, rows, strict=True):
            row_indicators[list(row.classes)] = 1
        return indicators.masked_fill(labels.isnan()[:, None], math.nan)

    def _prepare(self, example: Example) -> Example:
        example = clip_long_example(example, self._literal, self._max_length)
        return escape_special_tokens(example, self._literal, may_be_rendered=not self._is_encoder_decoder)

    def _encode_one(self, example: Example, ids: list[int], types: list[int], needs_answers: bool) -> EncodeResult:
        if not example.is_trained:
            return MASKED_ROW
        blank_fields = [name for name, text in example.fields.items() if not text.strip()]
        if blank_texts := [name for name in blank_fields if name != "label"]:
            return drop_row(DropReason.NO_INPUT, f"with no {blank_texts[0]}")
        if needs_answers and "label" in blank_fields:
            advice = "Write [] for a row with no class." if self._multi_label else ""
            return drop_row(DropReason.NO_ANSWER, "with no label", advice)
        if not ids:
            return drop_row(DropReason.NO_INPUT, "with no text")
        warnings = self._check.find_changes(example.texts(), ids, is_target=False)
        if len(ids) > self._max_length:
            ((ids, types),) = self._tokenize([example], truncation=True, max_length=self._max_length)
            warnings.insert(0, truncation_warning(self._max_length))
        encoded = Encoded(ids, second=types)
        result = self._add_label(encoded, example.fields["label"].strip()) if needs_answers else EncodeResult(encoded)
        return add_warnings(result, [*warnings, *example.warnings])

    def _tokenize(self, examples: Sequence[Example], **truncation: Any) -> list[tuple[list[int], list[int]]]:
        """Return each example's token ids and token type ids."""
        rows = [example.fields for example in examples]
        seconds = [self._separator + row["text_pair"] for row in rows] if "text_pair" in rows[0] else None
        encodings = self._literal([row["text"] for row in rows], seconds, **truncation)
        return [
            (encoding["input_ids"], encoding["token_type_ids"] if self._has_types else []) for encoding in encodings
        ]

    def _add_label(self, encoded: Encoded, label: str) -> EncodeResult:
        if self._classes is None:
            return EncodeResult(encoded._replace(label=_regression_target(label)))
        names = self._classes.all_names(label) if self._multi_label else [self._classes.one_name(label)]
        indices = sorted(set(map(self._classes.index, names)))
        encoded = encoded._replace(label=min(indices, default=-1), classes=indices if self._multi_label else ())
        other_spellings = list(filter(self._classes.is_other_spelling, names))
        advice = "To keep such classes apart, name them all in model.labels."
        text = "read a label as the class that differs only in case, spacing or Unicode form in {}"
        return EncodeResult(encoded, [RowWarning(text, other_spellings, advice)] if other_spellings else [])


def _regression_target(label: str) -> float:
    number = parse_number(label)
    if number is None:
        raise InputError(
            f"the label is {label!r}, and regression needs a number, written as in 1234.5. Mend it, or leave it blank "
            "to drop the row. If the labels are classes, set data.regression to false."
        )
    return number
