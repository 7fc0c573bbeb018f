"""Which round was the best so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lora.errors import InputError, listing


@dataclass
class BestRound:
    """Follows one figure over the measured rounds.

    Attributes:
        found: The best one's ``monitor``, ``score``, ``round`` and ``path``.
        fault: That no figure has the monitor's name, which only a measured round can show.
    """

    monitor: str | None
    mode: str | None
    found: dict[str, Any] | None = None
    fault: InputError | None = None

    def is_round(self, number: int) -> bool:
        return self.found is not None and self.found["round"] == number

    def note(self, figures: Mapping[str, float], number: int, path: Path) -> None:
        usual = (name for name in ("personalised/loss", "global/loss") if name in figures)
        if (monitor := self.monitor or next(usual, None)) is None:
            return
        if monitor not in figures:
            self.fault = InputError(f"federated.monitor is {monitor!r}; choose from {listing(figures, 30)}.")
            return
        mode = self.mode or ("min" if any(word in monitor for word in ("loss", "error", "spread")) else "max")
        score, best, sign = figures[monitor], self.found, 1 if mode == "max" else -1
        if math.isfinite(score) and (best is None or best["monitor"] != monitor or sign * score > sign * best["score"]):
            self.found = {"monitor": monitor, "score": score, "round": number, "path": str(path)}
