"""What federated rounds write to the run's ``federated/`` folder, to its loggers and to the terminal.

A client's *local* model is the one that it has just trained, its *personalised* model is the one that it gets back from
the server, and the *global* model is the server's result for all clients. A client's *contribution* estimates by how
much its update lowers the loss of trusted rows. Its *memberships* are its shares in the clusters of clients, if the
server forms any. A *client line* is a line of ``clients.csv``: one client's metrics in one round.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from lightning_lora.core.files import write_csv, write_json
from lightning_lora.core.text import counted, one_line
from lightning_lora.federated.clients import ClientPartition
from lightning_lora.federated.plots import memberships_image, partition_image
from lightning_lora.federated.round_state import Metrics, RoundState
from lightning_lora.runtime.run_folder import run_folder
from lightning_lora.runtime.tensorboard import log_image, log_scalars

VERSION = 1
FOLDER = "federated"
LAST_CHECKPOINT = "round.ckpt"
BEST_CHECKPOINT = "best.ckpt"

_MAX_CONTRIBUTION_CURVES = 100
_MAX_CLIENTS_IN_SUMMARY = 3
_MODELS = ("local", "personalised", "global")


class FederatedOutputs:
    """Writes a run's tables, plots and manifest. All ranks may call it, and only rank 0 writes.

    Args:
        trainer: The Trainer whose folder and loggers are written to.
        partition: The clients' names and rows.
        metadata: Entries of the manifest that identify the aggregator, the base model and the rows.
    """

    def __init__(self, trainer: Trainer, partition: ClientPartition, metadata: Mapping[str, Any]) -> None:
        self.folder = run_folder(trainer) / FOLDER
        self._trainer = trainer
        self._partition = partition
        self._metadata = metadata
        self._logged_rounds = 0
        self._logged_client_lines = 0

    def save_partition(self) -> None:
        """Write ``partition.png``, and ``partition.json`` unless each client's rows are private to its process."""
        if not self._trainer.is_global_zero:
            return
        partition = self._partition
        counts = partition.class_counts if partition.classes else np.array(partition.sizes)[:, None]
        image = partition_image(counts, partition.names, partition.classes or ["All"])
        log_image(self._trainer, self.folder / "partition.png", image, step=0)
        if not partition.is_private:
            ids = {
                name: {"train": partition.train[client], "validation": partition.validation[client]}
                for client, name in enumerate(partition.names)
            }
            write_json(self.folder / "partition.json", ids)

    def save_rounds(self, state: RoundState, memberships: Tensor | None) -> None:
        """Bring the tables, the loggers and the manifest up to date with the rounds that have finished."""
        if not self._trainer.is_global_zero:
            return
        write_csv(self.folder / "rounds.csv", state.rounds)
        write_csv(self.folder / "clients.csv", state.client_lines)
        if memberships is not None:
            image = memberships_image(memberships.numpy(), self._partition.names)
            log_image(self._trainer, self.folder / "memberships.png", image, step=len(state.rounds))
        self._log(state)
        manifest = {
            "format": "lightning_lora.federated",
            "version": VERSION,
            **self._metadata,
            "round": len(state.rounds),
            "best": state.best.record,
            "clients": dict(zip(self._partition.names, self._partition.sizes, strict=True)),
            "memberships": None if memberships is None else memberships.tolist(),
        }
        write_json(self.folder / "manifest.json", manifest)

    def summary(self, state: RoundState, clusters: int) -> str:
        """Return the summary that is printed at the end of a run. It is empty if no round has finished."""
        if not state.rounds:
            return ""
        megabytes = sum(metrics["federated/bytes_up"] for metrics in state.rounds) / 1e6
        lines = [
            f"{self._metadata['aggregator']}: {counted(len(state.rounds), 'round')} with "
            f"{counted(len(self._partition.names), 'client')}, who sent {megabytes:,.1f} MB."
        ]
        if clusters > 1:
            lines.append(
                f"The clients form {clusters} clusters, whose models are in {self.folder / 'cluster_<number>'}. "
                "The global model is their mean, and may suit none of them."
            )

        last = state.rounds[-1]
        metric = "accuracy" if any(f"{model}/accuracy" in last for model in _MODELS) else "loss"
        values = [f"{model} {last[f'{model}/{metric}']:.4g}" for model in _MODELS if f"{model}/{metric}" in last]
        if values:
            lines.append(f"The last round's {metric}: {', '.join(values)}.")

        best = state.best.record
        if best is not None:
            lines.append(f"Round {best['round']} had the best {best['monitor']}, {best['score']:.4g}: {best['path']}")

        contributions = _mean_contributions(state.client_lines)
        lowest = sorted(contributions, key=contributions.__getitem__)[:_MAX_CLIENTS_IN_SUMMARY]
        if lowest:
            named = [f"{one_line(name, 30)} ({contributions[name]:.3g})" for name in lowest]
            lines.append(f"The clients with the lowest mean contribution: {', '.join(named)}.")
        lines.append(f"The metrics of each round and each client are in {self.folder}")
        return "\n".join(lines)

    def _log(self, state: RoundState) -> None:
        """Log the rounds that are not logged yet, which in a resumed run includes those of the checkpoint.

        TensorBoard's step is the round's number. Other loggers get the Trainer's step.
        """
        for metrics in state.rounds[self._logged_rounds :]:
            scalars = {name: value for name, value in metrics.items() if name != "round"}
            log_scalars(self._trainer, scalars, step=metrics["round"])
        self._logged_rounds = len(state.rounds)

        shown_clients = set(self._partition.names[:_MAX_CONTRIBUTION_CURVES])
        for line in state.client_lines[self._logged_client_lines :]:
            if "contribution" in line and line["client"] in shown_clients:
                name = f"contribution/{one_line(line['client'], 60)}"
                log_scalars(self._trainer, {name: line["contribution"]}, step=line["round"])
        self._logged_client_lines = len(state.client_lines)

        for logger in self._trainer.loggers:
            if not isinstance(logger, TensorBoardLogger):
                logger.log_metrics(state.rounds[-1], self._trainer.global_step)
            logger.save()


def _mean_contributions(client_lines: Sequence[Metrics]) -> dict[str, float]:
    """Return each client's mean contribution over the rounds in which its contribution is finite."""
    by_client = defaultdict(list)
    for line in client_lines:
        if math.isfinite(line.get("contribution", math.nan)):
            by_client[line["client"]].append(line["contribution"])
    return {name: sum(values) / len(values) for name, values in by_client.items()}
