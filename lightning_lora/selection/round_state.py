"""The progress of an active-learning run: which round it is in, and the learning curve so far.

Each *round* is one training on the rows chosen so far. The learning *curve* has each round's validation metrics.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

CurvePoint = dict[str, float]
"""A round on the learning curve: its number as ``round``, its count of training rows as ``labels``, and its metrics."""


def metric_names(curve: list[CurvePoint]) -> list[str]:
    """Return the names of the metrics that any point of a learning curve has."""
    names = dict.fromkeys(name for point in curve for name in point)
    return [name for name in names if name not in ("round", "labels")]


@dataclass
class SelectionState:
    """What an active-learning run has trained so far. The rows that it has chosen are in its ``Pool``.

    Attributes:
        number: The round that started last, counted from 1.
        is_between_rounds: Whether that round has finished, or training has not started yet.
        metrics: The latest validation metrics of the current epoch.
        curve: A point for each finished round.
        initial_weights: The trained parameters before the first round, if every round restarts from them.
        weights_round: The round whose weights the run ended on. It is ``None`` until training ends.
    """

    number: int = 1
    is_between_rounds: bool = True
    metrics: dict[str, float] = field(default_factory=dict)
    curve: list[CurvePoint] = field(default_factory=list)
    initial_weights: dict[str, Tensor] = field(default_factory=dict)
    weights_round: int | None = None

    def start_epoch(self, number: int) -> None:
        """Record that an epoch of the round with this ``number`` has started."""
        self.number = number
        self.is_between_rounds = False
        self.metrics = {}

    def record_point(self, labels: int) -> None:
        """Put the current round on the curve, in place of any earlier point for it."""
        self.curve[self.number - 1 :] = [{"round": self.number, "labels": labels, **self.metrics}]

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain values and tensors, for a checkpoint."""
        return {
            "begun": self.number,
            "weights_round": self.weights_round,
            "is_between_rounds": self.is_between_rounds,
            "curve": list(self.curve),
            "initial": self.initial_weights,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a saved state, so that training can continue from it."""
        self.number = state["begun"]
        self.is_between_rounds = state["is_between_rounds"]
        self.curve = list(state["curve"])
        self.initial_weights = state["initial"]
