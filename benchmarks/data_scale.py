"""How the time and memory of preparing data grow with the number of rows.

    python benchmarks/data_scale.py [--rows 100000 1000000] [--tokenizer HuggingFaceTB/SmolLM2-135M]

Each size starts twice on one empty cache, each time in a fresh process. A start reads and tokenises generated rows,
plans an epoch and makes its first batch. Memory is what that adds to a process that has its imports and its tokenizer.
Anonymous memory leaves out mapped files, which the system can take back. Needs Linux, for /proc.
"""

import argparse
import json
import os
import random
import re
import string
import tempfile
import threading
import time
from pathlib import Path

from command import apart

COLUMNS = ("seconds", "anonymous MB", "resident MB")


def write_rows(path: Path, count: int) -> None:
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 6))) for _ in range(5000)]
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            prompt, response = (" ".join(draw.choices(words, k=draw.randint(5, 30))) for _ in range(2))
            file.write(json.dumps({"prompt": prompt, "response": response}) + "\n")


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def start(path: Path, tokenizer: str) -> tuple[float, float, float]:
    """Seconds, and the growth of anonymous and of resident memory at their peaks, sampled every 5 ms."""
    from lightning_lora.datamodules import PromptDataModule

    os.environ["LIGHTNING_LORA_CACHE"] = str(path.with_name("cache"))
    data = PromptDataModule(path, tokenizer=tokenizer)
    before = {field: megabytes(field) for field in ("RssAnon", "VmRSS")}
    peaks, done = dict(before), threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            peaks.update({field: max(peak, megabytes(field)) for field, peak in peaks.items()})

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    began = time.perf_counter()
    data.setup()
    next(iter(data.train_dataloader()))
    seconds = time.perf_counter() - began
    done.set()
    watcher.join()
    return seconds, peaks["RssAnon"] - before["RssAnon"], peaks["VmRSS"] - before["VmRSS"]


def measure(rows: int, tokenizer: str) -> dict[str, tuple[float, float, float]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        write_rows(path, rows)
        return {name: apart(start, path, tokenizer) for name in ("first", "second")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    few, many = options.rows
    small, large = (measure(rows, options.tokenizer) for rows in (few, many))

    print(f"| Start | Measure | {few:,} rows | {many:,} rows | Ratio | For each further row |\n{'|---' * 6}|")
    for name in small:
        for column, low, high in zip(COLUMNS, small[name], large[name], strict=True):
            each = f"{(high - low) * 1e6 / (many - few):.1f} {'microseconds' if column == 'seconds' else 'bytes'}"
            print(f"| {name} | {column} | {low:.1f} | {high:.1f} | {high / max(low, 0.01):.1f} | {each} |")


if __name__ == "__main__":
    main()
