"""Print the test metrics that the `classify` and `seq2seq` presets reach with their own settings.

`banking77`: train all-MiniLM-L6-v2 with `classify`, on `train.csv` and `test.csv` of Casanueva et al.
(github.com/PolyAI-LDN/task-specific-datasets, `banking_data`).

`grammars`: train flan-t5-small with `seq2seq`, on `train.jsonl` and `test.jsonl` of Li et al.
(github.com/plumprc/Failures-of-Influence-Functions-in-LLMs, `datasets/grammars`). The untrained model is tested too.
"""

import tempfile
import time
from pathlib import Path

from harness import make_parser, read_metrics, run_cli_once

# A task -> its preset, its model, and the extension of its files.
TASKS = {
    "banking77": ("classify", "sentence-transformers/all-MiniLM-L6-v2", "csv"),
    "grammars": ("seq2seq", "google/flan-t5-small", "jsonl"),
}


def run_test(root: Path, *flags: str) -> str:
    """Run the `test` command, and return its metrics as one line of text."""
    metrics = read_metrics(run_cli_once(root, "test", *flags))
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the task's two files")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="the random seeds, one for each training")
    arguments = parser.parse_args()
    preset, model, extension = TASKS[arguments.task]
    model_flags = [f"--config={preset}", f"--model.model_name_or_path={model}"]
    train_flag = f"--data.train={arguments.data}/train.{extension}"
    test_flag = f"--data.test={arguments.data}/test.{extension}"

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if preset == "seq2seq":
            print(f"untrained: {run_test(scratch / 'untrained', *model_flags, test_flag)}", flush=True)
        for seed in arguments.seeds:
            start = time.perf_counter()
            run = run_cli_once(scratch / f"fit{seed}", "fit", *model_flags, train_flag, f"--seed_everything={seed}")
            seconds = time.perf_counter() - start
            metrics = run_test(scratch / f"test{seed}", f"--model.adapter={run / 'adapter'}", test_flag)
            print(f"seed {seed}, trained in {seconds:.0f} s: {metrics}", flush=True)


if __name__ == "__main__":
    main()
