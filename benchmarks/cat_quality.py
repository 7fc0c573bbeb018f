"""Compare a CAT with its dense counterpart, after training both on the same tokens.

`text`: the loss on the bytes of Tiny Shakespeare (`input.txt` of github.com/karpathy/char-rnn). The first 90% of the
text is for training, the next 5% for validation and the last 5% for the test.
`recall`: the accuracy on generated rows that list 16 keys with their values, and then ask for each in another order.

The CAT's decoder has twice the dense model's width and heads. Times are CPU time.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import make_parser, print_header, print_row, quiet_trainer
from lightning.pytorch import Trainer, seed_everything

from lightning_lora import CATLanguageModel, DenseLanguageModel
from lightning_lora.datamodules import RowDataModule, TokenDataModule

MODELS = {"dense": DenseLanguageModel, "cat": CATLanguageModel}
RECALL_KEYS = 16
RECALL_VALUES = 16
RECALL_EVALUATION_ROWS = 500
IGNORED_LABEL = -100


def fit(module: Any, data: RowDataModule, arguments: argparse.Namespace) -> tuple[Trainer, int]:
    """Train a module and validate it once at the end. Return the Trainer and the seconds that this took."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = quiet_trainer(
            Path(folder),
            precision=arguments.precision,
            max_steps=arguments.steps,
            check_val_every_n_epoch=None,
            val_check_interval=arguments.steps,
        )
        start = time.process_time()
        trainer.fit(module, data)
    return trainer, round(time.process_time() - start)


def format_parameter_count(module: Any) -> str:
    """Return the number of a module's parameters as a table cell."""
    return f"{module.model.parameter_counts()['total']:,}"


def measure_text_loss(name: str, options: dict[str, Any], arguments: argparse.Namespace) -> None:
    """Train the model `name` on the text, and print its loss at each chunk size."""
    text = arguments.data.read_text(encoding="utf-8")
    validation_start = len(text) * 90 // 100
    test_start = len(text) * 95 // 100
    module = MODELS[name](**options)
    data = TokenDataModule(
        [{"text": text[:validation_start]}],
        [{"text": text[validation_start:test_start]}],
        [{"text": text[test_start:]}],
        batch_size=arguments.batch_size,
    )
    trainer, seconds = fit(module, data, arguments)
    metrics_by_split = {"val": dict(trainer.callback_metrics)}
    if not arguments.held_out:
        (metrics_by_split["test"],) = trainer.test(module, data, verbose=False)

    # The dense model has no chunks, so its one loss is shown in every column.
    keys = ["loss" if name == "dense" else f"loss_chunk{size}" for size in arguments.chunk_sizes]
    for split, metrics in metrics_by_split.items():
        losses = [float(metrics[f"{split}/{key}"]) for key in keys]
        print_row(name, split, *losses, format_parameter_count(module), seconds)


def make_recall_rows(count: int, seed: int) -> dict[str, torch.Tensor]:
    """Return a batch of shape `(count, 4 * RECALL_KEYS)` that lists key-value pairs twice, in two random orders.

    Only the values of the second list are targets.
    """
    generator = torch.Generator().manual_seed(seed)
    keys = torch.rand(count, RECALL_KEYS, generator=generator).argsort(1)
    second_order = torch.rand(count, RECALL_KEYS, generator=generator).argsort(1)
    values = RECALL_KEYS + torch.randint(RECALL_VALUES, keys.shape, generator=generator)
    pairs = torch.stack([keys, values], 2)
    ids = torch.cat([pairs, pairs.take_along_dim(second_order[..., None], 1)], 1).flatten(1)

    target_positions = slice(2 * RECALL_KEYS + 1, None, 2)
    labels = torch.full_like(ids, IGNORED_LABEL)
    labels[:, target_positions] = ids[:, target_positions]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


@torch.no_grad()
def recall_accuracy(module: Any, rows: dict[str, torch.Tensor], chunk_size: int) -> float:
    """Return the fraction of the targets that are the model's most likely next token."""
    predictions = module.model(rows["input_ids"], chunk_size=chunk_size).logits.argmax(2)[:, :-1]
    targets = rows["labels"][:, 1:]
    return float((predictions == targets)[targets != IGNORED_LABEL].float().mean())


def measure_recall(name: str, options: dict[str, Any], arguments: argparse.Namespace) -> None:
    """Train the model `name` on generated key-value rows, and print its accuracy at each chunk size."""
    options = {"context": 4 * RECALL_KEYS, "layers": 2} | options
    module = MODELS[name](**options)
    train = torch.utils.data.StackDataset(**make_recall_rows(arguments.steps * arguments.batch_size, seed=0))
    _, seconds = fit(module, RowDataModule(train, batch_size=arguments.batch_size), arguments)

    splits = ["val"] if arguments.held_out else ["val", "test"]
    for seed, split in enumerate(splits, start=1):
        rows = make_recall_rows(RECALL_EVALUATION_ROWS, seed)
        accuracies = [recall_accuracy(module, rows, size) for size in arguments.chunk_sizes]
        print_row(name, split, *accuracies, format_parameter_count(module), seconds)


def cat_options(dense_options: dict[str, Any], chunk_sizes: list[int]) -> dict[str, Any]:
    """Return the options of the CAT that is compared with a dense model."""
    doubled = {name: 2 * value for name, value in dense_options.items() if name in ("width", "heads")}
    return dense_options | doubled | {"chunk_sizes": chunk_sizes}


def main() -> None:
    tasks = {"text": measure_text_loss, "recall": measure_recall}
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, help="the text file, which `text` needs")
    parser.add_argument("--held_out", action="store_true", help="leave out the test, to choose settings")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="the models to train")
    parser.add_argument("--steps", type=int, default=1000, help="the number of training steps")
    parser.add_argument("--chunk_sizes", type=int, nargs="+", default=[4, 8, 16, 32], help="the CAT's chunk sizes")
    parser.add_argument("--batch_size", type=int, default=8, help="the number of sequences in a step")
    parser.add_argument("--options", type=json.loads, default={}, help="the dense model's options, as a JSON object")
    parser.add_argument("--precision", default="32-true", help="the Trainer's precision")
    arguments = parser.parse_args()
    if arguments.task == "text" and arguments.data is None:
        parser.error("text needs --data")

    options = {"dense": arguments.options, "cat": cat_options(arguments.options, arguments.chunk_sizes)}
    print_header("Model", "Rows", *(f"Chunks of {size}" for size in arguments.chunk_sizes), "Parameters", "Seconds")
    for name in arguments.models:
        seed_everything(0, verbose=False)
        tasks[arguments.task](name, options[name], arguments)


if __name__ == "__main__":
    main()
