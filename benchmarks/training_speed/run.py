"""Time one epoch of LoRA fine-tuning with lightning_lora and with TRL, each in a process of its own.

`--data` holds `gsm8k/train.jsonl` (Cobbe et al.; github.com/openai/grade-school-math, `grade_school_math/data`) and
`dolly/train.jsonl` (databricks-dolly-15k; the published figures use the copy in github.com/mehal99/FedLoRA, `data/10`,
shuffled). `job.py` describes the training that both libraries do.

A contender is a library with one choice of settings. The ratios are to the fastest TRL contender of the run. Which one
is fastest depends on the machine, so try them all first with `--contenders all --rows 64`. Bear in mind that TRL groups
rows by length less well when there are few. On a CPU, TRL applies the output head to prompts and padding too; on a GPU
it does not.

This file imports nothing large, because a child process's peak memory starts from its parent's.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # harness.py is one folder up.

from harness import make_parser, print_header, print_progress, print_row, read_json, run_python

DATA_SETS = ("gsm8k", "dolly")

# A contender's name -> its library and its settings. The number in a TRL name is the rows in a batch, and TRL
# accumulates batches of fewer than 8 rows into updates of 8.
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ours": ("lightning_lora", {}),
    "ours-without-onednn": ("lightning_lora", {"onednn": False}),
    "ours-checkpointing": ("lightning_lora", {"activation_checkpointing": True}),
    "trl-1": ("trl", {"per_device_train_batch_size": 1}),
    "trl-1-checkpointing": ("trl", {"per_device_train_batch_size": 1, "gradient_checkpointing": True}),
    "trl-2-grouped": ("trl", {"per_device_train_batch_size": 2, "train_sampling_strategy": "group_by_length"}),
    "trl-2-rebalanced": ("trl", {"per_device_train_batch_size": 2, "train_sampling_strategy": "batch_rebalance"}),
    "trl-2-padding-free": ("trl", {"per_device_train_batch_size": 2, "padding_free": True}),
    "trl-4-grouped": ("trl", {"per_device_train_batch_size": 4, "train_sampling_strategy": "group_by_length"}),
    "trl-8-padding-free": ("trl", {"padding_free": True}),
    "trl-8-checkpointing": ("trl", {"gradient_checkpointing": True}),
}
TRL_CONTENDERS = {name for name, (library, _) in CONTENDERS.items() if library == "trl"}
DEFAULT_CONTENDERS = ["ours", "trl-1", "trl-8-padding-free"]

Result = dict[str, float]
"""The `rows_per_second`, the `peak_memory_bytes` and the validation `loss` of one run."""


def run_script(name: str, **options: object) -> str:
    """Run a script of this folder with `options` as its flags, and return what it prints."""
    flags = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
    return run_python(Path(__file__).with_name(name), *flags)


def run_contender(contender: str, job: Path) -> Result:
    """Train with one contender, and evaluate its adapter in another process."""
    library, settings = CONTENDERS[contender]
    out = job / contender
    run_script(f"with_{library}.py", job=job, settings=json.dumps(settings), out=out)
    result = read_json(out / "result.json")
    result["loss"] = float(run_script("validation_loss.py", job=job, adapter=out / "adapter"))
    print_progress(f"{job.name} {contender}: {result}")
    return result


def print_table(results: dict[str, dict[str, Result]]) -> None:
    """Print `results[data_set][contender]`, with the ratios to the fastest TRL contender on the same data."""
    print_header(
        "Data", "Contender", "Rows/s", "Speed / TRL", "Peak GB", "Memory / TRL", "Validation loss", "Loss / TRL"
    )
    for data_set, runs in results.items():
        trl_results = [result for contender, result in runs.items() if contender in TRL_CONTENDERS]
        fastest_trl = max(trl_results, key=lambda result: result["rows_per_second"])
        for contender, result in runs.items():
            ratios = {key: value / fastest_trl[key] for key, value in result.items()}
            print_row(
                data_set,
                f"`{contender}`",
                f"{result['rows_per_second']:.2f}",
                f"{ratios['rows_per_second']:.2f}",
                f"{result['peak_memory_bytes'] / 1e9:.2f}",
                f"{ratios['peak_memory_bytes']:.2f}",
                f"{result['loss']:.4f}",
                f"{ratios['loss']:.3f}",
            )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with gsm8k/ and dolly/")
    parser.add_argument("--sets", nargs="+", choices=DATA_SETS, default=DATA_SETS, help="the data sets to train on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the model to train")
    parser.add_argument("--rows", type=int, default=256, help="the number of training rows from each set")
    parser.add_argument("--validation-rows", type=int, default=48, help="the number of validation rows from each set")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=[*CONTENDERS, "all"],
        default=DEFAULT_CONTENDERS,
        help="the contenders to run",
    )
    arguments = parser.parse_args()
    contenders = list(CONTENDERS) if "all" in arguments.contenders else arguments.contenders
    if TRL_CONTENDERS.isdisjoint(contenders):
        parser.error("--contenders needs one whose name starts with trl-, to compare the others with")
    sources = {data_set: arguments.data / data_set / "train.jsonl" for data_set in arguments.sets}
    if missing := [str(source) for source in sources.values() if not source.is_file()]:
        parser.error(f"--data lacks {' and '.join(missing)}")

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for data_set, source in sources.items():
            job = Path(scratch, data_set)
            run_script(
                "prepare.py",
                source=source,
                model=arguments.model,
                job=job,
                rows=arguments.rows,
                validation_rows=arguments.validation_rows,
            )
            results[data_set] = {contender: run_contender(contender, job) for contender in contenders}
    print_table(results)


if __name__ == "__main__":
    main()
