"""TF-IDF cosines of the texts: the floor that an estimator has to justify itself against."""

from collections.abc import Iterable, Sequence

import numpy as np
import regex
import torch

from lightning_lora.core.rows import RowText
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.influence.accumulator import ScoreAccumulator

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[\w--[{_UNSPACED}]]+", regex.V1)
_VALUES_PER_CHUNK = 2**22


def words(text: RowText) -> list[str]:
    """Of the prompt and its answer. In scripts that have no spaces, each character is one."""
    return _WORD.findall(" ".join(value for name, value in text.fields.items() if name != "correction").casefold())


def tally_lexical(
    train: RowGradients, texts: Iterable[RowText], queries: Sequence[RowText], tally: ScoreAccumulator
) -> None:
    """``texts`` are those of ``train``, whose blocks are not used."""
    # It takes a second to import, and most runs have no use for it.
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(analyzer=lambda text: words(text) or [""], dtype=np.float32)
    rows = vectorizer.fit_transform(texts)
    asked = vectorizer.transform(queries) if queries else rows[:0]
    step = max(1, _VALUES_PER_CHUNK // max(1, len(queries)))
    for start in range(0, len(train), step):
        scores = torch.from_numpy((asked @ rows[start : start + step].T).toarray()).double()
        ones = (scores.new_ones(length) for length in reversed(scores.shape))
        tally.add(train.select(slice(start, start + step)), scores, *ones)
