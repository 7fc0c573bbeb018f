"""Word overlap, as the cosine of TF-IDF vectors. It is the baseline that the other estimators have to beat."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import regex
import torch
from torch import Tensor

from lightning_lora.core.rows import RowText
from lightning_lora.influence.estimator import TextEstimator

_SCRIPTS_WITHOUT_SPACES = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A word is one character of those scripts, or a run of any other word characters. `--` subtracts a set from a set.
_WORD = regex.compile(rf"[{_SCRIPTS_WITHOUT_SPACES}]|[\w--[{_SCRIPTS_WITHOUT_SPACES}]]+", regex.V1)
_SCORES_PER_CHUNK = 2**22


def split_words(text: RowText) -> list[str]:
    """Return the lower-case words of a row. In scripts with no spaces, each character is a word.

    A query's field ``correction``, the right answer beside its wrong one, is left out.

    Example:
        >>> split_words(RowText(fields={"prompt": "Where is it?", "response": "Here."}))
        ['where', 'is', 'it', 'here']
    """
    joined = " ".join(value for name, value in text.fields.items() if name != "correction")
    return _WORD.findall(joined.casefold())


class LexicalSimilarity(TextEstimator):
    """The cosine between the TF-IDF vectors of a row and a query, with word frequencies from the training rows."""

    def score_texts(self, train: Iterable[RowText], queries: Sequence[RowText]) -> Iterator[Tensor]:
        # scikit-learn takes a second to import, and most runs have no use for it.
        from sklearn.feature_extraction.text import TfidfVectorizer

        # An empty text counts as one empty word, because scikit-learn refuses an empty vocabulary.
        vectorizer = TfidfVectorizer(analyzer=lambda text: split_words(text) or [""], dtype=np.float32)
        row_vectors = vectorizer.fit_transform(train)
        # scikit-learn refuses an empty list of texts, so an empty slice stands for no queries.
        query_vectors = vectorizer.transform(queries) if queries else row_vectors[:0]
        chunk_rows = max(1, _SCORES_PER_CHUNK // max(1, len(queries)))
        for start in range(0, row_vectors.shape[0], chunk_rows):
            cosines = query_vectors @ row_vectors[start : start + chunk_rows].T
            yield torch.from_numpy(cosines.toarray()).double()
