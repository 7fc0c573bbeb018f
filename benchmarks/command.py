"""What the benchmarks share: running the command line or a Trainer, keeping results, and tables."""

import csv
import json
import multiprocessing
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def lightning_lora(*args: str | Path) -> None:
    done = subprocess.run(
        [sys.executable, "-m", "lightning_lora", *map(str, args)], capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)


def run(root: Path, *args: str | Path) -> Path:
    """The folder of a finished command. One that has already finished under `root` is not run again."""
    if not (root / "finished").exists():
        shutil.rmtree(root, ignore_errors=True)
        lightning_lora(*args, f"--trainer.default_root_dir={root}")
        (root / "finished").touch()
    return root / "lightning_logs" / "version_0"


def quiet_trainer(root: Path, **options: Any) -> Any:
    """It clips as the presets do."""
    from lightning.pytorch import Trainer  # Not at the top, where it would count towards every benchmark's memory.

    silent = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(default_root_dir=root, gradient_clip_val=1.0, num_sanity_val_steps=0, **silent, **options)


def kept(path: Path, work: Callable[[], Any]) -> Any:
    """The result of ``work``, which is done only if ``path`` does not have it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, whose peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def metrics(folder: Path) -> dict[str, float]:
    return json.loads((folder / "metrics.json").read_text())


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_jsonl(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_jsonl(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def table_row(*cells: Any) -> None:
    print(
        "| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def table_head(*names: str) -> None:
    table_row(*names)
    print("|---" * len(names) + "|")
