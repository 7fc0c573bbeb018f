"""What federation costs. Times are the processor's, so run it on one thread.

`merge`: 50 clients of rank 16 on a 4096 x 4096 layer, in factors and densely.
`round`: MiniLM's rounds of 10 clients, beside the same number of steps of a plain fit.
`memory`: the peak resident set with 10 clients and with 100, and at the end of each round.

`--data` is a file of texts with labels, such as `train.csv` of Banking77 (Casanueva et al.,
github.com/PolyAI-LDN/task-specific-datasets). 2,000 of its rows are used.
"""

import argparse
import random
import resource
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
from command import apart, quiet_trainer, read_csv, table_head, table_row
from lightning.pytorch.callbacks import LambdaCallback

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import FederatedRounds
from lightning_lora.datamodules import ClassificationDataModule
from lightning_lora.federated.lowrank import LowRank, exact_sum, truncated_svd

MODEL, ROWS = "sentence-transformers/all-MiniLM-L6-v2", 2000
LAYER_WIDTH = 4096
CLIENT_COUNTS = (10, 100)


def merge() -> None:
    torch.manual_seed(0)
    terms = [LowRank(torch.randn(LAYER_WIDTH, 16), torch.randn(16, LAYER_WIDTH)) for _ in range(50)]
    began = time.process_time()
    (left, right), _ = truncated_svd(exact_sum(terms), 16)
    middle = time.process_time()
    u, s, vt = torch.linalg.svd(torch.cat([term.left for term in terms], 1) @ torch.cat([term.right for term in terms]))
    ours, dense, exact = middle - began, time.process_time() - middle, u[:, :16] * s[:16] @ vt[:16]
    table_head("Seconds in factors", "Dense", "Ratio", "Relative difference")
    table_row(ours, dense, dense / ours, f"{(left @ right - exact).norm() / exact.norm():.0e}")


def fit(data: Path, rounds: int, federated: dict[str, Any]) -> tuple[list[float], list[float], float]:
    """For each epoch, the seconds per step and the resident GB at its end; and the peak GB."""
    marks, resident = [], []

    def mark(trainer: Any, *_: Any) -> None:
        marks.append((time.process_time(), trainer.global_step))
        resident.append(psutil.Process().memory_info().rss / 1e9)

    callbacks = [LambdaCallback(on_train_epoch_start=mark, on_train_end=mark)]
    callbacks += [FederatedRounds(rounds=rounds, **federated)] if federated else []
    rows = ClassificationDataModule(random.Random(0).sample(read_csv(data), ROWS), batch_size=20)
    with tempfile.TemporaryDirectory() as folder:
        module = LoRAClassifier(MODEL, lora={"target_modules": "all-linear"})
        quiet_trainer(Path(folder), callbacks=callbacks, max_epochs=rounds).fit(module, rows)
    seconds = [(end - start) / (last - first) for (start, first), (end, last) in pairwise(marks)]
    return seconds, resident[1:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("merge", "round", "memory"))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--aggregators", nargs="+", default=["fedhft", "fedavg"])
    arguments = parser.parse_args()
    if arguments.task == "merge":
        merge()
    elif arguments.data is None:
        parser.error(f"{arguments.task} needs --data")
    elif arguments.task == "round":
        table_head("Training", "Seconds a step, in the best epoch after the first", "Added")
        table_row("plain", plain := min(apart(fit, arguments.data, arguments.rounds, {})[0][1:]), "")
        for name in arguments.aggregators:
            seconds = min(apart(fit, arguments.data, arguments.rounds, {"aggregator": name})[0][1:])
            table_row(name, seconds, f"{seconds / plain - 1:.1%}")
    else:
        table_head("Clients", "Peak GB", "GB after each round")
        for clients in CLIENT_COUNTS:
            options = {"aggregator": arguments.aggregators[0], "num_clients": clients}
            _, resident, peak = apart(fit, arguments.data, arguments.rounds, options)
            table_row(clients, peak, ", ".join(f"{value:.2f}" for value in resident))


if __name__ == "__main__":
    main()
