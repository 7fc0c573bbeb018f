"""Finding wrong labels in Banking77, and what dropping the flagged rows wins back, through the command line.

The data is `train.csv` and `test.csv` of Casanueva et al. (github.com/PolyAI-LDN/task-specific-datasets,
`banking_data`). Ten rows of each intent are held out of the training file as clean queries. The faults are generated:

`consistent`: 60% of the rows of each of 8 intents get the label of one other intent.
`random`: as many rows, of any intent, each get another label at random.
"""

import argparse
import csv
import random
from collections import Counter
from pathlib import Path

import torch
from command import lightning_lora, metrics, read_csv, run, table_head, table_row
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

FIT = ("fit", "--config=classify", "--model.model_name_or_path=sentence-transformers/all-MiniLM-L6-v2")
EPOCHS, QUERIES_PER_INTENT, INTENTS, SHARE, NEIGHBOURS = 2, 10, 8, 0.6, 5
DROPS = ("flagged", "loss", "random")

Rows = list[dict[str, str]]


def divided(rows: Rows, draw: random.Random) -> tuple[Rows, Rows]:
    train, queries, seen = [], [], Counter[str]()
    for row in draw.sample(rows, len(rows)):
        seen[row["category"]] += 1
        (queries if seen[row["category"]] <= QUERIES_PER_INTENT else train).append(row)
    return train, queries


def wrong_labels(rows: Rows, draw: random.Random) -> dict[str, dict[int, str]]:
    """For each fault, a row's index -> its wrong label."""
    intents = sorted({row["category"] for row in rows})
    chosen, consistent = draw.sample(intents, 2 * INTENTS), {}
    for right, wrong in zip(chosen[:INTENTS], chosen[INTENTS:], strict=True):
        own = [index for index, row in enumerate(rows) if row["category"] == right]
        consistent |= dict.fromkeys(draw.sample(own, round(SHARE * len(own))), wrong)
    flipped = {
        index: draw.choice([intent for intent in intents if intent != rows[index]["category"]])
        for index in draw.sample(range(len(rows)), len(consistent))
    }
    return {"consistent": consistent, "random": flipped}


def write(path: Path, rows: Rows) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["text", "category"])
        writer.writeheader()
        writer.writerows(rows)
    return path


def disagreement(folder: Path, rows: Rows, queries: Rows) -> list[float]:
    """A similarity has no sign, so the labels help it: the share of a row's nearest queries with another label."""
    values, nearest = load_file(folder / "scores.safetensors")["scores"].topk(NEIGHBOURS, dim=0)
    differs = [
        [queries[query]["category"] != row["category"] for query in near]
        for row, near in zip(rows, nearest.T, strict=True)
    ]
    weights = values.T.clamp(min=1e-9)
    return ((torch.tensor(differs) * weights).sum(1) / weights.sum(1)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fault", choices=("consistent", "random"))
    parser.add_argument("--data", type=Path, required=True, help="the folder with train.csv and test.csv")
    parser.add_argument("--scratch", type=Path, required=True, help="keeps the runs, so that it can go on")
    parser.add_argument("--without", nargs="*", choices=DROPS, default=DROPS, help="the retrainings to make")
    parser.add_argument("--others", nargs="*", default=[], help="estimators besides the default, such as ekfac")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    scratch, draw = arguments.scratch.resolve() / f"seed_{arguments.seed}", random.Random(arguments.seed)
    (folder := scratch / arguments.fault).mkdir(parents=True, exist_ok=True)
    clean, queries = divided(read_csv(arguments.data / "train.csv"), draw)
    wrong = wrong_labels(clean, draw)[arguments.fault]
    rows = [row | {"category": wrong.get(index, row["category"])} for index, row in enumerate(clean)]

    def trained(root: Path, file: Path) -> Path:
        options = (f"--trainer.max_epochs={EPOCHS}", f"--seed_everything={arguments.seed}")
        return run(root / "fit", *FIT, *options, f"--data.train={file}") / "adapter"

    def accuracy(root: Path, file: Path) -> float:
        test = f"--data.test={arguments.data / 'test.csv'}"
        return metrics(run(root / "test", "test", f"--model.adapter={trained(root, file)}", test))["test/accuracy"]

    def without(name: str, dropped: set[int]) -> float:
        kept = [row for index, row in enumerate(rows) if index not in dropped]
        return accuracy(folder / name, write(folder / f"{name}.csv", kept))

    file = write(folder / "train.csv", rows)
    faulty = accuracy(folder / "all", file)
    scored = run(
        folder / "influence",
        "influence",
        f"--model.adapter={trained(folder / 'all', file)}",
        f"--data.train={file}",
        f"--data.validation={write(folder / 'queries.csv', queries)}",
        f"--influence.estimator={','.join(['auto', 'repsim', 'lexical', *arguments.others])}",
        "--influence.storage=none",
    )
    found, is_wrong = read_csv(scored / "influence/rows.csv"), [index in wrong for index in range(len(rows))]
    rankings = {name: [float(row[name]) for row in found] for name in ("harm", "cosine_harm", "loss", "self_influence")}
    for name in arguments.others:
        theirs = read_csv(scored / "influence" / name / "rows.csv")
        rankings |= {
            f"{column} by {name}": [float(row[column]) for row in theirs] for column in ("harm", "cosine_harm")
        }
    rankings |= {name: disagreement(scored / "influence" / name, rows, queries) for name in ("repsim", "lexical")}
    table_head("Ranking", "AUC", f"Wrong among the first {len(wrong)}")
    for name, values in rankings.items():
        first = torch.tensor(values).topk(len(wrong)).indices.tolist()
        table_row(name, float(roc_auc_score(is_wrong, values)), sum(index in wrong for index in first))

    flagged = {index for index, row in enumerate(found) if row["flagged"] == "1"}
    if not (folder / "filtered.csv").exists():
        lightning_lora("filter", scored, "--output", folder / "filtered.csv")
    by_loss = set(torch.tensor(rankings["loss"]).topk(len(flagged)).indices.tolist())
    at_random = set(draw.sample(range(len(rows)), len(flagged)))
    best = accuracy(scratch / "clean", write(scratch / "clean.csv", clean))
    print()
    table_head("Trained on", "Rows dropped", "Wrong among them", "Test accuracy", "Share won back")
    table_row("right labels", "", "", best, "")
    table_row("all rows", "", "", faulty, "")
    for name in arguments.without:
        dropped = {"flagged": flagged, "loss": by_loss, "random": at_random}[name]
        after = accuracy(folder / name, folder / "filtered.csv") if name == "flagged" else without(name, dropped)
        won_back = (after - faulty) / (best - faulty) if best != faulty else ""
        table_row(f"without {name}", len(dropped), len(dropped & wrong.keys()), after, won_back)


if __name__ == "__main__":
    main()
