"""The model and the rows that every contender scores."""

import csv
import random
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_lora import LoRAClassifier
from lightning_lora.datamodules import ClassificationDataModule

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROWS, QUERIES, EPOCHS = 1000, 200, 4


def rows(data: Path) -> ClassificationDataModule:
    """The first half of the queries is held out of the training file, to choose settings on. The rest are test rows."""

    def shuffled(name: str) -> list[dict[str, str]]:
        with (data / name).open(encoding="utf-8", newline="") as file:
            found = list(csv.DictReader(file))
        return random.Random(0).sample(found, len(found))

    pool = shuffled("train.csv")
    known = {row["category"] for row in pool[:ROWS]}
    held_out, test = ([row for row in part if row["category"] in known] for part in (pool[ROWS:], shuffled("test.csv")))
    return ClassificationDataModule(pool[:ROWS], held_out[:QUERIES] + test[:QUERIES], batch_size=16, seed=0)


def new_trainer(folder: Path, **options: Any) -> Trainer:
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(
        max_epochs=EPOCHS, limit_val_batches=0, gradient_clip_val=1.0, default_root_dir=folder, **quiet, **options
    )


def new_module() -> LoRAClassifier:
    """As the `classify` preset makes it."""
    return LoRAClassifier(MODEL, lora={"target_modules": "all-linear"})
