"""Opacus's accountant, without the side effects of importing and calling it."""

import logging
import warnings
from collections.abc import Iterable


def prv_epsilon(history: Iterable[tuple[float, float, int]], delta: float) -> float:
    """Return the epsilon of ``PRVAccountant`` for entries of a noise multiplier, a sample rate and a step count."""
    # Importing Opacus calls `logging.basicConfig`, which leaves the root logger alone only if that has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        from opacus.accountants import PRVAccountant
    finally:
        logging.root.removeHandler(placeholder)

    accountant = PRVAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings():
        # These warnings are about the size of its grid, and about log(0) at a sample rate of 1. The bound still holds.
        warnings.filterwarnings("ignore", module="opacus")
        return float(accountant.get_epsilon(delta))
