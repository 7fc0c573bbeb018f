"""Time one influence job with lightning_lora, kronfluence and bergson, each in a process of its own.

The published figures use the grammars set of Li et al. (github.com/plumprc/Failures-of-Influence-Functions-in-LLMs,
`datasets/grammars`) as plain `text` rows, and an adapter for EleutherAI/pythia-70m trained on them for one epoch.
`job.py` describes the folder. This file imports nothing large: a child's peak memory starts from its parent's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

OURS, PEERS = "lightning_lora", ("kronfluence", "bergson")


def run(contender: str, estimator: str, job: Path, out: Path) -> dict[str, float]:
    script = Path(__file__).with_name(f"with_{contender}.py")
    command = [sys.executable, str(script), "--job", str(job), "--estimator", estimator, "--out", str(out)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr}")
    result = json.loads((out / "result.json").read_text())
    print(f"{estimator} {contender}: {result}", file=sys.stderr, flush=True)
    return result


def agreement(first: Path, second: Path) -> float:
    """The mean over queries of the Spearman correlation between two contenders' scores."""
    from safetensors.numpy import load_file
    from scipy.stats import spearmanr

    matrices = (load_file(folder / "scores.safetensors")["scores"] for folder in (first, second))
    return statistics.mean(float(spearmanr(*pair).statistic) for pair in zip(*matrices, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", type=Path, required=True, help="folder with train.jsonl, test.jsonl and adapter/")
    parser.add_argument("--estimators", nargs="+", choices=("dot", "ekfac"), default=["dot", "ekfac"])
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contender, in turns; medians are shown")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        cases = list(product(arguments.estimators, (OURS, *PEERS)))
        folders = {case: Path(scratch, *case) for case in cases}
        runs = [
            {case: run(case[1], case[0], arguments.job, folders[case]) for case in cases}
            for _ in range(arguments.repeats)
        ]
        seconds, memory = (
            {case: statistics.median(results[case][key] for results in runs) for case in cases}
            for key in ("seconds", "peak_memory_bytes")
        )
        print("| Estimator | Library | Seconds | Time / ours | Peak GB | Memory / ours | Spearman with ours |")
        print("|---|---|---|---|---|---|---|")
        for case in cases:
            ours = case[0], OURS
            print(
                f"| `{case[0]}` | {case[1]} | {seconds[case]:.1f} | {seconds[case] / seconds[ours]:.2f} "
                f"| {memory[case] / 1e9:.2f} | {memory[case] / memory[ours]:.2f} "
                f"| {agreement(folders[case], folders[ours]):.4f} |"
            )


if __name__ == "__main__":
    main()
