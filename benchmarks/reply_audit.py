"""Measure how well the `audit` command finds replies that belong to other prompts, and replies that are cut off.

`--data` is a JSONL file of databricks-dolly-15k, with the columns `instruction`, `context` and `response`. Each seed
draws rows of any length from its second half, since the audit's constants were chosen on the first. Then 8% of the rows
swap their replies among themselves, or have them cut after a random word, or nothing is changed.
"""

import random
from pathlib import Path

import numpy as np
from harness import (
    Rows,
    add_scratch_argument,
    make_parser,
    print_header,
    print_row,
    read_csv,
    read_jsonl,
    run_cli_once,
    write_jsonl,
)
from sklearn.metrics import average_precision_score, f1_score

MODEL = "HuggingFaceTB/SmolLM2-135M"
FAULTS = ("swapped", "cut", "none")
WRONG_FRACTION = 0.08
MIN_WORDS_TO_CUT = 16


def add_fault(rows: Rows, fault: str, generator: random.Random) -> dict[int, str]:
    """Return the wrong reply of each row that gets one, by the row's index."""
    count = round(WRONG_FRACTION * len(rows))
    if fault == "swapped":
        wrong = generator.sample(range(len(rows)), count)
        return {row: rows[other]["response"] for row, other in zip(wrong, [*wrong[1:], wrong[0]], strict=True)}
    if fault == "none":
        return {}
    words = {index: row["response"].split(" ") for index, row in enumerate(rows)}
    wrong = generator.sample([index for index in words if len(words[index]) >= MIN_WORDS_TO_CUT], count)
    return {row: " ".join(words[row][: round(generator.uniform(0.3, 0.9) * len(words[row]))]) for row in wrong}


def measure(rows: Rows, wrong: dict[int, str], folder: Path) -> list[float]:
    """Audit the rows with their wrong replies, and return the share flagged, F1 and average precision."""
    folder.mkdir(parents=True, exist_ok=True)
    faulty = [row | {"response": wrong.get(index, row["response"])} for index, row in enumerate(rows)]
    file = write_jsonl(folder / "train.jsonl", faulty)
    run = run_cli_once(folder / "run", "audit", f"--data.train={file}", f"--model.model_name_or_path={MODEL}")
    lines = read_csv(run / "audit/rows.csv")
    flags = [line["flagged"] == "1" for line in lines]
    if not wrong:
        return [float(np.mean(flags)), np.nan, np.nan]
    is_wrong = [index in wrong for index in range(len(rows))]
    suspicion = [float(line["suspicion"] or 0) for line in lines]
    return [float(np.mean(flags)), f1_score(is_wrong, flags), average_precision_score(is_wrong, suspicion)]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the file of Dolly")
    add_scratch_argument(parser)
    parser.add_argument("--rows", type=int, default=500, help="the number of rows that each seed draws")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the seeds to average over")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS, help="the faults to measure")
    arguments = parser.parse_args()

    all_rows = read_jsonl(arguments.data)
    print_header("Fault", "Share flagged", "F1", "Average precision")
    for fault in arguments.faults:
        figures = []
        for seed in arguments.seeds:
            generator = random.Random(seed)
            rows = generator.sample(all_rows[len(all_rows) // 2 :], arguments.rows)
            folder = arguments.scratch.resolve() / f"{fault}_{seed}"
            figures.append(measure(rows, add_fault(rows, fault, generator), folder))
        cells = zip(np.mean(figures, axis=0), np.std(figures, axis=0), strict=True)
        print_row(fault, *("" if np.isnan(mean) else f"{mean:.3f} ± {spread:.3f}" for mean, spread in cells))


if __name__ == "__main__":
    main()
