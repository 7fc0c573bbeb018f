"""The strategies that ask the model. Each takes the candidates and a count, and returns ids."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_lora.core.validation import import_object, require_choice
from lightning_lora.errors import InputError
from lightning_lora.selection import acquisition
from lightning_lora.selection.candidates import Candidates, Feature

Choose = Callable[[Candidates, int], Iterable[Any]]


class Strategy(NamedTuple):
    """One that ``needs_labels`` can choose what to train on, and not what to label. S2L and random ask no model."""

    name: str
    choose: Choose | None
    needs_labels: bool = False
    needs_classes: bool = False


def _k_center(candidates: Candidates, count: int) -> Tensor:
    hidden, labeled = (candidates.features("hidden", rows=rows)[0] for rows in (candidates.rows, candidates.labeled))
    return candidates.rows[acquisition.k_center(hidden, labeled, count, candidates.random)]


def _badge(candidates: Candidates, count: int) -> Tensor:
    residuals, hidden = candidates.features("residual", "hidden")
    return candidates.rows[acquisition.badge(residuals, hidden, count, candidates.random)]


def _by_feature(name: Feature, sign: int, candidates: Candidates, count: int) -> Tensor:
    return candidates.highest(sign * candidates.features(name)[0], count)


def _by_score(score: Callable[[Candidates], Tensor], candidates: Candidates, count: int) -> Tensor:
    return candidates.highest(score(candidates), count)


STRATEGIES = {
    strategy.name: strategy
    for strategy in (
        Strategy("margin", partial(_by_feature, "margin", -1), needs_classes=True),
        Strategy("least_confidence", partial(_by_feature, "confidence", -1), needs_classes=True),
        Strategy("entropy", partial(_by_feature, "entropy", 1), needs_classes=True),
        Strategy("bald", partial(_by_score, Candidates.disagreement), needs_classes=True),
        Strategy("badge", _badge, needs_classes=True),
        Strategy("k_center", _k_center),
        Strategy("random", None),
        Strategy("loss", partial(_by_score, Candidates.losses), needs_labels=True),
        Strategy("less", partial(_by_score, Candidates.influence), needs_labels=True),
        Strategy("s2l", None, needs_labels=True),
    )
}
_OTHER_NAMES = {"influence": "less", "kcenter": "k_center"}


def find_strategy(given: str | Choose) -> Strategy:
    """By its name; or the user's function, or its import path."""
    if isinstance(given, str) and not {".", ":"} & set(given):
        name = given.lower().replace("-", "_")
        require_choice("active_learning.strategy", name := _OTHER_NAMES.get(name, name), list(STRATEGIES))
        return STRATEGIES[name]
    function = import_object("active_learning.strategy", given) if isinstance(given, str) else given
    if not callable(function):
        raise InputError(f"active_learning.strategy is {given!r}; give a name, or a function of (candidates, count).")
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', type(function).__name__)}"
    return Strategy(name, function, bool(getattr(function, "needs_labels", False)))
