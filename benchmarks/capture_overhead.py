"""What capturing during training adds to a step, writing the gradients included.

Two copies of a model take the same batches in turns, one with the capture and one without, so that both meet the same
noise. `--data` is any training file, such as `train.jsonl` of the grammars set of Li et al.
(github.com/plumprc/Failures-of-Influence-Functions-in-LLMs, `datasets/grammars`).
"""

import argparse
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from command import table_head, table_row
from lightning.pytorch import Callback, Trainer

from lightning_lora import LoRACausalLM, LoRAClassifier
from lightning_lora.callbacks import GradientCapture
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule

WARM_UP = 2


class Turns(Callback):
    """The first callback of its Trainer. A step lasts until the next begins, and so covers all other callbacks."""

    def __init__(self, mine: threading.Semaphore, theirs: threading.Semaphore) -> None:
        self.mine, self.theirs, self.seconds, self.began = mine, theirs, list[float](), time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self.began)
        self.theirs.release()
        self.mine.acquire()
        self.began = time.perf_counter()

    def on_fit_end(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self.began)


def fit(arguments: argparse.Namespace, turns: Turns, capture: bool) -> float:
    turns.mine.acquire()
    try:
        if arguments.classify:
            module: Any = LoRAClassifier(arguments.model, lora={"target_modules": "all-linear"})
            data: Any = ClassificationDataModule(arguments.data, batch_size=16)
        else:
            module, data = LoRACausalLM(arguments.model), PromptDataModule(arguments.data)
        with tempfile.TemporaryDirectory() as folder:
            Trainer(
                max_steps=WARM_UP + arguments.steps,
                gradient_clip_val=1.0,
                callbacks=[
                    turns,
                    *[GradientCapture(during_training=True, projection=arguments.projection or "auto")] * capture,
                ],
                default_root_dir=folder,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(module, data)
    finally:
        turns.theirs.release(WARM_UP + arguments.steps)
    return sum(turns.seconds[1 + WARM_UP :]) / arguments.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--classify", action="store_true", help="as the classify preset, and not as finetune")
    parser.add_argument("--projection", type=int)
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    first, second = threading.Semaphore(1), threading.Semaphore(0)
    with ThreadPoolExecutor(2) as pool:
        plain, captured = pool.map(fit, [arguments] * 2, [Turns(first, second), Turns(second, first)], [False, True])
    table_head("Model", "Seconds a step", "With capture", "Added")
    table_row(arguments.model, plain, captured, f"{captured / plain - 1:.1%}")


if __name__ == "__main__":
    main()
