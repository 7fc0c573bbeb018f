"""Compare active learning with random selection, for MiniLM with the presets `classify` and `active-learning`.

`default`: print the accuracy of the default strategy and of random selection at each number of labels.
`strategies`: print each strategy's accuracy after each round, on 20 intents of Banking77.

`--data` has `train.csv` and `test.csv`. For Banking77 they are those of Casanueva et al.
(github.com/PolyAI-LDN/task-specific-datasets, `banking_data`).
"""

import argparse
import random
from pathlib import Path

from harness import (
    add_scratch_argument,
    make_parser,
    mean_and_range,
    print_header,
    print_row,
    read_csv,
    run_cli_once,
    write_jsonl,
)

from lightning_lora.callbacks.selection.options import DEFAULT_EPOCHS_PER_ROUND
from lightning_lora.callbacks.selection.registry import SELECTORS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
HELD_OUT_FRACTION = 0.1

# The `default` task.
ROUNDS = 5

# The `strategies` task.
INTENTS = 20
SMALL_QUERY_SIZE = 60
LESS_TARGETS = 100
MAX_CANDIDATES = 600  # `bald` and `less` are slow, so they score only this many rows in a round.

Curve = dict[int, float]
"""A number of labels -> the accuracy of the model that was trained on them."""


def learning_curve(arguments: argparse.Namespace, name: str, data: list[str], seed: int, **options: object) -> Curve:
    """Run active learning with the `--data` flags in `data` and the callback's `options`, and return its curve."""
    if arguments.epochs:
        options["epochs_per_round"] = arguments.epochs
    run = run_cli_once(
        arguments.scratch / f"{name}_{seed}",
        "fit",
        "--config=classify",
        f"--model.model_name_or_path={MODEL}",
        "--config=active-learning",
        *data,
        *(f"--active_learning.{option}={value}" for option, value in options.items()),
        *([f"--model.learning_rate={arguments.learning_rate}"] if arguments.learning_rate else []),
        f"--trainer.precision={arguments.precision}",
        f"--seed_everything={seed}",
    )
    return {int(point["labels"]): float(point["val/accuracy"]) for point in read_csv(run / "selection/curve.csv")}


def compare_default_with_random(arguments: argparse.Namespace) -> None:
    """Print the curves of the default strategy and of random selection, which also gets twice the last budget."""
    validation = HELD_OUT_FRACTION if arguments.held_out else arguments.data / "test.csv"
    data = [f"--data.train={arguments.data / 'train.csv'}", f"--data.validation={validation}"]
    size = arguments.query_size
    twice = {
        "strategy": "random",
        "rounds": 1,
        "initial_size": 2 * ROUNDS * size,
        "epochs_per_round": DEFAULT_EPOCHS_PER_ROUND,
    }
    ways = {"default": {"query_size": size}, "random": {"strategy": "random", "query_size": size}, "twice": twice}

    budgets = [*range(size, ROUNDS * size + 1, size), 2 * ROUNDS * size]
    print_header("Strategy", *(f"{labels:,}" for labels in budgets))
    for way in arguments.ways:
        curves = [learning_curve(arguments, way, data, seed, **ways[way]) for seed in arguments.seeds]
        cells = {labels: mean_and_range([curve[labels] for curve in curves]) for labels in curves[0]}
        print_row(way, *(cells.get(labels, "") for labels in budgets))


def compare_strategies(arguments: argparse.Namespace) -> None:
    """Print each strategy's curve on a random subset of the intents, for the first seed."""
    generator = random.Random(0)
    train = read_csv(arguments.data / "train.csv")
    intents = set(generator.sample(sorted({row["category"] for row in train}), INTENTS))
    train = [row for row in train if row["category"] in intents]
    test = [row for row in read_csv(arguments.data / "test.csv") if row["category"] in intents]
    generator.shuffle(train)

    pool_file = write_jsonl(arguments.scratch / "pool.jsonl", train[LESS_TARGETS:])
    test_file = write_jsonl(arguments.scratch / "test.jsonl", test)
    targets_file = write_jsonl(arguments.scratch / "targets.jsonl", train[:LESS_TARGETS])
    validation = HELD_OUT_FRACTION if arguments.held_out else test_file
    data = [f"--data.train={pool_file}", f"--data.validation={validation}"]
    extra_options = {
        "bald": {"max_candidates": MAX_CANDIDATES},
        "less": {"max_candidates": MAX_CANDIDATES, "targets": targets_file},
    }

    for index, strategy in enumerate(arguments.strategies):
        options = {"strategy": strategy, "query_size": SMALL_QUERY_SIZE, "rounds": 4} | extra_options.get(strategy, {})
        curve = learning_curve(arguments, f"few_{strategy}", data, arguments.seeds[0], **options)
        if index == 0:
            print_header("Strategy", *map(str, curve))
        print_row(f"`{strategy}`", *curve.values())


def main() -> None:
    tasks = {"default": compare_default_with_random, "strategies": compare_strategies}
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, required=True, help="the folder with train.csv and test.csv")
    add_scratch_argument(parser)
    parser.add_argument(
        "--held_out", action="store_true", help="evaluate on a tenth of the training rows, to choose settings"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="`strategies` uses only the first seed")
    parser.add_argument("--strategies", nargs="+", default=list(SELECTORS), help="the strategies to compare")
    ways = ["default", "random", "twice"]
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways, help="the curves that `default` measures")
    parser.add_argument("--query_size", type=int, default=200, help="the labels that each round of `default` adds")
    parser.add_argument("--epochs", type=int, help="the number of epochs in each round, in place of the preset's")
    parser.add_argument("--learning_rate", type=float, help="the peak learning rate, in place of the preset's")
    parser.add_argument("--precision", default="bf16-mixed", help="the Trainer's precision")
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    tasks[arguments.task](arguments)


if __name__ == "__main__":
    main()
