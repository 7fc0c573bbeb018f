"""A CAT beside the dense model that it matches, after the same tokens. Times are the processor's.

`text`: bytes of Tiny Shakespeare (`input.txt` of github.com/karpathy/char-rnn). The first 90% is trained on,
the next 5% is for validation and the last 5% for the test.
`recall`: generated rows that list 16 keys with their values, and then ask for each in another order.
Choose settings with `--held_out`, which leaves the test out.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from command import quiet_trainer, table_head, table_row
from lightning.pytorch import Trainer, seed_everything

from lightning_lora import CATLanguageModel, DenseLanguageModel
from lightning_lora.datamodules import RowDataModule, TokenDataModule

MODELS = {"dense": DenseLanguageModel, "cat": CATLanguageModel}
PAIRS, VALUES = 16, 16


def fit(module: Any, data: RowDataModule, arguments: argparse.Namespace) -> tuple[Trainer, list[Any]]:
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": arguments.steps, "check_val_every_n_epoch": None, "val_check_interval": arguments.steps}
        trainer, began = quiet_trainer(Path(folder), precision=arguments.precision, **options), time.process_time()
        trainer.fit(module, data)
    return trainer, [f"{module.model.parameter_counts()['total']:,}", round(time.process_time() - began)]


def text(name: str, options: dict[str, Any], arguments: argparse.Namespace) -> None:
    whole = arguments.data.read_text(encoding="utf-8")
    first, second = len(whole) * 90 // 100, len(whole) * 95 // 100
    train, validation, test = ([{"text": part}] for part in (whole[:first], whole[first:second], whole[second:]))
    module, data = MODELS[name](**options), TokenDataModule(train, validation, test, batch_size=arguments.batch_size)
    trainer, costs = fit(module, data, arguments)
    found = {"val": dict(trainer.callback_metrics)}
    if not arguments.held_out:
        (found["test"],) = trainer.test(module, data, verbose=False)
    endings = ["" if name == "dense" else f"_chunk{size}" for size in arguments.chunk_sizes]
    for split, metrics in found.items():
        table_row(name, split, *(float(metrics[f"{split}/loss{ending}"]) for ending in endings), *costs)


def recall_rows(count: int, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    keys, order = (torch.rand(count, PAIRS, generator=generator).argsort(1) for _ in range(2))
    pairs = torch.stack([keys, PAIRS + torch.randint(VALUES, keys.shape, generator=generator)], 2)
    ids = torch.cat([pairs, pairs.take_along_dim(order[..., None], 1)], 1).flatten(1)
    labels = torch.full_like(ids, -100)
    labels[:, 2 * PAIRS + 1 :: 2] = ids[:, 2 * PAIRS + 1 :: 2]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


@torch.no_grad()
def accuracy(module: Any, rows: dict[str, torch.Tensor], size: int) -> float:
    guesses, targets = module.model(rows["input_ids"], chunk_size=size).logits.argmax(2)[:, :-1], rows["labels"][:, 1:]
    return float((guesses == targets)[targets >= 0].float().mean())


def recall(name: str, options: dict[str, Any], arguments: argparse.Namespace) -> None:
    module = MODELS[name](**{"context": 4 * PAIRS, "layers": 2} | options)
    rows = torch.utils.data.StackDataset(**recall_rows(arguments.steps * arguments.batch_size, 0))
    _, costs = fit(module, RowDataModule(rows, batch_size=arguments.batch_size), arguments)
    for seed, split in enumerate(["val"] if arguments.held_out else ["val", "test"], 1):
        measured = recall_rows(500, seed)
        table_row(name, split, *(accuracy(module, measured, size) for size in arguments.chunk_sizes), *costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("text", "recall"))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--held_out", action="store_true")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--chunk_sizes", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--options", type=json.loads, default={}, help="as JSON; CAT doubles the width and heads")
    parser.add_argument("--precision", default="32-true")
    arguments = parser.parse_args()
    if arguments.task == "text" and arguments.data is None:
        parser.error("text needs --data")
    table_head("Model", "Rows", *(f"Chunks of {size}" for size in arguments.chunk_sizes), "Parameters", "Seconds")
    for name in arguments.models:
        seed_everything(0, verbose=False)
        doubled = {size: 2 * value for size, value in arguments.options.items() if size in ("width", "heads")}
        options = arguments.options | (doubled | {"chunk_sizes": arguments.chunk_sizes} if name == "cat" else {})
        {"text": text, "recall": recall}[arguments.task](name, options, arguments)


if __name__ == "__main__":
    main()
