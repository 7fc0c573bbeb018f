"""How close a generated answer is to the references, from 0 to 100. The best reference counts."""

import string
from collections.abc import Sequence

import regex
from torchmetrics.functional.text import rouge_score

_IDEOGRAPH = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
_WORD = regex.compile(rf"{_IDEOGRAPH}|[[\p{{L}}\p{{M}}\p{{N}}]--{_IDEOGRAPH}]+", regex.VERSION1)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def rouge_l(answer: str, references: Sequence[str]) -> float:
    """The F-measure of the longest common subsequence of stemmed words (Lin, 2004).

    ASCII text scores as in ``rouge-score``. Other scripts count too, a Chinese or Japanese character as one word.

    >>> round(rouge_l("running dogs jumped", ["the dog runs and jumps"]))
    50
    """
    scores = rouge_score(
        [answer], [references], use_stemmer=True, normalizer=str.lower, tokenizer=_WORD.findall, rouge_keys="rougeL"
    )
    return 100 * float(scores["rougeL_fmeasure"])


def exact_match(answer: str, references: Sequence[str]) -> float:
    """Equality but for case, ASCII punctuation and the amount of white space.

    >>> exact_match("blue", ["red", "Blue!"])
    100.0
    """
    first, *others = (text.lower().translate(_NO_PUNCTUATION).split() for text in (answer, *references))
    return 100.0 * (first in others)
