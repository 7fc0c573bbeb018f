"""The progress of a federated run: its phase, the metrics of its finished rounds, and its best round.

In each *round*, the clients train and upload their weights, and the server aggregates those into the *global* model. A
client's *personalised* model is the one that it gets back from the server.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from lightning_lora.core.text import listing
from lightning_lora.errors import InputError
from lightning_lora.federated.arrays import Arrays
from lightning_lora.federated.clients import ClientPartition

Metrics = dict[str, Any]

_FALLBACK_MONITORS = ("personalised/loss", "global/loss")
_LOWER_IS_BETTER = ("loss", "error", "spread")


class RoundMetrics(NamedTuple):
    """The metrics of one round as a whole, and those of each client by its index."""

    overall: Metrics
    clients: dict[int, Metrics]


class Phase(Enum):
    """Where a run is within a round."""

    BETWEEN_ROUNDS = auto()
    """Every round so far is recorded. Only a checkpoint from this phase can be resumed."""
    TRAINING = auto()
    """The clients are training."""
    AGGREGATED = auto()
    """The uploads are aggregated, and the round waits for the global model's validation."""


def global_metric_name(validation_name: str) -> str:
    """Return the name under which a metric of the Trainer's validation is recorded for the global model.

    Example:
        >>> global_metric_name("val/loss")
        'global/loss'
    """
    return "global/" + re.sub("^val[/_]", "", validation_name)


@dataclass
class BestRound:
    """Follows one metric over the evaluated rounds.

    Attributes:
        monitor: The metric that the user chose. If a round lacks it, the personalised or else the global loss is used.
        mode: Whether that metric is best at its ``min`` or ``max``. By default this follows from its name.
        is_required: Whether ``monitor`` was given as ``federated.monitor``, so that a round without it is an error.
        record: The best round's ``monitor``, ``score``, ``round``, ``step`` and checkpoint ``path``.
        server_arrays: The aggregator's state after the best round. It is kept only if the user chose the metric.
        error: The error to raise, once the round is saved, if a required metric turned out not to exist.
    """

    monitor: str | None = None
    mode: str | None = None
    is_required: bool = False
    record: dict[str, Any] | None = None
    server_arrays: Arrays | None = None
    error: InputError | None = None

    def is_round(self, number: int) -> bool:
        """Return whether the round with this number, counted from 1, is the best so far."""
        return self.record is not None and self.record["round"] == number

    def update(self, metrics: Mapping[str, float], number: int, step: int, path: Path, server_arrays: Arrays) -> None:
        """Compare an evaluated round with the best one. ``path`` is where the best round's checkpoint is saved."""
        if self.is_required and self.monitor not in metrics:
            self.error = InputError(f"federated.monitor is {self.monitor!r}; choose from {listing(metrics, 30)}.")
            return
        monitor = next((name for name in (self.monitor, *_FALLBACK_MONITORS) if name in metrics), None)
        if monitor is None or not self._is_improvement(monitor, metrics[monitor]):
            return
        self.record = {"monitor": monitor, "score": metrics[monitor], "round": number, "step": step, "path": str(path)}
        self.server_arrays = None
        if monitor == self.monitor:
            self.server_arrays = {name: array.clone() for name, array in server_arrays.items()}

    def _is_improvement(self, monitor: str, score: float) -> bool:
        if not math.isfinite(score):
            return False
        if self.record is None or self.record["monitor"] != monitor:
            return True
        if self._mode_of(monitor) == "max":
            return score > self.record["score"]
        return score < self.record["score"]

    def _mode_of(self, monitor: str) -> str:
        # The user's mode does not apply to a fallback that stands in for the user's own metric.
        if self.mode and self.monitor in (None, monitor):
            return self.mode
        return "min" if any(word in monitor for word in _LOWER_IS_BETTER) else "max"


@dataclass
class RoundState:
    """What a federated run has done so far.

    Attributes:
        best: The best round.
        phase: Where the run is within a round.
        rounds: The metrics of each finished round, which are the lines of ``rounds.csv``.
        client_lines: The metrics of each client in each finished round, which are the lines of ``clients.csv``.
    """

    best: BestRound = field(default_factory=BestRound)
    phase: Phase = Phase.BETWEEN_ROUNDS
    rounds: list[Metrics] = field(default_factory=list)
    client_lines: list[Metrics] = field(default_factory=list)
    _pending: RoundMetrics = field(default_factory=lambda: RoundMetrics({}, {}))

    def start_round(self) -> None:
        """Enter the phase in which the clients train."""
        self.phase = Phase.TRAINING

    def finish_aggregation(self, metrics: RoundMetrics) -> None:
        """Hold the metrics of an aggregated round until :meth:`finish_round` adds those of its validation."""
        self.phase = Phase.AGGREGATED
        self._pending = metrics

    def finish_round(self, validation: Mapping[str, float], partition: ClientPartition) -> Metrics:
        """Record the aggregated round with the global model's ``validation`` metrics, and return all its metrics."""
        overall = self._pending.overall | {global_metric_name(name): value for name, value in validation.items()}
        number = len(self.rounds) + 1
        self.rounds.append({"round": number, **overall})
        for index, metrics in sorted(self._pending.clients.items()):
            line = {"round": number, "client": partition.names[index], "rows": partition.sizes[index]}
            self.client_lines.append(line | metrics)
        self.phase = Phase.BETWEEN_ROUNDS
        return overall

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain values and tensors, for a checkpoint."""
        return {
            "is_between_rounds": self.phase is Phase.BETWEEN_ROUNDS,
            "rounds": list(self.rounds),
            "lines": list(self.client_lines),
            "best": self.best.record,
            "best_server": self.best.server_arrays,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a state that was saved between rounds. Its best model is dropped if the monitor has changed."""
        self.rounds = list(state["rounds"])
        self.client_lines = list(state["lines"])
        self.best.record = state["best"]
        if state.get("best_server") and state["best"]["monitor"] == self.best.monitor:
            self.best.server_arrays = {name: array.cpu() for name, array in state["best_server"].items()}
