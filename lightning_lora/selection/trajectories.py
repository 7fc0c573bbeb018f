"""Loss trajectories: every row's loss at several steps of a training, and the files that hold them.

The selection method S2L (SmallToLarge) clusters rows by their trajectories.
"""

import os
import pickle
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
DEFAULT_SNAPSHOTS = 12
FILE = "trajectories.safetensors"

_FORMAT = "lightning_lora.trajectories"
_CHECKPOINT_FOLDER = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class Trajectories:
    """Each row's mean loss over its targets, at several steps of a training.

    Attributes:
        losses: The losses in float32, with shape ``(rows, steps)``.
        rows: The rows' ids, in ascending order.
        steps: The number of optimizer steps before each column, in ascending order.
        fingerprint: A digest of the rows' input, which does not depend on the tokenizer. It is ``None`` for the files
            that S2L's published code writes.
        content_sample: For a user's own data set, a digest of some of its items, by which it is recognised.
    """

    losses: Tensor
    rows: Tensor
    steps: Tensor
    fingerprint: str | None
    content_sample: str | None = None

    def subsample_steps(self, count: int) -> "Trajectories":
        """Return a copy with at most ``count`` steps, evenly spaced from the first to the last."""
        positions = np.linspace(0, len(self.steps) - 1, min(count, len(self.steps)))
        kept = torch.from_numpy(positions.round()).long()
        return replace(self, losses=self.losses[:, kept], steps=self.steps[kept])

    def losses_of_rows(self, ids: Ids) -> Tensor:
        """Return the trajectories of these rows. A row that was not recorded gets NaN."""
        return values_by_id(self.rows, self.losses, torch.from_numpy(ids))

    def save(self, path: Path) -> None:
        """Write the trajectories to a safetensors file."""
        tensors = {"losses": self.losses.contiguous(), "rows": self.rows.contiguous(), "steps": self.steps.contiguous()}
        metadata = {
            "format": _FORMAT,
            "version": str(VERSION),
            "pool_fingerprint": self.fingerprint or "",
            DATA_SAMPLE: self.content_sample or "",
        }
        with atomic_path(path) as temporary:
            save_file(tensors, temporary, metadata)


def read_trajectories(path: str | os.PathLike[str]) -> Trajectories:
    """Read loss trajectories from their file, from a run's folder or its ``selection/``, or from S2L's own layout.

    S2L's published code writes a folder with one ``checkpoint-<step>/losses.pt`` for each step.

    Returns:
        An object with ``losses``, of shape ``(rows, steps)``, the row ids ``rows``, and the step numbers ``steps``.
    """
    location = Path(path).expanduser()
    for file in (location, location / FILE, location / "selection" / FILE):
        if file.is_file():
            return _read_safetensors(file)
    files = {}
    for folder in location.glob("*/"):
        if match := _CHECKPOINT_FOLDER.fullmatch(folder.name):
            files[int(match[1])] = folder / "losses.pt"
    if not files:
        raise InputError(
            f"There are no trajectories at {os.fspath(path)!r}. Give a run that has selection/{FILE}, or a folder of "
            "checkpoint-<step>/losses.pt."
        )
    return _read_published_layout(files)


def _read_safetensors(file: Path) -> Trajectories:
    fix = f"Give a run's selection/{FILE}, or the folder that holds every checkpoint-<step>/losses.pt."
    try:
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise InputError(f"{file} holds no trajectories. {fix}")
            require_version(str(file), int(metadata["version"]), VERSION)
            losses, rows, steps = (opened.get_tensor(name).clone() for name in ("losses", "rows", "steps"))
    except SafetensorError as error:
        raise InputError(f"{file} is damaged, or of another kind ({error}). {fix}") from error
    return Trajectories(losses, rows, steps, metadata["pool_fingerprint"] or None, metadata.get(DATA_SAMPLE) or None)


def _read_published_layout(files: dict[int, Path]) -> Trajectories:
    steps = sorted(files)
    columns = [_read_losses(files[step]) for step in steps]
    rows = len(columns[0])
    for step, column in zip(steps, columns, strict=True):
        if len(column) != rows:
            raise InputError(
                f"{files[step]} has {len(column):,} losses, and {files[steps[0]]} has {rows:,}. Give files of one pool."
            )
    return Trajectories(torch.stack(columns, 1), torch.arange(rows), torch.tensor(steps), fingerprint=None)


def _read_losses(file: Path) -> Tensor:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{file} is damaged, or holds more than numbers and tensors, and is not unpickled. Save a list of floats."
        ) from error
    except (OSError, RuntimeError, EOFError, LookupError) as error:
        raise InputError(f"{file} could not be read: {first_line(error)}. Mend it, or move its folder away.") from error
    if isinstance(content, Tensor):
        content = content.tolist()
    values = [_as_number(value) for value in content] if isinstance(content, list | tuple) else []
    if not values or not all(isinstance(value, int | float) for value in values):
        raise InputError(f"{file} is not a list of one loss for each row. Save a list of floats.")
    return torch.tensor(values, dtype=torch.float32)


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
