"""EK-FAC influence on one process and on two, each with one thread. It needs two idle cores.

pythia-70m with a random adapter scores `--rows` rows against 16 queries. `--data` is a file of prompts with responses,
such as `train.jsonl` of GSM8K (github.com/openai/grade-school-math). The time is that of scoring, with its files.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from command import quiet_trainer, read_jsonl, table_head, table_row


def score(arguments: argparse.Namespace) -> None:
    from lightning.pytorch import seed_everything
    from lightning.pytorch.callbacks import LambdaCallback

    from lightning_lora import LoRACausalLM
    from lightning_lora.callbacks import InfluenceScoring
    from lightning_lora.datamodules import PromptDataModule

    def mark(*_: Any) -> None:
        marks.append(time.perf_counter())

    seed_everything(0, verbose=False)
    marks, rows = list[float](), read_jsonl(arguments.data)
    callbacks = [LambdaCallback(on_validation_start=mark), InfluenceScoring()]
    trainer = quiet_trainer(arguments.folder, accelerator="cpu", devices=arguments.ranks, callbacks=callbacks)
    module = LoRACausalLM("EleutherAI/pythia-70m", lora={"init_lora_weights": False})
    trainer.validate(module, PromptDataModule(rows[16 : 16 + arguments.rows], rows[:16]), verbose=False)
    if trainer.is_global_zero:
        (arguments.folder / "seconds").write_text(str(time.perf_counter() - marks[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each, in turns; medians are shown")
    parser.add_argument("--ranks", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments, seconds = parser.parse_args(), {1: [], 2: []}
    if arguments.ranks:
        score(arguments)
        return
    for ranks in (1, 2) * arguments.repeats:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, *sys.argv, f"--ranks={ranks}", f"--folder={folder}"]
            subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, capture_output=True)
            seconds[ranks].append(float(Path(folder, "seconds").read_text()))
        print(f"{ranks}: {seconds[ranks][-1]:.1f} s", file=sys.stderr, flush=True)
    one, two = map(statistics.median, seconds.values())
    table_head("Seconds on one", "On two", "Times as fast")
    table_row(one, two, one / two)


if __name__ == "__main__":
    main()
