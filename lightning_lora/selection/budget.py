"""How many rows each round of active learning adds.

The *pool* is the set of all training rows, and each training on the rows chosen so far is a *round*.
"""

from dataclasses import dataclass

from lightning_lora.core.text import counted
from lightning_lora.errors import InputError
from lightning_lora.selection.pool import Pool

Size = int | float
"""A number of rows if it is an ``int``, and a share of the pool if it is a ``float``."""


def require_size(option: str, size: Size | None) -> None:
    """Raise ``InputError`` unless ``size`` is unset, a whole number of at least 1, or a share above 0 and up to 1."""
    if size is None:
        return
    is_valid = size >= 1 if isinstance(size, int) else 0 < size <= 1
    if not is_valid:
        raise InputError(
            f"{option} is {size}; give a whole number of rows, or a share of the pool above 0 and up to 1.0."
        )


def row_count(size: Size, pool_size: int) -> int:
    """Return a size as a number of rows.

    Example:
        >>> row_count(30, pool_size=200), row_count(0.1, pool_size=200)
        (30, 20)
    """
    return size if isinstance(size, int) else max(1, round(size * pool_size))


@dataclass(frozen=True, kw_only=True)
class LabelBudget:
    """The size of the first round, the size that each later round adds, and the cap on all of them together."""

    initial_size: Size | None
    query_size: Size
    budget: Size | None

    def __post_init__(self) -> None:
        require_size("active_learning.initial_size", self.initial_size)
        require_size("active_learning.query_size", self.query_size)
        require_size("active_learning.budget", self.budget)

    def require_reachable(self, pool_size: int, rounds: int) -> None:
        """Raise ``InputError`` if the rounds add up to less than the budget, which suggests a mistaken option."""
        first_round = row_count(self.initial_size or self.query_size, pool_size)
        total = first_round + (rounds - 1) * row_count(self.query_size, pool_size)
        if self.budget is not None and total < min(pool_size, row_count(self.budget, pool_size)):
            raise InputError(
                f"active_learning.budget is {self.budget}, a cap, and the rounds come to only {counted(total, 'row')}. "
                "Raise active_learning.initial_size, query_size or rounds."
            )

    def next_count(self, pool: Pool, prelabeled: int) -> int:
        """Return how many rows to choose for the next round.

        Args:
            pool: The rounds so far.
            prelabeled: The number of rows that have a label and are in no round yet. They join the next round without
                being chosen, and count towards the sizes.
        """
        pool_size = len(pool.rows)
        candidates = len(pool.unlabeled) - prelabeled
        if pool.rounds:
            wanted = row_count(self.query_size, pool_size)
        elif self.initial_size is None:
            wanted = 0 if prelabeled else row_count(self.query_size, pool_size)
        else:
            wanted = row_count(self.initial_size, pool_size) - prelabeled
            if wanted > candidates:
                raise InputError(
                    f"active_learning.initial_size is {self.initial_size}, and the pool has "
                    f"{counted(pool_size, 'row')}. Lower it; 1.0 takes them all."
                )
        if self.budget is not None:
            wanted = min(wanted, row_count(self.budget, pool_size) - len(pool.labeled) - prelabeled)
        return max(0, min(wanted, candidates))
