"""Reading the splits of a text datamodule, and tokenising them for one model.

A *split* is ``train``, ``validation``, ``test`` or ``predict``. A table's *layout* says which of its columns has which
role, such as the prompt or the label. An *encoder* turns rows into token ids, and is no part of a transformer. A *pool*
is a training split from which a callback selects rows, some of which may have no label yet. A *query* is a row on which
the training rows' influence is measured. A ``TextModel`` is a module that remembers the data settings with which it was
trained, as this package's modules do.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar, get_args

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from pandas import DataFrame
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings, ModelKind, TextModel, max_tokens
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.text import suggestion
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.datamodules.client_files import find_client_files
from lightning_lora.datamodules.formatting.layouts import ColumnLayout
from lightning_lora.datamodules.formatting.special_tokens import resolve_special_tokens
from lightning_lora.datamodules.io import Table, TextUnit, read_table
from lightning_lora.datamodules.requirements import data_requirements
from lightning_lora.datamodules.row import reading_progress
from lightning_lora.datamodules.tokenization.encoders import Encoder
from lightning_lora.datamodules.tokenization.job import TokenizationJob, tokenizer_fingerprint
from lightning_lora.datamodules.tokenization.queries import QueryTable
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError, warn
from lightning_lora.models.tokenizer import load_tokenizer

T = TypeVar("T")

DEFAULT_MAX_LENGTH = 1024
_DATAMODULE_ADVICE: dict[str, str] = {
    "pairs": "for preference tuning, and takes PreferenceDataModule, as in --config preference",
    "causal": "a causal language model, which takes PromptDataModule, as in --config finetune",
    "seq2seq": "a sequence-to-sequence model, which takes PromptDataModule, as in --config seq2seq",
    "classifier": "a classifier, which takes ClassificationDataModule, as in --config classify",
}


@dataclass(frozen=True)
class TextOptions:
    """The options that every text datamodule has. ``PromptDataModule`` documents them.

    Attributes:
        sources: Maps a split's name to where its rows come from, such as a path or a data set. Splits that were not
            given, and a validation fraction, have no entry.
        validation_fraction: The fraction of the training rows to hold out, if ``data.validation`` is a number.
        holdout_seed: Random seed for choosing the held-out rows.
    """

    sources: Mapping[str, Any]
    validation_fraction: float | None
    holdout_seed: int
    text_unit: TextUnit
    max_length: int | None
    max_rows: int | None
    special_tokens: Sequence[str] | None
    tokenizer: PreTrainedTokenizerBase | None

    @classmethod
    def from_arguments(
        cls,
        splits: Mapping[str, Any],
        *,
        text_unit: TextUnit,
        max_length: int | None,
        max_rows: int | None,
        special_tokens: Sequence[str] | None,
        tokenizer: str | PreTrainedTokenizerBase | None,
        seed: int | None,
    ) -> Self:
        """Validate a datamodule's arguments, and load its tokenizer if that is given by name."""
        require_choice("data.text_unit", text_unit, get_args(TextUnit))
        require_positive("data.max_length", max_length)
        require_positive("data.max_rows", max_rows)
        sources = {split: source for split, source in splits.items() if source is not None}
        # A copy keeps the rows and their index together, if the user goes on to sort or change the frame in place.
        sources |= {split: frame.copy() for split, frame in sources.items() if isinstance(frame, DataFrame)}
        fraction = None
        if isinstance(sources.get("validation"), int | float):
            fraction = sources.pop("validation")
            if not 0 < fraction < 1:
                raise InputError(f"data.validation is {fraction}; give a file, or a fraction between 0 and 1.")
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(os.fspath(tokenizer), "data.tokenizer")
        return cls(
            sources=sources,
            validation_fraction=fraction,
            # The global seed is not used, since a later command without it would validate on training rows.
            holdout_seed=seed or 0,
            text_unit=text_unit,
            max_length=max_length,
            max_rows=max_rows,
            special_tokens=special_tokens,
            tokenizer=tokenizer,
        )


