"""The datamodule for preference tuning, whose rows are *pairs*: prompts with a chosen and a rejected reply."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.pairs import find_length_bias
from lightning_lora.datamodules.formatting.column_detection import detect_pair_layout, detect_prompt_layout, has_pairs
from lightning_lora.datamodules.formatting.layouts import ColumnLayout
from lightning_lora.datamodules.formatting.templates import check_template
from lightning_lora.datamodules.io import Table, column_key
from lightning_lora.datamodules.prompt import PromptColumnsFormat
from lightning_lora.datamodules.split_loader import EncodingConfig, ModelInfo, SplitLoader, TextOptions
from lightning_lora.datamodules.text import DataSource, TextDataModule
from lightning_lora.datamodules.tokenization.encoders import Encoder
from lightning_lora.datamodules.tokenization.encoders.pairs import PairEncoder
from lightning_lora.errors import InputError, warn

_NEARLY_ALWAYS = 0.85
_SAMPLED_ROWS = 2000


class PreferenceDataModule(TextDataModule):
    """Serves pairs of a chosen and a rejected reply to one prompt. Pairs whose replies are the same are dropped.

    Args:
        train: Training pairs: a file, a list of files, a glob, a save_to_disk folder or a hub name. From Python, also a
            Dataset, a DataFrame or a list of dicts.
        validation: Validation pairs, in any form that train takes, or the fraction of the training pairs to hold out.
            They are also the default queries of influence scoring.
        test: Test pairs, in any form that train takes.
        predict: Prompts to answer, in any form that train takes. They need no replies. By default the test pairs'.
        prompt_column: Name of the column with the prompts, if it is not recognised automatically. Whole conversations
            need none.
        chosen_column: Name of the column with the preferred replies, if it is not recognised automatically.
        rejected_column: Name of the column with the other replies, if it is not recognised automatically.
        group_column: Name of a column with each pair's class or source, which the attribution metrics use.
        template: How a prompt and a reply are laid out: chat, alpaca, plain, or a string with {prompt} and {response}.
            auto uses the adapter's template; else chat, if the tokenizer has a chat template; else plain.
        template_arguments: Variables to pass to the chat template, such as {enable_thinking: false}. By default the
            adapter's; else enable_thinking is turned on if the replies have reasoning and the template would drop it.
        special_tokens: Names of special tokens, such as [SEP], that are read as those tokens where a row contains them.
            Other names stay text, except those of tokens that you added to the tokenizer. By default the adapter's.
        max_length: Maximum number of tokens in a prompt and one reply. In a longer pair the prompt loses its start,
            down to half this length, and then the replies lose their ends. By default the adapter's, else 1024.
        batch_size: Number of pairs in a batch, on each process.
        tokens_per_batch: Maximum number of tokens in a batch, padding included, on each process. A pair counts its
            prompt once. It replaces batch_size.
        max_rows: Maximum number of training pairs to use, taken from the start.
        tokenizer: A tokenizer, or its hub name or folder. By default the model's tokenizer.
        seed: Random seed for the order of the pairs; by default the seed given to seed_everything, or 0. It also
            chooses the pairs of a validation fraction; for that, the default is always 0.
    """

    def __init__(
        self,
        train: DataSource | None = None,
        validation: float | DataSource | None = None,
        test: DataSource | None = None,
        *,
        predict: DataSource | None = None,
        prompt_column: str | None = None,
        chosen_column: str | None = None,
        rejected_column: str | None = None,
        group_column: str | None = None,
        template: str = "auto",  # If None were allowed, jsonargparse would read "### {prompt}" as a comment.
        template_arguments: dict[str, Any] | None = None,
        special_tokens: list[str] | None = None,
        max_length: int | None = None,
        batch_size: int = 8,
        tokens_per_batch: int | None = None,
        max_rows: int | None = None,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        seed: int | None = None,
    ) -> None:
        row_format = PairFormat(
            prompt_column=prompt_column,
            chosen_column=chosen_column,
            rejected_column=rejected_column,
            group_column=group_column,
            template=None if template == "auto" else template,
            template_arguments=template_arguments,
        )
        options = TextOptions.from_arguments(
            {"train": train, "validation": validation, "test": test, "predict": predict},
            text_unit="line",
            max_length=max_length,
            max_rows=max_rows,
            special_tokens=special_tokens,
            tokenizer=tokenizer,
            seed=seed,
        )
        super().__init__(options, row_format, batch_size=batch_size, tokens_per_batch=tokens_per_batch, seed=seed)

    def _load_splits(self, loader: SplitLoader, encoding: EncodingConfig) -> None:
        super()._load_splits(loader, encoding)
        if (rows := self._splits_before_holdout.get("train")) is None:
            return
        sample = (rows.tokens[row] for row in rows.ids[:: 1 + len(rows) // _SAMPLED_ROWS])
        lengths = ((len(pair.ids) - pair.prompt_length, len(pair.second)) for pair in sample)
        if bias := find_length_bias(lengths, min_share=_NEARLY_ALWAYS):
            warn(f"{rows.table.name}: {bias}")


@dataclass(frozen=True, kw_only=True)
class PairFormat(PromptColumnsFormat):
    """The row format of ``PreferenceDataModule``."""

    datamodule_name = "PreferenceDataModule"
    model_kinds = ("causal",)
    presets = "--config preference"
    has_pairs = True

    chosen_column: str | None
    rejected_column: str | None
    response_column: str | None = None
    text_column: str | None = None
    messages_column: str | None = None

    def __post_init__(self) -> None:
        check_template(self.template)
        if self.chosen_column and column_key(self.chosen_column) == column_key(self.rejected_column or ""):
            raise InputError(
                f"data.chosen_column and data.rejected_column are both {self.chosen_column!r}. Change one."
            )

    @property
    def named_columns(self) -> Mapping[str, str]:
        sides = {"chosen": self.chosen_column, "rejected": self.rejected_column}
        return {**super().named_columns, **{role: name for role, name in sides.items() if name is not None}}

    def detect_layout(self, table: Table, optional: Sequence[str]) -> ColumnLayout:
        """Return the layout of pairs. Where a response is optional, a table may also have one reply, or none."""
        try:
            return detect_pair_layout(table, self.named_columns, optional)
        except InputError:
            if "response" not in optional or has_pairs(table):
                raise
        return self.detect_query_layout(table, optional)

    def detect_query_layout(self, table: Table, optional: Sequence[str]) -> ColumnLayout:
        with suppress(InputError):
            return detect_pair_layout(table, self.named_columns, optional)
        named = {role: name for role, name in super().named_columns.items() if column_key(name) in table.columns}
        return detect_prompt_layout(table, named, optional)

    def build_encoder(self, model: ModelInfo, loader: SplitLoader) -> tuple[DataSettings, Encoder]:
        settings, template = self._build_template(model, loader)
        return replace(settings, max_length=model.max_length), PairEncoder(template, model.max_length)
