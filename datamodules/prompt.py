"""Prompts with responses, or plain texts, for a causal language model."""

import math
import os
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lightning_lora.datamodules.layouts import Columns, recognize
from lightning_lora.datamodules.readers import locate, read
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.tokenized import TokenizedRows
from lightning_lora.errors import InputError, require_positive
from lightning_lora.progress import silent
from lightning_lora.run import progress_of
from lightning_lora.tokenizer import load_tokenizer


class PromptDataModule(RowDataModule):
    """Rows with a prompt and a response, of which the response is trained, or with a text, all of which is.

    Args:
        train: A JSONL file or a save_to_disk folder.
        validation: The same, for validation and as the default queries of influence scoring.
        test: The same, for testing.
        prompt_column: The prompt's column, where it is not recognised.
        response_column: The response's column, where it is not recognised.
        text_column: The column of plain texts, where it is not recognised.
        group_column: A column with each row's class or source, for the attribution metrics.
        max_length: Tokens per row. Longer rows are cut on the right. The model's own limit holds if it is lower.
        batch_size: Rows per batch, on each process.
        max_rows: Use only this many training rows, from the top of the file.
        tokenizer: A tokenizer, or its name or folder. By default the model's.
        seed: Orders the rows. By default the one given to seed_everything, or 0.
    """

    def __init__(
        self,
        train: str | None = None,
        validation: str | None = None,
        test: str | None = None,
        prompt_column: str | None = None,
        response_column: str | None = None,
        text_column: str | None = None,
        group_column: str | None = None,
        max_length: int = 1024,
        batch_size: int = 8,
        max_rows: int | None = None,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed)
        require_positive("data.max_length", max_length)
        require_positive("data.max_rows", max_rows)
        given = {"train": train, "validation": validation, "test": test}
        self.sources = {split: os.fspath(source) for split, source in given.items() if source is not None}
        self.max_length, self.max_rows = max_length, max_rows
        self._columns = Columns(prompt_column, response_column, text_column, group_column)
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(os.fspath(tokenizer), "data.tokenizer")
        self._own_tokenizer = self._tokenizer = tokenizer
        self._length, self._vocabulary = max_length, math.inf
        self._read: dict[tuple[str, str], TokenizedRows] = {}

    def setup(self, stage: str | None = None) -> None:
        self.load_for(self.trainer.lightning_module if self.trainer else None)

    def check_sources(self, needed: str) -> None:
        """Refuse at once, with no model at hand, if a file is missing or the ``needed`` split was not given."""
        if needed not in self.sources:
            raise InputError(f"data.{needed} is not set; give a JSONL file or a save_to_disk folder.")
        for split, source in self.sources.items():
            locate(source, f"data.{split}")

    def load_for(self, module: LightningModule | None) -> None:
        """Read and tokenise every split, with the tokenizer and within the limits of ``module``. Idempotent."""
        before = self._tokenizer, self._length, self._vocabulary
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            text_config = config.get_text_config()
            self._length = min(self.max_length, getattr(text_config, "max_position_embeddings", 0) or self.max_length)
            self._vocabulary = text_config.vocab_size
        if self._own_tokenizer is None:
            self._tokenizer = getattr(module, "tokenizer", None)
        elif hasattr(type(module), "tokenizer"):
            setattr(module, "tokenizer", self._own_tokenizer)  # noqa: B010 (the adapter is saved with it)
        if before != (self._tokenizer, self._length, self._vocabulary):
            self._read.clear()
        for split, source in self.sources.items():
            self.splits[split] = self._rows(source, f"data.{split}")

    def read_queries(self, source: str) -> TokenizedRows:
        return self._rows(source, "influence.queries")

    def provenance(self) -> dict[str, Any]:
        templates = [rows.template for rows in self._read.values()]
        return super().provenance() | ({"template": templates[0], "max_length": self._length} if templates else {})

    def _rows(self, name: str, option: str) -> TokenizedRows:
        if (name, option) in self._read:
            return self._read[name, option]
        if self._tokenizer is None:
            raise InputError("data.tokenizer is not set, and the model has no tokenizer; name one.")
        is_train = option == "data.train"
        source = read(name, option)
        layout = recognize(source, self._columns, group_required=is_train)
        progress = progress_of(self.trainer) if self.trainer else silent
        max_rows = self.max_rows if is_train else None
        rows = TokenizedRows(source, layout, self._tokenizer, self._length, max_rows, progress)
        if rows.largest_token >= self._vocabulary:
            raise InputError(
                f"The tokenizer of {self._tokenizer.name_or_path} gives the token id {rows.largest_token}, and the "
                f"model has {self._vocabulary} embeddings. Use the model's own tokenizer."
            )
        rank_zero_info(rows.summary())
        if self.trainer is None or self.trainer.is_global_zero:
            rows.warn()
        self._read[name, option] = rows
        return rows
