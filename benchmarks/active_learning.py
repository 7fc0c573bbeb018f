"""Compare active learning with random selection, for MiniLM on Banking77.

`default`: count the labels that the default strategy needs to reach random selection's accuracy at 2,000 labels.
`strategies`: print each strategy's accuracy after each round, on 20 intents.

The data is `train.csv` and `test.csv` of Casanueva et al. (github.com/PolyAI-LDN/task-specific-datasets,
`banking_data`).
"""

import argparse
import random
from pathlib import Path
from statistics import mean

from harness import add_scratch_argument, make_parser, print_header, print_row, read_csv, run_cli_once, write_jsonl

from lightning_lora.callbacks.selection.registry import SELECTORS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
HELD_OUT_FRACTION = 0.1

# The `default` task.
RANDOM_LABELS = 2000
LABEL_FRACTION = 0.7  # The default strategy stops at this fraction of RANDOM_LABELS.
QUERY_SIZE = 200

# The `strategies` task.
INTENTS = 20
SMALL_QUERY_SIZE = 60
LESS_TARGETS = 100
MAX_CANDIDATES = 600  # `bald` and `less` are slow, so they score only this many rows in a round.

Curve = dict[int, float]
"""A number of labels -> the accuracy of the model that was trained on them."""


def learning_curve(arguments: argparse.Namespace, name: str, data: list[str], seed: int, **options: object) -> Curve:
    """Run active learning with the `--data` flags in `data` and the callback's `options`, and return its curve."""
    options = {"epochs_per_round": arguments.epochs, **options}
    run = run_cli_once(
        arguments.scratch / f"{name}_{seed}",
        "fit",
        "--config=classify",
        f"--model.model_name_or_path={MODEL}",
        "--config=active-learning",
        *data,
        *(f"--active_learning.{option}={value}" for option, value in options.items()),
        f"--model.learning_rate={arguments.learning_rate}",
        f"--trainer.precision={arguments.precision}",
        f"--seed_everything={seed}",
    )
    return {int(point["labels"]): float(point["val/accuracy"]) for point in read_csv(run / "selection/curve.csv")}


def mean_curve(curves: list[Curve]) -> Curve:
    """Return the mean accuracy at each number of labels."""
    return {labels: mean(curve[labels] for curve in curves) for labels in curves[0]}


def compare_default_with_random(arguments: argparse.Namespace) -> None:
    """Print the curves of the default strategy and of random selection, for each seed and on average."""
    validation = HELD_OUT_FRACTION if arguments.held_out else arguments.data / "test.csv"
    data = [f"--data.train={arguments.data / 'train.csv'}", f"--data.validation={validation}"]
    budget = round(LABEL_FRACTION * RANDOM_LABELS)
    default_options = {"query_size": QUERY_SIZE, "rounds": budget // QUERY_SIZE}
    # Each round trains from the initial weights, so random selection needs only the two rounds that are compared.
    random_options = {"strategy": "random", "initial_size": budget, "query_size": RANDOM_LABELS - budget, "rounds": 2}

    default_curves = []
    random_curves = []
    for seed in arguments.seeds:
        default_curves.append(learning_curve(arguments, "default", data, seed, **default_options))
        random_curves.append(learning_curve(arguments, "random", data, seed, **random_options))
    results = list(zip(arguments.seeds, default_curves, random_curves, strict=True))
    results.append(("Mean", mean_curve(default_curves), mean_curve(random_curves)))

    label_counts = sorted({*default_curves[0], *random_curves[0]})
    print_header("Seed", "Strategy", *(f"{count:,}" for count in label_counts), "Labels to match random's last")
    for seed, default_curve, random_curve in results:
        enough = [count for count, accuracy in default_curve.items() if accuracy >= random_curve[RANDOM_LABELS]]
        needed = f"{enough[0]:,}" if enough else "not reached"
        print_row(seed, "default", *(default_curve.get(count, "") for count in label_counts), needed)
        print_row(seed, "random", *(random_curve.get(count, "") for count in label_counts), "")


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
    parser.add_argument("--epochs", type=int, default=10, help="the number of epochs in each round")
    parser.add_argument("--learning_rate", type=float, default=0.002, help="the peak learning rate of each round")
    parser.add_argument("--precision", default="bf16-mixed", help="the Trainer's precision")
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    tasks[arguments.task](arguments)


if __name__ == "__main__":
    main()
