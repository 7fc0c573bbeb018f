"""Adding up the privacy that updates have spent, and choosing the noise that keeps them within a budget.

Opacus's PRV accountant (Gopi et al., arXiv 2106.02848) gives every epsilon. The *noise multiplier* is the standard
deviation of the noise, divided by the norm to which each row's gradient is clipped.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

from lightning_lora.compat.opacus import prv_epsilon
from lightning_lora.errors import InputError

_EPSILON_TOLERANCE = 0.01
"""How much of the budget may be left unused. This is the accuracy of the accountant itself."""
_LARGEST_NOISE_MULTIPLIER = 1000


class Updates(NamedTuple):
    """A number of consecutive updates that have the same noise and the same sample rate."""

    noise_multiplier: float
    sample_rate: float
    steps: int


@dataclass(frozen=True)
class Ledger:
    """The updates that have been made on one set of rows.

    Attributes:
        delta: The delta at which their epsilon is stated.
        history: The updates, from first to last.
    """

    delta: float
    history: tuple[Updates, ...] = ()

    @property
    def epsilon(self) -> float:
        """The epsilon that the updates have spent."""
        return _epsilon(self)

    @property
    def steps(self) -> int:
        """The number of updates."""
        return sum(updates.steps for updates in self.history)

    def after(self, updates: Updates) -> Self:
        """Return the ledger with these further updates."""
        if self.history and self.history[-1]._replace(steps=updates.steps) == updates:
            joined = updates._replace(steps=self.history[-1].steps + updates.steps)
            return replace(self, history=(*self.history[:-1], joined))
        return replace(self, history=(*self.history, updates))


@lru_cache(maxsize=1024)
def _epsilon(ledger: Ledger) -> float:
    return prv_epsilon(ledger.history, ledger.delta) if ledger.history else 0.0


def highest_spending(ledgers: Collection[Ledger]) -> dict[str, float]:
    """Return the ``epsilon`` and ``delta`` that hold for every row, if each row is in only one of the ledgers."""
    return {
        "epsilon": max((ledger.epsilon for ledger in ledgers), default=0.0),
        "delta": max((ledger.delta for ledger in ledgers), default=0.0),
    }


def default_delta(rows: int) -> float:
    """Return a delta that is well below one over the number of rows, at which publishing a whole row would be allowed.

    Example:
        >>> default_delta(2_000), default_delta(1_000_000)
        (1e-05, 1e-07)
    """
    return min(1e-5, 1 / (10 * rows))


def choose_noise_multiplier(ledger: Ledger, sample_rate: float, steps: int, budget: float) -> float:
    """Return the noise multiplier with which ``steps`` further updates use up the ledger's ``budget`` of epsilon."""

    def total_epsilon(noise_multiplier: float) -> float:
        return ledger.after(Updates(noise_multiplier, sample_rate, steps)).epsilon

    # The search starts from the latest value, so that a run which goes on as planned keeps its noise.
    noise_multiplier = ledger.history[-1].noise_multiplier if ledger.history else 1.0
    too_low = 0.0
    enough = math.inf
    while not budget - _EPSILON_TOLERANCE <= (epsilon := total_epsilon(noise_multiplier)) <= budget:
        if epsilon <= budget:
            enough = noise_multiplier
        else:
            too_low = noise_multiplier
        if too_low > _LARGEST_NOISE_MULTIPLIER or ledger.epsilon > budget - _EPSILON_TOLERANCE:
            raise InputError(
                f"privacy.epsilon is {budget:g}, of which {ledger.epsilon:.3g} is spent already, and the rest is too "
                f"little for {steps:,} more updates. Raise it, or train less."
            )
        if math.isclose(too_low, enough, rel_tol=1e-6):
            return enough
        noise_multiplier = 2 * too_low if enough == math.inf else (too_low + enough) / 2
    return noise_multiplier
