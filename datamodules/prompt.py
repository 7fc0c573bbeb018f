"""The datamodule for models that generate text, whose rows are prompts with responses, conversations or plain texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.datamodules.formatting.chat_settings import chat_settings_for_any_rows, infer_chat_settings
from lightning_lora.datamodules.formatting.column_detection import detect_prompt_layout
from lightning_lora.datamodules.formatting.layouts import ColumnLayout
from lightning_lora.datamodules.formatting.templates import Template, check_template, choose_template, default_template
from lightning_lora.datamodules.indexed.folders import find_token_files
from lightning_lora.datamodules.io import Table, TextUnit
from lightning_lora.datamodules.split_loader import ModelInfo, RowFormat, SplitLoader, TextOptions, resolve_option
from lightning_lora.datamodules.text import DataSource, TextDataModule
from lightning_lora.datamodules.tokenization.encoders import CausalEncoder, Encoder, Seq2SeqEncoder
from lightning_lora.errors import InputError


class PromptDataModule(TextDataModule):
    """Serves rows for a causal or a sequence-to-sequence model. Responses, replies and whole plain texts are trained.

    The arguments give, in this order: the splits, their columns, how a row is laid out, and how rows are batched.

    Args:
        train: Training rows: a file, a list of files, a glob, a save_to_disk folder or a hub name. From Python, also a
            Dataset, a DataFrame or a list of dicts.
        validation: Validation rows, in any form that train takes, or the fraction of the training rows to hold out.
            They are also the default queries of influence scoring.
        test: Test rows, in any form that train takes.
        predict: Rows to predict, in any form that train takes. They need no response. By default the test rows.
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
        preserve_thinking: Whether a conversation's earlier replies keep their reasoning, where the chat template would
            drop it. By default they do if the rows train such replies. If this is set, the rows also do not change
            template_arguments.
        special_tokens: Names of special tokens, such as [SEP], that are read as those tokens where a row contains them.
            Other names stay text, except those of tokens that you added to the tokenizer. By default the adapter's.
        train_on_prompts: Whether the loss covers every token, and not only the replies. By default as the adapter was
            trained, else false.
        max_length: Maximum number of tokens in a row. Longer rows are truncated. By default the adapter's, else 1024.
            The model's own limit applies if it is lower.
        batch_size: Number of rows in a batch, on each process.
        tokens_per_batch: Maximum number of tokens in a batch, padding included, on each process. It replaces
            batch_size.
        max_rows: Maximum number of training rows to use, taken from the start.
        tokenizer: A tokenizer, or its hub name or folder. By default the model's tokenizer.
        seed: Random seed for the order of the rows; by default the seed given to seed_everything, or 0. It also
            chooses the rows of a validation fraction; for that, the default is always 0.
    """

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
        template: str = "auto",  # If None were allowed, jsonargparse would read "### {prompt}" as a comment.
        template_arguments: dict[str, Any] | None = None,
        preserve_thinking: bool | None = None,
        special_tokens: list[str] | None = None,
        train_on_prompts: bool | None = None,
        max_length: int | None = None,
        batch_size: int = 8,
        tokens_per_batch: int | None = None,
        max_rows: int | None = None,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        seed: int | None = None,
    ) -> None:
        row_format = PromptFormat(
            prompt_column=prompt_column,
            response_column=response_column,
            text_column=text_column,
            messages_column=messages_column,
            group_column=group_column,
            template=None if template == "auto" else template,
            template_arguments=template_arguments,
            preserve_thinking=preserve_thinking,
            train_on_prompts=train_on_prompts,
        )
        splits = {"train": train, "validation": validation, "test": test, "predict": predict}
        for split, source in splits.items():
            if find_token_files(source, split):
                raise InputError(f"data.{split} has token files. Add --data DistillationDataModule, which reads them.")
        options = TextOptions.from_arguments(
            splits,
            text_unit=text_unit,
            max_length=max_length,
            max_rows=max_rows,
            special_tokens=special_tokens,
            tokenizer=tokenizer,
            seed=seed,
        )
        super().__init__(options, row_format, batch_size=batch_size, tokens_per_batch=tokens_per_batch, seed=seed)


@dataclass(frozen=True, kw_only=True)
class PromptColumnsFormat(RowFormat):
    """The options, column detection and choice of template that all formats with prompts share.

    ``PromptDataModule`` documents the options. A ``template`` of ``None`` stands for ``auto``.
    """

    typed_query_layout = ColumnLayout("prompt_response", {"prompt": "prompt", "response": "response"}, ())

    prompt_column: str | None
    response_column: str | None
    text_column: str | None
    messages_column: str | None
    group_column: str | None
    template: str | None
    template_arguments: dict[str, Any] | None
    preserve_thinking: bool | None = None

    def __post_init__(self) -> None:
        roles = [role for role in self.named_columns if role != "group"]
        if len(roles) > 1 and roles != ["prompt", "response"]:
            raise InputError(
                f"data.{roles[0]}_column is set together with data.{roles[1]}_column. Name a column of texts, or one "
                "of messages, or those of prompts and responses."
            )
        check_template(self.template)

    @property
    def named_columns(self) -> Mapping[str, str]:
        columns = {
            "text": self.text_column,
            "messages": self.messages_column,
            "prompt": self.prompt_column,
            "response": self.response_column,
            "group": self.group_column,
        }
        return {role: name for role, name in columns.items() if name is not None}

    def detect_layout(self, table: Table, optional: Sequence[str]) -> ColumnLayout:
        return detect_prompt_layout(table, self.named_columns, optional)

    def adapt_layout(self, layout: ColumnLayout, trained_on: str | None, split: str) -> ColumnLayout:
        """Treat plain texts as prompts if they are to be answered by a model that was trained on prompts."""
        if split in ("predict", "query") and layout.name == "text" and trained_on not in (None, "text"):
            return ColumnLayout("prompt_response", {"prompt": layout.columns["text"]}, layout.unused)
        return layout

    def _build_template(self, model: ModelInfo, loader: SplitLoader) -> tuple[DataSettings, Template]:
        """Return the template's settings, from the options and the model's saved ones, and the template itself."""
        saved = model.saved
        name = resolve_option("template", self.template, saved.template, default_template(model.tokenizer, model.kind))
        is_chat = name == "chat"
        saved_arguments = saved.template_arguments if is_chat else None
        arguments = resolve_option("template_arguments", self.template_arguments, saved_arguments, {})
        preserves = resolve_option("preserve_thinking", self.preserve_thinking, saved.preserve_thinking, False)
        settings = DataSettings(
            template=name,
            template_arguments=arguments or None,
            special_tokens=model.special_tokens,
            preserve_thinking=(is_chat and preserves) or None,  # A setting of `None` is left out of what is saved.
        )
        infers_settings = is_chat and "train" in loader.options.sources and self.preserve_thinking is None
        if infers_settings and loader.has_private_rows:
            settings = chat_settings_for_any_rows(model.tokenizer, settings)
        elif infers_settings:
            settings = infer_chat_settings(loader.table("train"), loader.layout("train"), model.tokenizer, settings)
        return settings, choose_template(model.tokenizer, settings)


@dataclass(frozen=True, kw_only=True)
class PromptFormat(PromptColumnsFormat):
    """The row format of ``PromptDataModule``."""

    datamodule_name = "PromptDataModule"
    model_kinds = ("causal", "seq2seq")
    presets = "--config finetune or --config seq2seq"

    train_on_prompts: bool | None

    def build_encoder(self, model: ModelInfo, loader: SplitLoader) -> tuple[DataSettings, Encoder]:
        settings, template = self._build_template(model, loader)
        settings = replace(settings, max_length=model.max_length)
        if model.kind == "causal":
            on_prompts = resolve_option(
                "train_on_prompts", self.train_on_prompts, model.saved.train_on_prompts, default=False
            )
            encoder = CausalEncoder(template, model.max_length, train_on_prompts=on_prompts)
            return replace(settings, train_on_prompts=on_prompts), encoder
        if self.train_on_prompts:
            raise InputError("data.train_on_prompts is true, and an encoder's input carries no loss. Unset it.")
        return settings, Seq2SeqEncoder(template, model.max_length)
