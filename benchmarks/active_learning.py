"""Active learning with MiniLM on Banking77, beside random selection.

The data is `train.csv` and `test.csv` of Casanueva et al. (github.com/PolyAI-LDN/task-specific-datasets,
`banking_data`). Choose settings with `--held_out`, which measures on a tenth of the training rows.

`default`: how many labels the default strategy needs for the accuracy that random selection has at 2,000.
`strategies`: the curve of every strategy, on 20 intents.
"""

import argparse
import random
from pathlib import Path
from statistics import mean

from command import read_csv, run, table_head, table_row, write_jsonl

from lightning_lora.callbacks.selection.registry import SELECTORS

FIT = ("fit", "--config=classify", "--model.model_name_or_path=sentence-transformers/all-MiniLM-L6-v2")
RANDOM_LABELS, SHARE, INTENTS = 2000, 0.7, 20
QUERY_SIZE = 200
FEW_QUERY_SIZE = 60
TARGETS = 100
SLOW = {"bald": {"max_candidates": 600}, "less": {"max_candidates": 600}}

Curve = dict[int, float]


def curve(arguments: argparse.Namespace, name: str, data: list[str], seed: int, **options: object) -> Curve:
    settings = {"epochs_per_round": arguments.epochs, **options}
    folder = run(
        arguments.scratch / f"{name}_{seed}",
        *FIT,
        "--config=active-learning",
        *data,
        *(f"--active_learning.{option}={value}" for option, value in settings.items()),
        f"--model.learning_rate={arguments.learning_rate}",
        f"--trainer.precision={arguments.precision}",
        f"--seed_everything={seed}",
    )
    return {int(point["labels"]): float(point["val/accuracy"]) for point in read_csv(folder / "selection/curve.csv")}


def default(arguments: argparse.Namespace) -> None:
    measured = 0.1 if arguments.held_out else arguments.data / "test.csv"
    data = [f"--data.train={arguments.data / 'train.csv'}", f"--data.validation={measured}"]
    ours, theirs = [], []
    compared = round(SHARE * RANDOM_LABELS)
    for seed in arguments.seeds:
        ours.append(curve(arguments, "default", data, seed, query_size=QUERY_SIZE, rounds=compared // QUERY_SIZE))
        # As each round starts afresh, random selection needs only the rounds that are compared.
        theirs.append(
            curve(
                arguments,
                "random",
                data,
                seed,
                strategy="random",
                initial_size=compared,
                query_size=RANDOM_LABELS - compared,
                rounds=2,
            )
        )
    labels = sorted({*ours[0], *theirs[0]})
    table_head("Seed", "Strategy", *(f"{count:,}" for count in labels), "Labels to match random's last")
    means = [{count: mean(found[count] for found in curves) for count in curves[0]} for curves in (ours, theirs)]
    for seed, own, other in [*zip(arguments.seeds, ours, theirs, strict=True), ("Mean", *means)]:
        needed = next((f"{count:,}" for count in own if own[count] >= other[RANDOM_LABELS]), "not reached")
        table_row(seed, "default", *(own.get(count, "") for count in labels), needed)
        table_row(seed, "random", *(other.get(count, "") for count in labels), "")


def strategies(arguments: argparse.Namespace) -> None:
    train, test = (read_csv(arguments.data / f"{name}.csv") for name in ("train", "test"))
    draw = random.Random(0)
    intents = set(draw.sample(sorted({row["category"] for row in train}), INTENTS))
    train, test = ([row for row in rows if row["category"] in intents] for rows in (train, test))
    draw.shuffle(train)
    targets, pool = train[:TARGETS], train[TARGETS:]
    files = [write_jsonl(arguments.scratch / f"{n}.jsonl", rows) for n, rows in enumerate((pool, test, targets))]
    data = [f"--data.train={files[0]}", f"--data.validation={0.1 if arguments.held_out else files[1]}"]
    for index, name in enumerate(arguments.strategies):
        options = SLOW.get(name, {}) | ({"targets": files[2]} if name == "less" else {})
        found = curve(
            arguments,
            f"few_{name}",
            data,
            arguments.seeds[0],
            strategy=name,
            query_size=FEW_QUERY_SIZE,
            rounds=4,
            **options,
        )
        if index == 0:
            table_head("Strategy", *map(str, found))
        table_row(f"`{name}`", *found.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("default", "strategies"))
    parser.add_argument("--data", type=Path, required=True, help="the folder with train.csv and test.csv")
    parser.add_argument("--scratch", type=Path, required=True, help="keeps the runs, so that it can go on")
    parser.add_argument("--held_out", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--strategies", nargs="+", default=list(SELECTORS))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--learning_rate", type=float, default=0.002)
    parser.add_argument("--precision", default="bf16-mixed")
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    {"default": default, "strategies": strategies}[arguments.task](arguments)


if __name__ == "__main__":
    main()
