"""Measure how the time and memory of preparing data grow with the number of rows.

A start reads and tokenises generated rows, plans an epoch and makes its first batch. Each size is started twice, each
time in a new process: the first start fills an empty cache, and the second reads it.

Memory is the peak of what a start adds to a process that already has its imports and its tokenizer. Anonymous memory
leaves out mapped files, which the system can reclaim. The script needs Linux, because it reads /proc.
"""

import json
import os
import random
import string
import tempfile
import time
from pathlib import Path

from harness import call_in_new_process, make_parser, print_header, print_row, watch_peak_memory

# Each measure's name, and the unit that is a millionth of its own.
MEASURES = (("seconds", "microseconds"), ("anonymous MB", "bytes"), ("resident MB", "bytes"))


def write_rows(path: Path, count: int) -> None:
    """Write a JSONL file of rows whose prompt and response each have 5 to 30 made-up words."""
    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 6))) for _ in range(5000)]

    def random_text() -> str:
        return " ".join(generator.choices(words, k=generator.randint(5, 30)))

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            file.write(json.dumps({"prompt": random_text(), "response": random_text()}) + "\n")


def measure_start(path: Path, tokenizer: str) -> tuple[float, float, float]:
    """Return the seconds up to the first batch, and the peak growth of anonymous and of resident memory in MB.

    `against_release.py` calls this function with earlier releases of the package, so it may use only what they have.
    """
    from lightning_lora.datamodules import PromptDataModule

    os.environ["LIGHTNING_LORA_CACHE"] = str(path.with_name("cache"))
    data = PromptDataModule(path, tokenizer=tokenizer)
    with watch_peak_memory("RssAnon", "VmRSS") as peaks:
        before = dict(peaks)
        start = time.perf_counter()
        data.setup()
        next(iter(data.train_dataloader()))
        seconds = time.perf_counter() - start
    growth = {field: (peaks[field] - before[field]) / 1e6 for field in peaks}
    return seconds, growth["RssAnon"], growth["VmRSS"]


def measure_two_starts(rows: int, tokenizer: str) -> dict[str, tuple[float, float, float]]:
    """Return `measure_start`'s figures for a first start on new rows, and for a second that finds them cached."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        write_rows(path, rows)
        return {start: call_in_new_process(measure_start, path, tokenizer) for start in ("first", "second")}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--rows", type=int, nargs=2, default=[100_000, 1_000_000], help="the two numbers of rows, the smaller first"
    )
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M", help="the model whose tokenizer is used")
    arguments = parser.parse_args()
    few, many = arguments.rows
    small = measure_two_starts(few, arguments.tokenizer)
    large = measure_two_starts(many, arguments.tokenizer)

    print_header("Start", "Measure", f"{few:,} rows", f"{many:,} rows", "Ratio", "For each further row")
    for start in small:
        for (measure, unit), low, high in zip(MEASURES, small[start], large[start], strict=True):
            ratio = high / max(low, 0.01)
            per_row = (high - low) * 1e6 / (many - few)
            print_row(start, measure, f"{low:.1f}", f"{high:.1f}", f"{ratio:.1f}", f"{per_row:.1f} {unit}")


if __name__ == "__main__":
    main()
