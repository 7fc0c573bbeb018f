"""What a datamodule needs to know about a model to make its rows, and what it tells the model in return."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

ModelKind = Literal["causal", "seq2seq", "classifier"]

_OTHER_SPELLINGS = {"true": "1", "+1": "1", "false": "0"}
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")
# An underscore or a hyphen between words, or a full stop after the last word.
_LIKE_A_SPACE = re.compile(r"(?<=[^\W_])_(?=[^\W_])|(?<=[^\W\d_])(-(?=[^\W\d_])|\.$)")
# Word processors curl apostrophes and lengthen hyphens, and an emoji may come with a variation selector.
_PLAIN_CHARACTERS = str.maketrans("\u2018\u2019\u2010\u2013\u2014\u2212", "''----", "\ufe0e\ufe0f")


@dataclass(frozen=True)
class DataSettings:
    """How text became a model's input. It is saved with the weights, so that later use sees what training saw.

    ``None`` stands for a setting that is not known, or that does not apply.

    Attributes:
        template: ``chat``, ``alpaca``, ``plain``, or the user's own string.
        layout: That of the training rows.
        labels: A classifier's classes, in the order of its logits.
        multi_label: Whether a row may have any number of those classes.
        template_arguments: What the chat template is given, such as ``enable_thinking``.
        special_tokens: The special tokens whose names are read as those tokens in the user's text.
        preserve_thinking: Whether a conversation's earlier replies keep their reasoning and its frame.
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
        return cls(**{field.name: saved.get(field.name) for field in fields(cls)})

    def with_prompts_of(self, other: "DataSettings") -> "DataSettings":
        """Take over those of another model's or file's settings that decide how a prompt is laid out."""
        names = ("template", "template_arguments", "special_tokens", "preserve_thinking")
        return replace(self, **{name: value for name, value in other.known().items() if name in names})

    def known(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class TextModel:
    """A module that rows of text can be made for, before any of its weights are loaded.

    Attributes:
        data_settings: Those that its weights were trained with, until :meth:`set_data_settings` replaces them.
    """

    kind: ModelKind
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    data_settings: DataSettings

    def set_data_settings(self, tokenizer: PreTrainedTokenizerBase, settings: DataSettings) -> None:
        """Take note of how the rows were made. Raises ``InputError`` if the model cannot take them."""
        self.tokenizer, self.data_settings = tokenizer, settings

    def base_vocabulary_size(self) -> int | None:
        """How many tokens the base model came with, if that is known. The user added any others."""
        return None


def class_name(label: str) -> str:
    """A label without the space around it. In a column with a gap, whole numbers are often saved as 1.0, for 1."""
    whole = _WHOLE_FLOAT.fullmatch(label.strip())
    return whole[1] if whole else label.strip()


def class_key(label: str) -> str:
    """What is the same for all spellings of a class: in any case or Unicode form, and however its words are spaced.

    >>> class_key("Cafe\u0301  Menu") == class_key("caf\u00e9_menu")
    True
    """
    visible = "".join(character for character in label if unicodedata.category(character) != "Cf")
    name = class_name(unicodedata.normalize("NFKC", visible).translate(_PLAIN_CHARACTERS))
    folded = unicodedata.normalize("NFC", name.replace("\u0130", "I").casefold())  # A Turkish dotted capital I.
    key = " ".join(_LIKE_A_SPACE.sub(" ", folded).split())
    return _OTHER_SPELLINGS.get(key, key)


def head_classes(config: PreTrainedConfig | None) -> list[str] | None:
    """The outputs of a base that was saved as a classifier; a regressor has one. Those with no name are numbered."""
    if config is None or not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return None
    return [str(name).removeprefix("LABEL_") for _, name in sorted((config.id2label or {}).items())]


def has_multi_label_head(config: PreTrainedConfig | None) -> bool:
    """Whether a base was saved as a classifier that gives a row any number of classes."""
    return config is not None and getattr(config, "problem_type", None) == "multi_label_classification"


def max_tokens(config: PreTrainedConfig) -> int | None:
    """The longest sequence that a model has positions for, if it has a limit."""
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # RoBERTa and its kin count positions from after the padding id.
    is_shifted = config.model_type.endswith("roberta") or config.model_type in ("camembert", "longformer", "mpnet")
    return positions - 2 if is_shifted else positions
