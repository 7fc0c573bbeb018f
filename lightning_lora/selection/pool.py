"""The pool: which rows are labelled, and in which round each was chosen."""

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
    """The labelled and the unlabelled rows are disjoint, and together they are ``rows``.

    Attributes:
        rows: The ids of all candidates, ascending.
        fingerprint: Of the input that they are from.
        rounds: The ids that each round added, ascending.
    """

    rows: Ids
    fingerprint: str
    rounds: list[Ids] = field(default_factory=list)

    @property
    def labeled(self) -> Ids:
        return self.labeled_in(len(self.rounds))

    @property
    def unlabeled(self) -> Ids:
        return np.setdiff1d(self.rows, self.labeled, assume_unique=True)

    def labeled_in(self, rounds: int) -> Ids:
        """By the first so many rounds, ascending."""
        return np.sort(np.concatenate([self.rows[:0], *self.rounds[:rounds]]))

    def checked(self, chosen: Iterable[Any], chooser: str) -> Ids:
        """``chosen`` in ascending order, if each is the id of an unlabelled row and comes once."""
        ids = list(chosen.tolist() if hasattr(chosen, "tolist") else chosen)
        if wrong := [row for row in ids if isinstance(row, bool) or not isinstance(row, Integral)]:
            raise InputError(f"{chooser} gave {listing(wrong)}. Give row ids, and neither scores nor a mask.")
        found = np.sort(np.array(ids, dtype=np.int64))
        faults = {
            "more than once": [row for row, count in Counter(ids).items() if count > 1],
            "which is not in the pool": np.setdiff1d(found, self.rows).tolist(),
            "which is labelled already": np.intersect1d(found, self.labeled).tolist(),
        }
        for fault, rows in faults.items():
            if rows:
                raise InputError(
                    f"{chooser} gave row {listing(rows)}, {fault}. Give ids of unlabelled rows, each once."
                )
        return found

    def add(self, chosen: Iterable[Any], chooser: str = "A round") -> None:
        self.rounds.append(self.checked(chosen, chooser))
