"""Finding the *sources* of a pool, such as the data sets that it was mixed from, when no column names them.

The rows of one source share their frequent words: those of an instruction, a format or a style.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

_MIN_ROWS = 200
_SAMPLE_ROWS = 2000
_MAX_SOURCES = 8
_MIN_SHARE = 0.01
"""The smallest share of the rows that a word has to occur in, and that a source has to have."""
_MIN_SILHOUETTE = 0.06
"""News, maths problems and questions to a bank each scored at most 0.05 alone, and mixtures from 0.07 to 0.24."""
_WORDS_IN_NAME = 3


def find_sources(texts: Sequence[str], random: np.random.Generator) -> list[str] | None:
    """Return each text's source, named by its typical words, or ``None`` if the texts form no distinct groups.

    The texts are clustered by which frequent words they have. The number of clusters is that with the best silhouette.
    """
    from sklearn.cluster import KMeans
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import pairwise_distances, silhouette_score

    if len(texts) < _MIN_ROWS:
        return None
    sample = [texts[index] for index in random.permutation(len(texts))[:_SAMPLE_ROWS]]
    vectorizer = TfidfVectorizer(binary=True, use_idf=False, min_df=_MIN_SHARE, token_pattern=r"\w+|[^\w\s]")
    try:
        points = vectorizer.fit_transform(sample)
    except ValueError:  # No word is frequent.
        return None

    distances = pairwise_distances(points)
    distinct = len(np.unique(points.toarray(), axis=0))
    best_score, best = _MIN_SILHOUETTE, None
    with threadpool_limits(1):  # Several threads would add up the centres in an order that varies between runs.
        for count in range(2, min(_MAX_SOURCES, distinct) + 1):
            k_means = KMeans(count, n_init=5, random_state=int(random.integers(2**32))).fit(points)
            if np.bincount(k_means.labels_).min() < _MIN_SHARE * len(sample):
                continue
            score = silhouette_score(distances, k_means.labels_, metric="precomputed")
            if score > best_score:
                best_score, best = score, k_means
        if best is None:
            return None
        assignments = best.predict(vectorizer.transform(texts))
    names = _source_names(best.cluster_centers_, vectorizer.get_feature_names_out())
    return [names[cluster] for cluster in assignments]


def _source_names(centers: NDArray[Any], words: NDArray[Any]) -> list[str]:
    """Name each cluster by its number, and by the words that are most frequent in it compared with the others."""
    leads = centers - centers.mean(0)
    typical_words = words[np.argsort(-leads, axis=1, kind="stable")[:, :_WORDS_IN_NAME]]
    return [f"{number} ({' '.join(own)})" for number, own in enumerate(typical_words, start=1)]
