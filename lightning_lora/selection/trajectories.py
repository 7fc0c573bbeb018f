"""Every row's loss at several steps of a training: our file, and the published ``checkpoint-<step>/losses.pt``."""

import os
import pickle
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_lora.core.files import atomic_path
from lightning_lora.core.manifest import require_version
from lightning_lora.core.rows import DATA_SAMPLE
from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import values_by_id
from lightning_lora.selection.pool import Ids

VERSION = 1
SNAPSHOTS = 12
FILE = "trajectories.safetensors"

_FORMAT = "lightning_lora.trajectories"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class Trajectories:
    """Each row's mean loss over its targets, as training went on.

    Attributes:
        losses: ``(rows, steps)``, in float32.
        rows: The ids, ascending.
        steps: The number of updates before each column, ascending.
        fingerprint: Of the rows' input, whatever the tokenizer. The published layout has none.
        content_sample: Of a user's own data set, as ``Rows`` gives it.
    """

    losses: Tensor
    rows: Tensor
    steps: Tensor
    fingerprint: str | None
    content_sample: str | None = None

    def thinned(self, columns: int) -> "Trajectories":
        """With at most so many steps, evenly spaced from the first to the last."""
        kept = torch.from_numpy(np.linspace(0, len(self.steps) - 1, min(columns, len(self.steps))).round()).long()
        return replace(self, losses=self.losses[:, kept], steps=self.steps[kept])

    def of(self, ids: Ids) -> Tensor:
        """The losses of these rows. Those of a row that has none are NaN."""
        return values_by_id(self.rows, self.losses, torch.from_numpy(ids))

    def save(self, path: Path) -> None:
        tensors = {name: getattr(self, name).contiguous() for name in ("losses", "rows", "steps")}
        notes = {"format": _FORMAT, "version": str(VERSION), "pool_fingerprint": self.fingerprint or ""}
        notes[DATA_SAMPLE] = self.content_sample or ""
        with atomic_path(path) as temporary:
            save_file(tensors, temporary, notes)


def read_trajectories(path: str | os.PathLike[str]) -> Trajectories:
    """From their file, or a run's folder or ``selection/``; or from a folder of ``checkpoint-<step>/losses.pt``.

    Returns:
        ``losses``, ``(rows, steps)``, with the ids ``rows`` and the numbers of updates ``steps``.
    """
    place = Path(path).expanduser()
    for file in (place, place / FILE, place / "selection" / FILE):
        if file.is_file():
            return _ours(file)
    found = {int(step[1]): part for part in place.glob("*/") if (step := _CHECKPOINT.fullmatch(part.name))}
    if not found:
        raise InputError(
            f"There are no trajectories at {os.fspath(path)!r}. Give a run that has selection/{FILE}, or a folder of "
            "checkpoint-<step>/losses.pt."
        )
    columns = {step: _published(found[step] / "losses.pt") for step in sorted(found)}
    rows = len(columns[min(found)])
    if other := next((step for step, column in columns.items() if len(column) != rows), None):
        raise InputError(
            f"{found[other] / 'losses.pt'} has {len(columns[other]):,} losses, and {found[min(found)] / 'losses.pt'} "
            f"has {rows:,}. Give files of one pool."
        )
    return Trajectories(torch.stack(list(columns.values()), 1), torch.arange(rows), torch.tensor(list(columns)), None)


def _ours(file: Path) -> Trajectories:
    fix = f"Give a run's selection/{FILE}, or the folder that holds every checkpoint-<step>/losses.pt."
    try:
        with safe_open(file, "pt") as opened:
            notes = opened.metadata() or {}
            if notes.get("format") != _FORMAT:
                raise InputError(f"{file} holds no trajectories. {fix}")
            require_version(str(file), int(notes["version"]), VERSION)
            losses, rows, steps = (opened.get_tensor(name).clone() for name in ("losses", "rows", "steps"))
    except SafetensorError as error:
        raise InputError(f"{file} is damaged, or of another kind ({error}). {fix}") from error
    return Trajectories(losses, rows, steps, notes["pool_fingerprint"] or None, notes.get(DATA_SAMPLE) or None)


def _published(file: Path) -> Tensor:
    try:
        losses = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{file} is damaged, or holds more than numbers and tensors, and is not unpickled. Save a list of floats."
        ) from error
    except (OSError, RuntimeError, EOFError, LookupError) as error:
        raise InputError(f"{file} could not be read: {first_line(error)}. Mend it, or move its folder away.") from error
    is_list = isinstance(losses, list | tuple) or (isinstance(losses, Tensor) and losses.ndim)
    values = (losses.tolist() if isinstance(losses, Tensor) else losses) if is_list else []
    values = [value.item() if isinstance(value, Tensor) and value.numel() == 1 else value for value in values]
    if not values or not all(isinstance(value, int | float) for value in values):
        raise InputError(f"{file} is not a list of one loss for each row. Save a list of floats.")
    return torch.tensor(values, dtype=torch.float32)
