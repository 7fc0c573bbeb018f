"""What the `classify` and `seq2seq` presets reach with their own settings, through the command line.

`banking77`: `train.csv` and `test.csv` of Casanueva et al. (github.com/PolyAI-LDN/task-specific-datasets,
`banking_data`), with all-MiniLM-L6-v2.

`grammars`: `train.jsonl` and `test.jsonl` of Li et al. (github.com/plumprc/Failures-of-Influence-Functions-in-LLMs,
`datasets/grammars`), with flan-t5-small, before and after training.
"""

import argparse
import tempfile
import time
from pathlib import Path

from command import metrics, run

TASKS = {
    "banking77": ("classify", "sentence-transformers/all-MiniLM-L6-v2", "csv"),
    "grammars": ("seq2seq", "google/flan-t5-small", "jsonl"),
}


def measured(root: Path, *args: str) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics(run(root, "test", *args)).items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data", type=Path, required=True, help="folder with the task's two files")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    preset, model, suffix = TASKS[arguments.task]
    start = [f"--config={preset}", f"--model.model_name_or_path={model}"]
    train, test = (f"--data.{split}={arguments.data / f'{split}.{suffix}'}" for split in ("train", "test"))

    with tempfile.TemporaryDirectory() as scratch:
        if preset == "seq2seq":
            print(f"untrained: {measured(Path(scratch, 'untrained'), *start, test)}", flush=True)
        for seed in arguments.seeds:
            began = time.perf_counter()
            adapter = run(Path(scratch, f"fit{seed}"), "fit", *start, train, f"--seed_everything={seed}") / "adapter"
            seconds = time.perf_counter() - began
            found = measured(Path(scratch, f"test{seed}"), f"--model.adapter={adapter}", test)
            print(f"seed {seed}, trained in {seconds:.0f} s: {found}", flush=True)


if __name__ == "__main__":
    main()
