"""What all templates have in common."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from transformers import PreTrainedTokenizerBase

from lightning_lora.datamodules.example import Example, Turn
from lightning_lora.errors import InputError

Span = tuple[int, int]

_CHARACTERS_AT_ONCE, _WORD_END = 2**18, re.compile(r"(?<=\w) (?=\w)")

STAND_IN: Turn = {"role": "assistant", "content": "\ue000reply\ue000"}
"""A reply that shows where a template puts one."""


class Dialogue(NamedTuple):
    """Token ids, with a span of them for each reply and the token that ends it."""

    ids: list[int]
    replies: list[Span]
    is_whole: bool = True
    """False if the template left out part of a reply."""


class Template(Protocol):
    """Lays out turns. Its errors go on from the row's place."""

    terminator: int
    """The token that ends a reply."""

    def dialogues(self, examples: Sequence[Example]) -> list[Dialogue]:
        """An example that ends without a reply gets the ids that would precede one, and no spans."""

    def source(self, example: Example) -> str:
        """All that precedes the last reply, as the text for an encoder."""


def bare_ids(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """Tokenise in one call, and add no special token."""
    if not texts:
        return []
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def text_ids(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """The same for texts of any length. A tokenizer needs hundreds of bytes a token, so a book goes in parts."""
    if all(len(text) <= _CHARACTERS_AT_ONCE for text in texts):
        return bare_ids(tokenizer, texts)
    return [[token for part in _parts(text) for token in bare_ids(tokenizer, [part])[0]] for text in texts]


def _parts(text: str) -> Iterator[str]:
    """Cut where a word ends and a space follows, as tokenizers do."""
    start = 0
    while found := _WORD_END.search(text, start + _CHARACTERS_AT_ONCE):
        yield text[start : found.start()]
        start = found.start()
    yield text[start:]


def start_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text."""
    marked, (bare,) = tokenizer.encode("a"), bare_ids(tokenizer, ["a"])
    return marked[: marked.index(bare[0])] if bare else []


def started(ids: list[int], start: list[int]) -> list[int]:
    return ids if ids[: len(start)] == start else start + ids


def end_token(tokenizer: PreTrainedTokenizerBase) -> str:
    if tokenizer.eos_token_id is None:
        raise InputError(f"The tokenizer of {tokenizer.name_or_path} has no end token; name another in data.tokenizer.")
    return str(tokenizer.eos_token)


def without(text: str, end: str) -> str:
    """A row that spells out its own end token must not get two."""
    return text.rstrip().removesuffix(end) if text.rstrip().endswith(end) else text


def marker_pattern(tokenizer: PreTrainedTokenizerBase, special_only: bool = False) -> re.Pattern[str]:
    """Matches the name of a token that was added to the vocabulary."""
    added = tokenizer.added_tokens_decoder.values()
    names = [token.content for token in added if token.content.strip() and (token.special or not special_only)]
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
