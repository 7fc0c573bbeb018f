"""Time the `audit` command beside a plain script that only embeds the same rows, and measure its peak memory.

`--data` is the `train.csv` of Banking77. A file of more rows than that has is generated: each further row joins the
first half of one text to the second half of another with the same intent. Both times are those of a whole process,
with its imports and with an empty cache.
"""

import csv
import os
import random
import resource
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from harness import (
    Rows,
    call_in_new_process,
    make_parser,
    peak_resident_bytes,
    print_header,
    print_row,
    read_csv,
    run_python,
)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EMBED = (
    "import sys; from pathlib import Path; import harness, label_faults; label_faults.MODEL = sys.argv[2]; "
    "label_faults.embed([row['text'] for row in harness.read_csv(Path(sys.argv[1]))])"
)


def write_rows(rows: Rows, count: int, path: Path) -> None:
    """Write `count` rows, starting with the real ones."""
    generator = random.Random(0)
    by_intent = defaultdict(list)
    for row in rows:
        by_intent[row["category"]].append(row["text"].split())
    lines = [(row["text"], row["category"]) for row in rows[:count]]
    for row in generator.choices(rows, k=count - len(lines)):
        first, second = generator.choices(by_intent[row["category"]], k=2)
        lines.append((" ".join(first[: len(first) // 2] + second[len(second) // 2 :]), row["category"]))
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *lines])


def timed(folder: str, *arguments: object) -> tuple[float, int]:
    """Run Python, and return the seconds that it took and its peak memory in bytes."""
    start = time.perf_counter()
    run_python(*arguments, cwd=Path(__file__).parent, env=os.environ | {"LIGHTNING_LORA_CACHE": f"{folder}/cache"})
    return time.perf_counter() - start, peak_resident_bytes(resource.RUSAGE_CHILDREN)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the training file of Banking77")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000], help="the sizes to measure")
    arguments = parser.parse_args()

    print_header("Rows", "Embedding, s", "Audit, s", "Ratio", "Audit's peak memory, GB")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "train.csv")
            write_rows(read_csv(arguments.data), count, file)
            embedding_seconds, _ = call_in_new_process(timed, folder, "-c", EMBED, file, MODEL)
            options = [f"--data.train={file}", f"--trainer.default_root_dir={folder}"]
            audit = ["-m", "lightning_lora", "audit", f"--model.model_name_or_path={MODEL}", *options]
            seconds, peak = call_in_new_process(timed, folder, *audit)
            print_row(f"{count:,}", embedding_seconds, seconds, seconds / embedding_seconds, peak / 1e9)


if __name__ == "__main__":
    main()
