"""Time one epoch of LoRA fine-tuning with lightning_lora and with TRL, each in a process of its own.

`--data` holds `gsm8k/train.jsonl` (Cobbe et al.; github.com/openai/grade-school-math, `grade_school_math/data`) and
`dolly/train.jsonl` (databricks-dolly-15k; the published figures use the copy in github.com/mehal99/FedLoRA, `data/10`,
shuffled). `job.py` describes the job. This file imports nothing large: a child's peak memory starts from its parent's.

The ratios are to the fastest TRL contender of the run. Which that is depends on the machine, so survey them first:
`--contenders all --rows 64`, bearing in mind that TRL groups rows by length less well the fewer there are.
On a CPU, TRL applies the output head to prompts and padding too; on a GPU it does not.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SETS = ("gsm8k", "dolly")
_ROWS, _GROUPED = "per_device_train_batch_size", {"train_sampling_strategy": "group_by_length"}

# A name -> the library and its settings. TRL accumulates batches of fewer than 8 rows into updates of 8.
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ours": ("lightning_lora", {}),
    "ours-without-onednn": ("lightning_lora", {"onednn": False}),
    "ours-checkpointing": ("lightning_lora", {"activation_checkpointing": True}),
    "trl-1": ("trl", {_ROWS: 1}),
    "trl-1-checkpointing": ("trl", {_ROWS: 1, "gradient_checkpointing": True}),
    "trl-2-grouped": ("trl", {_ROWS: 2, **_GROUPED}),
    "trl-2-rebalanced": ("trl", {_ROWS: 2, "train_sampling_strategy": "batch_rebalance"}),
    "trl-2-padding-free": ("trl", {_ROWS: 2, "padding_free": True}),
    "trl-4-grouped": ("trl", {_ROWS: 4, **_GROUPED}),
    "trl-8-padding-free": ("trl", {"padding_free": True}),
    "trl-8-checkpointing": ("trl", {"gradient_checkpointing": True}),
}
USUAL = ["ours", "trl-1", "trl-8-padding-free"]


def call(script: str, **options: object) -> str:
    """Run a script of this folder, and return what it prints."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, str(Path(__file__).with_name(script)), *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr}")
    return done.stdout


def run(contender: str, job: Path) -> dict[str, float]:
    (library, settings), out = CONTENDERS[contender], job / contender
    call(f"with_{library}.py", job=job, settings=json.dumps(settings), out=out)
    result = json.loads((out / "result.json").read_text())
    result["loss"] = float(call("validation_loss.py", job=job, adapter=out / "adapter"))
    print(f"{job.name} {contender}: {result}", file=sys.stderr, flush=True)
    return result


def print_table(results: dict[str, dict[str, dict[str, float]]]) -> None:
    print("| Data | Contender | Rows/s | Speed / TRL | Peak GB | Memory / TRL | Validation loss | Loss / TRL |")
    print("|---|---|---|---|---|---|---|---|")
    for data, runs in results.items():
        peers = (result for contender, result in runs.items() if CONTENDERS[contender][0] == "trl")
        fastest = max(peers, key=lambda result: result["rows_per_second"])
        for contender, result in runs.items():
            speed, memory, loss = (result[key] for key in ("rows_per_second", "peak_memory_bytes", "loss"))
            print(
                f"| {data} | `{contender}` | {speed:.2f} | {speed / fastest['rows_per_second']:.2f} "
                f"| {memory / 1e9:.2f} | {memory / fastest['peak_memory_bytes']:.2f} "
                f"| {loss:.4f} | {loss / fastest['loss']:.3f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="folder with gsm8k/ and dolly/")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=256, help="training rows of each set")
    parser.add_argument("--validation-rows", type=int, default=48)
    parser.add_argument("--contenders", nargs="+", choices=[*CONTENDERS, "all"], default=USUAL)
    arguments = parser.parse_args()
    contenders = list(CONTENDERS) if "all" in arguments.contenders else arguments.contenders
    if all(CONTENDERS[contender][0] != "trl" for contender in contenders):
        parser.error("--contenders needs one of TRL's, to compare with")
    sources = {data: arguments.data / data / "train.jsonl" for data in arguments.sets}
    if missing := [str(source) for source in sources.values() if not source.is_file()]:
        parser.error(f"--data lacks {' and '.join(missing)}")

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for data, source in sources.items():
            job, sizes = Path(scratch, data), {"rows": arguments.rows, "validation_rows": arguments.validation_rows}
            call("prepare.py", source=source, model=arguments.model, job=job, **sizes)
            results[data] = {contender: run(contender, job) for contender in contenders}
    print_table(results)


if __name__ == "__main__":
    main()
