"""The pool of active learning: which rows are labelled, and in which round each was chosen.

The *pool* is the set of all training rows. Each *round* chooses some more of them, and trains on all chosen so far.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_lora.core.text import listing
from lightning_lora.errors import InputError

Ids = NDArray[np.int64]


@dataclass
class Pool:
    """The rows to choose from. A row counts as labelled once a round has chosen it.

    Attributes:
        rows: The ids of all the rows, labelled or not, in ascending order.
        fingerprint: A digest of the input that the ids point into.
        rounds: The ids that each round added, in ascending order.

    Example:
        >>> pool = Pool(np.arange(5), fingerprint="")
        >>> pool.add([3, 1])
        >>> pool.labeled.tolist(), pool.unlabeled.tolist()
        ([1, 3], [0, 2, 4])
    """

    rows: Ids
    fingerprint: str
    rounds: list[Ids] = field(default_factory=list)

    @property
    def labeled(self) -> Ids:
        """The ids that any round has chosen, in ascending order."""
        return self.labeled_in(len(self.rounds))

    @property
    def unlabeled(self) -> Ids:
        """The ids that no round has chosen yet, in ascending order."""
        return np.setdiff1d(self.rows, self.labeled, assume_unique=True)

    def labeled_in(self, rounds: int) -> Ids:
        """Return the ids that the first ``rounds`` rounds chose, in ascending order."""
        no_ids = self.rows[:0]
        return np.sort(np.concatenate([no_ids, *self.rounds[:rounds]]))

    def check_choice(self, chosen: Iterable[Any], chooser: str) -> Ids:
        """Return ``chosen`` in ascending order, or raise ``InputError`` unless they are distinct unlabelled ids.

        ``chooser`` is the subject of the error message, such as ``"The strategy margin"``.
        """
        values = list(chosen.tolist() if hasattr(chosen, "tolist") else chosen)
        not_ids = [value for value in values if isinstance(value, bool) or not isinstance(value, Integral)]
        if not_ids:
            raise InputError(f"{chooser} gave {listing(not_ids)}. Give row ids, and neither scores nor a mask.")
        ids = np.sort(np.array(values, dtype=np.int64))
        problems = {
            "more than once": [row for row, count in Counter(values).items() if count > 1],
            "which is not in the pool": np.setdiff1d(ids, self.rows).tolist(),
            "which is labelled already": np.intersect1d(ids, self.labeled).tolist(),
        }
        for problem, rows in problems.items():
            if rows:
                raise InputError(
                    f"{chooser} gave row {listing(rows)}, {problem}. Give ids of unlabelled rows, each once."
                )
        return ids

    def add(self, chosen: Iterable[Any], chooser: str = "A round") -> None:
        """Add a round with these ids, after checking them as :meth:`check_choice` does."""
        self.rounds.append(self.check_choice(chosen, chooser))
