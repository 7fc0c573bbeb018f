"""Estimating which replies do not answer their prompts: those of other prompts, boilerplate, and echoes.

A reply's *gain* is how much its prompt lowers a language model's loss on it, as in Li et al. (arXiv 2308.12032). A
*stock reply* is one that several different prompts have.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_lora.audit.duplicates import canonical
from lightning_lora.audit.mixture import fault_probability

MIN_PROMPTS_OF_STOCK_REPLY = 3
MAX_ACCIDENTAL_SHARE = 0.1
"""A stock reply or an echo that a larger share of the rows has is taken to be intended."""

_MIN_BOILERPLATE_CHARACTERS = 12
"""A shorter stock reply, such as "Yes", may well be right for unrelated prompts."""
_SIMILARITY_OF_RELATED_PROMPTS = 0.1
_GAIN_SCALE = 8.0
_COMPARED_CHARACTERS = 2000
_HASHED_FEATURES = 2**18


class PromptGains(NamedTuple):
    """How much prompts help a model to predict replies, in nats.

    Attributes:
        own: Each row's gain from its own prompt, or NaN if it was not measured.
        tokens: The number of tokens of each reply that its gain is summed over.
        decoy_replies: The indices of the rows whose replies were also put after the prompt of another row.
        decoy_prompts: The indices of those other rows.
        decoys: The gains of those mismatched pairs.
    """

    own: Tensor
    tokens: Tensor
    decoy_replies: Tensor
    decoy_prompts: Tensor
    decoys: Tensor


class WordOverlap:
    """The cosine similarity of the rows' prompts and replies, as vectors of words that are weighted by TF-IDF."""

    def __init__(self, prompts: Sequence[str], replies: Sequence[str]) -> None:
        # scikit-learn takes a second to import, and an audit of labels does not need it.
        from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

        vectorizer = HashingVectorizer(n_features=_HASHED_FEATURES, alternate_sign=False, norm=None, dtype=np.float32)
        counts = vectorizer.transform(text[-_COMPARED_CHARACTERS:] for text in (*prompts, *replies))
        vectors = TfidfTransformer(sublinear_tf=True).fit_transform(counts)
        self._prompts = vectors[: len(prompts)]
        self._replies = vectors[len(prompts) :]

    @cached_property
    def among_all_prompts(self) -> float:
        """The mean similarity of the prompts of two different rows."""
        return self.among_prompts(range(self._prompts.shape[0]))

    def of_pairs(self, prompts: Tensor, replies: Tensor) -> Tensor:
        """Return the similarity of each of these rows' prompts to the reply of the corresponding other row."""
        products = self._prompts[prompts.numpy()].multiply(self._replies[replies.numpy()])
        return torch.tensor(np.asarray(products.sum(1)).ravel())

    def among_prompts(self, rows: Sequence[int]) -> float:
        """Return the mean similarity of two different prompts among those of these rows."""
        vectors = self._prompts[list(rows)]
        of_all_pairs = np.square(vectors.sum(0)).sum() - vectors.multiply(vectors).sum()
        return float(of_all_pairs) / (len(rows) * (len(rows) - 1))


def mismatch_probability(gains: PromptGains, overlap: WordOverlap, prompts: Sequence[str]) -> Tensor | None:
    """Return the probability that each reply belongs to another prompt, or ``None`` if the gains cannot tell."""
    prompt_lengths = torch.tensor([len(prompt) for prompt in prompts])

    def features(gain: Tensor, prompt_rows: Tensor, reply_rows: Tensor) -> Tensor:
        columns = [
            (gain / _GAIN_SCALE).asinh(),
            overlap.of_pairs(prompt_rows, reply_rows),
            gains.tokens[reply_rows].log(),
            prompt_lengths[prompt_rows].log1p(),
        ]
        return torch.stack(columns, 1)

    (measured,) = gains.own.isfinite().nonzero(as_tuple=True)
    decoys = features(gains.decoys, gains.decoy_prompts, gains.decoy_replies)[gains.decoys.isfinite()]
    probabilities = fault_probability(features(gains.own[measured], measured, measured), decoys)
    return None if probabilities is None else torch.zeros(len(prompts)).index_put((measured,), probabilities)


def find_stock_replies(prompt_groups: Sequence[int], reply_groups: Sequence[int]) -> list[list[int]]:
    """Return the indices of the rows of each stock reply. Rows with equal numbers in a list have the same text.

    Example:
        >>> find_stock_replies(prompt_groups=[0, 1, 2, 3, 3, 3], reply_groups=[0, 0, 0, 3, 3, 3])
        [[0, 1, 2]]
    """
    rows_by_reply = defaultdict(list)
    for row, reply in enumerate(reply_groups):
        rows_by_reply[reply].append(row)
    return [
        rows
        for rows in rows_by_reply.values()
        if len({prompt_groups[row] for row in rows}) >= MIN_PROMPTS_OF_STOCK_REPLY
    ]


def boilerplate_probability(stock: Sequence[list[int]], replies: Sequence[str], overlap: WordOverlap) -> Tensor:
    """Return, for each row, the probability that it has a stock reply whose prompts have nothing in common."""
    probabilities = torch.zeros(len(replies))
    for rows in stock:
        is_intended = len(rows) > MAX_ACCIDENTAL_SHARE * len(replies)
        if is_intended or len(replies[rows[0]].strip()) < _MIN_BOILERPLATE_CHARACTERS:
            continue
        excess = overlap.among_prompts(rows) - overlap.among_all_prompts
        relatedness = min(max(excess / _SIMILARITY_OF_RELATED_PROMPTS, 0), 1)
        probabilities[rows] = (1 - relatedness) * (1 - 1 / len(rows))  # A few prompts may share a reply by chance.
    return probabilities


def is_echo(prompts: Sequence[str], replies: Sequence[str]) -> Tensor:
    """Return whether each reply is the same as its prompt. If many are, as in correcting grammar, none counts."""
    is_same = torch.tensor([canonical(a) == canonical(b) for a, b in zip(prompts, replies, strict=True)])
    return is_same & (is_same.float().mean() <= MAX_ACCIDENTAL_SHARE)
