"""Which round was the best so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lora.core.text import listing
from lightning_lora.errors import InputError
from lightning_lora.federated.arrays import Arrays


@dataclass
class BestRound:
    """Follows one figure over the measured rounds.

    Attributes:
        found: The best one's ``monitor``, ``score``, ``round``, ``step`` and ``path``.
        is_required: Whether ``monitor`` was given as ``federated.monitor``, and so has to be one of the figures.
        server: The aggregator's state after the best round. It is kept only if the user chose the figure.
        fault: That no figure has the monitor's name, which only a measured round can show.
    """

    monitor: str | None
    mode: str | None
    is_required: bool
    found: dict[str, Any] | None = None
    server: Arrays | None = None
    fault: InputError | None = None

    def is_round(self, number: int) -> bool:
        return self.found is not None and self.found["round"] == number

    def note(self, figures: Mapping[str, float], number: int, step: int, path: Path, server: Arrays) -> None:
        """Take note of a measured round, whose checkpoint will be ``path`` if it is the best."""
        if self.is_required and self.monitor not in figures:
            self.fault = InputError(f"federated.monitor is {self.monitor!r}; choose from {listing(figures, 30)}.")
            return
        monitor = next((name for name in (self.monitor, "personalised/loss", "global/loss") if name in figures), None)
        if monitor is None:
            return
        is_lowest_best = any(word in monitor for word in ("loss", "error", "spread"))
        mode = (self.monitor in (None, monitor) and self.mode) or ("min" if is_lowest_best else "max")
        score, best, sign = figures[monitor], self.found, 1 if mode == "max" else -1
        if math.isfinite(score) and (best is None or best["monitor"] != monitor or sign * score > sign * best["score"]):
            self.found = {"monitor": monitor, "score": score, "round": number, "step": step, "path": str(path)}
            self.server = {name: array.clone() for name, array in server.items()} if monitor == self.monitor else None
