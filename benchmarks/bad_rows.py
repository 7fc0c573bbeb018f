"""Measure how well influence finds wrong labels in Banking77, and how much accuracy dropping the flagged rows recovers.

The data is `train.csv` and `test.csv` of Casanueva et al. (github.com/PolyAI-LDN/task-specific-datasets,
`banking_data`). Ten rows of each intent are held out of the training file as queries with right labels. The script
then adds one of two faults to the other rows, and runs the command line on them. It switches the audit off, so the
flags are those of harm alone.

`consistent`: in each of 8 intents, 60% of the rows get the label of one other intent.
`random`: the same number of rows, of any intent, each get a wrong label at random.
"""

import argparse
import csv
import random
from collections import Counter
from pathlib import Path

import torch
from harness import (
    Rows,
    add_scratch_argument,
    make_parser,
    print_header,
    print_row,
    read_csv,
    read_metrics,
    run_cli,
    run_cli_once,
)
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EPOCHS = 2
QUERIES_PER_INTENT = 10
FAULTY_INTENTS = 8
WRONG_FRACTION = 0.6
NEIGHBOURS = 5
SIMILARITIES = ("repsim", "lexical")
DROPPING_RULES = ("flagged", "loss", "random")


def split_off_queries(rows: Rows, generator: random.Random) -> tuple[Rows, Rows]:
    """Shuffle the rows, and return the training rows and `QUERIES_PER_INTENT` queries of each intent."""
    train = []
    queries = []
    seen = Counter[str]()
    for row in generator.sample(rows, len(rows)):
        seen[row["category"]] += 1
        if seen[row["category"]] <= QUERIES_PER_INTENT:
            queries.append(row)
        else:
            train.append(row)
    return train, queries


def draw_wrong_labels(rows: Rows, generator: random.Random) -> dict[str, dict[int, str]]:
    """Return, for each fault, a mapping from the index of a row to the wrong label that it gets."""
    intents = sorted({row["category"] for row in rows})
    chosen = generator.sample(intents, 2 * FAULTY_INTENTS)
    consistent = {}
    for right, wrong in zip(chosen[:FAULTY_INTENTS], chosen[FAULTY_INTENTS:], strict=True):
        indices = [index for index, row in enumerate(rows) if row["category"] == right]
        consistent |= dict.fromkeys(generator.sample(indices, round(WRONG_FRACTION * len(indices))), wrong)

    flipped = {}
    for index in generator.sample(range(len(rows)), len(consistent)):
        flipped[index] = generator.choice([intent for intent in intents if intent != rows[index]["category"]])
    return {"consistent": consistent, "random": flipped}


def write_csv(path: Path, rows: Rows) -> Path:
    """Write rows in Banking77's format, and return the path."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["text", "category"])
        writer.writeheader()
        writer.writerows(rows)
    return path


def train_adapter(arguments: argparse.Namespace, root: Path, train_file: Path) -> Path:
    """Train a classifier under `root`, unless that is already done, and return its adapter's folder."""
    run = run_cli_once(
        root / "fit",
        "fit",
        "--config=classify",
        f"--model.model_name_or_path={MODEL}",
        f"--trainer.max_epochs={EPOCHS}",
        f"--seed_everything={arguments.seed}",
        f"--data.train={train_file}",
    )
    return run / "adapter"


def train_and_test(arguments: argparse.Namespace, root: Path, train_file: Path) -> float:
    """Return the test accuracy of a classifier that is trained on `train_file`."""
    adapter = train_adapter(arguments, root, train_file)
    run = run_cli_once(root / "test", "test", f"--model.adapter={adapter}", f"--data.test={arguments.data}/test.csv")
    return read_metrics(run)["test/accuracy"]


def label_disagreement(folder: Path, rows: Rows, queries: Rows) -> list[float]:
    """Return, for each row, the share of its most similar queries that have another label, weighted by similarity.

    A similarity does not say whether a row helps or hurts, so it needs the labels to make a row suspect.
    """
    similarities, nearest = load_file(folder / "scores.safetensors")["scores"].topk(NEIGHBOURS, dim=0)
    differs = [
        [queries[query]["category"] != row["category"] for query in neighbours]
        for row, neighbours in zip(rows, nearest.T, strict=True)
    ]
    weights = similarities.T.clamp(min=1e-9)
    return ((torch.tensor(differs) * weights).sum(1) / weights.sum(1)).tolist()


