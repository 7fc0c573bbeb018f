"""How well the scores find rows, through the command line as a user runs it.

`grammars`: whether a query's best-scored rows come from its own class. The data is the grammars set of Li et al.
(github.com/plumprc/Failures-of-Influence-Functions-in-LLMs, `datasets/grammars`), as `train.jsonl` and `test.jsonl`.

`demo`: how many of the wrong tickets `harm` puts on top, beside each row's own loss, and how long the demo takes.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ESTIMATORS = ("ekfac", "dot", "datainf", "exact", "lissa")


@contextmanager
def fit(seed: int, *args: str) -> Iterator[Path]:
    """The folder of a finished run."""
    with tempfile.TemporaryDirectory() as root:
        command = [sys.executable, "-m", "lightning_lora", "fit", *args]
        command += [f"--seed_everything={seed}", f"--trainer.default_root_dir={root}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        yield Path(root, "lightning_logs", "version_0")


def grammars(data: Path, seeds: list[int]) -> None:
    args = ["--config=finetune", "--config=influence", "--model.model_name_or_path=EleutherAI/pythia-70m"]
    args += [f"--data.train={data / 'train.jsonl'}", f"--data.validation={data / 'test.jsonl'}"]
    args += ["--data.group_column=variation", "--trainer.max_epochs=1", f"--influence.estimator={','.join(ESTIMATORS)}"]
    print("| Seed | " + " | ".join(f"`{name}`" for name in ESTIMATORS) + " |\n|---" + "|---" * len(ESTIMATORS) + "|")
    for seed in seeds:
        with fit(seed, *args) as run:
            metrics = json.loads((run / "metrics.json").read_text())
        prefixes = ["influence", *(f"influence/{name}" for name in ESTIMATORS[1:])]
        cells = (f"{metrics[f'{prefix}/top1']:.2f} / {metrics[f'{prefix}/cover']:.2f}" for prefix in prefixes)
        print(f"| {seed} | {' | '.join(cells)} |", flush=True)


def demo(seeds: list[int]) -> None:
    print("| Seed | Seconds | Wrong rows | On top by `harm` | On top by loss |\n|---|---|---|---|---|")
    for seed in seeds:
        start = time.perf_counter()
        with fit(seed, "--config=demo") as run, (run / "influence" / "rows.csv").open(encoding="utf-8") as file:
            seconds, rows = time.perf_counter() - start, list(csv.DictReader(file))
        wrong = [row for row in rows if "90 days" in row["response"]]
        found = []
        for column in ("harm", "loss"):
            ranked = sorted(range(len(rows)), key=[-float(row[column]) for row in rows].__getitem__)
            found.append(sum(rows[index] in wrong for index in ranked[: len(wrong)]))
        print(f"| {seed} | {seconds:.0f} | {len(wrong)} | {found[0]} | {found[1]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("grammars", "demo"))
    parser.add_argument("--data", type=Path, help="for grammars: the folder with train.jsonl and test.jsonl")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    if arguments.task == "demo":
        demo(arguments.seeds)
    elif arguments.data is None:
        parser.error("grammars needs --data")
    else:
        grammars(arguments.data, arguments.seeds)


if __name__ == "__main__":
    main()
