"""Finding the ``tokenizer.json`` with which Ollama splits text most like the model's own tokenizer.

Ollama does not run a tokenizer's own rule for splitting text into words. It recognises a few rules by their regular
expressions, and gives any other tokenizer a default that splits at every punctuation mark, so that ``don't`` becomes
other tokens than in training. A recognised rule is nearly always closer.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Tokenizer

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_OTHERS = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN_2_RULE = rf"{_WORDS}|\p{{N}}|{_OTHERS}"
_LLAMA_3_RULE = rf"{_WORDS}|\p{{N}}{{1,3}}|{_OTHERS}"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_NEWLINE = "\N{LATIN CAPITAL LETTER C WITH DOT ABOVE}"
"""The symbol of a line break in a byte-level vocabulary."""


def is_byte_level_bpe(tokenizer: Tokenizer) -> bool:
    """Return whether a tokenizer is of the only kind that Ollama reads from a ``tokenizer.json``."""
    return type(tokenizer.model).__name__ == "BPE" and "ByteLevel" in repr(tokenizer.pre_tokenizer)


def closest_tokenizer(tokenizer: Tokenizer, texts: Sequence[str], expected: Sequence[list[int]]) -> Tokenizer:
    """Return the tokenizer, among those that Ollama runs exactly, which gives most ``texts`` the ``expected`` ids."""
    return max(_candidates(tokenizer), key=lambda candidate: sum(agreements(candidate, texts, expected)))


def agreements(tokenizer: Tokenizer, texts: Sequence[str], expected: Sequence[list[int]]) -> list[bool]:
    """Return, for each text, whether the tokenizer gives it the expected ids."""
    return [tokenizer.encode(text).ids == ids for text, ids in zip(texts, expected, strict=True)]


def _candidates(tokenizer: Tokenizer) -> Iterator[Tokenizer]:
    """Yield the tokenizer under each rule that Ollama recognises, and without the steps that Ollama leaves out."""
    original = json.loads(tokenizer.to_str())
    merges = original["model"]["merges"]
    # GPT-2's rule makes two tokens of a blank line before a word. The other rules do so only without this merge.
    without_blank_line = [merge for merge in merges if merge != [_NEWLINE, _NEWLINE]]
    for rule, kept_merges in ((_QWEN_2_RULE, merges), (_LLAMA_3_RULE, merges), (_QWEN_2_RULE, without_blank_line)):
        split = {"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}
        changes: dict[str, Any] = dict.fromkeys(("normalizer", "post_processor", "padding", "truncation"))
        changes["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL]}
        changes["model"] = original["model"] | {"merges": kept_merges, "ignore_merges": rule == _LLAMA_3_RULE}
        changes["added_tokens"] = [token | {"lstrip": False, "rstrip": False} for token in original["added_tokens"]]
        yield Tokenizer.from_str(json.dumps(original | changes))
