"""Shortening very long rows before they are tokenised, since tokenising takes much memory for each token.

Only what lies in the middle of a text or of a conversation is left out. After tokenising, every row is truncated to
``max_length`` on the right or on the left. Each end that is kept here is longer than that, so the result is the same.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from lightning_lora.core.answer_metrics import THINK_END
from lightning_lora.datamodules.formatting.example import Example, Turn
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer
from lightning_lora.datamodules.tokenization.encoders.base import truncation_warning

_SHORT_CHARACTERS = 2**16
_MAX_END_CHARACTERS = 2**20
_CHARACTERS_PER_TOKEN = 8
_SPARE_TOKENS = 64
"""The tokens near a cut may differ from those of the whole text, so this many more are kept."""


def clip_long_example(example: Example, tokenizer: LiteralTokenizer, max_length: int) -> Example:
    """Return the example without the parts that cannot be among its first or its last ``max_length`` tokens."""
    tokens = max_length + _SPARE_TOKENS
    if sum(map(len, example.texts())) <= max(_SHORT_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens):
        return example
    shorter = example.map_texts(partial(_without_middle, tokenizer=tokenizer, tokens=tokens))
    shorter = replace(shorter, turns=_without_middle_turns(shorter.turns, tokenizer, tokens))
    if sum(map(len, shorter.texts())) == sum(map(len, example.texts())):
        return example
    return replace(shorter, warnings=[*example.warnings, truncation_warning(max_length)])


def _without_middle(text: str, tokenizer: LiteralTokenizer, tokens: int) -> str:
    """Return the start and the end of a text, each long enough to have ``tokens`` tokens."""
    size = _CHARACTERS_PER_TOKEN * tokens
    while 2 * size < len(text):
        head = text[:size]
        tail = text[-size:]
        # A text of mostly white space, or of one endless word, may never have enough tokens.
        if size >= _MAX_END_CHARACTERS or min(map(len, tokenizer.ids([head, tail]))) >= tokens:
            # If the middle closes a reply's reasoning, the tag has to stay, or the answer would count as reasoning.
            closing_tag = THINK_END if text.find(THINK_END, size, -size) >= 0 else ""
            return head + closing_tag + tail
        size *= 2
    return text


def _without_middle_turns(turns: Sequence[Turn], tokenizer: LiteralTokenizer, tokens: int) -> Sequence[Turn]:
    """Leave out whole exchanges in the middle, each from one of the user's turns to the next."""
    first = _count_turns_to_fill(turns, tokenizer, tokens)
    last = len(turns) - _count_turns_to_fill(reversed(turns), tokenizer, tokens)
    prompts = [index for index in range(first, last) if turns[index]["role"] == "user"]
    return [*turns[: prompts[0]], *turns[prompts[-1] :]] if prompts else turns


def _count_turns_to_fill(turns: Iterable[Turn], tokenizer: LiteralTokenizer, tokens: int) -> int:
    """Return how many turns it takes to reach ``tokens``. Reasoning is not counted, as a template may drop it."""
    count = 0
    for turn in turns:
        count += 1
        # A turn takes at least one token more than its content, for its header or its end.
        tokens -= 1 + len(tokenizer.ids([turn["content"].rpartition(THINK_END)[2]])[0])
        if tokens <= 0:
            break
    return count
