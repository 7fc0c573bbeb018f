"""gpt2, tuned on short rows of Dolly, into distilgpt2: plain fine-tuning and each schedule, at equal steps.

`--data` is a JSONL file of databricks-dolly-15k (huggingface.co/datasets/databricks/databricks-dolly-15k). The rows are
those with no context and at most 40 words, of which 300 are for testing, and 300 more for choosing settings with
`--held_out`. As in DistiLLM's recipe, every student starts from one that was fine-tuned first, and ROUGE-L is that of
answers sampled at temperature 1.
"""

import argparse
import random
import time
from pathlib import Path
from statistics import mean
from typing import Any

from command import kept, quiet_trainer, read_jsonl, table_head, table_row
from lightning.pytorch import seed_everything

from lightning_lora import Distiller, LoRACausalLM
from lightning_lora.datamodules import DistillationDataModule

TEACHER, STUDENT, WORDS, MEASURED, NEW_TOKENS = "openai-community/gpt2", "distilbert/distilgpt2", 40, 300, 40
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
WAYS: dict[str, dict[str, Any]] = {
    "dataset": {},
    "dataset_forward_kl": {"divergence": "forward_kl"},
    "sequence": {"schedule": "sequence"},
    "gkd": {"schedule": "gkd"},
    "gkd_on_policy": {"schedule": "gkd", "sampling": {"student_share": 1.0}},
    "distillm": {"schedule": "distillm", "sampling": {"student_share": 0.3, "buffer_size": 64}},
    "distillm2": {"schedule": "distillm2"},
}


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        rows = [
            {"prompt": row["instruction"], "response": row["response"]}
            for row in read_jsonl(arguments.data)
            if not row["context"] and len(f"{row['instruction']} {row['response']}".split()) <= WORDS
        ]
        random.Random(0).shuffle(rows)
        held_out, test, self.train = rows[:MEASURED], rows[MEASURED : 2 * MEASURED], rows[2 * MEASURED :]
        self.measured = held_out if arguments.held_out else test
        print(f"{len(self.train)} rows to train on, and {len(self.measured)} to measure on.\n")

    def data(self, seed: int = 0, **options: Any) -> DistillationDataModule:
        return DistillationDataModule(template="Q: {prompt}\nA: {response}", max_length=96, seed=seed, **options)

    def fit(self, name: str, make: Any, steps: int, seed: int) -> dict[str, Any]:
        def work() -> dict[str, Any]:
            seed_everything(seed, verbose=False)
            trainer, module = quiet_trainer(root, max_steps=steps, precision=self.arguments.precision), make()
            began = time.process_time()
            trainer.fit(module, self.data(seed, train=self.train))
            counts = {key: int(value) for key, value in trainer.callback_metrics.items() if "schedule" in key}
            return counts | {"seconds": time.process_time() - began, "adapter": str(max(root.glob("*/adapter")))}

        root = self.arguments.scratch / name
        return kept(root.with_suffix(".json"), work)

    def measure(self, name: str, adapter: str, teacher: str) -> list[float]:
        def work() -> list[float]:
            runs = []
            for seed in range(1, self.arguments.samples + 1):
                seed_everything(seed, verbose=False)
                options = {"max_new_tokens": NEW_TOKENS, "answer_temperature": self.arguments.temperature}
                module, trainer = (
                    Distiller(teacher=teacher, adapter=adapter, **options),
                    quiet_trainer(root, precision=precision),
                )
                runs += trainer.test(module, self.data(test=self.measured, batch_size=50), verbose=False)
            return [mean(run[f"test/{metric}"] for run in runs) for metric in ("rouge_l", "divergence", "loss")]

        root, precision = self.arguments.scratch / "measured", self.arguments.precision
        split = "held_out" if self.arguments.held_out else "test"
        return kept(root / f"{name}_{split}_{self.arguments.temperature:g}.json", work)

    def run(self) -> None:
        steps = self.arguments.steps
        teacher = self.fit("teacher", lambda: LoRACausalLM(TEACHER, lora=LORA), 3 * steps, 0)
        start = self.fit("start", lambda: LoRACausalLM(STUDENT, lora=LORA), steps, 0)

        def student(way: str) -> LoRACausalLM:
            if way == "fine_tuning":
                return LoRACausalLM(adapter=start["adapter"])
            return Distiller(
                teacher=teacher["adapter"], adapter=start["adapter"], max_new_tokens=NEW_TOKENS, **WAYS[way]
            )

        counts = ("dataset", "generated", "replayed")
        table_head("Model", "ROUGE-L", "Forward KL", "Cross-entropy", "Seconds", *counts)
        for way in self.arguments.ways:
            run = {"teacher": teacher, "start": start}.get(way) or self.fit(way, lambda way=way: student(way), steps, 1)
            figures = self.measure(way, run["adapter"], teacher["adapter"])
            table_row(way, *figures, round(run["seconds"]), *(run.get(f"schedule/{name}", "") for name in counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, required=True, help="keeps the runs, so that it can go on")
    parser.add_argument("--held_out", action="store_true")
    parser.add_argument("--ways", nargs="+", choices=(ways := ["teacher", "start", "fine_tuning", *WAYS]), default=ways)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--temperature", type=float, default=1, help="of the measured answers; 0 is greedy")
    parser.add_argument("--samples", type=int, default=1, help="sampling runs to average")
    parser.add_argument("--precision", default="bf16-mixed")
    Bench(parser.parse_args()).run()


if __name__ == "__main__":
    main()
