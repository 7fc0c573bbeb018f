"""The model, the rows and the training settings that the datamodeling benchmark gives to every estimator."""

import random
from pathlib import Path
from typing import Any

from harness import Rows, quiet_trainer, read_csv
from lightning.pytorch import Trainer

from lightning_lora import LoRAClassifier
from lightning_lora.datamodules import ClassificationDataModule

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRAINING_ROWS = 1000
QUERIES_PER_SPLIT = 200
EPOCHS = 4


def make_datamodule(data: Path) -> ClassificationDataModule:
    """Return the training rows, with the queries as the validation rows.

    The first half of the queries is held out of the training file, to choose settings on. The second half is test rows.
    """
    rows = _read_shuffled(data / "train.csv")
    train = rows[:TRAINING_ROWS]
    intents = {row["category"] for row in train}
    held_out = [row for row in rows[TRAINING_ROWS:] if row["category"] in intents]
    test = [row for row in _read_shuffled(data / "test.csv") if row["category"] in intents]
    queries = held_out[:QUERIES_PER_SPLIT] + test[:QUERIES_PER_SPLIT]
    return ClassificationDataModule(train, queries, batch_size=16, seed=0)


def make_trainer(folder: Path, **options: Any) -> Trainer:
    """Return a Trainer that trains for `EPOCHS` epochs without validating."""
    return quiet_trainer(folder, max_epochs=EPOCHS, limit_val_batches=0, **options)


def make_module() -> LoRAClassifier:
    """Return an untrained classifier with the `classify` preset's settings."""
    return LoRAClassifier(MODEL, lora={"target_modules": "all-linear"})


def _read_shuffled(path: Path) -> Rows:
    rows = read_csv(path)
    return random.Random(0).sample(rows, len(rows))
