"""The settings of a chat template that follow from the training rows, so that generation starts as those rows do."""

from dataclasses import replace

from lightning.pytorch.utilities import rank_zero_info
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.datamodules.formatting.layouts import Layout
from lightning_lora.datamodules.formatting.surveys import has_reasoning, shared_arguments, trains_earlier_replies
from lightning_lora.datamodules.formatting.templates.chat import ChatTemplate
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer
from lightning_lora.datamodules.formatting.templates.thinking import SWITCH
from lightning_lora.datamodules.io import Table


def chat_settings_for(
    table: Table, layout: Layout, tokenizer: PreTrainedTokenizerBase, settings: DataSettings
) -> DataSettings:
    """Complete ``settings`` with the template's arguments and the layout of earlier replies that the rows need."""
    literal, arguments = LiteralTokenizer(tokenizer), dict(settings.template_arguments or {})
    template = ChatTemplate(literal, arguments)
    arguments |= {name: value for name, value in shared_arguments(table, layout).items() if template.takes(name)}
    if template.thinking.is_closed and SWITCH not in arguments and has_reasoning(table, layout):
        rank_zero_info(f"The training rows have reasoning, so the chat template is given {SWITCH}: true.")
        arguments[SWITCH] = True
    settings = replace(settings, template_arguments=arguments or None)

    template = ChatTemplate(literal, arguments)
    for with_reasoning in (False, True):
        if not template.keeps_earlier_replies(with_reasoning) and trains_earlier_replies(table, layout, with_reasoning):
            return replace(settings, preserve_thinking=True)
    return settings
