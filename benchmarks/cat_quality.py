"""Compare a CAT with its dense counterpart, after training both on the same tokens.

`text`: the loss on a text's bytes, after training with the presets `cat` and `dense`. The test text is the start of
`--test_data`, or else the end of `--data`, which is then not trained on.
`recall`: the accuracy on generated rows that list 16 keys with their values, and then ask for each in another order.
The models are those of the presets, and they train on as many tokens.

`published` is the CAT with the paper's variant.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import (
    add_scratch_argument,
    load_or_compute,
    make_parser,
    mean_and_range,
    print_header,
    print_row,
    quiet_trainer,
    read_metrics,
    run_cli_once,
)
from lightning.pytorch import seed_everything

from lightning_lora import CATLanguageModel, DenseLanguageModel
from lightning_lora.datamodules import RowDataModule

PRESETS = {
    "dense": ["--config=dense"],
    "cat": ["--config=cat"],
    "published": ["--config=cat", "--model.variant=published"],
}
MODULES = {
    "dense": DenseLanguageModel,
    "cat": CATLanguageModel,
    "published": partial(CATLanguageModel, variant="published"),
}
CHUNK_SIZES = (4, 8, 16, 32)
TEST_CHARACTERS = 100_000
RECALL_KEYS = 16
RECALL_VALUES = 16
RECALL_BATCH_SIZE = 16
RECALL_EVALUATION_ROWS = 500
IGNORED_LABEL = -100


def write_texts(arguments: argparse.Namespace) -> tuple[Path, Path]:
    """Write the training text and the test text into `--scratch`, and return their paths."""
    train = arguments.data.read_text(encoding="utf-8")
    if arguments.test_data is None:
        train, test = train[:-TEST_CHARACTERS], train[-TEST_CHARACTERS:]
    else:
        test = arguments.test_data.read_text(encoding="utf-8")[:TEST_CHARACTERS]
    paths = arguments.scratch / "train.txt", arguments.scratch / "test.txt"
    for path, text in zip(paths, (train, test), strict=True):
        path.write_text(text, encoding="utf-8")
    return paths


def measure_text_loss(name: str, seed: int, arguments: argparse.Namespace) -> list[float]:
    """Train a preset on the text, and return its loss at each chunk size. The dense model's is the same at all."""
    train, test = write_texts(arguments)
    options = [f"--seed_everything={seed}", f"--trainer.precision={arguments.precision}"]
    if arguments.steps:
        options.append(f"--trainer.max_steps={arguments.steps}")
    run = run_cli_once(arguments.scratch / f"{name}_{seed}", "fit", *PRESETS[name], f"--data.train={train}", *options)
    split = "val" if arguments.held_out else "test"
    if not arguments.held_out:
        options = [f"--config={run / 'config.yaml'}", f"--model.model_name_or_path={run / 'model'}"]
        run = run_cli_once(arguments.scratch / f"{name}_{seed}_test", "test", *options, f"--data.test={test}")
    metrics = read_metrics(run)
    return [metrics[f"{split}/loss" if name == "dense" else f"{split}/loss_chunk{size}"] for size in CHUNK_SIZES]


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


def measure_recall(name: str, seed: int, arguments: argparse.Namespace) -> list[float]:
    """Train a model on generated key-value rows, and return its accuracy at each chunk size."""
    steps = arguments.steps or 2000

    def compute() -> list[float]:
        seed_everything(seed, verbose=False)
        module = MODULES[name](context=4 * RECALL_KEYS)
        # The rows' seeds 1 and 2 are kept for evaluation.
        train = torch.utils.data.StackDataset(**make_recall_rows(steps * RECALL_BATCH_SIZE, seed=3 + seed))
        trainer = quiet_trainer(arguments.scratch, precision=arguments.precision, max_steps=steps)
        trainer.fit(module, RowDataModule(train, batch_size=RECALL_BATCH_SIZE))
        rows = make_recall_rows(RECALL_EVALUATION_ROWS, seed=1 if arguments.held_out else 2)
        return [recall_accuracy(module, rows, size) for size in CHUNK_SIZES]

    return load_or_compute(arguments.scratch / f"recall_{name}_{seed}.json", compute)


def main() -> None:
    tasks = {"text": measure_text_loss, "recall": measure_recall}
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, help="the text file to train on, which `text` needs")
    parser.add_argument("--test_data", type=Path, help="the text file to test on")
    add_scratch_argument(parser)
    parser.add_argument("--held_out", action="store_true", help="evaluate on validation rows, to choose settings")
    parser.add_argument("--models", nargs="+", choices=PRESETS, default=list(PRESETS), help="the models to train")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the random seeds, one for each run")
    parser.add_argument("--steps", type=int, help="the training steps; by default the presets', and 2,000 for `recall`")
    parser.add_argument("--precision", default="bf16-mixed", help="the Trainer's precision")
    arguments = parser.parse_args()
    if arguments.task == "text" and arguments.data is None:
        parser.error("text needs --data")
    arguments.scratch.mkdir(parents=True, exist_ok=True)

    print_header("Model", *(f"Chunks of {size}" for size in CHUNK_SIZES))
    for name in arguments.models:
        results = [tasks[arguments.task](name, seed, arguments) for seed in arguments.seeds]
        print_row(name, *map(mean_and_range, zip(*results, strict=True)))


if __name__ == "__main__":
    main()
