"""Prompts with responses, conversations or plain texts, for a model that writes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings, ModelKind
from lightning_lora.datamodules.formatting.chat_settings import chat_settings_for
from lightning_lora.datamodules.formatting.layouts import Layout, prompt_layout
from lightning_lora.datamodules.formatting.templates import Template, check_template, choose_template, default_template
from lightning_lora.datamodules.indexed.folders import find_token_files
from lightning_lora.datamodules.io import Table, TextUnit
from lightning_lora.datamodules.text import DataSource, TextDataModule
from lightning_lora.datamodules.tokenization.encoders import CausalEncoder, Encoder, Seq2SeqEncoder
from lightning_lora.errors import InputError


class PromptDataModule(TextDataModule):
    """Rows for a causal or a sequence-to-sequence model. Responses and replies are trained, and all of a plain text.

    Args:
        train: A file, a list of files, a glob, a save_to_disk folder or a hub name. From Python, also a Dataset, a
            DataFrame or a list of dicts.
        validation: The same, or a fraction of the training rows to hold out. The default queries of influence scoring.
        test: The same, for testing.
        predict: The same, for predicting; these rows need no response. By default the test rows.
        prompt_column: The prompt's column, where it is not recognised.
        response_column: The response's column, where it is not recognised.
        text_column: The column of plain texts, where it is not recognised.
        messages_column: The column of conversations, where it is not recognised.
        group_column: A column with each row's class or source, for the attribution metrics.
        text_unit: What makes a row of a plain text file.
        template: chat, alpaca, plain, or a string with {prompt} and {response}. auto is the adapter's; else chat,
            for a causal model whose tokenizer has a chat template; else plain.
        template_arguments: What to pass to the chat template, such as {enable_thinking: false}. By default the
            adapter's; else enable_thinking is turned on if the rows have reasoning and the template would drop it.
        special_tokens: The special tokens whose names are read as those tokens in the rows' text, such as [SEP].
            Other names stay text, except those of tokens that you added to the tokenizer. By default the adapter's.
        train_on_prompts: Train every token, and not the replies alone. By default as the adapter was, else false.
        max_length: Tokens per row. Longer rows are cut on the right. By default the adapter's, else 1024. The model's
            own limit holds if it is lower.
        batch_size: Rows per batch, on each process.
        tokens_per_batch: Tokens per batch with its padding, on each process, instead of batch_size.
        max_rows: Use only this many rows of train, from the top.
        tokenizer: A tokenizer, or its name or folder. By default the model's.
        seed: Orders the rows; by default the one given to seed_everything, or 0. Also draws the validation
            fraction; by default 0.
    """

    _kinds: Sequence[ModelKind] = ("causal", "seq2seq")
    _preset = "--config finetune or --config seq2seq"
    _typed_layout = Layout("prompt_response", {"prompt": "prompt", "response": "response"}, ())

    def __init__(
        self,
        train: DataSource | None = None,
        validation: float | DataSource | None = None,
        test: DataSource | None = None,
        *,
        predict: DataSource | None = None,
        prompt_column: str | None = None,
        response_column: str | None = None,
        text_column: str | None = None,
        messages_column: str | None = None,
        group_column: str | None = None,
        text_unit: TextUnit = "line",
        template: str = "auto",  # If None were allowed, jsonargparse would read "### {prompt}" as that.
        template_arguments: dict[str, Any] | None = None,
        special_tokens: list[str] | None = None,
        train_on_prompts: bool | None = None,
        max_length: int | None = None,
        batch_size: int = 8,
        tokens_per_batch: int | None = None,
        max_rows: int | None = None,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        seed: int | None = None,
    ) -> None:
        columns = {
            "text": text_column,
            "messages": messages_column,
            "prompt": prompt_column,
            "response": response_column,
        }
        named = [role for role, name in columns.items() if name is not None]
        if len(named) > 1 and named != ["prompt", "response"]:
            raise InputError(
                f"data.{named[0]}_column is set together with data.{named[1]}_column. Name a column of texts, or one "
                "of messages, or those of prompts and responses."
            )
        for split, source in {"train": train, "validation": validation, "test": test, "predict": predict}.items():
            if find_token_files(source, split):
                raise InputError(f"data.{split} has token files. Add --data DistillationDataModule, which reads them.")
        super().__init__(
            {"train": train, "validation": validation, "test": test, "predict": predict},
            columns | {"group": group_column},
            text_unit=text_unit,
            max_length=max_length,
            special_tokens=special_tokens,
            batch_size=batch_size,
            tokens_per_batch=tokens_per_batch,
            max_rows=max_rows,
            tokenizer=tokenizer,
            seed=seed,
        )
        self.template, self.train_on_prompts = None if template == "auto" else template, train_on_prompts
        self.template_arguments = template_arguments
        check_template(self.template)

    def _recognize(self, table: Table, optional: Sequence[str]) -> Layout:
        return prompt_layout(table, self._columns, optional)

    def _reconciled(self, layout: Layout, trained_on: str | None, split: str) -> Layout:
        if split in ("predict", "query") and layout.name == "text" and trained_on not in (None, "text"):
            return Layout("prompt_response", {"prompt": layout.columns["text"]}, layout.unused)
        return layout

    def _settings(
        self,
        kind: ModelKind,
        config: PreTrainedConfig | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        saved: DataSettings,
    ) -> tuple[DataSettings, Encoder]:
        settings, template = self._template_settings(kind, tokenizer, saved)
        if kind == "causal":
            on_prompts = self._chosen("train_on_prompts", self.train_on_prompts, saved.train_on_prompts, False)
            settings = replace(settings, train_on_prompts=on_prompts, max_length=max_length)
            return settings, CausalEncoder(template, max_length, on_prompts)
        if self.train_on_prompts:
            raise InputError("data.train_on_prompts is true, and an encoder's input carries no loss. Unset it.")
        return replace(settings, max_length=max_length), Seq2SeqEncoder(template, max_length)

    def _template_settings(
        self, kind: ModelKind, tokenizer: PreTrainedTokenizerBase, saved: DataSettings
    ) -> tuple[DataSettings, Template]:
        """The template that the options and the model's ``saved`` settings come to, and the settings that make it."""
        name = self._chosen("template", self.template, saved.template, default_template(tokenizer, kind))
        settings = DataSettings(name, special_tokens=saved.special_tokens)
        if name == "chat":
            settings = replace(
                settings, template_arguments=saved.template_arguments, preserve_thinking=saved.preserve_thinking
            )
        arguments = self._chosen("template_arguments", self.template_arguments, settings.template_arguments, {})
        settings = replace(settings, template_arguments=arguments or None)
        if name == "chat" and "train" in self.sources:
            table = self._table("train")
            settings = chat_settings_for(table, self._layout(table, "train"), tokenizer, settings)
        return settings, choose_template(tokenizer, settings)
