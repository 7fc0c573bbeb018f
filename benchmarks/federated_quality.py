"""Federated MiniLM on 2,000 rows of 20 Banking77 intents: 10 clients, 10 rounds of one epoch.

The data is `train.csv` and `test.csv` of Casanueva et al. (github.com/PolyAI-LDN/task-specific-datasets,
`banking_data`). Choose settings with `--held_out`, which measures on the intents' other training rows.

`aggregators`: each of them, with a Dirichlet split, beside central training and each client alone.
`conflict`: every other client calls each intent by the next one's name. The labels are generated.
`shuffled`: one client's labels are shuffled among its rows.
"""

import argparse
import json
import random
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from command import kept, quiet_trainer, read_csv, table_head, table_row
from lightning.pytorch import seed_everything

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import FederatedRounds
from lightning_lora.datamodules import ClassificationDataModule
from lightning_lora.federated.partition import dirichlet
from lightning_lora.federated.registry import AGGREGATORS

MODEL, INTENTS, ROWS, CLIENTS, ROUNDS, BETA = "sentence-transformers/all-MiniLM-L6-v2", 20, 2000, 10, 10, 0.3
WAYS: dict[str, dict[str, Any]] = {name: {"aggregator": name} for name in AGGREGATORS}
WAYS["fedadam"] |= {"server_learning_rate": 0.01}
WAYS["fedhft_half"] = {"keep_ratios": 0.5}

Rows = list[dict[str, str]]


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, draw = arguments, random.Random(0)
        train, test = (read_csv(arguments.data / f"{name}.csv") for name in ("train", "test"))
        self.intents = sorted(draw.sample(sorted({row["category"] for row in train}), INTENTS))
        train, test = ([row for row in rows if row["category"] in self.intents] for rows in (train, test))
        draw.shuffle(train)
        self.train, self.others = train[:ROWS], train[ROWS:]
        self.measured = self.others if arguments.held_out else test

    def fit(self, name: str, seed: int, train: Rows, measured: Rows, **federated: Any) -> dict[str, Any]:
        def work() -> dict[str, Any]:
            seed_everything(seed, verbose=False)
            rate = self.arguments.learning_rate if federated else self.arguments.central_learning_rate
            root = self.arguments.scratch / f"{name}_{seed}"
            module = LoRAClassifier(
                MODEL, lora={"target_modules": "all-linear"}, learning_rate=rate, labels=self.intents
            )
            group = "client" if "client" in train[0] else None
            data = ClassificationDataModule(train, measured, group_column=group, batch_size=16)
            options = {"rounds": ROUNDS, "evaluate_every_n_rounds": ROUNDS, "contribution": False} | federated
            options |= {"local_schedule": self.arguments.local_schedule, "round_decay": self.arguments.round_decay}
            trainer = quiet_trainer(
                root,
                callbacks=[FederatedRounds(**options)] if federated else [],
                max_epochs=ROUNDS,
                check_val_every_n_epoch=ROUNDS,
                precision=self.arguments.precision,
            )
            trainer.fit(module, data)
            metrics = {metric: float(value) for metric, value in trainer.callback_metrics.items()}
            return {**metrics, "folder": str(max(root.glob("version_*")) / "federated")}

        return kept(self.arguments.scratch / f"{name}_{seed}.json", work)

    def split(self, seed: int) -> tuple[Rows, Rows]:
        rows = self.train + self.measured
        owners = dirichlet(
            np.array([self.intents.index(row["category"]) for row in rows]), ROWS, CLIENTS, BETA, 1, seed
        )
        rows = [row | {"client": str(owner)} for row, owner in zip(rows, owners, strict=True)]
        return rows[:ROWS], rows[ROWS:]

    def aggregators(self) -> None:
        table_head("Training", *(f"Seed {seed}" for seed in self.arguments.seeds), "Mean", "MB up", "MB down", "Error")
        for way in self.arguments.ways:
            accuracies, figures = [], ["", "", ""]
            for seed in self.arguments.seeds:
                (train, measured), fit = self.split(seed), partial(self.fit, seed=seed)
                if way == "alone":
                    parts = ([row for row in train if row["client"] == str(client)] for client in range(CLIENTS))
                    runs = [fit(f"alone_{n}", train=part, measured=measured) for n, part in enumerate(parts)]
                else:
                    runs = [fit(way, train=train, measured=measured, **WAYS.get(way, {}))]
                accuracies.append(mean(run["val/accuracy"] for run in runs))
            if way in WAYS:
                rounds = read_csv(Path(runs[0]["folder"], "rounds.csv"))
                up, down, error = (
                    [float(line[f"federated/{name}"]) for line in rounds]
                    for name in ("bytes_up", "bytes_down", "aggregation_error")
                )
                figures = [round(sum(up) / 1e6), round(sum(down) / 1e6), mean(error)]
            table_row(way, *accuracies, mean(accuracies), *figures)

    def conflict(self) -> None:
        def dealt(rows: Rows) -> Rows:
            shifted = (
                self.intents[(self.intents.index(row["category"]) + n % 2) % INTENTS] for n, row in enumerate(rows)
            )
            return [{"text": rows[n]["text"], "category": c, "client": str(n % CLIENTS)} for n, c in enumerate(shifted)]

        table_head("Aggregator", "Personalised accuracy", "Worst client", "Each client's cluster")
        for name, options in (("fedhft", {"clusters": 2}), ("fedavg", {"aggregator": "fedavg"})):
            run = self.fit(
                f"conflict_{name}", self.arguments.seeds[0], dealt(self.train), dealt(self.measured), **options
            )
            memberships = json.loads(Path(run["folder"], "manifest.json").read_text())["memberships"]
            clusters = " ".join(map(str, np.argmax(memberships, 1))) if memberships else ""
            table_row(name, run["personalised/accuracy"], run["personalised/accuracy_worst"], clusters)

    def shuffled(self) -> None:
        table_head("Seed", "Shuffled client", "Its place", "Its contribution", "The others' lowest", "Their mean")
        for seed in self.arguments.seeds:
            (train, measured), draw = self.split(seed), random.Random(seed)
            bad = str(draw.randrange(CLIENTS))
            own = [row for row in train if row["client"] == bad]
            for row, label in zip(own, draw.sample([row["category"] for row in own], len(own)), strict=True):
                row["category"] = label
            run, found = (
                self.fit("shuffled", seed, train, measured, contribution=True, trusted=self.others),
                defaultdict(list),
            )
            for line in read_csv(Path(run["folder"], "clients.csv")):
                found[line["client"]].append(float(line["contribution"]))
            theirs, rest = mean(found.pop(bad)), [mean(values) for values in found.values()]
            table_row(
                seed, bad, f"{1 + sum(value > theirs for value in rest)} of {CLIENTS}", theirs, min(rest), mean(rest)
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("aggregators", "conflict", "shuffled"))
    parser.add_argument("--data", type=Path, required=True, help="the folder with train.csv and test.csv")
    parser.add_argument("--scratch", type=Path, required=True, help="keeps the runs, so that it can go on")
    parser.add_argument("--held_out", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--ways", nargs="+", choices=(ways := ["central", "alone", *WAYS]), default=ways)
    parser.add_argument("--learning_rate", type=float, default=0.003)
    parser.add_argument("--central_learning_rate", type=float, default=0.002, help="also of each client alone")
    parser.add_argument("--local_schedule", default="constant")
    parser.add_argument("--round_decay", type=float, default=0.85)
    parser.add_argument("--precision", default="bf16-mixed")
    arguments = parser.parse_args()
    getattr(Bench(arguments), arguments.task)()


if __name__ == "__main__":
    main()
