"""Time EK-FAC influence on one process and on two, each with one thread. The machine needs two idle cores.

pythia-70m with a random adapter scores `--rows` rows against 16 queries. The time is that of scoring and writing the
results. `--data` is a JSONL file of prompts with responses, such as `train.jsonl` of GSM8K
(github.com/openai/grade-school-math).
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import make_parser, print_header, print_progress, print_row, quiet_trainer, read_jsonl, run_python

MODEL = "EleutherAI/pythia-70m"
QUERIES = 16


def score(arguments: argparse.Namespace) -> None:
    """Score the rows on `--ranks` processes, and write the time to the file `seconds` in `--folder`."""
    from lightning.pytorch import seed_everything
    from lightning.pytorch.callbacks import LambdaCallback

    from lightning_lora import LoRACausalLM
    from lightning_lora.callbacks import InfluenceScoring
    from lightning_lora.datamodules import PromptDataModule

    seed_everything(0, verbose=False)
    rows = read_jsonl(arguments.data)
    start_times = []
    clock = LambdaCallback(on_validation_start=lambda *_: start_times.append(time.perf_counter()))
    callbacks = [clock, InfluenceScoring(audit=False)]
    trainer = quiet_trainer(arguments.folder, accelerator="cpu", devices=arguments.ranks, callbacks=callbacks)
    module = LoRACausalLM(MODEL, lora={"init_lora_weights": False})
    data = PromptDataModule(train=rows[QUERIES : QUERIES + arguments.rows], validation=rows[:QUERIES])
    trainer.validate(module, data, verbose=False)
    if trainer.is_global_zero:
        (arguments.folder / "seconds").write_text(str(time.perf_counter() - start_times[0]))


def time_scoring(ranks: int) -> float:
    """Start this script again to score on `ranks` processes, and return the seconds that it reports."""
    with tempfile.TemporaryDirectory() as folder:
        run_python(*sys.argv, f"--ranks={ranks}", f"--folder={folder}", env=os.environ | {"OMP_NUM_THREADS": "1"})
        return float(Path(folder, "seconds").read_text())


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the file of rows; the first 16 are the queries")
    parser.add_argument("--rows", type=int, default=500, help="the number of rows to score")
    parser.add_argument("--repeats", type=int, default=3, help="the number of pairs of runs; medians are shown")
    # `time_scoring` gives these two options to the child process.
    parser.add_argument("--ranks", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.ranks:
        score(arguments)
        return

    seconds = {1: [], 2: []}
    for _ in range(arguments.repeats):
        for ranks in seconds:
            seconds[ranks].append(time_scoring(ranks))
            print_progress(f"{ranks}: {seconds[ranks][-1]:.1f} s")
    on_one = median(seconds[1])
    on_two = median(seconds[2])
    print_header("Seconds on one", "On two", "Times as fast")
    print_row(on_one, on_two, on_one / on_two)


if __name__ == "__main__":
    main()
