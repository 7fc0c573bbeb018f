"""The selection strategies that need no more than a pass of the model over the candidates.

The *candidates* are the rows that have not been chosen for training yet. ``candidates.rows`` holds their ids, and
so turns the positions that the functions in ``acquisition`` return into ids.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from lightning_lora.callbacks.common.periodic import extra_pass
from lightning_lora.callbacks.selection.scoring import ModelScorer
from lightning_lora.callbacks.selection.selectors import ModelSelector, SelectionRequest, Selector, SelectorOptions
from lightning_lora.errors import InputError
from lightning_lora.runtime.run_folder import is_dry_run
from lightning_lora.selection import acquisition
from lightning_lora.selection.candidates import Candidates
from lightning_lora.selection.pool import Ids

_FIRST_CANDIDATES_PER_CHOSEN = 50

StrategyFunction = Callable[[Candidates, int], Iterable[Any]]
"""A user's own strategy. It takes the candidates and a count, and returns the ids of that many."""


class RandomSelector(Selector):
    """Chooses rows at random, as a baseline."""

    chooses_first_round = True

    def select(self, request: SelectionRequest) -> Ids:
        return request.random_choice()


class UncertaintySelector(ModelSelector):
    """A strategy that needs the model's predicted distribution, which a regressor does not have."""

    def check_scorer(self, scorer: ModelScorer) -> None:
        if scorer.probe_features().entropy.isnan().all():
            raise InputError(
                f"active_learning.strategy is {self.name!r}, and the model has one output, which gives no "
                "uncertainty. Choose k_center."
            )


class MarginSelector(UncertaintySelector):
    """Chooses the rows whose two likeliest predictions are closest in probability."""

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        (margin,) = candidates.features("margin")
        return candidates.highest(-margin, count)


class DiverseMarginSelector(UncertaintySelector):
    """Chooses rows that are typical of those with small margins. The first round's are typical of the whole pool."""

    chooses_first_round = True

    def select(self, request: SelectionRequest) -> Iterable[Any]:
        if request.pool.rounds or is_dry_run(request.trainer):
            return super().select(request)
        # The head is not trained yet, so only the base model's hidden states say anything about the rows.
        sample = request.random.permutation(request.candidates)[: _FIRST_CANDIDATES_PER_CHOSEN * request.count]
        candidates, scorer = self.make_candidates(replace(request, candidates=np.sort(sample)))
        with extra_pass(request.trainer.lightning_module):
            (pooled,) = scorer.features(candidates.rows.numpy(), ["pooled"])
        return candidates.rows[acquisition.typical(pooled, request.count, request.random)]

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        margins, hidden = candidates.features("margin", "hidden")
        return candidates.rows[acquisition.diverse_margin(margins, hidden, count, candidates.random)]


class LeastConfidenceSelector(UncertaintySelector):
    """Chooses the rows whose likeliest prediction has the lowest probability."""

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        (confidence,) = candidates.features("confidence")
        return candidates.highest(-confidence, count)


class EntropySelector(UncertaintySelector):
    """Chooses the rows whose predicted distribution has the highest entropy."""

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        (entropy,) = candidates.features("entropy")
        return candidates.highest(entropy, count)


class BALDSelector(UncertaintySelector):
    """Chooses the rows on which passes with dropout disagree most (Bayesian Active Learning by Disagreement)."""

    option_names = ModelSelector.option_names | {"dropout_passes"}

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        return candidates.highest(candidates.disagreement(), count)

    def check_scorer(self, scorer: ModelScorer) -> None:
        super().check_scorer(scorer)
        if not scorer.has_dropout():
            raise InputError(
                f"active_learning.strategy is {self.name!r}, and the model has no dropout. Set "
                "model.lora.lora_dropout, or choose entropy."
            )


class BADGESelector(UncertaintySelector):
    """Chooses rows that are both uncertain and different from each other.

    BADGE stands for Batch Active learning by Diverse Gradient Embeddings.
    """

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        residuals, hidden = candidates.features("residual", "hidden")
        return candidates.rows[acquisition.badge(residuals, hidden, count, candidates.random)]


class KCenterSelector(ModelSelector):
    """Chooses the rows whose hidden states are farthest from those of the labelled rows, and from each other."""

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        (hidden,) = candidates.features("hidden")
        (labeled,) = candidates.features("hidden", rows=candidates.labeled)
        return candidates.rows[acquisition.k_center(hidden, labeled, count, candidates.random)]

    def check_scorer(self, scorer: ModelScorer) -> None:
        scorer.probe_features()  # This raises if the module's hidden states cannot be found.


class LossSelector(ModelSelector):
    """Chooses the rows with the highest loss on their own labels."""

    needs_labels = True

    def choose(self, candidates: Candidates, count: int) -> Tensor:
        return candidates.highest(candidates.losses(), count)


class FunctionSelector(ModelSelector):
    """Calls a user's own function. The function declares that it reads labels by an attribute ``needs_labels``."""

    option_names = ModelSelector.option_names | {"dropout_passes"}

    def __init__(self, function: StrategyFunction, options: SelectorOptions) -> None:
        function_name = getattr(function, "__name__", type(function).__name__)
        super().__init__(f"{getattr(function, '__module__', '')}.{function_name}", options)
        self.needs_labels = bool(getattr(function, "needs_labels", False))
        self._function = function

    def choose(self, candidates: Candidates, count: int) -> Iterable[Any]:
        return self._function(candidates, count)
