"""What modules, datamodules and callbacks share about a Trainer's run: its processes, bars, folder and metrics."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Sized
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

import psutil
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import RichProgressBar
from tqdm.auto import tqdm

from lightning_lora.files import write_json
from lightning_lora.progress import Progress, silent
from lightning_lora.ranks import Ranks, with_float64

if TYPE_CHECKING:
    from rich.progress import Progress as RichProgress

T = TypeVar("T")

_folders: WeakKeyDictionary[Trainer, Path] = WeakKeyDictionary()


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, with_float64(trainer.strategy.root_device))


def memory_shortfall(trainer: Trainer, on_device: int, on_host: int) -> str | None:
    """What is lacking if each process takes so many more bytes, or ``None``. All ranks must call this."""
    device, needs = trainer.strategy.root_device, {}
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        needs["GPU memory"] = on_device, torch.cuda.mem_get_info(device)[0] + cached
    else:
        on_host += on_device
    needs["memory"] = on_host * trainer.num_devices, psutil.virtual_memory().available
    lacks = [
        f"about {needed / 1e9:,.1f} GB of {kind}, and {free / 1e9:,.1f} GB is free"
        for kind, (needed, free) in needs.items()
        if needed > free
    ]
    return next((lack for part in ranks_of(trainer).gather(lacks) for lack in part), None)


def progress_of(trainer: Trainer) -> Progress:
    """Bars of the kind that the Trainer draws, or none if it draws none."""
    bar = trainer.progress_bar_callback
    if bar is None or not trainer.is_global_zero:
        return silent

    def progress(items: Iterable[T], description: str, /) -> Iterable[T]:
        if isinstance(bar, RichProgressBar) and bar.progress is not None and bar.progress.live.is_started:
            return _rich_task(bar.progress, items, description)
        return tqdm(items, desc=description, leave=False, dynamic_ncols=True)

    return progress


def _rich_task(display: "RichProgress", items: Iterable[T], description: str) -> Iterator[T]:
    task = display.add_task(description, total=len(items) if isinstance(items, Sized) else None)
    try:
        for item in items:
            yield item
            display.update(task, advance=1, refresh=True)
    finally:
        display.remove_task(task)


def announce(text: str) -> None:
    """Print a paragraph."""
    show(f"\n{text}")


def show(text: str) -> None:
    """Print. What the terminal's encoding lacks is escaped, so that a row's text cannot fail a run."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def is_dry_run(trainer: Trainer) -> bool:
    """Under ``fast_dev_run``, Lightning writes nothing, and neither do we."""
    return bool(getattr(trainer, "fast_dev_run", False))


def run_folder(trainer: Trainer) -> Path:
    """The logger's folder, or a new numbered one if it has none. The first call is a collective."""
    if trainer not in _folders:
        folder = _choose_folder(trainer) if trainer.is_global_zero else Path()
        _folders[trainer] = Path(trainer.strategy.broadcast(str(folder)))
    return _folders[trainer]


def _choose_folder(trainer: Trainer) -> Path:
    if trainer.logger is not None and isinstance(trainer.logger.log_dir, str):
        return Path(trainer.logger.log_dir)
    numbers = count()
    while True:
        folder = Path(trainer.default_root_dir) / f"version_{next(numbers)}"
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        return folder


def save_metrics(trainer: Trainer) -> None:
    """Bring ``metrics.json`` up to date with the last value of every logged metric. All ranks must call this."""
    if is_dry_run(trainer):
        return
    path = run_folder(trainer) / "metrics.json"
    latest = {name: float(value) for name, value in trainer.callback_metrics.items()}
    if trainer.is_global_zero:
        # Lightning forgets the metrics of `fit` when the same Trainer goes on to `test`.
        earlier = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        write_json(path, earlier | {name: value if math.isfinite(value) else None for name, value in latest.items()})
