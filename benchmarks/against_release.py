"""Compare the time and memory of HEAD with those of an earlier commit, on influence, training and data preparation.

Both versions are installed into temporary folders, and run this checkout's benchmark scripts, each in a new process.
They take turns, and the one that goes first alternates, so that noise on the machine affects both alike.

`--job` is the folder that `influence_speed/job.py` describes. `--data` is a JSONL file of GSM8K or Dolly, as
`training_speed/run.py` describes them. Name a local model by its absolute path, in `--model` and in the job's adapter.

This file imports nothing large, because a child process's peak memory starts from its parent's.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from data_scale import write_rows
from harness import make_parser, print_header, print_progress, print_row, read_json, run_python

BENCHMARKS = Path(__file__).resolve().parent
ESTIMATORS = ("dot", "ekfac")
MEASURE_DATA_START = """
import json, pathlib, sys, data_scale
print(json.dumps(data_scale.measure_start(pathlib.Path(sys.argv[1]), sys.argv[2])))
"""


class Cost(NamedTuple):
    """The time and the peak memory of one piece of work."""

    seconds: float
    megabytes: float


def install(commit: str, folder: Path) -> Path:
    """Install a commit of this repository into `folder`, without its dependencies, and return the folder."""
    folder.mkdir()
    archive = folder / "source.tar.gz"
    subprocess.run(["git", "archive", "--prefix=source/", "-o", archive, commit], cwd=BENCHMARKS.parent, check=True)
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", folder, archive)
    return folder


def run_with_package(package: Path, *arguments: object) -> str:
    """Run Python with the version of lightning_lora that is installed in `package`, and return what it prints."""
    environment = os.environ | {"PYTHONPATH": f"{package}{os.pathsep}{BENCHMARKS}"}
    # The working folder is not the checkout, whose own package would otherwise be imported.
    return run_python(*arguments, cwd=package, env=environment)


def prepare_inputs(arguments: argparse.Namespace, folder: Path) -> Path:
    """Write the training job and the generated rows that both versions get, and return their folder."""
    folder.mkdir()
    run_python(
        BENCHMARKS / "training_speed/prepare.py",
        f"--source={arguments.data}",
        f"--model={arguments.model}",
        f"--rows={arguments.training_rows}",
        "--validation-rows=1",
        f"--job={folder / 'training'}",
    )
    write_rows(folder / "rows.jsonl", arguments.data_rows)
    return folder


def measure(package: Path, arguments: argparse.Namespace, inputs: Path, out: Path) -> Iterator[tuple[str, Cost]]:
    """Run each piece of work once with one version, and yield its name and its cost."""
    script = BENCHMARKS / "influence_speed/with_lightning_lora.py"
    job = arguments.job.resolve()
    for estimator in ESTIMATORS:
        run_with_package(package, script, "--job", job, "--estimator", estimator, "--out", out / estimator)
        result = read_json(out / estimator / "result.json")
        yield f"Influence by `{estimator}`", Cost(result["seconds"], result["peak_memory_bytes"] / 1e6)

    script = BENCHMARKS / "training_speed/with_lightning_lora.py"
    run_with_package(package, script, "--job", inputs / "training", "--out", out / "training")
    result = read_json(out / "training/result.json")
    yield "Training", Cost(arguments.training_rows / result["rows_per_second"], result["peak_memory_bytes"] / 1e6)

    rows = out / "rows.jsonl"  # The cache is made beside this file, so each run starts without one.
    rows.hardlink_to(inputs / "rows.jsonl")
    for name in ("Preparing data", "The same from the cache"):
        output = run_with_package(package, "-c", MEASURE_DATA_START, rows, arguments.model)
        seconds, anonymous_megabytes, _ = json.loads(output)
        yield name, Cost(seconds, anonymous_megabytes)


def median_cost(costs: list[Cost]) -> Cost:
    """Return the median time and the median memory."""
    return Cost(median(cost.seconds for cost in costs), median(cost.megabytes for cost in costs))


def print_costs(costs: dict[str, dict[str, list[Cost]]]) -> None:
    """Print the medians of `costs[work][version]`, and the ratios of the new version's to the old one's."""
    print_header("Work", "Seconds", "Before", "Ratio", "MB", "Before", "Ratio")
    for work, by_version in costs.items():
        new = median_cost(by_version["new"])
        old = median_cost(by_version["old"])
        time_ratio = new.seconds / old.seconds
        memory_ratio = new.megabytes / old.megabytes if old.megabytes else ""
        print_row(work, new.seconds, old.seconds, time_ratio, round(new.megabytes), round(old.megabytes), memory_ratio)


def largest_difference(first_file: Path, second_file: Path) -> float:
    """Return the largest difference between two safetensors files, relative to the largest value of its tensor."""
    from safetensors.numpy import load_file

    first = load_file(first_file)
    second = load_file(second_file)
    return max(float(abs(first[name] - second[name]).max() / abs(first[name]).max()) for name in first)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("commit", help="the commit to compare HEAD with")
    parser.add_argument("--job", type=Path, required=True, help="the folder of the influence job")
    parser.add_argument("--data", type=Path, required=True, help="the file of training rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the model to train and tokenise for")
    parser.add_argument("--training_rows", type=int, default=64, help="the number of rows to train on")
    parser.add_argument("--data_rows", type=int, default=100_000, help="the number of generated rows to prepare")
    parser.add_argument("--repeats", type=int, default=2, help="the number of runs of each version; medians are shown")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        inputs = prepare_inputs(arguments, scratch / "inputs")
        packages = {"new": install("HEAD", scratch / "new"), "old": install(arguments.commit, scratch / "old")}
        costs: dict[str, dict[str, list[Cost]]] = defaultdict(lambda: defaultdict(list))
        for repeat in range(arguments.repeats):
            order = ("new", "old") if repeat % 2 == 0 else ("old", "new")
            for version in order:
                for work, cost in measure(packages[version], arguments, inputs, scratch / f"{version}{repeat}"):
                    print_progress(f"{version}: {work}, {cost.seconds:.2f} s, {cost.megabytes:.0f} MB")
                    costs[work][version].append(cost)
        print_costs(costs)

        outputs = [f"{estimator}/scores.safetensors" for estimator in ESTIMATORS]
        outputs.append("training/adapter/adapter_model.safetensors")
        for output in outputs:
            difference = largest_difference(scratch / "new0" / output, scratch / "old0" / output)
            print(f"The two versions' {output} differ by {difference:.0e} of the largest value.")


if __name__ == "__main__":
    main()
