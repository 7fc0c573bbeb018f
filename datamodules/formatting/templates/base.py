"""What all templates have in common."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from transformers import PreTrainedTokenizerBase

from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer, Span
from lightning_lora.errors import InputError


class Dialogue(NamedTuple):
    """A conversation as a template laid it out.

    Attributes:
        ids: Its tokens.
        replies: A span of ``ids`` for each reply, with the token that ends it.
        text: What was tokenised, to be compared with the row.
    """

    ids: list[int]
    replies: list[Span]
    text: str


class Template(Protocol):
    """Lays out examples whose special tokens have been escaped. Its errors go on from the row's place.

    Attributes:
        tokenizer: What it tokenises with.
        end: The name of the token that ends a reply.
    """

    tokenizer: LiteralTokenizer
    end: str

    @property
    def stop_ids(self) -> list[int]:
        """The id of that token, and of any other with which a reply may end."""

    def dialogues(self, examples: Sequence[Example]) -> list[Dialogue]:
        """Lay out each example. The tokens before its last reply are those that generation starts from.

        An example that ends without a reply gets just those tokens.
        """

    def source(self, example: Example) -> str:
        """All that precedes the last reply, as the text for an encoder."""

    def unframed(self, generated: str, is_cut: bool) -> str:
        """A generated text without what the template puts around a reply. It ``is_cut`` if it ran out of tokens."""


def started(ids: list[int], start: list[int]) -> list[int]:
    """The ids with the tokenizer's ``start`` in front, unless they have it already."""
    return ids if ids[: len(start)] == start else start + ids


def end_token(tokenizer: PreTrainedTokenizerBase) -> str:
    """The name of the tokenizer's end token, which it has to have."""
    if tokenizer.eos_token_id is None:
        raise InputError(f"The tokenizer of {tokenizer.name_or_path} has no end token; name another in data.tokenizer.")
    return str(tokenizer.eos_token)


def without(text: str, end: str) -> str:
    """Take the end token off a text that has it already, so that it will not get two."""
    return text.rstrip().removesuffix(end) if text.rstrip().endswith(end) else text
