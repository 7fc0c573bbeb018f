"""Windows of a stream of tokens, for pre-training."""

import math
import os
from typing import Any, get_args

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings, TextModel, max_tokens
from lightning_lora.core.text import counted
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.datamodules.formatting.layouts import prompt_layout
from lightning_lora.datamodules.formatting.special_tokens import resolve_special_tokens
from lightning_lora.datamodules.formatting.templates.base import end_token
from lightning_lora.datamodules.indexed.files import IndexedFiles
from lightning_lora.datamodules.indexed.folders import Location, find_token_splits, read_manifest
from lightning_lora.datamodules.indexed.making import cached_pieces, whole_texts
from lightning_lora.datamodules.indexed.windows import Windows
from lightning_lora.datamodules.io import TextUnit, check_source, read_table
from lightning_lora.datamodules.row import FileDataModule
from lightning_lora.datamodules.text import DataSource
from lightning_lora.datamodules.tokenization.job import tokenizer_fingerprint
from lightning_lora.errors import InputError
from lightning_lora.models.tokenizer import BYTES, load_tokenizer

_HELD_OUT, _MOST_HELD_OUT, _MAX_LENGTH, _PIECE = 0.05, 1000, 1024, 2**16


class TokenDataModule(FileDataModule):
    """Joins texts, each with an end token after it, and cuts them into windows. Each epoch has a new order.

    Args:
        train: Text files, anything else that PromptDataModule reads, or a folder of token files. Prompts and responses
            are laid out by the plain template, and all their tokens are trained.
        validation: The same, or the share of the training windows to hold out at their end; 0 for none. By default
            the token folder's valid files, or else 5% up to 1,000 windows.
        test: The same, for testing.
        text_column: The column of texts, where it is not recognised.
        text_unit: What makes one text of a text file.
        tokenizer: A tokenizer, its name or folder, or bytes. By default the token files', or else the model's, which
            for a new one is bytes.
        special_tokens: The special tokens whose names are read as those tokens in the text, such as <|endoftext|>
            between stories. Other names stay text, except those of tokens that you added to the tokenizer.
        max_length: Inputs per window. By default the model's context.
        batch_size: Windows per batch, on each process.
        seed: Orders the windows. By default the one given to seed_everything, or 0.
    """

    def __init__(
        self,
        train: DataSource | None = None,
        validation: float | DataSource | None = None,
        test: DataSource | None = None,
        *,
        text_column: str | None = None,
        text_unit: TextUnit = "file",
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        special_tokens: list[str] | None = None,
        max_length: int | None = None,
        batch_size: int = 8,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed)
        require_choice("data.text_unit", text_unit, get_args(TextUnit))
        require_positive("data.max_length", max_length)
        given: dict[str, Any] = {"train": train, "validation": validation, "test": test}
        self._indexed, self._fraction = find_token_splits(given), None
        if isinstance(validation, int | float):
            if not 0 <= validation < 1:
                raise InputError(f"data.validation is {validation}; give a file, or a fraction from 0 to below 1.")
            self._fraction = given.pop("validation")
        self._sources = {split: source for split, source in given.items() if source is not None} | self._indexed
        self.text_column, self.text_unit, self.max_length = text_column, text_unit, max_length
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(os.fspath(tokenizer), "data.tokenizer")
        self._own_tokenizer, self.special_tokens = tokenizer, special_tokens
        self._meant_tokens: list[str] | None = None
        self._made_for: tuple[str, int] | None = None

    def check_sources(self, needed: str) -> None:
        may_hold_out = needed == "validation" and "train" in self._sources and self._fraction != 0
        if needed.replace("predict", "test") not in self._sources and not may_hold_out:
            raise InputError(f"data.{needed} is not set; give a file, a folder, a glob or a hub name.")
        for split, source in self._sources.items():
            IndexedFiles(*source) if isinstance(source, Location) else check_source(source, f"data.{split}")

    def load_for(self, module: LightningModule | TextModel | None) -> None:
        if getattr(module, "kind", "causal") != "causal":
            raise InputError(f"{type(module).__name__} is no causal language model, which TokenDataModule is for.")
        tokenizer, config = self._tokenizer_for(module), getattr(module, "config", None)
        limit = max_tokens(config) if config else None
        if limit is not None and (self.max_length or 0) > limit:
            raise InputError(f"data.max_length is {self.max_length}, and the model's context is {limit}. Lower it.")
        end_token(tokenizer)
        length = self.max_length or limit or _MAX_LENGTH
        earlier = module.data_settings.special_tokens if isinstance(module, TextModel) else None
        self._meant_tokens = resolve_special_tokens(
            tokenizer, module, earlier if self.special_tokens is None else self.special_tokens
        )
        if (wanted := (tokenizer_fingerprint(tokenizer), length)) != self._made_for:
            self.splits = {split: self._windows(split, tokenizer, length) for split in self._sources}
            self._hold_out()
            self._made_for = wanted
        if isinstance(module, TextModel):
            settings = DataSettings(max_length=length, layout="text", special_tokens=self._meant_tokens)
            module.set_data_settings(tokenizer, settings if self._sources else module.data_settings)

    def _tokenizer_for(self, module: LightningModule | TextModel | None) -> PreTrainedTokenizerBase:
        if self._own_tokenizer is None and self._indexed and getattr(module, "takes_any_tokenizer", module is None):
            location = next(iter(self._indexed.values()))
            if (name := read_manifest(location.folder).get("tokenizer")) is None:
                raise InputError(f"{location} does not say which tokenizer made it. Set data.tokenizer.")
            return load_tokenizer(name, f"The tokenizer of {location.folder}")
        found = self._own_tokenizer or getattr(module, "tokenizer", None)
        return found or load_tokenizer(BYTES, "data.tokenizer")

    def _windows(self, split: str, tokenizer: PreTrainedTokenizerBase, length: int) -> Windows:
        location = source = self._sources[split]
        name = str(source)
        if not isinstance(source, Location):
            table = read_table(source, f"data.{split}", self.text_unit, self._progress)
            layout = prompt_layout(table, {"text": self.text_column} if self.text_column else {}, ())
            settings = DataSettings(max_length=_PIECE, special_tokens=self._meant_tokens)
            rows = whole_texts(table, layout, tokenizer, settings, self._progress)
            rank_zero_info(rows.summary())
            rows.warn(rows.notes if self._is_first else ())
            location, name = cached_pieces(rows, self._progress), table.name
        if not (windows := Windows(location, tokenizer, length, name)):
            raise InputError(f"{name} has fewer than two tokens. Give more text.")
        rank_zero_info(f"{name}: {windows.tokens:,} tokens, in {counted(len(windows), 'window')} of {length:,}")
        return windows

    def _hold_out(self) -> None:
        if "validation" in self.splits or "train" not in self.splits or self._fraction == 0:
            return
        rows = self.splits["train"]
        count = math.ceil((self._fraction or _HELD_OUT) * len(rows))
        count = count if self._fraction else min(count, _MOST_HELD_OUT)
        if count >= len(rows):
            raise InputError(
                f"data.train has {counted(len(rows), 'window')}, too few to hold out any. Give more text, or set "
                "data.validation to 0."
            )
        self.splits |= {"train": rows.subset(rows.ids[:-count]), "validation": rows.subset(rows.ids[-count:])}
        rank_zero_info(f"Held out the last {counted(count, 'window')} for validation.")