class ModelInfo(NamedTuple):
    """What is known about the model that rows are made for.

    Attributes:
        kind: The kind of model.
        config: Its Hugging Face configuration, if it has one.
        tokenizer: The tokenizer to use.
        max_length: The most tokens that a row may have.
        special_tokens: The names that are to be read as special tokens where a row contains them, if there are any.
        saved: The settings that the model was trained with.
    """

    kind: ModelKind
    config: PreTrainedConfig | None
    tokenizer: PreTrainedTokenizerBase
    max_length: int
    special_tokens: list[str] | None
    saved: DataSettings


@dataclass(frozen=True)
class EncodingConfig:
    """Everything that decides how rows become token ids for one model.

    Attributes:
        tokenizer: The tokenizer.
        settings: The settings to save with the model.
        encoder: The encoder that follows those settings.
        fingerprint: A digest of the above, which is part of the key of cached tokens.
        embedding_count: The model's number of token embeddings, which every token id must stay below. It is
            ``None`` if it is unknown, and for a ``TextModel``, which adds the embeddings that it lacks.
    """

    tokenizer: PreTrainedTokenizerBase
    settings: DataSettings
    encoder: Encoder
    fingerprint: str
    embedding_count: int | None


class RowFormat(ABC):
    """The part of loading that depends on what the rows are for: how columns are found, and how rows are encoded.

    Attributes:
        datamodule_name: The class that error messages name.
        model_kinds: The kinds of model that can take the rows. The first is assumed for an unknown model.
        presets: The ``--config`` options that go with the datamodule, for error messages.
        typed_query_layout: The layout of a query that is typed on the command line.
        has_pairs: Whether each row has a chosen and a rejected reply.
    """

    datamodule_name: str
    model_kinds: Sequence[ModelKind]
    presets: str
    typed_query_layout: ColumnLayout
    has_pairs = False

    @property
    @abstractmethod
    def named_columns(self) -> Mapping[str, str]:
        """The column that the user named for each role, such as ``prompt``."""

    @abstractmethod
    def detect_layout(self, table: Table, optional: Sequence[str]) -> ColumnLayout:
        """Return the role of each of a table's columns. The table may lack the columns of the ``optional`` roles."""

    def detect_query_layout(self, table: Table, optional: Sequence[str]) -> ColumnLayout:
        """Return the layout of a table of queries. By default they have the columns of the training rows."""
        return self.detect_layout(table, optional)

    @abstractmethod
    def adapt_layout(self, layout: ColumnLayout, trained_on: str | None, split: str) -> ColumnLayout:
        """Return the layout to use for a split, given the name of the layout that the model is trained on."""

    @abstractmethod
    def build_encoder(self, model: ModelInfo, loader: "SplitLoader") -> tuple[DataSettings, Encoder]:
        """Combine the options with the model's saved settings, and return the result with an encoder for it."""


def resolve_option(option: str, given: T | None, saved: T | None, default: T) -> T:
    """Return the user's value, else the one that the model was trained with, else the default.

    A warning is issued if the user's value differs from the model's.
    """
    if given is None:
        return default if saved is None else saved
    if saved not in (None, given):
        warn(f"data.{option} is {given!r}, and the model was trained with {saved!r}. Unset it to use that.")
    return given