def read_rankings(influence: Path, other_estimators: list[str], rows: Rows, queries: Rows) -> dict[str, list[float]]:
    """Return each ranking's value for every row, from an `influence/` folder. A higher value is more suspect."""
    rankings = {}
    results = read_csv(influence / "rows.csv")
    for column in ("harm", "cosine_harm", "loss", "self_influence"):
        rankings[column] = [float(row[column]) for row in results]
    for estimator in other_estimators:
        results = read_csv(influence / estimator / "rows.csv")
        for column in ("harm", "cosine_harm"):
            rankings[f"{column} by {estimator}"] = [float(row[column]) for row in results]
    for similarity in SIMILARITIES:
        rankings[similarity] = label_disagreement(influence / similarity, rows, queries)
    return rankings


def top_indices(values: list[float], count: int) -> set[int]:
    """Return the indices of the `count` highest values."""
    return set(torch.tensor(values).topk(count).indices.tolist())


def print_rankings(rankings: dict[str, list[float]], wrong: set[int]) -> None:
    """Print how well each ranking separates the rows whose indices are in `wrong` from the others."""
    print_header("Ranking", "AUC", f"Wrong among the first {len(wrong)}")
    for name, values in rankings.items():
        is_wrong = [index in wrong for index in range(len(values))]
        print_row(name, float(roc_auc_score(is_wrong, values)), len(top_indices(values, len(wrong)) & wrong))


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    parser = make_parser(__doc__)
    parser.add_argument("fault", choices=("consistent", "random"))
    parser.add_argument("--data", type=Path, required=True, help="the folder with train.csv and test.csv")
    add_scratch_argument(parser)
    parser.add_argument(
        "--without",
        nargs="*",
        choices=DROPPING_RULES,
        default=DROPPING_RULES,
        help="retrain without the flagged rows, without as many of the highest loss, or without as many random ones",
    )
    parser.add_argument("--others", nargs="*", default=[], help="estimators besides the default, such as ekfac")
    parser.add_argument("--seed", type=int, default=0, help="the random seed for the queries, the fault and training")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    seed_folder = arguments.scratch.resolve() / f"seed_{arguments.seed}"
    folder = seed_folder / arguments.fault
    folder.mkdir(parents=True, exist_ok=True)

    generator = random.Random(arguments.seed)
    clean_rows, queries = split_off_queries(read_csv(arguments.data / "train.csv"), generator)
    wrong_labels = draw_wrong_labels(clean_rows, generator)[arguments.fault]
    wrong = set(wrong_labels)
    rows = [row | {"category": wrong_labels.get(index, row["category"])} for index, row in enumerate(clean_rows)]
    train_file = write_csv(folder / "train.csv", rows)

    faulty_accuracy = train_and_test(arguments, folder / "all", train_file)
    run = run_cli_once(
        folder / "influence",
        "influence",
        f"--model.adapter={train_adapter(arguments, folder / 'all', train_file)}",
        f"--data.train={train_file}",
        f"--data.validation={write_csv(folder / 'queries.csv', queries)}",
        f"--influence.estimator={','.join(['auto', *SIMILARITIES, *arguments.others])}",
        "--influence.storage=none",
        "--influence.audit=false",
    )
    rankings = read_rankings(run / "influence", arguments.others, rows, queries)
    print_rankings(rankings, wrong)

    filtered_file = folder / "filtered.csv"
    if not filtered_file.exists():
        run_cli("filter", run, "--output", filtered_file)
    flagged = {index for index, row in enumerate(read_csv(run / "influence/rows.csv")) if row["flagged"] == "1"}
    dropped_by_rule = {
        "flagged": flagged,
        "loss": top_indices(rankings["loss"], len(flagged)),
        "random": set(generator.sample(range(len(rows)), len(flagged))),
    }
    clean_accuracy = train_and_test(arguments, seed_folder / "clean", write_csv(seed_folder / "clean.csv", clean_rows))
    lost_accuracy = clean_accuracy - faulty_accuracy

    print()
    print_header("Trained on", "Rows dropped", "Wrong among them", "Test accuracy", "Share won back")
    print_row("right labels", "", "", clean_accuracy, "")
    print_row("all rows", "", "", faulty_accuracy, "")
    for rule in arguments.without:
        dropped = dropped_by_rule[rule]
        if rule == "flagged":
            remaining_file = filtered_file
        else:
            remaining = [row for index, row in enumerate(rows) if index not in dropped]
            remaining_file = write_csv(folder / f"{rule}.csv", remaining)
        accuracy = train_and_test(arguments, folder / rule, remaining_file)
        recovered = (accuracy - faulty_accuracy) / lost_accuracy if lost_accuracy else ""
        print_row(f"without {rule}", len(dropped), len(dropped & wrong), accuracy, recovered)


if __name__ == "__main__":
    main()
