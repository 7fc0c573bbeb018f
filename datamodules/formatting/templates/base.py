"""The interface of a template, and the helpers that all templates use."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from transformers import PreTrainedTokenizerBase

from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer, Span
from lightning_lora.errors import InputError


class Dialogue(NamedTuple):
    """A conversation as a template has laid it out.

    Attributes:
        ids: The token ids.
        replies: A span of ``ids`` for each reply, with the token that ends it.
        text: The text that was tokenised, which is compared with the row to find what the template lost.
    """

    ids: list[int]
    replies: list[Span]
    text: str


class Template(Protocol):
    """A way to lay out examples, whose special tokens have been escaped, as token ids.

    Attributes:
        tokenizer: The tokenizer that makes the ids.
        end: The name of the token that ends a reply.
    """

    tokenizer: LiteralTokenizer
    end: str

    @property
    def stop_ids(self) -> list[int]:
        """The id of the token that ends a reply, and those of any others with which a reply may end."""

    def dialogues(self, examples: Sequence[Example]) -> list[Dialogue]:
        """Lay out each example. The tokens before its last reply are those that generation starts from.

        An example that ends without a reply gets just those tokens.
        """

    def source(self, example: Example) -> str:
        """Return everything that precedes the last reply, as the input text of a sequence-to-sequence model."""

    def strip_frame(self, generated: str, is_cut: bool) -> str:
        """Remove what the template puts around a reply from a generated text.

        ``is_cut`` says whether generation stopped at its length limit rather than at an end token.
        """


def with_start_ids(ids: list[int], start: list[int]) -> list[int]:
    """Return the ids with the tokenizer's ``start`` ids in front, unless they begin with those already."""
    return ids if ids[: len(start)] == start else start + ids


def end_token(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the name of the tokenizer's end token, or raise ``InputError`` if it has none."""
    if tokenizer.eos_token_id is None:
        raise InputError(f"The tokenizer of {tokenizer.name_or_path} has no end token; name another in data.tokenizer.")
    return str(tokenizer.eos_token)


def strip_end_token(text: str, end: str) -> str:
    """Remove the name of the end token from the end of a text, so that the text will not get two."""
    return text.rstrip().removesuffix(end) if text.rstrip().endswith(end) else text