@dataclass(frozen=True)
class SplitLoader:
    """Reads and tokenises the splits of a text datamodule under one Trainer.

    Attributes:
        options: What to read.
        row_format: How to find the columns and encode the rows.
        trainer: The Trainer, whose callbacks may have ``DataRequirements``. It is ``None`` outside of one.
        tables: The table of each split that has been read. The loader adds to it.
        per_process_splits: The splits of which each process has different rows.
    """

    options: TextOptions
    row_format: RowFormat
    trainer: Trainer | None
    tables: dict[str, Table]
    per_process_splits: Collection[str]

    @property
    def keeps_unlabeled_rows(self) -> bool:
        """Whether training rows without a label are kept, because a callback uses the training split as a pool."""
        return data_requirements(self.trainer).keep_unlabeled_rows

    @property
    def has_private_rows(self) -> bool:
        """Whether the training rows are private, so that no setting may be inferred from their text."""
        return data_requirements(self.trainer).is_private

    @property
    def reads_own_files_only(self) -> bool:
        """Whether other processes have training files that this one does not read."""
        return bool(self.per_process_splits) and self.trainer is not None and self.trainer.world_size > 1

    def read(self, source: Any, option: str) -> Table:
        """Read any source with the datamodule's text unit. ``option`` is the name that messages give it."""
        return read_table(source, option, self.options.text_unit, reading_progress(self.trainer))

    def table(self, split: str) -> Table:
        """Return a split's table, which is read on first use.

        If each file of the split belongs to one federated client, only the files of this process's clients are read.
        """
        if split not in self.tables:
            source = self.options.sources[split]
            client_files = find_client_files(self.options.sources, self.options.max_rows, self.trainer)
            if self.trainer is not None and split in client_files:
                source = client_files[split][self.trainer.global_rank :: self.trainer.world_size]
            self.tables[split] = self.read(source, f"data.{split}")
        return self.tables[split]

    def layout(self, split: str) -> ColumnLayout:
        """Return the role of each column of a split."""
        table = self.table(split)
        if split == "predict":
            return self.row_format.detect_layout(table, optional=("group", "response", "label")).without_masks()
        if split != "train":
            return self.row_format.detect_layout(table, optional=("group",))
        return (
            self._pool_layout(table) if self.keeps_unlabeled_rows else self.row_format.detect_layout(table, optional=())
        )

    def encoding_for(self, module: LightningModule | TextModel | None) -> EncodingConfig:
        """Decide how rows are encoded for a module, from the options and from the settings that it was trained with."""
        model = self._describe_model(module)
        settings, encoder = self.row_format.build_encoder(model, self)
        layout = self.layout("train").name if "train" in self.options.sources else model.saved.layout
        settings = replace(settings, layout=layout)
        is_encoder_decoder = bool(model.config and model.config.is_encoder_decoder)
        digest = fingerprint(
            model.kind, json.dumps([settings.known(), is_encoder_decoder]), tokenizer_fingerprint(model.tokenizer)
        )
        embedding_count = None
        if model.config and not isinstance(module, TextModel):
            embedding_count = getattr(model.config.get_text_config(), "vocab_size", None)
        return EncodingConfig(model.tokenizer, settings, encoder, digest, embedding_count)

    def tokenize(self, split: str, encoding: EncodingConfig) -> TokenizedRows:
        """Return a split's rows as token ids, from the cache if they are there."""
        layout = self.row_format.adapt_layout(self.layout(split), encoding.settings.layout, split)
        job = TokenizationJob(
            table=_with_exact_labels(self.table(split), layout, encoding),
            layout=layout,
            encoder=encoding.encoder,
            encoder_fingerprint=encoding.fingerprint,
            needs_answers=split != "predict",
            max_rows=self.options.max_rows if split == "train" else None,
        )
        rows = TokenizedRows(job, encoding.tokenizer, encoding.settings, reading_progress(self.trainer))
        awaits_labels = split == "train" and self.keeps_unlabeled_rows and rows.unanswered
        if not awaits_labels:
            rows.require_rows()
        if encoding.embedding_count is not None and rows.largest_token >= encoding.embedding_count:
            raise InputError(
                f"The tokenizer of {encoding.tokenizer.name_or_path} gives the token id {rows.largest_token}, and the "
                f"model has {encoding.embedding_count} embeddings. Use the model's own tokenizer."
            )
        return rows

    def tokenize_queries(
        self, table: Table, layout: ColumnLayout, encoding: EncodingConfig, is_unwanted: bool = False
    ) -> QueryTable:
        """Tokenise a table of queries as the splits were, and print its summary.

        ``is_unwanted`` says whether the queries' answers are examples of what the model should not say.
        """
        layout = self.row_format.adapt_layout(layout, encoding.settings.layout, "query")
        queries = QueryTable(_with_exact_labels(table, layout, encoding), layout, encoding.encoder, is_unwanted)
        rank_zero_info(queries.summary())
        return queries

    def hold_out(self, splits: Mapping[str, TokenizedRows]) -> dict[str, TokenizedRows]:
        """Return the splits with the validation fraction, if there is one, moved out of the training rows."""
        fraction = self.options.validation_fraction
        if fraction is None:
            return dict(splits)
        by_file = bool(self.per_process_splits)  # Each file is then a federated client's, and holds out its own rows.
        train, validation = splits["train"].split_randomly(fraction, self.options.holdout_seed, by_file)
        return {**splits, "train": train, "validation": validation}

    def hold_out_and_report(self, splits: Mapping[str, TokenizedRows]) -> dict[str, TokenizedRows]:
        """Return the result of :meth:`hold_out`, and tell the user what was read, dropped and held out."""
        result = self.hold_out(splits)
        for split, rows in splits.items():
            rows.report(
                is_pool=split == "train" and self.keeps_unlabeled_rows, on_every_rank=bool(self.per_process_splits)
            )
        if self.options.validation_fraction is not None:
            rank_zero_info(f"Held out {len(result['validation']):,} of the training rows for validation.")
        return result

    def _describe_model(self, module: LightningModule | TextModel | None) -> ModelInfo:
        config = getattr(module, "config", None)
        if not isinstance(config, PreTrainedConfig):
            config = None
        kind = self._model_kind(module, config)
        saved = module.data_settings if isinstance(module, TextModel) else DataSettings()
        tokenizer = self.options.tokenizer
        if tokenizer is None:
            tokenizer = getattr(module, "tokenizer", None)
        if tokenizer is None:
            raise InputError("data.tokenizer is not set, and the model has no tokenizer; name one.")

        model_limit = max_tokens(config) if config else None
        requested = self.options.max_length
        if requested and model_limit:
            requested = min(requested, model_limit)
        max_length = resolve_option("max_length", requested, saved.max_length, DEFAULT_MAX_LENGTH)
        max_length = min(max_length, model_limit or max_length)

        named_tokens = saved.special_tokens if self.options.special_tokens is None else self.options.special_tokens
        special_tokens = resolve_special_tokens(tokenizer, module, named_tokens)
        return ModelInfo(kind, config, tokenizer, max_length, special_tokens, saved)

    def _model_kind(self, module: LightningModule | TextModel | None, config: PreTrainedConfig | None) -> ModelKind:
        kinds = self.row_format.model_kinds
        if not isinstance(module, TextModel):
            return "seq2seq" if "seq2seq" in kinds and config and config.is_encoder_decoder else kinds[0]
        if module.kind not in kinds or module.takes_pairs != self.row_format.has_pairs:
            advice = _DATAMODULE_ADVICE["pairs" if module.takes_pairs else module.kind]
            raise InputError(
                f"{type(module).__name__} is {advice}. The data is a "
                f"{self.row_format.datamodule_name}, which goes with {self.row_format.presets}."
            )
        return module.kind

    def _pool_layout(self, table: Table) -> ColumnLayout:
        """Return the layout of a pool, which may have no answers. A misspelt or unclear answer column is refused."""
        if self.row_format.has_pairs:  # Annotators are not asked for pairs.
            return self.row_format.detect_layout(table, optional=())
        layout = self.row_format.detect_layout(table, optional=("response", "label"))
        for role in {"response", "label"} - layout.columns.keys():
            name = self.row_format.named_columns.get(role)
            if name and (hint := suggestion(name, layout.unused)):
                raise InputError(f"data.{role}_column is {name!r}, which {table.name} does not have.{hint}")
            # If insisting on answers finds a column for them, that column may hold them or something else.
            guess = None
            with suppress(InputError):
                guess = self.row_format.detect_layout(table, optional=()).columns.get(role)
            if guess:
                raise InputError(
                    f"It is not clear whether the column {guess!r} of {table.name} has the {role}s. If so, set "
                    f"data.{role}_column to it; if they are yet to be given, set data.{role}_column to {role}."
                )
        return layout


def _with_exact_labels(table: Table, layout: ColumnLayout, encoding: EncodingConfig) -> Table:
    """Return the table to tokenise, with unrounded labels if they are numbers to predict.

    An Excel workbook may display 3.4 as 3. Its cells are normally read as they are displayed, but regression needs the
    number that is stored.
    """
    is_regression = encoding.settings.regression and "label" in layout.columns
    return table.with_exact_numbers(layout.columns["label"]) if is_regression else table
