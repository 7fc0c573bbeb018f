"""What a datamodule needs to know about a model to make its rows, and what it tells the model in return."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

ModelKind = Literal["causal", "seq2seq", "classifier"]


@dataclass(frozen=True)
class DataSettings:
    """How text became a model's input. It is saved with the weights, so that later use sees what training saw.

    ``None`` stands for a setting that is not known, or that does not apply.

    Attributes:
        template: ``chat``, ``alpaca``, ``plain``, or the user's own string.
        layout: Which kinds of column the training rows had, such as ``prompt_response`` or ``text_label``.
        labels: A classifier's classes, in the order of its logits.
        multi_label: Whether a row may have any number of those classes.
        template_arguments: Further arguments of the chat template, such as ``enable_thinking``.
        special_tokens: The special tokens whose names are read as those tokens in the user's text.
        preserve_thinking: Whether a conversation's earlier replies keep their reasoning and the tags around it.
    """

    template: str | None = None
    train_on_prompts: bool | None = None
    max_length: int | None = None
    labels: list[str] | None = None
    regression: bool | None = None
    layout: str | None = None
    max_prompt_length: int | None = None
    multi_label: bool | None = None
    template_arguments: dict[str, Any] | None = None
    special_tokens: list[str] | None = None
    preserve_thinking: bool | None = None

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "DataSettings":
        """Read the settings from the metadata of a checkpoint or a saved model."""
        return cls(**{field.name: saved.get(field.name) for field in fields(cls)})

    def with_prompts_of(self, other: "DataSettings") -> "DataSettings":
        """Return a copy that lays prompts out as ``other`` does, wherever ``other`` knows how."""
        names = ("template", "template_arguments", "special_tokens", "preserve_thinking")
        return replace(self, **{name: value for name, value in other.known().items() if name in names})

    def known(self) -> dict[str, Any]:
        """Return the settings that are not ``None``."""
        return {name: value for name, value in asdict(self).items() if value is not None}


class TextModel:
    """The interface that a datamodule needs of a module in order to tokenise rows, before any weights are loaded.

    Attributes:
        data_settings: The settings that its weights were trained with, until :meth:`set_data_settings` replaces them.
        takes_pairs: Whether its rows are pairs of a chosen and a rejected reply.
    """

    kind: ModelKind
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    data_settings: DataSettings
    takes_pairs = False

    def set_data_settings(self, tokenizer: PreTrainedTokenizerBase, settings: DataSettings) -> None:
        """Record how the rows were made. Raise ``InputError`` if the model cannot take such rows."""
        self.tokenizer = tokenizer
        self.data_settings = settings

    def base_vocabulary_size(self) -> int | None:
        """Return how many tokens the base model came with, if that is known. The user has added any others."""
        return None


def head_classes(config: PreTrainedConfig | None) -> list[str] | None:
    """Return the class names of a base model that was saved as a classifier. An unnamed class gets its number."""
    if config is None or not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return None
    return [str(name).removeprefix("LABEL_") for _, name in sorted((config.id2label or {}).items())]


def has_multi_label_head(config: PreTrainedConfig | None) -> bool:
    """Return whether a base model was saved as a classifier that gives a row any number of classes."""
    return config is not None and getattr(config, "problem_type", None) == "multi_label_classification"


def max_tokens(config: PreTrainedConfig) -> int | None:
    """Return the length of the longest sequence that a model has positions for, if it has a limit."""
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # RoBERTa and its kin count positions from after the padding id.
    is_shifted = config.model_type.endswith("roberta") or config.model_type in ("camembert", "longformer", "mpnet")
    return positions - 2 if is_shifted else positions
