"""Measure how well influence scores find the rows that they should, by running the command line as a user does.

`groups`: check whether a query's highest-scoring rows come from its own class. Each cell is `top1` / `cover`. The data
is `train.jsonl` and `test.jsonl` of a set of Li et al. (github.com/plumprc/Failures-of-Influence-Functions-in-LLMs,
`datasets/grammars` or `datasets/emotion`).

`demo`: time the demo, and count the wrong tickets that come first when rows are ranked by `harm` and by their loss.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from harness import Rows, make_parser, print_header, print_row, read_csv, read_metrics, run_cli_once

from lightning_lora.influence import Cover, Top1

MODEL = "EleutherAI/pythia-70m"
PROJECTION = 128
"""The model's LoRA matrices are 8 x 512 and 1536 x 8, so this projection leaves an eighth of a gradient's values."""
HELD_OUT_FRACTION = 0.1


def format_group_metrics(run: Path, prefix: str = "influence") -> str:
    """Return a run's `top1` and `cover` as a table cell."""
    metrics = read_metrics(run)
    return f"{metrics[f'{prefix}/top1']:.2f} / {metrics[f'{prefix}/cover']:.3f}"


def format_loss_baseline(run: Path) -> str:
    """Return `top1` and `cover` as a table cell, for a baseline that ranks the rows by their loss for every query."""
    rows = read_csv(run / "influence/rows.csv")
    queries = read_csv(run / "influence/queries.csv")
    groups = sorted({row["group"] for row in rows + queries})
    query_groups = torch.tensor([groups.index(query["group"]) for query in queries])
    row_groups = torch.tensor([groups.index(row["group"]) for row in rows])
    scores = torch.tensor([float(row["loss"]) for row in rows]).expand(len(queries), -1)
    return " / ".join(f"{metric(scores, query_groups, row_groups):.2f}" for metric in (Top1(), Cover()))


def measure_groups(arguments: argparse.Namespace, scratch: Path) -> None:
    """Print, for each seed, how well `ekfac`, two cheaper forms of it and the baselines find a query's class."""
    queries = HELD_OUT_FRACTION if arguments.held_out else arguments.data / "test.jsonl"
    data_flags = [
        f"--data.train={arguments.data / 'train.jsonl'}",
        f"--data.validation={queries}",
        "--data.group_column=variation",
    ]
    baselines = [*arguments.others, "lexical"]

    print_header("Seed", "`ekfac`", "An eighth the size", "A fifth of the rows", *baselines, "Loss")
    for seed in arguments.seeds:
        run = run_cli_once(
            scratch / f"{seed}/fit",
            "fit",
            "--config=finetune",
            f"--model.model_name_or_path={MODEL}",
            "--trainer.max_epochs=1",
            *data_flags,
            f"--influence.estimator={','.join(['ekfac', *arguments.others])}",
            f"--seed_everything={seed}",
        )
        rescore = ["influence", f"--model.adapter={run / 'adapter'}", *data_flags]
        fifth = len(read_csv(run / "influence/rows.csv")) // 5
        projected = run_cli_once(scratch / f"{seed}/projected", *rescore, f"--influence.projection={PROJECTION}")
        sampled = run_cli_once(scratch / f"{seed}/sampled", *rescore, f"--influence.curvature_rows={fifth}")
        print_row(
            seed,
            *map(format_group_metrics, (run, projected, sampled)),
            *(format_group_metrics(run, f"influence/{name}") for name in baselines),
            format_loss_baseline(run),
        )


def count_wrong_tickets(rows: Rows) -> int:
    """Count the demo's tickets that give the wrong deadline for returns."""
    return sum("90 days" in row["response"] for row in rows)


def top_rows(rows: Rows, column: str, count: int) -> Rows:
    """Return the `count` rows with the highest values in a column."""
    return sorted(rows, key=lambda row: float(row[column]), reverse=True)[:count]


def measure_demo(arguments: argparse.Namespace, scratch: Path) -> None:
    """Print, for each seed, the demo's time and the wrong tickets that it finds."""
    print_header("Seed", "Seconds", "Wrong rows", "On top by `harm`", "On top by loss", "Flagged", "Wrong among those")
    for seed in arguments.seeds:
        start = time.perf_counter()
        run = run_cli_once(scratch / str(seed), "fit", "--config=demo", f"--seed_everything={seed}")
        seconds = time.perf_counter() - start

        rows = read_csv(run / "influence/rows.csv")
        wrong = count_wrong_tickets(rows)
        by_harm = count_wrong_tickets(top_rows(rows, "harm", wrong))
        by_loss = count_wrong_tickets(top_rows(rows, "loss", wrong))
        flagged = [row for row in rows if row["flagged"] == "1"]
        print_row(seed, round(seconds), wrong, by_harm, by_loss, len(flagged), count_wrong_tickets(flagged))


def main() -> None:
    tasks = {"groups": measure_groups, "demo": measure_demo}
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, help="the folder with train.jsonl and test.jsonl, which `groups` needs")
    parser.add_argument(
        "--held_out", action="store_true", help="take a tenth of the training rows as the queries, to choose settings"
    )
    parser.add_argument("--others", nargs="+", default=["dot", "repsim"], help="the estimators to compare with ekfac")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the random seeds, one for each run")
    arguments = parser.parse_args()
    if arguments.task == "groups" and arguments.data is None:
        parser.error("groups needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        tasks[arguments.task](arguments, Path(scratch))


if __name__ == "__main__":
    main()
