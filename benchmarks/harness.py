"""The code that the benchmarks share: arguments, child processes, memory measurement, files and tables.

This module imports nothing large, and nothing from lightning_lora. A child process's peak memory starts from its
parent's, so a large import here would count towards every measurement.
"""

import argparse
import csv
import json
import multiprocessing
import random
import re
import resource
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Rows = list[dict[str, str]]

MEMORY_SAMPLING_SECONDS = 0.005


def make_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser whose `--help` shows `description` with its line breaks."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def add_scratch_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--scratch`, the folder that lets a long benchmark be interrupted and resumed."""
    parser.add_argument(
        "--scratch",
        type=Path,
        required=True,
        help="the folder for the runs; finished runs in it are reused, so take a new one when you change a setting",
    )


def run_python(*arguments: object, **options: Any) -> str:
    """Run Python in a child process and return what it prints, or exit with its error output if it fails.

    `options` are passed to `subprocess.run`.
    """
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{process.stderr}")
    return process.stdout


def run_cli(*arguments: object) -> None:
    """Run a `lightning-lora` command in a child process."""
    run_python("-m", "lightning_lora", *arguments)


def run_cli_once(root: Path, *arguments: object) -> Path:
    """Run a `lightning-lora` command under `root`, unless it has already finished there, and return its run folder."""
    if not (root / "finished").exists():
        shutil.rmtree(root, ignore_errors=True)
        run_cli(*arguments, f"--trainer.default_root_dir={root}")
        (root / "finished").touch()
    return root / "lightning_logs" / "version_0"


def call_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, computed in a new process so that earlier work does not raise its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def quiet_trainer(root: Path, **options: Any) -> Any:
    """Return a Trainer that has no logger, checkpoints or progress bar, and clips gradients as the presets do."""
    from lightning.pytorch import Trainer

    return Trainer(
        default_root_dir=root,
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def peak_resident_bytes(who: int = resource.RUSAGE_SELF) -> int:
    """Return this process's peak resident memory, or with `RUSAGE_CHILDREN` that of its largest finished child."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(who).ru_maxrss * bytes_per_unit


def memory_bytes(field: str) -> int:
    """Return a field of Linux's `/proc/self/status`, in bytes.

    `VmRSS` is the resident memory. `RssAnon` is the part of it that is not mapped files, which the system can reclaim.
    """
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


@contextmanager
def watch_peak_memory(*fields: str) -> Iterator[dict[str, int]]:
    """Yield a dictionary in which a thread records the highest `memory_bytes` of each field until the block ends."""
    peaks = {field: memory_bytes(field) for field in fields}
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(MEMORY_SAMPLING_SECONDS):
            for field in fields:
                peaks[field] = max(peaks[field], memory_bytes(field))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peaks
    finally:
        finished.set()
        watcher.join()


def load_or_compute(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the JSON value in `path`. If the file does not exist, first write the result of `compute()` to it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return read_json(path)


def read_json(path: Path) -> Any:
    """Return the value in a JSON file."""
    return json.loads(path.read_text())


def read_metrics(run: Path) -> dict[str, float]:
    """Return the final metrics in a run folder."""
    return read_json(run / "metrics.json")


def read_csv(path: Path) -> Rows:
    """Return the rows of a CSV file that has a header."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def banking_intents(folder: Path, count: int) -> tuple[list[str], Rows, Rows]:
    """Return a fixed sample of Banking77's intents, their training rows in a fixed shuffle, and their test rows."""
    generator = random.Random(0)
    rows = read_csv(folder / "train.csv")
    intents = sorted(generator.sample(sorted({row["category"] for row in rows}), count))
    rows = [row for row in rows if row["category"] in intents]
    generator.shuffle(rows)
    return intents, rows, [row for row in read_csv(folder / "test.csv") if row["category"] in intents]


def read_jsonl(path: Path) -> Rows:
    """Return the rows of a JSONL file."""
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_jsonl(path: Path, rows: Rows) -> Path:
    """Write rows to a JSONL file, and return its path."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def print_header(*names: str) -> None:
    """Print the column names of a Markdown table."""
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells: Any) -> None:
    """Print a row of a Markdown table. Floats get three decimals."""
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def mean_and_range(values: Sequence[float]) -> str:
    """Return the values of several seeds as one table cell, such as `0.912 (0.905-0.920)`."""
    spread = f" ({min(values):.3f}-{max(values):.3f})" if len(values) > 1 else ""
    return f"{sum(values) / len(values):.3f}{spread}"


def print_progress(message: str) -> None:
    """Print a message to standard error, so that it stays out of the tables."""
    print(message, file=sys.stderr, flush=True)
