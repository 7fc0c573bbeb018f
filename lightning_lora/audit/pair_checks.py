"""Judging *pairs*, which are prompts with a chosen and a rejected reply.

A pair that is the wrong way round has a wrong label, among two classes: the better reply is the first, or the second.
So every other pair is turned round, and the pairs are judged as labels are. A pair's features are the difference
between those of its replies. The classifier is linear and has no intercept, so it does not matter which are turned.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from lightning_lora.audit.findings import Finding
from lightning_lora.audit.labels import fit_noise_model, wrong_label_probability
from lightning_lora.audit.result import RowFinding, Suggestion
from lightning_lora.audit.ridge import LeaveOneOutRidge, first_of_groups
from lightning_lora.audit.verdicts import SURE_PROBABILITY, Verdict
from lightning_lora.core.pairs import SWAP

MIN_PAIRS = 30
_WORD_FEATURES = 1024
_FEATURE_SCALE = 0.4
"""The length of each kind of features. The shorter they are, the more the regression's penalty counts."""
_WEAK_MODEL = (
    "The other pairs say little about which reply of a pair is preferred, so few pairs are flagged. The order of the "
    "pairs is still of use. Try a larger model, or review some pairs."
)


def check_pairs(
    replies: Sequence[tuple[str, str]], differences: Tensor, groups: Tensor, harm_log_odds: Tensor
) -> Verdict:
    """Judge whether each pair is the wrong way round.

    Args:
        replies: Each pair's chosen and rejected reply.
        differences: The embedding of the chosen reply minus that of the rejected one, with shape ``(pairs, width)``.
        groups: A number for each pair, which is equal for pairs that repeat each other.
        harm_log_odds: What each pair's harm adds to the log-odds that it is reversed.
    """
    suspicion = torch.zeros(len(replies))
    if len(groups.unique()) < MIN_PAIRS:
        caveats = [f"No pair was judged, because there are fewer than {MIN_PAIRS} distinct ones."]
    else:
        suspicion, is_weak = reversal_probability(pair_features(replies, differences), groups)
        suspicion = (suspicion.logit() + harm_log_odds).sigmoid()
        caveats = [_WEAK_MODEL] if is_weak else []

    def explain(index: int) -> RowFinding:
        chance = f"{suspicion[index]:.0%}"
        reason = f"Judging by the other pairs, the rejected reply is the better one with a probability of {chance}."
        return RowFinding(Finding.REVERSED_PAIR, reason)

    def suggest(index: int) -> Suggestion:
        return Suggestion(SWAP, is_sure=bool(suspicion[index] > SURE_PROBABILITY))

    return Verdict(suspicion, explain, suggest, caveats=caveats)


def pair_features(replies: Sequence[tuple[str, str]], differences: Tensor) -> Tensor:
    """Return how each chosen reply differs from its rejected one, in the model's view and in its words.

    What the replies' lengths explain is taken out. Otherwise, where the longer reply is usually chosen, the pairs that
    work against that bias would all look reversed.
    """
    standardized = (differences / differences.square().mean(0).sqrt()).nan_to_num()
    features = _FEATURE_SCALE * torch.cat([normalize(standardized), normalize(_word_differences(replies))], 1)
    chosen, rejected = torch.tensor([list(map(len, pair)) for pair in replies]).log1p().unbind(1)
    lengths = torch.stack([chosen - rejected, (chosen - rejected).sign()], 1)
    return features.addmm_(lengths, torch.linalg.pinv(lengths) @ features, alpha=-1)


def reversal_probability(features: Tensor, groups: Tensor) -> tuple[Tensor, bool]:
    """Return the probability that each pair is reversed, and whether the features predict preferences poorly."""
    first_rows = first_of_groups(groups)
    is_turned = first_rows.unique(return_inverse=True)[1] % 2
    given = one_hot(is_turned, 2).float()
    ridge = LeaveOneOutRidge(features * (1 - 2 * is_turned[:, None]), first_rows)
    model = fit_noise_model(ridge, given, may_be_confused=False)
    return wrong_label_probability(model.posterior(given), given), model.is_weak


def _word_differences(replies: Sequence[tuple[str, str]]) -> Tensor:
    """Return the TF-IDF vector of each chosen reply minus that of the rejected one, over words and pairs of words."""
    # scikit-learn takes a second to import, and an audit of labels does not need it.
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.random_projection import SparseRandomProjection

    vectorizer = HashingVectorizer(
        token_pattern=r"\w+|[^\w\s]",
        ngram_range=(1, 2),
        n_features=2**18,
        alternate_sign=False,
        norm=None,
        dtype=np.float32,
    )
    vectors = TfidfTransformer(sublinear_tf=True).fit_transform(vectorizer.transform(chain.from_iterable(replies)))
    projection = SparseRandomProjection(_WORD_FEATURES, density=8 / _WORD_FEATURES, dense_output=True, random_state=0)
    return torch.from_numpy(projection.fit_transform(vectors[::2] - vectors[1::2])).float()
