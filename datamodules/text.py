"""What the datamodules that read and tokenise the user's text have in common."""

import copy
import json
import os
import warnings
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, get_args

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings, ModelKind, TextModel, max_tokens
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.text import suggestion
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.datamodules.client_files import assign_client_files
from lightning_lora.datamodules.formatting.layouts import Layout
from lightning_lora.datamodules.formatting.special_tokens import resolve_special_tokens
from lightning_lora.datamodules.io import Table, TextUnit, check_source, read_table
from lightning_lora.datamodules.requirements import data_requirements
from lightning_lora.datamodules.row import FileDataModule
from lightning_lora.datamodules.tokenization.encoders import Encoder
from lightning_lora.datamodules.tokenization.job import TokenizationJob, tokenizer_fingerprint
from lightning_lora.datamodules.tokenization.queries import QueryTable, query_layout
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.models.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame

    DataSource: TypeAlias = (
        str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Sequence[Mapping[str, Any]] | Dataset | DataFrame
    )
else:
    DataSource = list[str] | str  # What a command line can give.

T = TypeVar("T")

_MAX_LENGTH = 1024
_USES: dict[ModelKind, str] = {
    "causal": "a causal language model, which takes PromptDataModule, as in --config finetune",
    "seq2seq": "a sequence-to-sequence model, which takes PromptDataModule, as in --config seq2seq",
    "classifier": "a classifier, which takes ClassificationDataModule, as in --config classify",
}


@dataclass(frozen=True)
class EncodingConfig:
    """How rows are made for one model. ``embeddings`` is set if the model cannot grow any."""

    tokenizer: PreTrainedTokenizerBase
    settings: DataSettings
    encoder: Encoder
    fingerprint: str
    embeddings: int | None


