"""Rows for distillation, from the user's text or from indexed token files, and the plain text that goes with them."""

import copy
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings, ModelKind, TextModel
from lightning_lora.core.files import require_new_folder
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.formatting.layouts import prompt_layout
from lightning_lora.datamodules.formatting.templates import prompter
from lightning_lora.datamodules.indexed.files import SHARD_TOKENS, IndexedFiles
from lightning_lora.datamodules.indexed.folders import (
    STEMS,
    Location,
    find_token_files,
    find_token_splits,
    read_manifest,
)
from lightning_lora.datamodules.indexed.making import cached_pieces, whole_texts, write_folder
from lightning_lora.datamodules.indexed.rows import IndexedRows
from lightning_lora.datamodules.io import Table, TextUnit, check_source, read_table
from lightning_lora.datamodules.prompt import PromptDataModule
from lightning_lora.datamodules.text import DataSource, EncodingConfig
from lightning_lora.datamodules.tokenization.encoders import CausalEncoder, Encoder
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError, InputWarning


class DistillationDataModule(PromptDataModule):
    """Prompts with responses, where a long prompt is shortened to leave room for an answer.

    The options that are not listed are those of ``PromptDataModule``.

    Args:
        train: What PromptDataModule reads, or a folder of token files.
        validation: The same, or a fraction of training rows that are text. By default the token folder's valid files.
        test: The same, for testing. By default the token folder's test files.
        plain: Plain text, or a folder of its token files, on which the student also learns without a teacher.
        plain_column: Its column of texts, where that is not recognised.
        max_prompt_length: Longer prompts are shortened from the left. By default half of max_length.
    """

    _kinds = ("causal",)
    _preset = "--config distill"
    _joins_texts = False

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
        given: dict[str, Any] = {"train": train, "validation": validation, "test": test, "predict": predict}
        self._indexed = find_token_splits(given)
        if "train" in self._indexed and isinstance(validation, int | float):
            raise InputError(f"data.validation is {validation}, and data.train has token files. Give it to tokenize.")
        super().__init__(
            **{split: source for split, source in given.items() if split not in self._indexed},
            prompt_column=prompt_column,
            response_column=response_column,
            text_column=text_column,
            messages_column=messages_column,
            group_column=group_column,
            text_unit=text_unit,
            template=template,
            template_arguments=template_arguments,
            special_tokens=special_tokens,
            train_on_prompts=False,
            max_length=max_length,
            batch_size=batch_size,
            tokens_per_batch=tokens_per_batch,
            max_rows=max_rows,
            tokenizer=tokenizer,
            seed=seed,
        )
        require_positive("data.max_prompt_length", max_prompt_length)
        self.plain, self.plain_column, self.max_prompt_length = plain, plain_column, max_prompt_length
        self._opened_for: str | None = None
        self._made_with = DataSettings()

    def check_sources(self, needed: str) -> None:
        for location in self._indexed.values():
            IndexedFiles(*location)
        if self.plain is not None and find_token_files(self.plain, "train") is None:
            check_source(self.plain, "data.plain")
        super().check_sources(needed)

    def load_for(self, module: LightningModule | TextModel | None) -> None:
        super().load_for(module)
        recipe = self._made_recipe
        if self._opened_for != recipe.fingerprint:
            for split, location in self._indexed.items():
                self.splits[split] = self._open(location, self.max_rows if split == "train" else None)
            if self.plain is not None:
                self._plain_rows = self._open(
                    find_token_files(self.plain, "train") or self._plain_pieces(self.plain), None
                )
                if not self._plain_rows.is_plain:
                    raise InputError(f"data.plain is {self.plain!r}, whose records have prompts. Give plain text.")
            self._opened_for = recipe.fingerprint
        if isinstance(train := self.splits.get("train"), IndexedRows) and isinstance(module, TextModel):
            layout = "text" if train.is_plain else "prompt_response"
            module.set_data_settings(recipe.tokenizer, replace(recipe.settings, layout=layout))

    def plain_batch(self, rows: Sequence[int], epoch: int) -> dict[str, Tensor]:
        """A piece of plain text for each of these training rows. The pieces are cycled, in a new order each time."""
        train, pieces = self.splits["train"].ids, self._plain_rows.ids
        turns = (divmod(epoch * len(train) + int(place), len(pieces)) for place in np.searchsorted(train, rows))
        return self._plain_rows.batch([pieces[_order(self.seed, cycle, len(pieces))[at]] for cycle, at in turns])

    def write_tokens(
        self, folder: str | os.PathLike[str], module: TextModel | None = None, shard_tokens: int = SHARD_TOKENS
    ) -> None:
        """Write the train, validation and test rows as token files. Plain texts are joined, and cut into pieces.

        Args:
            folder: A new or empty folder.
            module: Gives the tokenizer and the limits, if ``tokenizer`` is not set.
            shard_tokens: A shard ends once it has so many.
        """
        require_new_folder(folder)
        require_positive("shard_tokens", shard_tokens)
        if self._indexed:
            raise InputError(f"data.{next(iter(self._indexed))} has token files already. Give text.")
        if self.plain is not None:
            raise InputError("data.plain is set, and needs a folder of its own. Tokenize it as data.train.")
        self.check_sources("train")
        whole = copy.copy(self)
        whole._joins_texts, whole._recipe = True, None
        whole.load_for(module if self._own_tokenizer is None else None)
        splits = {split: rows for split in STEMS if isinstance(rows := whole.splits.get(split), TokenizedRows)}
        write_folder(Path(folder).expanduser().resolve(), splits, self._progress, shard_tokens)

    def for_another_model(self) -> Self:
        if "train" in self._indexed:
            raise InputError("data.train has token files, which suit one tokenizer alone. Give the rows as text.")
        other = super().for_another_model()
        other._indexed, other.plain = {}, None
        return other

    def training_source(self) -> dict[str, Any]:
        return {} if "train" in self._indexed else super().training_source()

    @property
    def _given_splits(self) -> set[str]:
        return super()._given_splits | self._indexed.keys()

    def _recipe_for(self, module: LightningModule | TextModel | None) -> EncodingConfig:
        # The files' own settings go before the model's, since their prompts are already laid out.
        for location in list(self._indexed.values())[:1]:
            made = DataSettings.of(read_manifest(location.folder))
            if None not in (self.template, made.template) and self.template != made.template:
                raise InputError(f"data.template is {self.template!r}, and {location} has {made.template!r}. Unset it.")
            self.template = self.template or made.template
            self.max_length, self._made_with = self.max_length or made.max_length, made
        return super()._recipe_for(module)

    def _settings(
        self,
        kind: ModelKind,
        config: PreTrainedConfig | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        saved: DataSettings,
    ) -> tuple[DataSettings, Encoder]:
        is_foreign = "train" in self._indexed and not self._made_with.known()
        usual = saved.template or ("alpaca" if is_foreign else None)
        of_files = saved.with_prompts_of(self._made_with)
        settings, template = self._template_settings(kind, tokenizer, replace(of_files, template=usual))
        alike = (own.max_prompt_length for own in (self._made_with, saved) if own.max_length == max_length)
        earlier = next(alike, None)
        most = self._chosen("max_prompt_length", self.max_prompt_length, earlier, max_length // 2)
        if not 0 < most < max_length:
            raise InputError(f"data.max_prompt_length is {most}, and rows have {max_length} tokens. Give fewer.")
        settings = replace(settings, train_on_prompts=False, max_length=max_length, max_prompt_length=most)
        return settings, CausalEncoder(template, max_length, False, most)

    def _rows(self, table: Table, split: str, recipe: EncodingConfig) -> TokenizedRows:
        if self._joins_texts and (layout := self._layout(table, split)).name == "text":
            most = self.max_rows if split == "train" else None
            return whole_texts(table, layout, recipe.tokenizer, recipe.settings, self._progress, most)
        return super()._rows(table, split, recipe)

    def _open(self, location: Location, max_rows: int | None) -> IndexedRows:
        recipe = self._made_recipe
        limits = recipe.settings.max_length or 0, recipe.settings.max_prompt_length or 0
        rows = IndexedRows(location, recipe.tokenizer, *limits, max_rows)
        rank_zero_info(rows.summary())
        template = prompter(recipe.tokenizer, recipe.settings.template, "causal", recipe.settings)
        if not self._made_with.known() and rows.prompt_ending() not in ([], template.prompt_ids("a")[-1:]):
            rows.remarks.append(
                f"its prompts end in {recipe.tokenizer.decode(rows.prompt_ending())!r}, unlike those of the template "
                "that later prompts will be given. Set data.template to the one that made them"
            )
        for remark in rows.remarks if self._is_first else ():
            warnings.warn(f"{location}: {remark}.", InputWarning, stacklevel=1)
        return rows

    def _plain_pieces(self, source: DataSource) -> Location:
        recipe, table = self._made_recipe, read_table(source, "data.plain", self.text_unit, self._progress)
        layout = None
        with suppress(InputError):
            layout = prompt_layout(table, {"text": self.plain_column} if self.plain_column else {}, ())
        if layout is None or layout.name != "text":
            columns = listing(map(repr, table.columns), 20)
            raise InputError(
                f"{table.name} has the columns {columns}. Set data.plain_column to the one with the texts."
            )
        rows = whole_texts(table, layout, recipe.tokenizer, recipe.settings, self._progress)
        self._report(rows, is_pool=False)
        return cached_pieces(rows, self._progress)


@lru_cache(4)
def _order(seed: int, cycle: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, cycle]).permutation(count)
