"""Inferring a chat template's settings from the training rows, so that generation starts as those rows do."""

from dataclasses import replace

from lightning.pytorch.utilities import rank_zero_info
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.datamodules.formatting.layouts import ColumnLayout
from lightning_lora.datamodules.formatting.table_scans import has_reasoning, shared_arguments, trains_earlier_replies
from lightning_lora.datamodules.formatting.templates.chat import ChatTemplate
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer
from lightning_lora.datamodules.formatting.templates.thinking import THINKING_ARGUMENT
from lightning_lora.datamodules.io import Table


def infer_chat_settings(
    table: Table, layout: ColumnLayout, tokenizer: PreTrainedTokenizerBase, settings: DataSettings
) -> DataSettings:
    """Return ``settings`` with the ``template_arguments`` and ``preserve_thinking`` that the training rows need.

    Thinking is turned on if the rows have reasoning that the template would drop. ``preserve_thinking`` is set if the
    rows train earlier replies of a conversation, and the template would lay those out unlike the last reply.
    """
    given = settings.template_arguments or {}
    template = ChatTemplate(LiteralTokenizer(tokenizer), given)
    shared = {name: value for name, value in shared_arguments(table, layout).items() if template.takes_argument(name)}
    arguments = given | shared
    # `is_closed` means that the template's generation prompt switches reasoning off.
    if template.thinking.is_closed and THINKING_ARGUMENT not in arguments and has_reasoning(table, layout):
        rank_zero_info(f"The training rows have reasoning, so the chat template is given {THINKING_ARGUMENT}: true.")
        arguments[THINKING_ARGUMENT] = True
    settings = replace(settings, template_arguments=arguments or None)

    if arguments != given:  # Other arguments may change what the template does with earlier replies.
        template = ChatTemplate(template.tokenizer, arguments)
    for with_reasoning in (False, True):
        if not template.keeps_earlier_replies(with_reasoning) and trains_earlier_replies(table, layout, with_reasoning):
            return replace(settings, preserve_thinking=True)
    return settings


def chat_settings_for_any_rows(tokenizer: PreTrainedTokenizerBase, settings: DataSettings) -> DataSettings:
    """Return ``settings`` with a ``preserve_thinking`` that suits any conversation, for rows that must not be read."""
    template = ChatTemplate(LiteralTokenizer(tokenizer), settings.template_arguments or {})
    keeps_replies = all(template.keeps_earlier_replies(with_reasoning) for with_reasoning in (False, True))
    return settings if keeps_replies else replace(settings, preserve_thinking=True)
