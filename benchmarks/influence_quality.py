"""How well the scores find rows, through the command line as a user runs it.

`groups`: whether a query's best-scored rows come from its own class. The data is a set of Li et al.
(github.com/plumprc/Failures-of-Influence-Functions-in-LLMs, `datasets/grammars` or `datasets/emotion`), as
`train.jsonl` and `test.jsonl`. Choose settings with `--held_out`, which takes its queries from the training file.

`demo`: how many of the wrong tickets `harm` puts on top, beside each row's own loss, and how long the demo takes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from command import metrics, read_csv, run, table_head, table_row

from lightning_lora.influence import Cover, Top1

PROJECTION = 128
"""pythia-70m's blocks are 8 x 512 and 1536 x 8, so this leaves an eighth of the values."""


def by_loss(folder: Path) -> str:
    """The same ranking for every query."""
    rows, queries = read_csv(folder / "rows.csv"), read_csv(folder / "queries.csv")
    names = sorted({row["group"] for row in rows + queries})
    groups = [torch.tensor([names.index(row["group"]) for row in part]) for part in (queries, rows)]
    losses = torch.tensor([float(row["loss"]) for row in rows]).expand(len(queries), -1)
    return " / ".join(f"{metric(losses, *groups):.2f}" for metric in (Top1(), Cover()))


def groups(data: Path, held_out: bool, others: list[str], seeds: list[int], scratch: Path) -> None:
    queries = 0.1 if held_out else data / "test.jsonl"
    rows = [f"--data.train={data / 'train.jsonl'}", f"--data.validation={queries}", "--data.group_column=variation"]
    fit = ["fit", "--config=finetune", "--model.model_name_or_path=EleutherAI/pythia-70m", "--trainer.max_epochs=1"]
    fit += [*rows, f"--influence.estimator={','.join(['ekfac', *others])}"]

    def cell(found: dict[str, float], prefix: str = "influence") -> str:
        return f"{found[f'{prefix}/top1']:.2f} / {found[f'{prefix}/cover']:.3f}"

    table_head("Seed", "`ekfac`", "An eighth the size", "A fifth of the rows", *others, "lexical", "Loss")
    for seed in seeds:
        folder = run(scratch / f"{seed}/fit", *fit, f"--seed_everything={seed}")
        again = ["influence", f"--model.adapter={folder / 'adapter'}", *rows]
        fifth = len(read_csv(folder / "influence/rows.csv")) // 5
        projected = run(scratch / f"{seed}/projected", *again, f"--influence.projection={PROJECTION}")
        sampled = run(scratch / f"{seed}/sampled", *again, f"--influence.curvature_rows={fifth}")
        baselines = (cell(metrics(folder), f"influence/{name}") for name in (*others, "lexical"))
        ours = (cell(metrics(found)) for found in (folder, projected, sampled))
        table_row(seed, *ours, *baselines, by_loss(folder / "influence"))


def demo(seeds: list[int], scratch: Path) -> None:
    table_head("Seed", "Seconds", "Wrong rows", "On top by `harm`", "On top by loss", "Flagged", "Wrong among those")
    for seed in seeds:
        start = time.perf_counter()
        rows = read_csv(
            run(scratch / str(seed), "fit", "--config=demo", f"--seed_everything={seed}") / "influence/rows.csv"
        )
        seconds, wrong = time.perf_counter() - start, [row for row in rows if "90 days" in row["response"]]
        found = []
        for column in ("harm", "loss"):
            ranked = sorted(range(len(rows)), key=[-float(row[column]) for row in rows].__getitem__)
            found.append(sum(rows[index] in wrong for index in ranked[: len(wrong)]))
        flagged = [row for row in rows if row["flagged"] == "1"]
        table_row(seed, round(seconds), len(wrong), *found, len(flagged), sum(row in wrong for row in flagged))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("groups", "demo"))
    parser.add_argument("--data", type=Path, help="for groups: the folder with train.jsonl and test.jsonl")
    parser.add_argument("--held_out", action="store_true", help="take a tenth of the training rows as the queries")
    parser.add_argument("--others", nargs="+", default=["dot", "repsim"], help="further estimators")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    if arguments.task == "groups" and arguments.data is None:
        parser.error("groups needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.task == "demo":
            demo(arguments.seeds, Path(scratch))
        else:
            groups(arguments.data, arguments.held_out, arguments.others, arguments.seeds, Path(scratch))


if __name__ == "__main__":
    main()
