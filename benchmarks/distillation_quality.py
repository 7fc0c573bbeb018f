"""Compare plain fine-tuning with each distillation schedule, after the same number of steps.

The teacher is gpt2, fine-tuned on short rows of Dolly, and the student is distilgpt2. As in DistiLLM's recipe, every
method starts from a student that was fine-tuned first, and ROUGE-L is measured on answers sampled at temperature 1.

`--data` is a JSONL file of databricks-dolly-15k (huggingface.co/datasets/databricks/databricks-dolly-15k). Only rows
with no context and at most 40 words are used. 300 of them are for the test, and 300 more for `--held_out`.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from harness import (
    Rows,
    add_scratch_argument,
    load_or_compute,
    make_parser,
    print_header,
    print_row,
    quiet_trainer,
    read_jsonl,
)
from lightning.pytorch import seed_everything

from lightning_lora import Distiller, LoRACausalLM
from lightning_lora.datamodules import DistillationDataModule

TEACHER = "openai-community/gpt2"
STUDENT = "distilbert/distilgpt2"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
MAX_WORDS = 40
EVALUATION_ROWS = 300
MAX_NEW_TOKENS = 40
BATCH_SOURCES = ("dataset", "generated", "replayed")

# The name of a distillation method -> its options for `Distiller`.
METHODS: dict[str, dict[str, Any]] = {
    "dataset": {},
    "dataset_forward_kl": {"divergence": "forward_kl"},
    "sequence": {"schedule": "sequence"},
    "gkd": {"schedule": "gkd"},
    "gkd_on_policy": {"schedule": "gkd", "sampling": {"student_share": 1.0}},
    "distillm": {"schedule": "distillm", "sampling": {"student_share": 0.3, "buffer_size": 64}},
    "distillm2": {"schedule": "distillm2"},
}


def read_splits(path: Path) -> dict[str, Rows]:
    """Return Dolly's short rows, shuffled and divided into `held_out`, `test` and `train`."""
    rows = [
        {"prompt": row["instruction"], "response": row["response"]}
        for row in read_jsonl(path)
        if not row["context"] and len(f"{row['instruction']} {row['response']}".split()) <= MAX_WORDS
    ]
    random.Random(0).shuffle(rows)
    return {
        "held_out": rows[:EVALUATION_ROWS],
        "test": rows[EVALUATION_ROWS : 2 * EVALUATION_ROWS],
        "train": rows[2 * EVALUATION_ROWS :],
    }


def make_datamodule(seed: int = 0, **options: Any) -> DistillationDataModule:
    """Return a datamodule with the template and the length limit that all runs share."""
    return DistillationDataModule(template="Q: {prompt}\nA: {response}", max_length=96, seed=seed, **options)


def make_student(method: str, teacher_adapter: str, student_adapter: str) -> LoRACausalLM:
    """Return the module that goes on training a student by `fine_tuning` or by one of `METHODS`."""
    if method == "fine_tuning":
        return LoRACausalLM(adapter=student_adapter)
    return Distiller(teacher=teacher_adapter, adapter=student_adapter, max_new_tokens=MAX_NEW_TOKENS, **METHODS[method])


class Experiment:
    """The rows and settings that all runs share. Each run's result is saved in `--scratch`, and reused from there."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        splits = read_splits(arguments.data)
        self.train_rows = splits["train"]
        self.evaluation_split = "held_out" if arguments.held_out else "test"
        self.evaluation_rows = splits[self.evaluation_split]

    def train(self, name: str, make_module: Callable[[], LoRACausalLM], steps: int, seed: int) -> dict[str, Any]:
        """Train a module, and return its `adapter` folder, its CPU `seconds` and its `schedule/...` batch counts."""
        root = self.arguments.scratch / name

        def compute() -> dict[str, Any]:
            seed_everything(seed, verbose=False)
            trainer = quiet_trainer(root, max_steps=steps, precision=self.arguments.precision)
            module = make_module()
            start = time.process_time()
            trainer.fit(module, make_datamodule(seed, train=self.train_rows))
            seconds = time.process_time() - start
            counts = {key: int(value) for key, value in trainer.callback_metrics.items() if "schedule" in key}
            return counts | {"seconds": seconds, "adapter": str(max(root.glob("*/adapter")))}

        return load_or_compute(root.with_suffix(".json"), compute)

    def evaluate(self, name: str, adapter: str, teacher_adapter: str) -> list[float]:
        """Return an adapter's ROUGE-L, divergence from the teacher and cross-entropy, as means over `--samples`."""
        root = self.arguments.scratch / "measured"
        temperature = self.arguments.temperature

        def compute() -> list[float]:
            results = []
            for seed in range(1, self.arguments.samples + 1):
                seed_everything(seed, verbose=False)
                module = Distiller(
                    teacher=teacher_adapter,
                    adapter=adapter,
                    max_new_tokens=MAX_NEW_TOKENS,
                    answer_temperature=temperature,
                    divergence="forward_kl",
                )
                trainer = quiet_trainer(root, precision=self.arguments.precision)
                data = make_datamodule(test=self.evaluation_rows, batch_size=50)
                results += trainer.test(module, data, verbose=False)
            return [mean(result[f"test/{key}"] for result in results) for key in ("rouge_l", "divergence", "loss")]

        return load_or_compute(root / f"{name}_{self.evaluation_split}_{temperature:g}.json", compute)


def compare_methods(arguments: argparse.Namespace) -> None:
    """Train the teacher, the starting student and each method's student, and print their quality and cost."""
    experiment = Experiment(arguments)
    print(f"{len(experiment.train_rows)} rows to train on, and {len(experiment.evaluation_rows)} to measure on.\n")
    teacher = experiment.train("teacher", partial(LoRACausalLM, TEACHER, lora=LORA), 3 * arguments.steps, seed=0)
    start = experiment.train("start", partial(LoRACausalLM, STUDENT, lora=LORA), arguments.steps, seed=0)
    runs = {"teacher": teacher, "start": start}

    print_header("Model", "ROUGE-L", "Forward KL", "Cross-entropy", "Seconds", *BATCH_SOURCES)
    for method in arguments.methods:
        if method not in runs:
            make_module = partial(make_student, method, teacher["adapter"], start["adapter"])
            runs[method] = experiment.train(method, make_module, arguments.steps, seed=1)
        run = runs[method]
        metrics = experiment.evaluate(method, run["adapter"], teacher["adapter"])
        batch_counts = [run.get(f"schedule/{source}", "") for source in BATCH_SOURCES]
        print_row(method, *metrics, round(run["seconds"]), *batch_counts)


def main() -> None:
    methods = ["teacher", "start", "fine_tuning", *METHODS]
    parser = make_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the JSONL file of Dolly")
    add_scratch_argument(parser)
    parser.add_argument("--held_out", action="store_true", help="evaluate on the held-out rows, to choose settings")
    parser.add_argument(
        "--ways",
        dest="methods",
        nargs="+",
        choices=methods,
        default=methods,
        help="the models to evaluate; `start` is the student that every method starts from",
    )
    parser.add_argument("--steps", type=int, default=80, help="a student's steps; the teacher gets three times as many")
    parser.add_argument(
        "--temperature", type=float, default=1, help="the temperature of the evaluated answers; 0 is greedy"
    )
    parser.add_argument("--samples", type=int, default=1, help="the number of evaluations to average")
    parser.add_argument("--precision", default="bf16-mixed", help="the Trainer's precision")
    compare_methods(parser.parse_args())


if __name__ == "__main__":
    main()
