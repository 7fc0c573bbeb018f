"""Measure the time that capturing each row's gradient adds to a training step, including writing it to disk.

Two copies of a model train on the same batches, one with `GradientCapture` and one without. They run in two threads
that alternate step by step, so that noise on the machine affects both alike.

`--data` is any training file, such as `train.jsonl` of the grammars set of Li et al.
(github.com/plumprc/Failures-of-Influence-Functions-in-LLMs, `datasets/grammars`).
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Semaphore
from typing import Any

from harness import make_parser, print_header, print_row, quiet_trainer
from lightning.pytorch import Callback

from lightning_lora import LoRACausalLM, LoRAClassifier
from lightning_lora.callbacks import GradientCapture
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule

WARM_UP_STEPS = 2


class AlternatingStepTimer(Callback):
    """A callback that times each step, and lets the other thread take a step before the next one.

    It must be its Trainer's first callback. A step is timed until the next begins, and so includes all other callbacks.
    `seconds[0]` is the time before the first step.
    """

    def __init__(self, own_turn: Semaphore, other_turn: Semaphore) -> None:
        self.own_turn = own_turn
        self.other_turn = other_turn
        self.seconds: list[float] = []
        self.start = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)
        self.other_turn.release()
        self.own_turn.acquire()
        self.start = time.perf_counter()

    def on_fit_end(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def seconds_per_step(arguments: argparse.Namespace, timer: AlternatingStepTimer, capture: bool) -> float:
    """Train one copy of the model, and return the mean time of its steps after the warm-up."""
    total_steps = WARM_UP_STEPS + arguments.steps
    timer.own_turn.acquire()
    try:
        if arguments.classify:
            module = LoRAClassifier(arguments.model, lora={"target_modules": "all-linear"})
            data = ClassificationDataModule(arguments.data, batch_size=16)
        else:
            module = LoRACausalLM(arguments.model)
            data = PromptDataModule(arguments.data)
        callbacks: list[Callback] = [timer]
        if capture:
            callbacks.append(GradientCapture(during_training=True, projection=arguments.projection or "auto"))
        with tempfile.TemporaryDirectory() as folder:
            quiet_trainer(Path(folder), max_steps=total_steps, callbacks=callbacks).fit(module, data)
    finally:
        # The other thread gets all the turns that it can need, so that it finishes even if this one has failed.
        timer.other_turn.release(total_steps)
    return sum(timer.seconds[1 + WARM_UP_STEPS :]) / arguments.steps


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--data", required=True, help="the file of training rows")
    parser.add_argument("--model", default="EleutherAI/pythia-70m", help="the model to train")
    parser.add_argument("--classify", action="store_true", help="train as the classify preset does, not as finetune")
    parser.add_argument("--projection", type=int, help="GradientCapture's `projection`; the default is auto")
    parser.add_argument("--steps", type=int, default=60, help="the number of steps to time")
    arguments = parser.parse_args()

    plain_turn = Semaphore(1)
    capture_turn = Semaphore(0)
    with ThreadPoolExecutor(2) as pool:
        plain = pool.submit(seconds_per_step, arguments, AlternatingStepTimer(plain_turn, capture_turn), capture=False)
        captured = pool.submit(
            seconds_per_step, arguments, AlternatingStepTimer(capture_turn, plain_turn), capture=True
        )
    print_header("Model", "Seconds a step", "With capture", "Added")
    print_row(arguments.model, plain.result(), captured.result(), f"{captured.result() / plain.result() - 1:.1%}")


if __name__ == "__main__":
    main()
