"""Time one influence job with lightning_lora, kronfluence and bergson, each in a process of its own.

`job.py` describes the job's folder. The published figures use the grammars set of Li et al.
(github.com/plumprc/Failures-of-Influence-Functions-in-LLMs, `datasets/grammars`) as plain `text` rows, and an adapter
for EleutherAI/pythia-70m that was trained on them for one epoch.

This file imports nothing large, because a child process's peak memory starts from its parent's.
"""

import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import mean, median

sys.path.append(str(Path(__file__).parents[1]))  # harness.py is one folder up.

from harness import make_parser, print_header, print_progress, print_row, read_json, run_python

OURS = "lightning_lora"
LIBRARIES = (OURS, "kronfluence", "bergson")
ESTIMATORS = ("dot", "ekfac")

Result = dict[str, float]
"""The `seconds` and the `peak_memory_bytes` of one run."""


def run_library(library: str, estimator: str, job: Path, out: Path) -> Result:
    """Run one library's script, which leaves its scores in `out`, and return its result."""
    run_python(Path(__file__).with_name(f"with_{library}.py"), "--job", job, "--estimator", estimator, "--out", out)
    result = read_json(out / "result.json")
    print_progress(f"{estimator} {library}: {result}")
    return result


def median_cost(results: list[Result]) -> tuple[float, float]:
    """Return the median seconds and the median peak memory in GB."""
    seconds = median(result["seconds"] for result in results)
    gigabytes = median(result["peak_memory_bytes"] for result in results) / 1e9
    return seconds, gigabytes


def mean_spearman(first: Path, second: Path) -> float:
    """Return the mean over queries of the Spearman correlation between the scores in two output folders."""
    from safetensors.numpy import load_file
    from scipy.stats import spearmanr

    first_scores = load_file(first / "scores.safetensors")["scores"]
    second_scores = load_file(second / "scores.safetensors")["scores"]
    return mean(float(spearmanr(*pair).statistic) for pair in zip(first_scores, second_scores, strict=True))


def print_table(results: dict[tuple[str, str], list[Result]], scratch: Path) -> None:
    """Print the cost of each estimator and library, relative to ours, and how well its scores agree with ours."""
    print_header("Estimator", "Library", "Seconds", "Time / ours", "Peak GB", "Memory / ours", "Spearman with ours")
    for estimator, library in results:
        seconds, gigabytes = median_cost(results[estimator, library])
        our_seconds, our_gigabytes = median_cost(results[estimator, OURS])
        correlation = mean_spearman(scratch / estimator / library, scratch / estimator / OURS)
        print_row(
            f"`{estimator}`",
            library,
            f"{seconds:.1f}",
            f"{seconds / our_seconds:.2f}",
            f"{gigabytes:.2f}",
            f"{gigabytes / our_gigabytes:.2f}",
            f"{correlation:.4f}",
        )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--job", type=Path, required=True, help="the folder with train.jsonl, test.jsonl and adapter/")
    parser.add_argument(
        "--estimators", nargs="+", choices=ESTIMATORS, default=ESTIMATORS, help="the estimators to time"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the number of runs of each library; medians are shown")
    arguments = parser.parse_args()

    results = {case: [] for case in product(arguments.estimators, LIBRARIES)}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        # The libraries take turns, so that noise on the machine affects all of them alike.
        for _ in range(arguments.repeats):
            for (estimator, library), runs in results.items():
                runs.append(run_library(library, estimator, arguments.job, scratch / estimator / library))
        print_table(results, scratch)


if __name__ == "__main__":
    main()
