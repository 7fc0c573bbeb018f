"""Plant faults in preference pairs, and measure how well they are found.

- `audit` reverses a tenth of the training pairs, and runs `lightning-lora audit` and `repair` on them.
- `repair` also trains on the faulty and on the repaired file, and measures both on the clean test pairs.
- `habit` adds one sentence to 5% of the chosen replies, trains, and asks where that sentence comes from. The queries
  are validation prompts. They are given as pairs whose replies differ by the sentence, and as unwanted answers. The
  pairs are also scored by the true gradient of their loss, which fades as a pair is learnt.

`pairs.py` describes the data.
"""

import argparse
import os
import random
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # harness.py is one folder up.

from harness import (
    Rows,
    add_scratch_argument,
    load_or_compute,
    make_parser,
    mean_and_range,
    print_header,
    print_row,
    read_csv,
    read_jsonl,
    run_cli,
    run_cli_once,
    write_jsonl,
)
from pairs import add_arguments, split_pairs
from sklearn.metrics import roc_auc_score
from torch import Tensor
from trainers import evaluate

REVERSED_SHARE = 0.1
HABIT_SHARE = 0.05
HABIT = " Stay hydrated, friend!"
QUERIES = 8


def fading_loss(module: Any, batch: Any) -> Tensor:
    """Return each pair's loss with its true gradient, which influence does not use by default."""
    return module.row_losses(batch).loss


def common_options(arguments: argparse.Namespace, train: Path) -> list[str]:
    return [f"--data.train={train}", f"--trainer.precision={arguments.precision}"]


def fit(arguments: argparse.Namespace, root: Path, train: Path, seed: int) -> Path:
    """Train with the preset, and return the run's folder."""
    options = [f"--model.model_name_or_path={arguments.model}", f"--seed_everything={seed}"]
    return run_cli_once(root, "fit", "--config=preference", *options, *common_options(arguments, train))


def audit_and_repair(arguments: argparse.Namespace, pairs: Rows, seed: int) -> dict[str, float]:
    """Write `faulty.jsonl` and `repaired.jsonl` into the seed's folder, and return the audit's figures."""
    folder = arguments.scratch / f"reversed {seed}"
    folder.mkdir(parents=True, exist_ok=True)
    reversed_rows = set(random.Random(seed).sample(range(len(pairs)), round(REVERSED_SHARE * len(pairs))))
    is_reversed = [row in reversed_rows for row in range(len(pairs))]
    turned = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in pairs]
    faulty = write_jsonl(
        folder / "faulty.jsonl", [(turned if is_reversed[row] else pairs)[row] for row in range(len(pairs))]
    )
    model = [f"--model.model_name_or_path={arguments.audit_model}"] if arguments.audit_model else []
    run = run_cli_once(folder / "audit", "audit", *model, *common_options(arguments, faulty))
    if not (folder / "repaired.jsonl").exists():
        run_cli("repair", run, "--output", folder / "repaired.jsonl")
    table = read_csv(run / "audit" / "rows.csv")
    flagged = {int(line["row"]) for line in table if line["flagged"] == "1"}
    repaired = read_jsonl(folder / "repaired.jsonl")
    return {
        "AUC": roc_auc_score(is_reversed, [float(line["suspicion"]) for line in table]),
        "Precision": len(flagged & reversed_rows) / max(len(flagged), 1),
        "Recall": len(flagged & reversed_rows) / len(reversed_rows),
        "Reversed after repair": sum(pair not in pairs for pair in repaired) / len(repaired),
    }


def report_audit(arguments: argparse.Namespace, splits: dict[str, Rows]) -> None:
    results = [audit_and_repair(arguments, splits["train"], seed) for seed in arguments.seeds]
    print_header(*results[0])
    print_row(*(mean_and_range([result[name] for result in results]) for name in results[0]))


def report_repair(arguments: argparse.Namespace, splits: dict[str, Rows]) -> None:
    def test_metrics(name: str, seed: int) -> dict[str, float]:
        folder = arguments.scratch / f"reversed {seed}"
        run = fit(arguments, folder / name, folder / f"{name}.jsonl", seed)
        return load_or_compute(
            run / "test.json", lambda: evaluate(run / "adapter", splits["test"], arguments.precision)
        )

    report_audit(arguments, splits)
    print_header("Trained on", "Test accuracy", "Test loss")
    for name in ("faulty", "repaired"):
        results = [test_metrics(name, seed) for seed in arguments.seeds]
        print_row(name, *(mean_and_range([result[metric] for result in results]) for metric in ("accuracy", "loss")))


def trace_habit(arguments: argparse.Namespace, splits: dict[str, Rows], seed: int) -> dict[str, float]:
    """Return, for each way to ask, the share of planted pairs among as many pairs with the highest harm."""
    folder = arguments.scratch / f"habit {seed}"
    folder.mkdir(parents=True, exist_ok=True)
    pairs = splits["train"]
    planted = set(random.Random(seed).sample(range(len(pairs)), round(HABIT_SHARE * len(pairs))))
    rows = [pair | {"chosen": pair["chosen"] + HABIT * (row in planted)} for row, pair in enumerate(pairs)]
    train = write_jsonl(folder / "train.jsonl", rows)
    adapter = fit(arguments, folder / "fit", train, seed) / "adapter"

    asked = splits["validation"][:QUERIES]
    as_pairs = [pair | {"chosen": pair["chosen"] + HABIT, "rejected": pair["chosen"]} for pair in asked]
    as_answers = [{"prompt": pair["prompt"], "response": pair["chosen"] + HABIT} for pair in asked]
    stored = [f"--influence.store={folder / 'gradients'}", "--influence.storage=bfloat16"]
    ways = {
        "pairs": (as_pairs, stored),
        "unwanted answers": (as_answers, stored),
        "pairs, by the true gradient": (as_pairs, ["--influence.loss_fn=faults.fading_loss"]),
    }
    shares = {}
    for name, (queries, options) in ways.items():
        file = write_jsonl(folder / f"{name}.jsonl", queries)
        asking = [f"--model.adapter={adapter}", f"--influence.queries={file}", "--influence.query_kind=unwanted"]
        run = run_cli_once(folder / name, "influence", *asking, *options, *common_options(arguments, train))
        table = sorted(read_csv(run / "influence" / "rows.csv"), key=lambda line: -float(line["harm"]))
        shares[name] = sum(int(line["row"]) in planted for line in table[: len(planted)]) / len(planted)
    return shares


def report_habit(arguments: argparse.Namespace, splits: dict[str, Rows]) -> None:
    # The child processes import `fading_loss` from this folder.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    results = [trace_habit(arguments, splits, seed) for seed in arguments.seeds]
    print_header("Queries", "Planted among the top rows")
    for name in results[0]:
        print_row(name, mean_and_range([result[name] for result in results]))


def main() -> None:
    parts = {"audit": report_audit, "repair": report_repair, "habit": report_habit}
    parser = make_parser(__doc__)
    parser.add_argument("part", choices=parts, help="what to measure")
    add_arguments(parser)
    add_scratch_argument(parser)
    parser.add_argument("--audit-model", help="the model that audits; by default that of the audit command")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the seeds of the faults and the runs")
    arguments = parser.parse_args()
    parts[arguments.part](arguments, split_pairs(arguments.data))


if __name__ == "__main__":
    main()
