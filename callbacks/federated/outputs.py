"""What the rounds leave in the run's ``federated/``, in its loggers and on the terminal."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_lora.callbacks.federated.clients import Clients
from lightning_lora.callbacks.federated.serving import Figures
from lightning_lora.core.files import write_csv, write_json
from lightning_lora.core.manifest import require_version
from lightning_lora.core.text import counted, one_line
from lightning_lora.federated.plots import memberships_image, partition_image
from lightning_lora.runtime.run_folder import run_folder
from lightning_lora.runtime.tensorboard import log_image, tensorboard_writers

VERSION = 1
FOLDER, LAST, BEST = "federated", "round.ckpt", "best.ckpt"

_MOST_CLIENTS, _MOST_NAMED = 100, 3
_SHOWN = ("local", "personalised", "global")


def require_readable(state: Mapping[str, Any]) -> None:
    require_version("The checkpoint's federated state", state["version"], VERSION)


class FederationRecord:
    """The first process alone writes.

    Attributes:
        rounds: Each one's figures.
        lines: Each client's in each round.
    """

    def __init__(self, trainer: Trainer, clients: Clients, notes: Mapping[str, Any]) -> None:
        self._trainer, self._clients, self._notes = trainer, clients, notes
        self.folder, self._drawn = run_folder(trainer) / FOLDER, (0, 0)
        self.rounds: list[Figures] = []
        self.lines: list[Figures] = []

    def save_partition(self) -> None:
        clients = self._clients
        if not self._trainer.is_global_zero:
            return
        counts = clients.counts if clients.classes else np.array(clients.sizes)[:, None]
        image = partition_image(counts, clients.names, clients.classes or ["All"])
        log_image(self._trainer, self.folder / "partition.png", image, 0)
        if not clients.is_bound:
            parts = {"train": clients.train, "validation": clients.validation}
            ids = {name: {split: parts[split][i] for split in parts} for i, name in enumerate(clients.names)}
            write_json(self.folder / "partition.json", ids)

    def add(self, overall: Figures, clients: Mapping[int, Figures]) -> None:
        number = len(self.rounds) + 1
        self.rounds.append({"round": number, **overall})
        for index in sorted(clients):
            known = {"round": number, "client": self._clients.names[index], "rows": self._clients.sizes[index]}
            self.lines.append(known | clients[index])
        self._trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in overall.items()})

    def save(self, best: Mapping[str, Any] | None, memberships: Any) -> None:
        if not self._trainer.is_global_zero:
            return
        write_csv(self.folder / "rounds.csv", self.rounds)
        write_csv(self.folder / "clients.csv", self.lines)
        if memberships is not None:
            image = memberships_image(memberships.numpy(), self._clients.names)
            log_image(self._trainer, self.folder / "memberships.png", image, len(self.rounds))
        self._log()
        clients = dict(zip(self._clients.names, self._clients.sizes, strict=True))
        manifest = {"format": "lightning_lora.federated", "version": VERSION, **self._notes, "round": len(self.rounds)}
        manifest |= {
            "best": best,
            "clients": clients,
            "memberships": None if memberships is None else memberships.tolist(),
        }
        write_json(self.folder / "manifest.json", manifest)

    def summary(self, best: Mapping[str, Any] | None) -> str:
        last, sent = self.rounds[-1], sum(figures["federated/bytes_up"] for figures in self.rounds)
        metric = "accuracy" if any(f"{kind}/accuracy" in last for kind in _SHOWN) else "loss"
        found = ", ".join(f"{kind} {last[f'{kind}/{metric}']:.4g}" for kind in _SHOWN if f"{kind}/{metric}" in last)
        lines = [
            f"{self._notes['aggregator']}: {counted(len(self.rounds), 'round')} with "
            f"{counted(len(self._clients.names), 'client')}, who sent {sent / 1e6:,.1f} MB."
        ]
        lines += [f"The last round's {metric}: {found}."] * bool(found)
        if best is not None:
            lines.append(
                f"The best {best['monitor']}, {best['score']:.4g}, is of round {best['round']}: {best['path']}"
            )
        if means := _mean_contributions(self.lines):
            lowest = (f"{one_line(name, 30)} ({means[name]:.3g})" for name in sorted(means, key=means.__getitem__))
            lines.append(f"Lowest mean contribution: {', '.join(list(lowest)[:_MOST_NAMED])}.")
        return "\n".join([*lines, f"Each round's and each client's figures are in {self.folder}"])

    def _log(self) -> None:
        """TensorBoard's steps are rounds, and a resumed run draws the earlier ones too."""
        rounds, lines = self._drawn
        scalars = [(name, value, found["round"]) for found in self.rounds[rounds:] for name, value in found.items()]
        shown = set(self._clients.names[:_MOST_CLIENTS])
        for line in self.lines[lines:]:
            if "contribution" in line and line["client"] in shown:
                scalars.append((f"contribution/{one_line(line['client'], 60)}", line["contribution"], line["round"]))
        boards, self._drawn = tensorboard_writers(self._trainer), (len(self.rounds), len(self.lines))
        for board in boards:
            for scalar in (scalar for scalar in scalars if scalar[0] != "round"):
                board.add_scalar(*scalar)
        for logger in self._trainer.loggers:
            if getattr(logger, "experiment", None) not in boards:
                logger.log_metrics(self.rounds[-1], self._trainer.global_step)
            logger.save()


def _mean_contributions(lines: Sequence[Figures]) -> dict[str, float]:
    found = defaultdict(list)
    for line in lines:
        if math.isfinite(line.get("contribution", math.nan)):
            found[line["client"]].append(line["contribution"])
    return {name: sum(values) / len(values) for name, values in found.items()}
