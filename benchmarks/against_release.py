"""Time this checkout beside an earlier commit, on the influence, training and data benchmarks.

Both versions are installed into temporary folders, and run this checkout's benchmark scripts, each in a new process.
They take turns, and the one that goes first alternates, so that both meet the same noise.

`--job` is the folder that `influence_speed/job.py` describes. `--data` is a JSONL file of GSM8K or Dolly, as
`training_speed/run.py` describes them. This file imports nothing large, because a child's peak memory starts from its
parent's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from command import table_head, table_row
from data_scale import write_rows

BENCHMARKS = Path(__file__).resolve().parent
ESTIMATORS = ("dot", "ekfac")
DATA_START = """
import json, pathlib, sys, data_scale
print(json.dumps(data_scale.start(pathlib.Path(sys.argv[1]), sys.argv[2])))
"""

Measurement = tuple[str, float, float]
"""The name of a piece of work, its seconds, and its megabytes of memory."""


def python(*arguments: object, package: Path | None = None) -> str:
    """Run Python with the version of lightning_lora that is installed in `package`, and return what it prints."""
    search_path = os.pathsep.join(str(folder) for folder in (package, BENCHMARKS) if folder)
    environment = os.environ | {"PYTHONPATH": search_path}
    command = [sys.executable, *map(str, arguments)]
    # The working folder is not the checkout, whose own package would otherwise be imported.
    done = subprocess.run(command, cwd=package, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def install(commit: str, folder: Path) -> Path:
    """Install a commit of this repository into `folder`, without its dependencies."""
    folder.mkdir()
    archive = folder / "source.tar.gz"
    subprocess.run(["git", "archive", "--prefix=source/", "-o", archive, commit], cwd=BENCHMARKS.parent, check=True)
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", folder, archive)
    return folder


def measure(package: Path, options: argparse.Namespace, inputs: Path, out: Path) -> Iterator[Measurement]:
    """Run each piece of work once with one version."""
    for estimator in ESTIMATORS:
        script = BENCHMARKS / "influence_speed/with_lightning_lora.py"
        python(
            script, "--job", options.job.resolve(), "--estimator", estimator, "--out", out / estimator, package=package
        )
        result = json.loads((out / estimator / "result.json").read_text())
        yield f"Influence by `{estimator}`", result["seconds"], result["peak_memory_bytes"] / 1e6

    script = BENCHMARKS / "training_speed/with_lightning_lora.py"
    python(script, "--job", inputs / "training", "--out", out / "training", package=package)
    result = json.loads((out / "training/result.json").read_text())
    yield "Training", options.training_rows / result["rows_per_second"], result["peak_memory_bytes"] / 1e6

    rows = out / "rows.jsonl"  # The cache is made beside this file, so each run starts without one.
    rows.hardlink_to(inputs / "rows.jsonl")
    for name in ("Preparing data", "The same from the cache"):
        seconds, megabytes, _ = json.loads(python("-c", DATA_START, rows, options.model, package=package))
        yield name, seconds, megabytes


def prepare_inputs(options: argparse.Namespace, folder: Path) -> Path:
    """Write the training job and the generated rows that both versions get."""
    folder.mkdir()
    sizes = ("--rows", options.training_rows, "--validation-rows", 1)
    script = BENCHMARKS / "training_speed/prepare.py"
    python(script, "--source", options.data, "--model", options.model, "--job", folder / "training", *sizes)
    write_rows(folder / "rows.jsonl", options.data_rows)
    return folder


def largest_difference(first: Path, second: Path) -> float:
    """Return the largest difference between two safetensors files, relative to the largest value in the first."""
    from safetensors.numpy import load_file

    ours = load_file(first)
    theirs = load_file(second)
    return max(float(abs(ours[name] - theirs[name]).max() / abs(ours[name]).max()) for name in ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", help="the commit to compare HEAD with")
    parser.add_argument("--job", type=Path, required=True, help="the folder of the influence job")
    parser.add_argument("--data", type=Path, required=True, help="the file of training rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the model to train and tokenise for")
    parser.add_argument("--training_rows", type=int, default=64)
    parser.add_argument("--data_rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=2, help="the number of runs of each version; medians are shown")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        inputs = prepare_inputs(options, scratch / "inputs")
        packages = {"new": install("HEAD", scratch / "new"), "old": install(options.commit, scratch / "old")}
        results: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
        for repeat in range(options.repeats):
            for version in sorted(packages, reverse=repeat % 2 == 1):
                for work, seconds, megabytes in measure(
                    packages[version], options, inputs, scratch / f"{version}{repeat}"
                ):
                    print(f"{version}: {work}, {seconds:.2f} s, {megabytes:.0f} MB", file=sys.stderr, flush=True)
                    results[work][version].append((seconds, megabytes))

        table_head("Work", "Seconds", "Before", "Ratio", "MB", "Before", "Ratio")
        for work, runs in results.items():
            seconds, megabytes = map(median, zip(*runs["new"], strict=True))
            old_seconds, old_megabytes = map(median, zip(*runs["old"], strict=True))
            memory_ratio = megabytes / old_megabytes if old_megabytes else ""
            table_row(
                work, seconds, old_seconds, seconds / old_seconds, round(megabytes), round(old_megabytes), memory_ratio
            )
        outputs = [f"{estimator}/scores.safetensors" for estimator in ESTIMATORS]
        for output in (*outputs, "training/adapter/adapter_model.safetensors"):
            difference = largest_difference(scratch / "new0" / output, scratch / "old0" / output)
            print(f"The two versions' {output} differ by {difference:.0e} of the largest value.")


if __name__ == "__main__":
    main()
