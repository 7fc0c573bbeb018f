"""The datamodule for pre-training, whose rows are windows of one long stream of tokens.

*Token files* hold text that is tokenised already, in the format of ``indexed/files.py``. Other text is first tokenised
into such files in the cache.
"""

import math
import os
from typing import Any, get_args

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings, TextModel, max_tokens
from lightning_lora.core.text import counted
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.datamodules.formatting.column_detection import detect_prompt_layout
from lightning_lora.datamodules.formatting.special_tokens import resolve_special_tokens
from lightning_lora.datamodules.formatting.templates.base import end_token
from lightning_lora.datamodules.indexed.files import IndexedFiles
from lightning_lora.datamodules.indexed.folders import TokenFileLocation, find_token_splits, read_token_manifest
from lightning_lora.datamodules.indexed.windows import TokenWindows
from lightning_lora.datamodules.indexed.writing import cached_token_files, tokenize_untruncated
from lightning_lora.datamodules.io import TextUnit, check_source, read_table
from lightning_lora.datamodules.row import FileDataModule, reading_progress
from lightning_lora.datamodules.split_loader import DEFAULT_MAX_LENGTH
from lightning_lora.datamodules.text import DataSource
from lightning_lora.datamodules.tokenization.job import tokenizer_fingerprint
from lightning_lora.errors import InputError
from lightning_lora.models.tokenizer import BYTES, load_tokenizer

_DEFAULT_VALIDATION_FRACTION = 0.05
_MAX_DEFAULT_VALIDATION_WINDOWS = 1000
_TOKENS_PER_CACHED_RECORD = 2**16
"""The length of the records in which the cache stores the stream. It has no effect on the windows."""


