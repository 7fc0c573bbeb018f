"""Measure the time and memory that federated training adds. Times are CPU time, so run it on one thread.

`merge`: merge 50 clients' updates of rank 16 for a 4096 x 4096 layer, both from their factors and as a dense matrix.
`round`: time a step of MiniLM in federated rounds of 10 clients, and in a plain fit.
`memory`: print the resident memory at its peak and after each round, with 10 clients and with 100.

`--data` is a CSV file of texts with labels, such as `train.csv` of Banking77 (Casanueva et al.,
github.com/PolyAI-LDN/task-specific-datasets). 2,000 of its rows are used.
"""

import argparse
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from harness import (
    call_in_new_process,
    make_parser,
    peak_resident_bytes,
    print_header,
    print_row,
    quiet_trainer,
    read_csv,
)
from lightning.pytorch.callbacks import LambdaCallback

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import FederatedRounds
from lightning_lora.datamodules import ClassificationDataModule
from lightning_lora.federated.lowrank import LowRank, exact_sum, truncated_svd

# The `merge` task.
MERGED_CLIENTS = 50
RANK = 16
LAYER_WIDTH = 4096

# The `round` and `memory` tasks.
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRAINING_ROWS = 2000
CLIENT_COUNTS = (10, 100)


class FitCost(NamedTuple):
    """The cost of a fit. The two lists have one value for each epoch, which in a federated fit is a round."""

    seconds_per_step: list[float]
    resident_gigabytes: list[float]
    peak_gigabytes: float


def compare_merges(_: argparse.Namespace) -> None:
    """Print the time of a truncated SVD of the clients' summed updates, from their factors and from the dense sum."""
    torch.manual_seed(0)
    updates = [LowRank(torch.randn(LAYER_WIDTH, RANK), torch.randn(RANK, LAYER_WIDTH)) for _ in range(MERGED_CLIENTS)]

    start = time.process_time()
    (left, right), _ = truncated_svd(exact_sum(updates), RANK)
    factored_seconds = time.process_time() - start

    start = time.process_time()
    dense_sum = torch.cat([update.left for update in updates], 1) @ torch.cat([update.right for update in updates])
    u, s, vt = torch.linalg.svd(dense_sum)
    dense_seconds = time.process_time() - start

    expected = u[:, :RANK] * s[:RANK] @ vt[:RANK]
    difference = (left @ right - expected).norm() / expected.norm()
    print_header("Seconds in factors", "Dense", "Ratio", "Relative difference")
    print_row(factored_seconds, dense_seconds, dense_seconds / factored_seconds, f"{difference:.0e}")


def measure_fit(arguments: argparse.Namespace, federated_options: dict[str, Any] | None) -> FitCost:
    """Train for `--rounds` epochs, with `FederatedRounds` if it has options, and return the cost."""
    times_and_steps = []
    resident_gigabytes = []

    def record(trainer: Any, *_: Any) -> None:
        times_and_steps.append((time.process_time(), trainer.global_step))
        resident_gigabytes.append(psutil.Process().memory_info().rss / 1e9)

    callbacks = [LambdaCallback(on_train_epoch_start=record, on_train_end=record)]
    if federated_options:
        callbacks.append(FederatedRounds(rounds=arguments.rounds, **federated_options))
    data = ClassificationDataModule(random.Random(0).sample(read_csv(arguments.data), TRAINING_ROWS), batch_size=20)
    with tempfile.TemporaryDirectory() as folder:
        module = LoRAClassifier(MODEL, lora={"target_modules": "all-linear"})
        quiet_trainer(Path(folder), callbacks=callbacks, max_epochs=arguments.rounds).fit(module, data)

    seconds_per_step = [
        (end_time - start_time) / (end_step - start_step)
        for (start_time, start_step), (end_time, end_step) in pairwise(times_and_steps)
    ]
    return FitCost(seconds_per_step, resident_gigabytes[1:], peak_resident_bytes() / 1e9)


def compare_step_times(arguments: argparse.Namespace) -> None:
    """Print the time of a step in a plain fit and with each aggregator."""

    def best_step_seconds(federated_options: dict[str, Any] | None) -> float:
        cost = call_in_new_process(measure_fit, arguments, federated_options)
        return min(cost.seconds_per_step[1:])  # The first epoch is the warm-up.

    print_header("Training", "Seconds a step, in the best epoch after the first", "Added")
    plain = best_step_seconds(None)
    print_row("plain", plain, "")
    for aggregator in arguments.aggregators:
        seconds = best_step_seconds({"aggregator": aggregator})
        print_row(aggregator, seconds, f"{seconds / plain - 1:.1%}")


def compare_memory(arguments: argparse.Namespace) -> None:
    """Print the memory of the first aggregator, for each number of clients."""
    print_header("Clients", "Peak GB", "GB after each round")
    for clients in CLIENT_COUNTS:
        options = {"aggregator": arguments.aggregators[0], "num_clients": clients}
        cost = call_in_new_process(measure_fit, arguments, options)
        print_row(clients, cost.peak_gigabytes, ", ".join(f"{value:.2f}" for value in cost.resident_gigabytes))


def main() -> None:
    tasks = {"merge": compare_merges, "round": compare_step_times, "memory": compare_memory}
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, help="the CSV file of rows, which `round` and `memory` need")
    parser.add_argument("--rounds", type=int, default=3, help="the number of rounds; `round` needs at least 2")
    parser.add_argument(
        "--aggregators",
        nargs="+",
        default=["clustered", "fedhft"],
        help="the aggregators; `memory` uses only the first",
    )
    arguments = parser.parse_args()
    if arguments.task != "merge" and arguments.data is None:
        parser.error(f"{arguments.task} needs --data")
    tasks[arguments.task](arguments)


if __name__ == "__main__":
    main()
