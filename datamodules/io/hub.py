"""Data sets on the Hugging Face hub, named ``owner/name[:config[:split]]``."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lightning_lora.core.text import suggestion
from lightning_lora.datamodules.io.objects import dataset_part
from lightning_lora.datamodules.io.parts import ContentError, Part
from lightning_lora.datamodules.io.splits import choose_split, split_named

_NAME = re.compile(
    r"(?P<scheme>hf:)?(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(?::(?P<config>[^:/]*)(?::(?P<split>.+))?)?", re.ASCII
)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]{2}\w*$")
_USUAL_FOLDERS = {"data", "dataset", "datasets"}


@dataclass(frozen=True)
class HubName:
    repository: str
    config: str | None
    split: str | None

    @classmethod
    def parse(cls, source: str) -> Self | None:
        """``None`` for anything that may be a mistyped path. ``hf:`` in front says that it is not."""
        found = _NAME.fullmatch(source)
        if not found or (not found["scheme"] and _may_be_path(found["owner"], found["name"])):
            return None
        return cls(f"{found['owner']}/{found['name']}", found["config"] or None, found["split"])

    def __str__(self) -> str:
        return f"{self.repository}:{self.config or ''}:{self.split or ''}".rstrip(":")

    def part(self, split: str, notes: list[str]) -> Part:
        # Since version 4, datasets runs no code from a repository.
        import datasets

        try:
            loaded = datasets.load_dataset(self.repository, self.config, split=self.split)
        except Exception as error:  # The hub, the network and every format's builder have errors of their own.
            raise ContentError(
                f"is not a file here, and could not be loaded from the hub: {' '.join(str(error).split())[:400]} "
                f"(A config and a split are named as in {self.repository}:CONFIG:SPLIT.)"
            ) from error
        if self.split is None:
            fix = f"Name one, as in {self.repository}:{self.config or ''}:SPLIT."
            loaded = loaded[choose_split(list(loaded), split, notes, fix)]
        return dataset_part(loaded, str(self))


def _may_be_path(folder: str, name: str) -> bool:
    if _FILE_SUFFIX.search(name) or split_named(name) or folder in _USUAL_FOLDERS or Path(folder).exists():
        return True
    homes = (entry.name for entry in Path().iterdir() if _has(entry, name))
    return bool(suggestion(folder, homes))


def _has(folder: Path, name: str) -> bool:
    try:
        return (folder / name).exists()
    except PermissionError:
        return False
