"""Measure the accuracy of federated MiniLM on 2,000 rows of 20 Banking77 intents: 10 clients, 10 rounds of one epoch.

`aggregators`: compare each aggregator with central training and with each client training alone, on a Dirichlet split.
`conflict`: check whether clustering separates clients that disagree. Every second client's labels are shifted by one.
`shuffled`: check whether a client whose labels are shuffled among its rows gets the lowest contribution.

Unless they are given here, all settings of training are those of the presets `classify` and `federated`.

The data is `train.csv` and `test.csv` of Casanueva et al. (github.com/PolyAI-LDN/task-specific-datasets,
`banking_data`).
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from harness import (
    Rows,
    add_scratch_argument,
    banking_intents,
    load_or_compute,
    make_parser,
    print_header,
    print_row,
    quiet_trainer,
    read_csv,
    read_json,
)
from lightning.pytorch import seed_everything

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import FederatedRounds
from lightning_lora.datamodules import ClassificationDataModule
from lightning_lora.federated.partition import dirichlet
from lightning_lora.federated.registry import AGGREGATORS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
INTENTS = 20
TRAINING_ROWS = 2000
CLIENTS = 10
ROUNDS = 10
DIRICHLET_BETA = 0.3

# The name of a federated method -> its options for `FederatedRounds`.
METHODS: dict[str, dict[str, Any]] = {name: {"aggregator": name} for name in AGGREGATORS}
METHODS["fedadam"] |= {"server_learning_rate": 0.01}
METHODS["fedhft_half"] = {"aggregator": "fedhft", "keep_ratios": 0.5}
METHODS["no_momentum"] = {"aggregator": "clustered", "server_momentum": 0}
METHODS["no_drift_correction"] = {"aggregator": "clustered", "drift_correction": False}


class Experiment:
    """The rows and settings that all runs share. Each run's result is saved in `--scratch`, and reused from there."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.intents, rows, test_rows = banking_intents(arguments.data, INTENTS)
        self.train_rows = rows[:TRAINING_ROWS]
        self.held_out_rows = rows[TRAINING_ROWS:]
        self.evaluation_rows = self.held_out_rows if arguments.held_out else test_rows

    def split_among_clients(self, seed: int) -> tuple[Rows, Rows]:
        """Return copies of the training rows and the evaluation rows, each with a `client` from a Dirichlet split."""
        rows = self.train_rows + self.evaluation_rows
        labels = np.array([self.intents.index(row["category"]) for row in rows])
        clients = dirichlet(labels, TRAINING_ROWS, CLIENTS, DIRICHLET_BETA, 1, seed)
        rows = [row | {"client": str(client)} for row, client in zip(rows, clients, strict=True)]
        return rows[:TRAINING_ROWS], rows[TRAINING_ROWS:]

    def train(self, name: str, seed: int, train: Rows, validation: Rows, **federated_options: Any) -> dict[str, Any]:
        """Train a classifier, and return its final metrics and its `federated/` output folder as `folder`.

        Without `federated_options`, the training is a plain fit.
        """
        arguments = self.arguments
        root = arguments.scratch / f"{name}_{seed}"

        def compute() -> dict[str, Any]:
            seed_everything(seed, verbose=False)
            lora = {"target_modules": "all-linear"}
            module = LoRAClassifier(MODEL, lora=lora, learning_rate=arguments.learning_rate, labels=self.intents)
            data = ClassificationDataModule(train, validation, group_column="client", batch_size=16)
            trainer = quiet_trainer(
                root,
                callbacks=[self._make_callback(federated_options)] if federated_options else [],
                max_epochs=ROUNDS,
                check_val_every_n_epoch=ROUNDS,
                precision=arguments.precision,
            )
            trainer.fit(module, data)
            metrics = {metric: float(value) for metric, value in trainer.callback_metrics.items()}
            return {**metrics, "folder": str(max(root.glob("version_*")) / "federated")}

        return load_or_compute(arguments.scratch / f"{name}_{seed}.json", compute)

    def _make_callback(self, options: dict[str, Any]) -> FederatedRounds:
        # These two options only save time. They do not change what is trained.
        measure_less = {"evaluate_every_n_rounds": ROUNDS, "contribution": False}
        return FederatedRounds(rounds=ROUNDS, **measure_less | self.arguments.options | options)


def train_by_method(experiment: Experiment, method: str, seed: int) -> list[dict[str, Any]]:
    """Return the runs of `alone`, one for each client, or the single run of `central` or of one of `METHODS`."""
    train, validation = experiment.split_among_clients(seed)
    if method != "alone":
        return [experiment.train(method, seed, train, validation, **METHODS.get(method, {}))]
    runs = []
    for client in range(CLIENTS):
        client_rows = [row for row in train if row["client"] == str(client)]
        runs.append(experiment.train(f"alone_{client}", seed, client_rows, validation))
    return runs


