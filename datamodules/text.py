"""The base class of the datamodules that make one row of tokens from each row of the user's files."""

import json
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from lightning.pytorch import LightningModule
from pandas import DataFrame

from lightning_lora.core.data_settings import TextModel
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.client_files import find_client_files
from lightning_lora.datamodules.io import Table, check_source, read_table
from lightning_lora.datamodules.io.objects import is_in_memory
from lightning_lora.datamodules.io.sources import find_parts, source_items
from lightning_lora.datamodules.row import FileDataModule
from lightning_lora.datamodules.split_loader import EncodingConfig, RowFormat, SplitLoader, TextOptions
from lightning_lora.datamodules.tokenization.queries import QueryTable, detect_query_layout
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset

    DataSource: TypeAlias = (
        str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Sequence[Mapping[str, Any]] | Dataset | DataFrame
    )
else:
    DataSource = list[str] | str  # The argument parser sees only what a command line can give.


class TextDataModule(FileDataModule):
    """Serves the user's rows as tokens, laid out as in the model's earlier training unless an option says otherwise.

    Args:
        options: What to read.
        row_format: How to find the columns and encode the rows.
        batch_size: Number of rows in a batch, on each process.
        tokens_per_batch: Maximum number of tokens in a batch, which replaces ``batch_size``.
        seed: Random seed for the order of the rows.
    """

    def __init__(
        self,
        options: TextOptions,
        row_format: RowFormat,
        *,
        batch_size: int,
        tokens_per_batch: int | None,
        seed: int | None,
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed)
        require_positive("data.tokens_per_batch", tokens_per_batch)
        self.tokens_per_batch = tokens_per_batch
        self._options = options
        self._row_format = row_format
        self._encoding: EncodingConfig | None = None
        self._tables: dict[str, Table] = {}
        self._splits_before_holdout: dict[str, TokenizedRows] = {}
        self._queries: dict[Hashable, QueryTable] = {}

    @property
    def validation_fraction(self) -> float | None:
        """The fraction of the training rows that is held out for validation, if any is."""
        return self._options.validation_fraction

    def check_sources(self, needed: str) -> None:
        given = self._given_splits()
        # `predict` falls back on the test rows.
        if needed not in given and not (needed == "predict" and "test" in given):
            raise InputError(f"data.{needed} is not set; give a file, a folder, a glob or a hub name.")
        self._require_rows_to_hold_out()
        for split, source in self._options.sources.items():
            check_source(source, f"data.{split}")

    def load_for(self, module: LightningModule | TextModel | None) -> None:
        self._require_rows_to_hold_out()
        if client_files := self.client_files():
            # Each process reads only its own clients' files, so these splits differ between the processes.
            self.per_process_splits = set(client_files)
            if self._options.validation_fraction is not None:
                self.per_process_splits.add("validation")
        loader = self._split_loader()
        encoding = loader.encoding_for(module)
        last = self._encoding
        if last is None or encoding.fingerprint != last.fingerprint or encoding.embedding_count != last.embedding_count:
            self._load_splits(loader, encoding)
        self._encoding = encoding
        if isinstance(module, TextModel):
            module.set_data_settings(encoding.tokenizer, encoding.settings)

    def for_another_model(self) -> "TextDataModule":
        """Return a new datamodule with the training rows alone, which it will tokenise for the model that it gets."""
        loader = self._split_loader()
        sources = {"train": loader.options.sources["train"]}
        return TextDataModule(
            replace(loader.options, sources=sources, validation_fraction=None, tokenizer=None),
            loader.row_format,
            batch_size=self.batch_size,
            tokens_per_batch=self.tokens_per_batch,
            seed=self.seed,
        )

    def client_files(self) -> dict[str, list[Path]]:
        """Return the files of each split that has one file for every federated client.

        The result is empty unless a callback asks for one client for each file.
        """
        return find_client_files(self._options.sources, self._options.max_rows, self.trainer)

    def frames(self) -> dict[str, DataFrame]:
        """Return the DataFrame that each split's row ids point into, for the splits that come from one."""
        sources = dict(self._options.sources)
        if self._options.validation_fraction is not None:
            sources["validation"] = sources.get("train")
        return {split: source for split, source in sources.items() if isinstance(source, DataFrame)}

    def read_queries(
        self, source: DataSource, option: str = "influence.queries", is_unwanted: bool = False
    ) -> QueryTable:
        """Read queries, the rows on which the training rows' influence is measured, as the splits were read.

        A query needs no answer. It may have a ``correction``, which is the right answer where its own is wrong.

        Args:
            source: Anything that ``data.train`` may be.
            option: The option that holds ``source``, which messages name.
            is_unwanted: Whether the rows' answers are examples of what the model should not say.
        """
        if is_in_memory(source):  # An object may be changed in place, so it is recognised by its content.
            source_key = [part.digest for _, parts in find_parts(source, option) for part in parts]
        else:
            source_key = list(map(str, source_items(source)))
        key = (*source_key, is_unwanted)
        if key not in self._queries:
            loader = self._split_loader()
            table = loader.read(source, option)
            layout = detect_query_layout(table, loader.row_format.detect_query_layout)
            self._queries[key] = loader.tokenize_queries(table, layout, self._current_encoding(), is_unwanted)
        return self._queries[key]

    def typed_query(self, texts: Mapping[str, str]) -> QueryTable:
        """Return one query that the user typed: a ``prompt``, and perhaps a ``response`` and a ``correction``."""
        key = json.dumps(texts)
        if key not in self._queries:
            table = read_table([texts], "influence.queries")
            layout = self._row_format.typed_query_layout
            self._queries[key] = self._split_loader().tokenize_queries(table, layout, self._current_encoding())
        return self._queries[key]

    def training_source(self) -> dict[str, Any]:
        """Return the manifest entry that names the training files and holds their fingerprint.

        The ``filter`` command uses it to find those files and to check that they are unchanged.
        """
        items = source_items(self.client_files().get("train", self._options.sources["train"]))
        are_paths = all(isinstance(item, str | os.PathLike) for item in items)
        source = {
            "train": list(map(os.fspath, items)) if are_paths else None,
            "text_unit": self._options.text_unit,
            "fingerprint": self._split_loader().table("train").fingerprint,
        }
        return {"source": source}

    def provenance(self) -> dict[str, Any]:
        return super().provenance() | (self._encoding.settings.known() if self._encoding else {})

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._options.validation_fraction is not None:
            state["holdout_seed"] = self._options.holdout_seed
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._options = replace(self._options, holdout_seed=state_dict.get("holdout_seed", self._options.holdout_seed))
        # If the rows are loaded already, hold out the validation rows again, now with the checkpoint's seed.
        if self._options.validation_fraction is not None and self._splits_before_holdout:
            self.splits.update(self._split_loader().hold_out(self._splits_before_holdout))

    def _split_loader(self) -> SplitLoader:
        """Return a loader for the current Trainer."""
        return SplitLoader(self._options, self._row_format, self.trainer, self._tables, self.per_process_splits)

    def _load_splits(self, loader: SplitLoader, encoding: EncodingConfig) -> None:
        """Replace the splits by ones that are tokenised with ``encoding``."""
        self._splits_before_holdout = {split: loader.tokenize(split, encoding) for split in loader.options.sources}
        self._queries = {}
        self.splits = dict(loader.hold_out_and_report(self._splits_before_holdout))

    def _current_encoding(self) -> EncodingConfig:
        return self._encoding or self._split_loader().encoding_for(None)

    def _given_splits(self) -> set[str]:
        splits = set(self._options.sources)
        if self._options.validation_fraction is not None:
            splits.add("validation")
        return splits

    def _require_rows_to_hold_out(self) -> None:
        fraction = self._options.validation_fraction
        if fraction is not None and "train" not in self._options.sources:
            raise InputError(f"data.validation is {fraction}, a fraction of data.train, which is not set. Set it.")