class TokenDataModule(FileDataModule):
    """Joins texts, each followed by an end token, and serves them as windows of equal length in a random order.

    Args:
        train: Training text: text files, anything else that PromptDataModule reads, or a folder of token files. Prompts
            and responses are laid out by the plain template, and all their tokens are trained.
        validation: Validation text, in any form that train takes, or the fraction of the training windows to hold out
            at their end; 0 for none. By default the files valid_*.bin in the folder of token files, or else 5% of the
            windows, up to 1,000.
        test: Test text, in any form that train takes.
        text_column: Name of the column with the texts, if it is not recognised automatically.
        text_unit: How much of a plain text file makes one text, after which an end token is put.
        tokenizer: A tokenizer, its hub name or folder, or the word bytes for one token for each byte. By default the
            tokenizer of the token files, or else the model's, which for a new model is bytes.
        special_tokens: Names of special tokens, such as <|endoftext|> between stories, that are read as those tokens
            where the text contains them. Other names stay text, except those of tokens that you added to the tokenizer.
        max_length: Number of input tokens in a window. By default the model's context length.
        batch_size: Number of windows in a batch, on each process.
        seed: Random seed for the order of the windows. By default the seed given to seed_everything, or 0.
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
        splits: dict[str, Any] = {"train": train, "validation": validation, "test": test}
        self._token_splits = find_token_splits(splits)
        self._validation_fraction: float | None = None
        if isinstance(validation, int | float):
            if not 0 <= validation < 1:
                raise InputError(f"data.validation is {validation}; give a file, or a fraction from 0 to below 1.")
            self._validation_fraction = splits.pop("validation")
        self._sources = {split: source for split, source in splits.items() if source is not None} | self._token_splits
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(os.fspath(tokenizer), "data.tokenizer")
        self._tokenizer = tokenizer
        self._text_column = text_column
        self._text_unit = text_unit
        self._special_tokens = special_tokens
        self._max_length = max_length
        self._loaded_for: tuple[str, int] | None = None

    def check_sources(self, needed: str) -> None:
        can_hold_out = needed == "validation" and "train" in self._sources and self._validation_fraction != 0
        needed_split = "test" if needed == "predict" else needed  # There is no separate split to predict.
        if needed_split not in self._sources and not can_hold_out:
            raise InputError(f"data.{needed} is not set; give a file, a folder, a glob or a hub name.")
        for split, source in self._sources.items():
            if isinstance(source, TokenFileLocation):
                IndexedFiles(*source)  # Opening the files checks them.
            else:
                check_source(source, f"data.{split}")

    def load_for(self, module: LightningModule | TextModel | None) -> None:
        if getattr(module, "kind", "causal") != "causal":
            raise InputError(f"{type(module).__name__} is no causal language model, which TokenDataModule is for.")
        tokenizer = self._choose_tokenizer(module)
        length = self._choose_length(module)
        end_token(tokenizer)  # Called only to raise an error if the tokenizer has no end token to put between texts.
        named_tokens = self._special_tokens
        if named_tokens is None and isinstance(module, TextModel):
            named_tokens = module.data_settings.special_tokens
        special_tokens = resolve_special_tokens(tokenizer, module, named_tokens)

        key = (tokenizer_fingerprint(tokenizer), length)
        if key != self._loaded_for:
            self.splits = {
                split: self._load_windows(split, tokenizer, length, special_tokens) for split in self._sources
            }
            self._hold_out()
            self._loaded_for = key
        if isinstance(module, TextModel):
            settings = DataSettings(max_length=length, layout="text", special_tokens=special_tokens)
            # If no text was given, the module keeps the settings that it was trained with.
            module.set_data_settings(tokenizer, settings if self._sources else module.data_settings)

    def _choose_tokenizer(self, module: LightningModule | TextModel | None) -> PreTrainedTokenizerBase:
        """Return the given tokenizer, else that of the token files if the model can take it, else the model's."""
        takes_any_tokenizer = getattr(module, "takes_any_tokenizer", module is None)
        if self._tokenizer is None and self._token_splits and takes_any_tokenizer:
            location = next(iter(self._token_splits.values()))
            name = read_token_manifest(location.folder).get("tokenizer")
            if name is None:
                raise InputError(f"{location} does not say which tokenizer made it. Set data.tokenizer.")
            return load_tokenizer(name, f"The tokenizer of {location.folder}")
        return self._tokenizer or getattr(module, "tokenizer", None) or load_tokenizer(BYTES, "data.tokenizer")

    def _choose_length(self, module: LightningModule | TextModel | None) -> int:
        config = getattr(module, "config", None)
        context = max_tokens(config) if config else None
        if context is not None and (self._max_length or 0) > context:
            raise InputError(f"data.max_length is {self._max_length}, and the model's context is {context}. Lower it.")
        return self._max_length or context or DEFAULT_MAX_LENGTH

    def _load_windows(
        self, split: str, tokenizer: PreTrainedTokenizerBase, length: int, special_tokens: list[str] | None
    ) -> TokenWindows:
        """Open a split's token files as windows. Text is first tokenised into such files in the cache."""
        source = self._sources[split]
        if isinstance(source, TokenFileLocation):
            windows = TokenWindows(source, tokenizer, length, name=str(source))
        else:
            progress = reading_progress(self.trainer)
            table = read_table(source, f"data.{split}", self._text_unit, progress)
            layout = detect_prompt_layout(table, {"text": self._text_column} if self._text_column else {}, optional=())
            # No text is truncated here: `max_length` only sets the length of the cached records.
            settings = DataSettings(max_length=_TOKENS_PER_CACHED_RECORD, special_tokens=special_tokens)
            rows = tokenize_untruncated(table, layout, tokenizer, settings, progress)
            rows.report()
            windows = TokenWindows(cached_token_files(rows, progress), tokenizer, length, name=table.name)
        if not windows:
            raise InputError(f"{windows.name} has fewer than two tokens. Give more text.")
        rank_zero_info(f"{windows.name}: {windows.tokens:,} tokens, in {counted(len(windows), 'window')} of {length:,}")
        return windows

    def _hold_out(self) -> None:
        """Move the last training windows to the validation split, unless that was given or turned off."""
        if "validation" in self.splits or "train" not in self.splits or self._validation_fraction == 0:
            return
        windows = self.splits["train"]
        if self._validation_fraction is None:
            count = min(math.ceil(_DEFAULT_VALIDATION_FRACTION * len(windows)), _MAX_DEFAULT_VALIDATION_WINDOWS)
        else:
            count = math.ceil(self._validation_fraction * len(windows))
        if count >= len(windows):
            raise InputError(
                f"data.train has {counted(len(windows), 'window')}, too few to hold out any. Give more text, or set "
                "data.validation to 0."
            )
        self.splits["train"] = windows.subset(windows.ids[:-count])
        self.splits["validation"] = windows.subset(windows.ids[-count:])
        rank_zero_info(f"Held out the last {counted(count, 'window')} for validation.")
