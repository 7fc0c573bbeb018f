"""The selection strategies that can be chosen by name. A new one is added to ``SELECTORS``."""

from lightning_lora.callbacks.selection.less import LESSSelector
from lightning_lora.callbacks.selection.s2l import S2LSelector
from lightning_lora.callbacks.selection.selectors import Selector, SelectorOptions
from lightning_lora.callbacks.selection.strategies import (
    BADGESelector,
    BALDSelector,
    DiverseMarginSelector,
    EntropySelector,
    FunctionSelector,
    KCenterSelector,
    LeastConfidenceSelector,
    LossSelector,
    MarginSelector,
    RandomSelector,
    StrategyFunction,
)
from lightning_lora.core.text import listing
from lightning_lora.core.validation import import_object, is_import_path, require_choice
from lightning_lora.errors import InputError

SELECTORS: dict[str, type[Selector]] = {
    "diverse_margin": DiverseMarginSelector,
    "margin": MarginSelector,
    "least_confidence": LeastConfidenceSelector,
    "entropy": EntropySelector,
    "bald": BALDSelector,
    "badge": BADGESelector,
    "k_center": KCenterSelector,
    "random": RandomSelector,
    "loss": LossSelector,
    "less": LESSSelector,
    "s2l": S2LSelector,
}

_SYNONYMS = {"influence": "less", "kcenter": "k_center"}
_OPTION = "active_learning.strategy"


def make_selector(strategy: str | StrategyFunction, options: SelectorOptions) -> Selector:
    """Build the selector for a key of ``SELECTORS``, for a user's function, or for the import path of a function."""
    if isinstance(strategy, str) and not is_import_path(strategy):
        name = strategy.lower().replace("-", "_")
        name = _SYNONYMS.get(name, name)
        require_choice(_OPTION, name, list(SELECTORS))
        selector = SELECTORS[name](name, options)
    else:
        function = import_object(_OPTION, strategy) if isinstance(strategy, str) else strategy
        if not callable(function):
            raise InputError(f"{_OPTION} is {strategy!r}; give a name, or a function of (candidates, count).")
        selector = FunctionSelector(function, options)
    _require_no_unused_options(selector)
    return selector


def _require_no_unused_options(selector: Selector) -> None:
    for option, value in vars(selector.options).items():
        if value is not None and option not in selector.option_names:
            users = [name for name, cls in SELECTORS.items() if option in cls.option_names]
            raise InputError(
                f"active_learning.{option} is set, and the strategy {selector.name} does not use it. Unset it, or "
                f"choose a strategy that does: {listing(users, len(users))}."
            )
