"""Compare plain fine-tuning with each distillation schedule, after the same number of steps.

The teacher is gpt2, fine-tuned on short rows of Dolly, and the student is distilgpt2. As in DistiLLM's recipe, every
method starts from a student that was fine-tuned first, and ROUGE-L is measured on answers sampled at temperature 1.
It is also measured on greedy answers, which are what `generate` gives by default.

`--data` is a JSONL file of databricks-dolly-15k (huggingface.co/datasets/databricks/databricks-dolly-15k). Only rows
with no context and at most 40 words are used. 300 of them are for the test, and 300 more for `--held_out`.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import (
    Rows,
    add_scratch_argument,
    load_or_compute,
    make_parser,
    mean_and_range,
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
    "divergence_only": {"divergence_weight": 1.0},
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

    def evaluate(self, name: str, adapter: str, seed: int) -> list[float]:
        """Return an adapter's greedy and sampled ROUGE-L, and its cross-entropy on the data's answers."""
        root = self.arguments.scratch / "measured"

        def test(temperature: float) -> dict[str, float]:
            seed_everything(seed, verbose=False)
            # A model that is its own teacher needs no second copy of the base.
            module = Distiller(
                teacher=adapter, adapter=adapter, max_new_tokens=MAX_NEW_TOKENS, answer_temperature=temperature
            )
            trainer = quiet_trainer(root, precision=self.arguments.precision)
            (metrics,) = trainer.test(module, make_datamodule(test=self.evaluation_rows, batch_size=50), verbose=False)
            return dict(metrics)

        def compute() -> list[float]:
            greedy = test(temperature=0)
            sampled = test(temperature=1)
            return [greedy["test/rouge_l"], sampled["test/rouge_l"], greedy["test/loss"]]

        return load_or_compute(root / f"{name}_{self.evaluation_split}.json", compute)


def compare_methods(arguments: argparse.Namespace) -> None:
    """Train the teacher, the starting student and each method's students, and print their quality and cost."""
    experiment = Experiment(arguments)
    print(f"{len(experiment.train_rows)} rows to train on, and {len(experiment.evaluation_rows)} to measure on.\n")
    teacher = experiment.train("teacher", partial(LoRACausalLM, TEACHER, lora=LORA), 3 * arguments.steps, seed=0)
    start = experiment.train("start", partial(LoRACausalLM, STUDENT, lora=LORA), arguments.steps, seed=0)
    shared_runs = {"teacher": teacher, "start": start}

    print_header("Model", "Greedy ROUGE-L", "Sampled ROUGE-L", "Cross-entropy", "Seconds", *BATCH_SOURCES)
    for method in arguments.methods:
        make_module = partial(make_student, method, teacher["adapter"], start["adapter"])
        results = []
        for seed in [0] if method in shared_runs else arguments.seeds:
            name = f"{method}_{seed}"
            run = shared_runs.get(method) or experiment.train(name, make_module, arguments.steps, seed)
            results.append(experiment.evaluate(name, run["adapter"], seed))
        batch_counts = [run.get(f"schedule/{source}", "") for source in BATCH_SOURCES]
        print_row(method, *map(mean_and_range, zip(*results, strict=True)), round(run["seconds"]), *batch_counts)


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
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="the seeds of the students' training")
    parser.add_argument("--precision", default="bf16-mixed", help="the Trainer's precision")
    compare_methods(parser.parse_args())


if __name__ == "__main__":
    main()
