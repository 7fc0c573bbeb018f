"""Metrics that compare a generated answer with its closest reference, on a scale from 0 to 100."""

import unicodedata
from collections.abc import Sequence

import regex
from torchmetrics.functional.text import rouge_score

_IDEOGRAPH = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
# A word is one Chinese or Japanese character, or a run of other letters, accents and digits.
_WORD = regex.compile(rf"{_IDEOGRAPH}|[[\p{{L}}\p{{M}}\p{{N}}]--{_IDEOGRAPH}]+", regex.VERSION1)
_PLAIN_FORMS = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")
# This matches a whole answer in bold type or in quotes, or one word in parentheses, such as (a).
_WRAPPED = regex.compile(
    r"""(?P<mark>\*\*|["'`])(?P<text>(?:(?!(?P=mark)).)+)(?P=mark)|\((?P<word>\p{L}+)\)""", regex.DOTALL
)
# Within brackets, as in [1,200], a comma separates items.
_THOUSANDS = regex.compile(r"(?<![\d.,\[({])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
# The alternatives match, in order: a comma, semicolon, colon or full stop after a word; question marks; exclamation
# marks; a last full stop after a space; and a last mark of Chinese, Japanese, Hindi or Arabic.
_FINAL_PUNCTUATION = regex.compile(
    r"""
    (?<=[^\s\p{P}] | [)\]"'%*-]) (?: [,;:] | \.(?!\.) ) (?=\s|$)  # An ellipsis stays, as in 0.333...
    | (?<=[\w)"']) \?+ !* (?=\s|$)
    | (?<=\p{L}{2} | ["']) !+ (?=\s|$)  # After a digit, one letter or a bracket, it may be a factorial.
    | (?<=\w) \ \. $
    | (?<=.) [\u3002\uff01\uff1f\u0964\u061f] $
    """,
    regex.VERBOSE,
)

THINK, THINK_END = "<think>", "</think>"
"""The tags around the reasoning that comes before an answer."""


_END_OF_REASONING = regex.compile(rf"^{THINK_END}|{THINK_END}\n", regex.MULTILINE)


def split_reasoning(reply: str) -> tuple[str, str]:
    """Split a reply into the reasoning at its start, which may be empty, and the answer that follows.

    A model whose prompt opens the reasoning writes only the closing tag, at the start or the end of a line. Anywhere
    else, that tag is part of the answer.

    >>> split_reasoning("<think>Light scatters.</think>blue")
    ('Light scatters.', 'blue')
    """
    is_opened = reply.lstrip().startswith(THINK)
    text = reply.lstrip().removeprefix(THINK) if is_opened else reply
    if (is_opened or THINK not in text) and _END_OF_REASONING.search(text):
        reasoning, answer = _END_OF_REASONING.split(text, maxsplit=1)
    elif is_opened and THINK_END in text:
        reasoning, _, answer = text.partition(THINK_END)
    else:
        return "", reply
    reasoning = reasoning.strip("\n") if reasoning.strip() else ""
    return reasoning, answer.lstrip("\n")


def rouge_l(answer: str, references: Sequence[str]) -> float:
    """Return ROUGE-L: the F-measure of the longest common subsequence of stemmed words (Lin, 2004).

    ASCII text scores as in ``rouge-score``. Other scripts count too, a Chinese or Japanese character as one word.

    >>> round(rouge_l("running dogs jumped", ["the dog runs and jumps"]))
    50
    """
    scores = rouge_score(
        [answer], [references], use_stemmer=True, normalizer=str.lower, tokenizer=_WORD.findall, rouge_keys="rougeL"
    )
    return 100 * float(scores["rougeL_fmeasure"])


def exact_match(answer: str, references: Sequence[str]) -> float:
    """Return 100 if the answer equals a reference, and otherwise 0.

    The comparison ignores case, the amount of white space, punctuation at the end of a sentence or a clause, quotes or
    bold type around the whole answer, and the commas in a number such as 1,000. Signs and other punctuation count.

    >>> exact_match("blue", ["red", "Blue!"])
    100.0
    >>> exact_match("-1.5", ["15", "1.5"])
    0.0
    """
    return 100.0 if _comparable(answer) in map(_comparable, references) else 0.0


def _comparable(text: str) -> list[str]:
    """Return the words of a text, without the differences that :func:`exact_match` ignores."""
    text = unicodedata.normalize("NFC", text).casefold().translate(_PLAIN_FORMS).strip()
    text = _FINAL_PUNCTUATION.sub("", text)
    if wrapped := _WRAPPED.fullmatch(text):
        text = _FINAL_PUNCTUATION.sub("", wrapped["text"] or wrapped["word"])
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text).split()
