"""The datamodule for distillation, whose rows come from text or from token files.

*Token files* hold rows that are tokenised already, in the format of ``indexed/files.py``. The optional *plain text* is
a second data set, on which the student learns without a teacher. It is cut into *pieces* of ``max_length`` tokens.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings, TextModel
from lightning_lora.core.files import require_new_folder
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.formatting.column_detection import detect_prompt_layout
from lightning_lora.datamodules.formatting.templates import make_prompter
from lightning_lora.datamodules.indexed.files import SHARD_TOKENS, IndexedFiles
from lightning_lora.datamodules.indexed.folders import (
    FILE_STEMS,
    TokenFileLocation,
    find_token_files,
    find_token_splits,
    read_token_manifest,
)
from lightning_lora.datamodules.indexed.rows import IndexedRows
from lightning_lora.datamodules.indexed.writing import cached_token_files, tokenize_untruncated, write_token_folder
from lightning_lora.datamodules.io import TextUnit, check_source
from lightning_lora.datamodules.prompt import PromptColumnsFormat
from lightning_lora.datamodules.row import reading_progress
from lightning_lora.datamodules.split_loader import EncodingConfig, ModelInfo, SplitLoader, TextOptions, resolve_option
from lightning_lora.datamodules.text import DataSource, TextDataModule
from lightning_lora.datamodules.tokenization.encoders import CausalEncoder, Encoder
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError, warn


class DistillationDataModule(TextDataModule):
    """Serves prompts with responses for distillation. A long prompt is shortened to leave room for an answer.

    The arguments give, in this order: the splits and the plain text, their columns, how a row is laid out, and how
    rows are batched.

    Args:
        train: Training rows, in any form that PromptDataModule reads, or a folder of token files.
        validation: Validation rows, in any form that train takes, or the fraction of the training rows to hold out if
            those are text. By default the files valid_*.bin in the folder of token files.
        test: Test rows, in any form that train takes. By default the files test_*.bin in the folder of token files.
        predict: Rows to predict, in any form that train takes. They need no response. By default the test rows.
        plain: Plain text, or a folder of its token files, on which the student also learns without a teacher.
        plain_column: Name of the column with the texts of plain, if it is not recognised automatically.
        prompt_column: Name of the column with the prompts, if it is not recognised automatically.
        response_column: Name of the column with the responses, if it is not recognised automatically.
        text_column: Name of the column with the texts, if it is not recognised automatically.
        messages_column: Name of the column with the conversations, if it is not recognised automatically.
        group_column: Name of a column with each row's class or source, which the attribution metrics use.
        text_unit: How much of a plain text file makes one row: a line, a paragraph or the whole file.
        template: How a prompt and its response are laid out: chat, alpaca, plain, or a string with {prompt} and
            {response}. auto uses the adapter's template; else chat, for a causal model whose tokenizer has a chat
            template; else plain.
        template_arguments: Variables to pass to the chat template, such as {enable_thinking: false}. By default the
            adapter's; else enable_thinking is turned on if the rows have reasoning and the template would drop it.
        special_tokens: Names of special tokens, such as [SEP], that are read as those tokens where a row contains them.
            Other names stay text, except those of tokens that you added to the tokenizer. By default the adapter's.
        max_length: Maximum number of tokens in a row. Longer rows are truncated. By default the adapter's, else 1024.
            The model's own limit applies if it is lower.
        max_prompt_length: Maximum number of tokens in a prompt. Longer prompts are shortened from the left. By default
            half of max_length.
        batch_size: Number of rows in a batch, on each process.
        tokens_per_batch: Maximum number of tokens in a batch, padding included, on each process. It replaces
            batch_size.
        max_rows: Maximum number of training rows to use, taken from the start.
        tokenizer: A tokenizer, or its hub name or folder. By default the model's tokenizer.
        seed: Random seed for the order of the rows; by default the seed given to seed_everything, or 0. It also
            chooses the rows of a validation fraction; for that, the default is always 0.
    """

    _row_format: "DistillationFormat"

    def __init__(
        self,
        train: DataSource | None = None,
        validation: float | DataSource | None = None,
        test: DataSource | None = None,
        *,
        predict: DataSource | None = None,
        plain: DataSource | None = None,
        plain_column: str | None = None,
        prompt_column: str | None = None,
        response_column: str | None = None,
        text_column: str | None = None,
        messages_column: str | None = None,
        group_column: str | None = None,
        text_unit: TextUnit = "line",
        template: str = "auto",
        template_arguments: dict[str, Any] | None = None,
        special_tokens: list[str] | None = None,
        max_length: int | None = None,
        max_prompt_length: int | None = None,
        batch_size: int = 8,
        tokens_per_batch: int | None = None,
        max_rows: int | None = None,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        seed: int | None = None,
    ) -> None:
        splits = {"train": train, "validation": validation, "test": test, "predict": predict}
        token_splits = find_token_splits(splits)
        if "train" in token_splits and isinstance(validation, int | float):
            raise InputError(f"data.validation is {validation}, and data.train has token files. Give it to tokenize.")
        require_positive("data.max_prompt_length", max_prompt_length)
        row_format = DistillationFormat(
            prompt_column=prompt_column,
            response_column=response_column,
            text_column=text_column,
            messages_column=messages_column,
            group_column=group_column,
            template=None if template == "auto" else template,
            template_arguments=template_arguments,
            max_prompt_length=max_prompt_length,
            trains_on_token_files="train" in token_splits,
        )
        options = TextOptions.from_arguments(
            {split: source for split, source in splits.items() if split not in token_splits},
            text_unit=text_unit,
            max_length=max_length,
            max_rows=max_rows,
            special_tokens=special_tokens,
            tokenizer=tokenizer,
            seed=seed,
        )
        super().__init__(options, row_format, batch_size=batch_size, tokens_per_batch=tokens_per_batch, seed=seed)
        self.plain = plain
        self._plain_column = plain_column
        self._token_splits = token_splits

    def check_sources(self, needed: str) -> None:
        for location in self._token_splits.values():
            IndexedFiles(*location)  # Opening the files checks them.
        if self.plain is not None and find_token_files(self.plain, "train") is None:
            check_source(self.plain, "data.plain")
        super().check_sources(needed)

    def load_for(self, module: LightningModule | TextModel | None) -> None:
        super().load_for(module)
        train = self.splits.get("train")
        if isinstance(train, IndexedRows) and isinstance(module, TextModel):
            encoding = self._current_encoding()
            layout = "text" if train.is_plain else "prompt_response"
            module.set_data_settings(encoding.tokenizer, replace(encoding.settings, layout=layout))

    def plain_batch(self, rows: Sequence[int], epoch: int) -> dict[str, Tensor]:
        """Return a batch with one piece of the plain text for each of these training rows.

        The pieces are used in cycles, with a new random order in each. Which piece a row gets depends only on the
        seed, the epoch and the row.
        """
        train_ids = self.splits["train"].ids
        piece_ids = self._plain_rows.ids
        chosen = []
        for position in np.searchsorted(train_ids, rows).tolist():
            cycle, index = divmod(epoch * len(train_ids) + position, len(piece_ids))
            chosen.append(piece_ids[_cycle_order(self.seed, cycle, len(piece_ids))[index]])
        return self._plain_rows.batch(chosen)

    def write_tokens(
        self, folder: str | os.PathLike[str], module: TextModel | None = None, shard_tokens: int = SHARD_TOKENS
    ) -> None:
        """Write the train, validation and test rows as token files. Plain texts are joined, and cut into pieces.

        Args:
            folder: A new or empty folder to write to.
            module: The model whose tokenizer and length limit are used, if the datamodule has no ``tokenizer``.
            shard_tokens: Number of tokens after which a new pair of files is started.
        """
        require_new_folder(folder)
        require_positive("shard_tokens", shard_tokens)
        if self._token_splits:
            raise InputError(f"data.{next(iter(self._token_splits))} has token files already. Give text.")
        if self.plain is not None:
            raise InputError("data.plain is set, and needs a folder of its own. Tokenize it as data.train.")
        self.check_sources("train")

        loader = self._split_loader()
        if loader.options.tokenizer is not None:
            module = None
        encoding = loader.encoding_for(module)
        tokenized = {split: _tokenize_for_files(loader, split, encoding) for split in loader.options.sources}
        splits = loader.hold_out_and_report(tokenized)
        if isinstance(module, TextModel):  # The model refuses settings that it cannot take.
            module.set_data_settings(encoding.tokenizer, encoding.settings)
        to_write = {split: splits[split] for split in FILE_STEMS if split in splits}
        write_token_folder(Path(folder).expanduser().resolve(), to_write, reading_progress(self.trainer), shard_tokens)

    def for_another_model(self) -> TextDataModule:
        if "train" in self._token_splits:
            raise InputError("data.train has token files, which suit one tokenizer alone. Give the rows as text.")
        return super().for_another_model()

    def training_source(self) -> dict[str, Any]:
        return {} if "train" in self._token_splits else super().training_source()

    def _given_splits(self) -> set[str]:
        return super()._given_splits() | self._token_splits.keys()

    def _split_loader(self) -> SplitLoader:
        """Return a loader that prefers the settings of any token files to those that the model was trained with.

        The prompts in token files are laid out already, so all other rows have to be laid out in the same way.
        """
        loader = super()._split_loader()
        if not self._token_splits:
            return loader
        file_settings = self._token_file_settings()
        template = self._row_format.template
        if None not in (template, file_settings.template) and template != file_settings.template:
            location = next(iter(self._token_splits.values()))
            raise InputError(f"data.template is {template!r}, and {location} has {file_settings.template!r}. Unset it.")
        options = replace(self._options, max_length=self._options.max_length or file_settings.max_length)
        row_format = replace(self._row_format, template=template or file_settings.template, file_settings=file_settings)
        return replace(loader, options=options, row_format=row_format)

    def _load_splits(self, loader: SplitLoader, encoding: EncodingConfig) -> None:
        super()._load_splits(loader, encoding)
        for split, location in self._token_splits.items():
            max_rows = self._options.max_rows if split == "train" else None
            self.splits[split] = self._open_token_files(location, encoding, max_rows)
        if self.plain is not None:
            location = find_token_files(self.plain, "train") or self._tokenize_plain_text(loader, encoding)
            self._plain_rows = self._open_token_files(location, encoding, max_rows=None)
            if not self._plain_rows.is_plain:
                raise InputError(f"data.plain is {self.plain!r}, whose records have prompts. Give plain text.")

    def _token_file_settings(self) -> DataSettings:
        """Return the settings that the first split of token files was made with. Other programs' files have none."""
        location = next(iter(self._token_splits.values()), None)
        return DataSettings() if location is None else DataSettings.of(read_token_manifest(location.folder))

    def _open_token_files(
        self, location: TokenFileLocation, encoding: EncodingConfig, max_rows: int | None
    ) -> IndexedRows:
        tokenizer = encoding.tokenizer
        settings = encoding.settings
        rows = IndexedRows(location, tokenizer, settings.max_length or 0, settings.max_prompt_length or 0, max_rows)
        rank_zero_info(rows.summary())
        for warning in rows.warnings:
            warn(f"{location}: {warning}.")
        # Files without a manifest do not name their template, so compare how their prompts end with how ours do.
        if not self._token_file_settings().known():
            # A template ends every prompt with the same token, so any text will do.
            expected_ending = make_prompter(tokenizer, settings.template, "causal", settings).prompt_ids("a")[-1:]
            if rows.prompt_ending() not in ([], expected_ending):
                warn(
                    f"{location}: its prompts end in {tokenizer.decode(rows.prompt_ending())!r}, unlike those of the "
                    "template that later prompts will be given. Set data.template to the one that made them."
                )
        return rows

    def _tokenize_plain_text(self, loader: SplitLoader, encoding: EncodingConfig) -> TokenFileLocation:
        """Join the texts of ``plain``, and return their token files in the cache."""
        table = loader.read(self.plain, "data.plain")
        layout = None
        with suppress(InputError):  # Its message would name the wrong options.
            layout = detect_prompt_layout(
                table, {"text": self._plain_column} if self._plain_column else {}, optional=()
            )
        if layout is None or layout.name != "text":
            columns = listing(map(repr, table.columns), 20)
            raise InputError(
                f"{table.name} has the columns {columns}. Set data.plain_column to the one with the texts."
            )
        progress = reading_progress(self.trainer)
        rows = tokenize_untruncated(table, layout, encoding.tokenizer, encoding.settings, progress)
        rows.report()
        return cached_token_files(rows, progress)


