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
    "audit.trusted": "validation",
    "influence.queries": "validation",
    "active_learning.targets": "validation",
    "active_learning.labels": "train",
    "federated.trusted": "validation",
    "--data": "train",
    "RUN": "train",
}
"""The split that each option reads from a source that has several."""

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}


def recognize_split(name: str) -> str | None:
    """Return the split that a file, sheet or key of this name holds, or ``None`` if the name does not say.

    Example:
        >>> recognize_split("Dev"), recognize_split("notes")
        ('validation', None)
    """
    return next((split for split, names in _SPLIT_NAMES.items() if column_key(name) in names), None)


def choose_split(available: Collection[str], wanted: str, warnings: list[str], fix: str) -> str:
    """Return the name under which a source has the wanted split. The test split replaces a missing validation split.

    Args:
        available: The names of the source's splits.
        wanted: ``train``, ``validation`` or ``test``.
        warnings: A list that receives a warning if the test split is used for validation.
        fix: The sentence that ends the error if the split is missing.
    """
    name_of_key = {column_key(name): name for name in available}
    acceptable = (wanted, "test") if wanted == "validation" else (wanted,)
    for split in acceptable:
        if key := next((name for name in _SPLIT_NAMES[split] if name in name_of_key), None):
            if split != wanted:
                warnings.append("there is no validation split, so its test split is used")
            return name_of_key[key]
    raise ContentError(f"has the splits {listing(available) or '(none)'} and no {wanted}. {fix}")