class TextDataModule(FileDataModule):
    """A row for each of the user's, laid out as in the model's earlier training unless the options say otherwise.

    Attributes:
        sources: What each split is read from. A validation fraction is not among them.
    """

    _kinds: Sequence[ModelKind]
    _preset: str
    _typed_layout: Layout

    def __init__(
        self,
        sources: Mapping[str, DataSource | float | None],
        columns: Mapping[str, str | None],
        *,
        text_unit: TextUnit,
        max_length: int | None,
        special_tokens: Sequence[str] | None,
        batch_size: int,
        tokens_per_batch: int | None,
        max_rows: int | None,
        tokenizer: str | PreTrainedTokenizerBase | None,
        seed: int | None,
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed)
        require_choice("data.text_unit", text_unit, get_args(TextUnit))
        require_positive("data.max_length", max_length)
        require_positive("data.tokens_per_batch", tokens_per_batch)
        require_positive("data.max_rows", max_rows)
        self.sources: dict[str, Any] = {split: source for split, source in sources.items() if source is not None}
        self._fraction: float | None = None
        if isinstance(fraction := self.sources.get("validation"), int | float):
            if not 0 < fraction < 1:
                raise InputError(f"data.validation is {fraction}; give a file, or a fraction between 0 and 1.")
            self._fraction = self.sources.pop("validation")
        # Not seed_everything's: a later command that lacks it would validate on training rows.
        self._holdout_seed = seed or 0
        self.text_unit, self.max_length, self.max_rows = text_unit, max_length, max_rows
        self.tokens_per_batch, self.special_tokens = tokens_per_batch, special_tokens
        self._columns = {role: name for role, name in columns.items() if name is not None}
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(os.fspath(tokenizer), "data.tokenizer")
        self._own_tokenizer = tokenizer
        self._recipe: EncodingConfig | None = None
        self._tables: dict[str, Table] = {}
        self._undivided: TokenizedRows | None = None
        self._queries: dict[Hashable, QueryTable] = {}

    @abstractmethod
    def _recognize(self, table: Table, optional: Sequence[str]) -> Layout:
        """The table may lack the columns of the ``optional`` roles."""

    @abstractmethod
    def _reconciled(self, layout: Layout, trained_on: str | None, split: str) -> Layout:
        """How to take rows of this layout, for a model that was trained on that one."""

    @abstractmethod
    def _settings(
        self,
        kind: ModelKind,
        config: PreTrainedConfig | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        saved: DataSettings,
    ) -> tuple[DataSettings, Encoder]:
        """What the options and the model's ``saved`` settings come to, and the encoder that follows them."""

    def check_sources(self, needed: str) -> None:
        if not {needed, needed.replace("predict", "test")} & self._given_splits:
            raise InputError(f"data.{needed} is not set; give a file, a folder, a glob or a hub name.")
        self._require_rows_to_divide()
        for split, source in self.sources.items():
            check_source(source, f"data.{split}")

    def load_for(self, module: LightningModule | TextModel | None) -> None:
        self._require_rows_to_divide()
        if sites := self.client_files():
            self.per_process_splits = {*sites, *["validation"] * (self._fraction is not None)}
        recipe, before = self._recipe_for(module), self._recipe
        if before is None or (recipe.fingerprint, recipe.embeddings) != (before.fingerprint, before.embeddings):
            made = {split: self._rows(self._table(split), split, recipe) for split in self.sources}
            self.splits, self._undivided, self._queries = dict(made), made.get("train"), {}
            self._hold_out()
            for split, rows in made.items():
                self._report(rows, is_pool=split == "train" and self._is_pool)
            if self._fraction is not None:
                rank_zero_info(f"Held out {len(self.splits['validation']):,} of the training rows for validation.")
        self._recipe = recipe
        if isinstance(module, TextModel):
            module.set_data_settings(recipe.tokenizer, recipe.settings)

    def for_another_model(self) -> Self:
        """The same training rows and no others, to be tokenised for whatever model they are given to."""
        other = copy.copy(self)
        other.sources, other.splits, other._samplers = {"train": self.sources["train"]}, {}, OrderedDict()
        other._fraction = other._own_tokenizer = other._recipe = other._resumed = None
        return other

    def client_files(self) -> dict[str, list[Path]]:
        """If a callback takes each file for a client: the files of each split that has one for every client."""
        if (
            self.trainer is None
            or "train" not in self.sources
            or not data_requirements(self.trainer).one_client_per_file
        ):
            return {}
        if self.max_rows is not None:
            raise InputError("data.max_rows is set, and would cut the last clients' files. Unset it.")
        return assign_client_files(self.sources, self.trainer.world_size)

    def read_queries(
        self, source: DataSource, option: str = "influence.queries", is_unwanted: bool = False
    ) -> QueryTable:
        """Further rows, read as the splits were, which need no answers and may have corrections."""
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source), is_unwanted
        if key not in self._queries:
            table = read_table(source, option, self.text_unit, self._progress)
            layout = query_layout(table, self._recognize, self._is_first)
            self._queries[key] = self._query_table(table, layout, is_unwanted)
        return self._queries[key]

    def typed_query(self, texts: Mapping[str, str]) -> QueryTable:
        """A ``prompt``, and perhaps its ``response`` and a ``correction``."""
        if (key := json.dumps(texts)) not in self._queries:
            table = read_table([texts], "influence.queries")
            self._queries[key] = self._query_table(table, self._typed_layout)
        return self._queries[key]

    def training_source(self) -> dict[str, Any]:
        """How to find the training rows again, so that their files can be written back."""
        source = self.client_files().get("train", self.sources["train"])
        names = source if isinstance(source, list | tuple) else [source]
        is_named = all(isinstance(name, str | os.PathLike) for name in names)
        found = {"text_unit": self.text_unit, "fingerprint": self._table("train").fingerprint}
        return {"source": {"train": list(map(os.fspath, names)) if is_named else None, **found}}

    def provenance(self) -> dict[str, Any]:
        return super().provenance() | (self._recipe.settings.known() if self._recipe else {})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({} if self._fraction is None else {"holdout_seed": self._holdout_seed})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._holdout_seed = state_dict.get("holdout_seed", self._holdout_seed)
        self._hold_out()

    @property
    def _given_splits(self) -> set[str]:
        return {*self.sources, *["validation"] * (self._fraction is not None)}

    @property
    def _made_recipe(self) -> EncodingConfig:
        return self._recipe or self._recipe_for(None)

    @property
    def _is_pool(self) -> bool:
        """Whether a callback selects from the training rows, which may then lack their labels."""
        return data_requirements(self.trainer).keep_unlabeled_rows

    def _query_table(self, table: Table, layout: Layout, is_unwanted: bool = False) -> QueryTable:
        recipe = self._made_recipe
        layout = self._reconciled(layout, recipe.settings.layout, "query")
        table = _for_labels(table, layout, recipe)
        queries = QueryTable(table, layout, recipe.encoder, self._is_first, is_unwanted)
        rank_zero_info(queries.summary())
        return queries

    def _recipe_for(self, module: LightningModule | TextModel | None) -> EncodingConfig:
        config = getattr(module, "config", None)
        config = config if isinstance(config, PreTrainedConfig) else None
        if isinstance(module, TextModel):
            kind, saved, embeddings = module.kind, module.data_settings, None
        else:
            kind = "seq2seq" if "seq2seq" in self._kinds and config and config.is_encoder_decoder else self._kinds[0]
            saved, embeddings = DataSettings(), getattr(config and config.get_text_config(), "vocab_size", None)
        if kind not in self._kinds:
            raise InputError(
                f"{type(module).__name__} is {_USES[kind]}. The data is a {type(self).__name__}, which goes with "
                f"{self._preset}."
            )
        tokenizer = getattr(module, "tokenizer", None) if self._own_tokenizer is None else self._own_tokenizer
        if tokenizer is None:
            raise InputError("data.tokenizer is not set, and the model has no tokenizer; name one.")

        limit = max_tokens(config) if config else None
        asked = self.max_length and min(self.max_length, limit or self.max_length)
        length = self._chosen("max_length", asked, saved.max_length, _MAX_LENGTH)
        named = saved.special_tokens if self.special_tokens is None else self.special_tokens
        saved = replace(saved, special_tokens=resolve_special_tokens(tokenizer, module, named))
        settings, encoder = self._settings(kind, config, tokenizer, min(length, limit or length), saved)
        layout = self._layout(self._table("train"), "train").name if "train" in self.sources else saved.layout
        settings, has_encoder = replace(settings, layout=layout), bool(config and config.is_encoder_decoder)
        made_from = fingerprint(kind, json.dumps([settings.known(), has_encoder]), tokenizer_fingerprint(tokenizer))
        return EncodingConfig(tokenizer, settings, encoder, made_from, embeddings)

    def _chosen(self, option: str, given: T | None, saved: T | None, default: T) -> T:
        """The user's value, else the one that the model was trained with, else the default."""
        if given is None:
            return default if saved is None else saved
        if saved not in (None, given) and self._is_first:
            message = f"data.{option} is {given!r}, and the model was trained with {saved!r}. Unset it to use that."
            warnings.warn(message, InputWarning, stacklevel=1)
        return given

    def _table(self, split: str) -> Table:
        if split not in self._tables:
            source = self.sources[split]
            if self.trainer is not None and (files := self.client_files().get(split)):
                source = files[self.trainer.global_rank :: self.trainer.world_size]
            self._tables[split] = read_table(source, f"data.{split}", self.text_unit, self._progress)
        return self._tables[split]

    def _layout(self, table: Table, split: str) -> Layout:
        if split == "train" and self._is_pool:
            return self._pool_layout(table)
        optional = {"train": (), "predict": ("group", "response", "label")}.get(split, ("group",))
        layout = self._recognize(table, optional)
        return layout.without_marks() if split == "predict" else layout

    def _pool_layout(self, table: Table) -> Layout:
        """A pool may have no column of answers, so none is guessed, and a misspelt one must not pass for none."""
        layout = self._recognize(table, ("response", "label"))
        for role in {"response", "label"} - layout.columns.keys():
            if (name := self._columns.get(role)) and (hint := suggestion(name, layout.unused)):
                raise InputError(f"data.{role}_column is {name!r}, which {table.name} does not have.{hint}")
            guess = None
            with suppress(InputError):
                guess = self._recognize(table, ()).columns.get(role)
            if guess:
                raise InputError(
                    f"It is not clear whether the column {guess!r} of {table.name} has the {role}s. If so, set "
                    f"data.{role}_column to it; if they are yet to be given, set that to {role}."
                )
        return layout

    def _rows(self, table: Table, split: str, recipe: EncodingConfig) -> TokenizedRows:
        max_rows = self.max_rows if split == "train" else None
        layout = self._reconciled(self._layout(table, split), recipe.settings.layout, split)
        needs_answers = split != "predict"
        work = TokenizationJob(
            _for_labels(table, layout, recipe), layout, recipe.encoder, recipe.fingerprint, needs_answers, max_rows
        )
        rows = TokenizedRows(work, recipe.tokenizer, recipe.settings, self._progress)
        if not (split == "train" and self._is_pool and rows.unanswered):
            rows.require_rows()
        if recipe.embeddings is not None and rows.largest_token >= recipe.embeddings:
            raise InputError(
                f"The tokenizer of {recipe.tokenizer.name_or_path} gives the token id {rows.largest_token}, and the "
                f"model has {recipe.embeddings} embeddings. Use the model's own tokenizer."
            )
        return rows

    def _report(self, rows: TokenizedRows, is_pool: bool) -> None:
        lacking = rows.unanswered if is_pool else 0
        rank_zero_info(rows.summary() + f"; {lacking:,} more have no label yet" * bool(lacking))
        if self._is_first or self.per_process_splits:
            rows.warn(note for note in rows.notes if not (is_pool and note.is_about_answers))

    def _require_rows_to_divide(self) -> None:
        if self._fraction is not None and "train" not in self.sources:
            raise InputError(
                f"data.validation is {self._fraction}, a fraction of data.train, which is not set. Set it."
            )

    def _hold_out(self) -> None:
        if self._fraction is not None and self._undivided is not None:
            self.splits["train"], self.splits["validation"] = self._undivided.divided(
                self._fraction, self._holdout_seed, by_file=bool(self.per_process_splits)
            )


def _for_labels(table: Table, layout: Layout, recipe: EncodingConfig) -> Table:
    """Regression takes a workbook's exact numbers, and not the rounded text that the sheet shows."""
    is_regression = recipe.settings.regression and "label" in layout.columns
    return table.with_exact_numbers(layout.columns["label"]) if is_regression else table