@dataclass(frozen=True, kw_only=True)
class DistillationFormat(PromptColumnsFormat):
    """The row format of ``DistillationDataModule``.

    Attributes:
        max_prompt_length: The value of ``data.max_prompt_length``.
        trains_on_token_files: Whether the training rows come from token files.
        file_settings: The settings that the token files were made with, as far as their manifest records them.
    """

    datamodule_name = "DistillationDataModule"
    model_kinds = ("causal",)
    presets = "--config distill"

    max_prompt_length: int | None
    trains_on_token_files: bool
    file_settings: DataSettings = field(default_factory=DataSettings)

    def build_encoder(self, model: ModelInfo, loader: SplitLoader) -> tuple[DataSettings, Encoder]:
        # `model.saved` holds the settings that the model was trained with.
        saved_template = model.saved.template
        if not saved_template and self.trains_on_token_files and not self.file_settings.known():
            saved_template = "alpaca"  # Files without a manifest most likely come from DistiLLM, which uses Alpaca's.
        saved = replace(model.saved.with_prompts_of(self.file_settings), template=saved_template)
        model_for_template = model._replace(saved=saved)
        if self.file_settings.special_tokens is not None:
            model_for_template = model_for_template._replace(special_tokens=self.file_settings.special_tokens)
        settings, template = self._build_template(model_for_template, loader)

        max_prompt_length = self._choose_max_prompt_length(model)
        settings = replace(
            settings, train_on_prompts=False, max_length=model.max_length, max_prompt_length=max_prompt_length
        )
        encoder = CausalEncoder(template, model.max_length, train_on_prompts=False, max_prompt_length=max_prompt_length)
        return settings, encoder

    def _choose_max_prompt_length(self, model: ModelInfo) -> int:
        """Return the most tokens that a prompt may have.

        This is ``data.max_prompt_length`` if it is set. Otherwise it is the limit of the token files, or else of the
        model's training, provided that they had the same ``max_length``. The default is half of ``max_length``.
        """
        with_same_length = (each for each in (self.file_settings, model.saved) if each.max_length == model.max_length)
        earlier = next(with_same_length, DataSettings()).max_prompt_length
        length = resolve_option("max_prompt_length", self.max_prompt_length, earlier, model.max_length // 2)
        if not 0 < length < model.max_length:
            raise InputError(
                f"data.max_prompt_length is {length}, and rows have {model.max_length} tokens. Give fewer."
            )
        return length


def _tokenize_for_files(loader: SplitLoader, split: str, encoding: EncodingConfig) -> TokenizedRows:
    """Tokenise a split for token files. Plain texts are not truncated, since they are going to be joined."""
    layout = loader.layout(split)
    if layout.name != "text":
        return loader.tokenize(split, encoding)
    max_rows = loader.options.max_rows if split == "train" else None
    progress = reading_progress(loader.trainer)
    return tokenize_untruncated(loader.table(split), layout, encoding.tokenizer, encoding.settings, progress, max_rows)


@lru_cache(4)
def _cycle_order(seed: int, cycle: int, count: int) -> NDArray[np.int64]:
    """Return the order in which ``count`` pieces of plain text are used in one pass over them."""
    return np.random.default_rng([seed, cycle]).permutation(count)
