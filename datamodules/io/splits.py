"""Choosing among the splits of a source that has several."""

from collections.abc import Collection

from lightning_lora.core.text import listing
from lightning_lora.datamodules.io.parts import ContentError
from lightning_lora.datamodules.io.records import column_key

SPLIT_OF_OPTION = {
    "data.train": "train",
    "data.validation": "validation",
    "data.test": "test",
    "data.predict": "test",
    "data.plain": "train",
    "influence.queries": "validation",
    "active_learning.targets": "validation",
    "active_learning.labels": "train",
    "federated.trusted": "validation",
    "--data": "train",
    "RUN": "train",
}
_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}


def split_named(name: str) -> str | None:
    """The split that ``name`` stands for, if any: ``Dev`` is ``validation``."""
    return next((split for split, names in _NAMES.items() if column_key(name) in names), None)


def choose_split(found: Collection[str], wanted: str, notes: list[str], fix: str) -> str:
    """The name in ``found`` of the ``wanted`` split. The test split stands in for a missing validation split."""
    keys = {column_key(name): name for name in found}
    for split in (wanted, "test") if wanted == "validation" else (wanted,):
        if key := next((name for name in _NAMES[split] if name in keys), None):
            if split != wanted:
                notes.append("there is no validation split, so its test split is used")
            return keys[key]
    raise ContentError(f"has the splits {listing(found) or '(none)'} and no {wanted}. {fix}")
