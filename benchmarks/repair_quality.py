"""Measure the test accuracy of a classifier that is trained on a file with wrong labels, and on repairs of that file.

`label_faults.py` describes the data. Every step runs the command line with its defaults, and MiniLM trains with
`--config classify`. A seed decides the rows, the fault, the trusted rows and the training. The training files are:

`right`: the rows with their right labels.
`original`: the rows with the fault.
`repaired`: what `audit` and `repair` make of those.
`trusted`: the same, with the right labels of 100 random rows as `--audit.trusted`.
`influence`: what `filter` leaves after `influence`, with the 100 trusted rows as its queries.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from harness import (
    add_scratch_argument,
    make_parser,
    print_header,
    print_progress,
    print_row,
    read_csv,
    read_metrics,
    run_cli,
    run_cli_once,
)
from label_faults import MODEL, Task, add_data_arguments, tasks

FILES = ("right", "original", "repaired", "trusted", "influence")
BASE = f"--model.model_name_or_path={MODEL}"


def write_rows(path: Path, rows: Iterable[tuple[str, str]]) -> Path:
    """Write pairs of a text and a label as a CSV file, and return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def write_test_rows(arguments: argparse.Namespace, task: Task, path: Path) -> Path:
    """Write the test rows of the task's classes, with their right labels."""
    folder, column = (arguments.agnews, "label") if task.name == "News" else (arguments.banking77, "category")
    rows = [(row["text"], row[column]) for row in read_csv(folder / "test.csv")]
    return write_rows(path, (row for row in rows if row[1] in task.classes))


def train(file: Path, test: Path, seed: int) -> Path:
    """Train on a file, unless that is done, and return the run's folder. The last weights are measured on `test`."""
    options = [f"--data.train={file}", f"--data.validation={test}", "--trainer.check_val_every_n_epoch=3"]
    return run_cli_once(file.with_suffix(""), "fit", "--config=classify", BASE, f"--seed_everything={seed}", *options)


def training_file(task: Task, kind: str, folder: Path, test: Path) -> Path:
    """Write one of the `FILES` for a task, unless that is done, and return its path."""

    def write(path: Path, labels: np.ndarray, rows: Iterable[int]) -> Path:
        return write_rows(path, ((task.texts[row], task.classes[labels[row]]) for row in rows))

    all_rows = range(len(task.texts))
    if kind == "right" or (kind == "original" and (task.labels == task.truth).all()):
        return write(test.with_name("right.csv"), task.truth, all_rows)  # All faults of a data set share this file.
    original = write(folder / "original.csv", task.labels, all_rows)
    output = folder / f"{kind}.csv"
    if output.exists():
        return output
    checked = write(folder / "checked.csv", task.truth, task.trusted_rows())
    if kind == "influence":
        adapter = train(training_file(task, "original", folder, test), test, task.seed) / "adapter"
        options = [f"--model.adapter={adapter}", f"--data.validation={checked}"]
        run = run_cli_once(folder / "scores", "influence", f"--data.train={original}", *options)
        run_cli("filter", run, "--output", output)
    else:
        options = [f"--audit.trusted={checked}"] if kind == "trusted" else []
        run = run_cli_once(folder / f"{kind}_audit", "audit", f"--data.train={original}", BASE, *options)
        run_cli("repair", run, "--output", output)
    return output


def main() -> None:
    parser = make_parser(__doc__)
    add_data_arguments(parser)
    add_scratch_argument(parser)
    parser.add_argument("--files", nargs="+", choices=FILES, default=FILES, help="the files to train on")
    parser.add_argument("--tasks", nargs="+", default=[""], help="parts of the names of the tasks to run, such as News")
    arguments = parser.parse_args()

    accuracies = defaultdict(lambda: defaultdict(list))
    for task in tasks(arguments):
        if not any(part in task.name for part in arguments.tasks):
            continue
        data_set, _, fault = task.name.partition(", ")
        shared = arguments.scratch.resolve() / f"{data_set}_{task.seed}"
        test = write_test_rows(arguments, task, shared / "test.csv")
        for kind in arguments.files:
            file = training_file(task, kind, shared / fault.replace(" ", "_"), test)
            accuracies[task.name][kind].append(read_metrics(train(file, test, task.seed))["val/accuracy"])
            print_progress(f"{task.name}, seed {task.seed}, {kind}: {accuracies[task.name][kind][-1]:.4f}")

    print_header("Data", *arguments.files)
    for name, by_file in accuracies.items():
        print_row(name, *(f"{np.mean(values):.3f} ± {np.std(values):.3f}" for values in by_file.values()))


if __name__ == "__main__":
    main()