def summarise_rounds(folder: Path) -> tuple[int, int, float, str]:
    """Return a run's MB sent and received, its mean aggregation error, and the number of clusters that it formed."""
    rounds = read_csv(folder / "rounds.csv")
    bytes_up = sum(float(row["federated/bytes_up"]) for row in rounds)
    bytes_down = sum(float(row["federated/bytes_down"]) for row in rounds)
    error = mean(float(row["federated/aggregation_error"]) for row in rounds)
    return round(bytes_up / 1e6), round(bytes_down / 1e6), error, rounds[-1].get("federated/clusters", "")


def compare_aggregators(experiment: Experiment) -> None:
    """Print each method's accuracy for each seed, and its traffic and aggregation error for the last seed."""
    seeds = experiment.arguments.seeds
    print_header("Training", *(f"Seed {seed}" for seed in seeds), "Mean", "MB up", "MB down", "Error", "Clusters")
    for method in experiment.arguments.methods:
        accuracies = []
        for seed in seeds:
            runs = train_by_method(experiment, method, seed)
            accuracies.append(mean(run["val/accuracy"] for run in runs))
        summary = summarise_rounds(Path(runs[0]["folder"])) if method in METHODS else [""] * 4
        print_row(method, *accuracies, mean(accuracies), *summary)


def split_with_conflicting_labels(rows: Rows, intents: list[str]) -> Rows:
    """Give the rows to the clients in turn, and replace the label of every second row with the next intent."""
    result = []
    for index, row in enumerate(rows):
        label = (intents.index(row["category"]) + index % 2) % INTENTS
        result.append({"text": row["text"], "category": intents[label], "client": str(index % CLIENTS)})
    return result


def measure_conflicting_clients(experiment: Experiment) -> None:
    """Print each aggregator's accuracy for each seed, where half of the clients have shifted labels."""
    train = split_with_conflicting_labels(experiment.train_rows, experiment.intents)
    validation = split_with_conflicting_labels(experiment.evaluation_rows, experiment.intents)

    print_header("Aggregator", "Seed", "Personalised accuracy", "Worst client", "Each client's cluster")
    for method in (method for method in experiment.arguments.methods if method in METHODS):
        for seed in experiment.arguments.seeds:
            run = experiment.train(f"conflict_{method}", seed, train, validation, **METHODS[method])
            memberships = read_json(Path(run["folder"], "manifest.json"))["memberships"]
            clusters = " ".join(map(str, np.argmax(memberships, 1))) if memberships else ""
            print_row(method, seed, run["personalised/accuracy"], run["personalised/accuracy_worst"], clusters)


def shuffle_one_clients_labels(rows: Rows, seed: int) -> str:
    """Shuffle the labels among the rows of one random client, in place, and return that client."""
    generator = random.Random(seed)
    client = str(generator.randrange(CLIENTS))
    client_rows = [row for row in rows if row["client"] == client]
    labels = generator.sample([row["category"] for row in client_rows], len(client_rows))
    for row, label in zip(client_rows, labels, strict=True):
        row["category"] = label
    return client


def mean_contributions(folder: Path) -> dict[str, float]:
    """Return each client's mean contribution over the rounds of a run."""
    contributions = defaultdict(list)
    for row in read_csv(folder / "clients.csv"):
        contributions[row["client"]].append(float(row["contribution"]))
    return {client: mean(values) for client, values in contributions.items()}


def measure_shuffled_client(experiment: Experiment) -> None:
    """Print, for each seed, how the contribution of a client with shuffled labels compares with the others'."""
    print_header("Seed", "Shuffled client", "Its place", "Its contribution", "The others' lowest", "Their mean")
    for seed in experiment.arguments.seeds:
        train, validation = experiment.split_among_clients(seed)
        client = shuffle_one_clients_labels(train, seed)
        run = experiment.train("shuffled", seed, train, validation, contribution=True, trusted=experiment.held_out_rows)
        contributions = mean_contributions(Path(run["folder"]))
        shuffled = contributions.pop(client)
        others = contributions.values()
        place = 1 + sum(other > shuffled for other in others)
        print_row(seed, client, f"{place} of {CLIENTS}", shuffled, min(others), mean(others))


def main() -> None:
    tasks = {
        "aggregators": compare_aggregators,
        "conflict": measure_conflicting_clients,
        "shuffled": measure_shuffled_client,
    }
    methods = ["central", "alone", *METHODS]
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, required=True, help="the folder with train.csv and test.csv")
    add_scratch_argument(parser)
    parser.add_argument(
        "--held_out", action="store_true", help="evaluate on the unused rows of train.csv, to choose settings"
    )
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[0, 1, 2], help="the random seeds for the split and training"
    )
    parser.add_argument(
        "--ways", dest="methods", nargs="+", choices=methods, default=methods, help="the methods to compare"
    )
    parser.add_argument("--learning_rate", type=float, help="the learning rate, in place of the preset's")
    parser.add_argument("--options", type=json.loads, default={}, help="options of FederatedRounds, as a JSON object")
    parser.add_argument("--precision", default="bf16-mixed", help="the Trainer's precision")
    arguments = parser.parse_args()
    tasks[arguments.task](Experiment(arguments))


if __name__ == "__main__":
    main()
