"""Creating the template that a model's data settings name."""

from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings, ModelKind
from lightning_lora.datamodules.formatting.templates.base import Template
from lightning_lora.datamodules.formatting.templates.chat import ChatTemplate
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer
from lightning_lora.datamodules.formatting.templates.strings import (
    AlpacaTemplate,
    CustomTemplate,
    PlainTemplate,
    check_template,
)
from lightning_lora.errors import InputError


def default_template(tokenizer: PreTrainedTokenizerBase, kind: ModelKind) -> str:
    """Return the name of the template to use if neither the user nor the model's earlier training names one."""
    return "chat" if kind == "causal" and tokenizer.chat_template else "plain"


def choose_template(tokenizer: PreTrainedTokenizerBase, settings: DataSettings) -> Template:
    """Return the template that the settings name, with their arguments and special tokens. The default is plain."""
    check_template(settings.template)
    literal = LiteralTokenizer(tokenizer, settings.special_tokens or ())
    arguments = settings.template_arguments or {}
    if settings.template == "chat":
        template = ChatTemplate(literal, arguments, bool(settings.preserve_thinking))
        if unused := [name for name in arguments if not template.takes_argument(name)]:
            raise InputError(
                f"data.template_arguments has {unused[0]!r}, which the chat template of {tokenizer.name_or_path} "
                "does not take. Remove it, or check its spelling."
            )
        return template
    if arguments:
        raise InputError(
            f"data.template_arguments is {arguments!r}, and data.template is {settings.template!r}. Only a chat "
            "template takes arguments, so unset one of the two."
        )
    match settings.template:
        case "alpaca":
            return AlpacaTemplate(literal)
        case "plain" | None:
            return PlainTemplate(literal)
    return CustomTemplate(literal, settings.template)
