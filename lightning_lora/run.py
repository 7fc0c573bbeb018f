"""What modules, datamodules and callbacks share about a Trainer's run: its processes, bars, folder and metrics."""

import json
import math
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import uuid4
from weakref import WeakKeyDictionary

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, RichProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm.auto import tqdm

from lightning_lora.errors import InputError, listing
from lightning_lora.files import atomic_path, numbered_folder, set_aside, write_json, write_text
from lightning_lora.permissions import has_private_sources, restrict
from lightning_lora.progress import Progress
from lightning_lora.ranks import Ranks, with_float64

if TYPE_CHECKING:
    from rich.progress import Progress as RichProgress

T = TypeVar("T")
C = TypeVar("C", bound=Callback)

SIGTERM_STATUS = 128 + signal.SIGTERM

_CGROUP = Path("/sys/fs/cgroup")

_folders: WeakKeyDictionary[Trainer, Path] = WeakKeyDictionary()


def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer, if it has been given to one."""
    try:
        return module.trainer
    except RuntimeError:
        return None


def set_temporarily(changes: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute, and put its present value back when ``changes`` is closed."""
    changes.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, with_float64(trainer.strategy.root_device))


def free_bytes(trainer: Trainer, folder: Path) -> tuple[int, int, int | None]:
    """The least that any rank has: on ``folder``'s disk, in memory, and on its GPU if it has one. A collective."""
    device, folder, on_device = trainer.strategy.root_device, folder.absolute(), None
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        on_device = torch.cuda.mem_get_info(device)[0] + cached
    disk = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    disks, hosts, devices = zip(
        *ranks_of(trainer).gather((disk, _free_memory() // trainer.num_devices, on_device)), strict=True
    )
    return min(disks), min(hosts), None if on_device is None else min(devices)


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # There is no container, or it has no limit.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    return free


def progress_of(trainer: Trainer) -> Progress:
    """Bars of the kind that the Trainer draws, if it draws any. Lightning heeds SIGTERM only between its own steps,
    so these loops do too.
    """
    bar = trainer.progress_bar_callback if trainer.is_global_zero else None

    def progress(items: Iterable[T], description: str, /) -> Iterator[T]:
        if isinstance(bar, RichProgressBar) and bar.progress is not None and bar.progress.live.is_started:
            items = _rich_task(bar.progress, items, description)
        elif bar is not None:
            items = tqdm(items, desc=description, leave=False, dynamic_ncols=True)
        for item in items:
            heed_signals(trainer)
            yield item

    return progress


def heed_signals(trainer: Trainer) -> None:
    """Raise, within a long loop, if the process has been told to stop."""
    if trainer.received_sigterm:
        raise SIGTERMException(SIGTERM_STATUS)
    for callback in callbacks_of(trainer):
        if hasattr(callback, "heed_signal"):  # Our modules take the signals over from Lightning.
            callback.heed_signal(trainer)


def _rich_task(display: "RichProgress", items: Iterable[T], description: str) -> Iterator[T]:
    task = display.add_task(description, total=len(items) if isinstance(items, Sized) else None)
    try:
        for item in items:
            yield item
            display.update(task, advance=1, refresh=True)
    finally:
        display.remove_task(task)


def boards_of(trainer: Trainer) -> list[Any]:
    """TensorBoard's writers."""
    return [board_of(logger) for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]


def board_of(logger: TensorBoardLogger) -> Any:
    """Return the logger's writer. Its files may get the rows' text, so they are made as private as the data."""
    board = logger.experiment
    _restrict_files(logger.log_dir)
    return board


def restrict_logs(trainer: Trainer) -> None:
    """Make the loggers' events and ``hparams.yaml``, which name a classifier's classes, as private as the data."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger.log_dir, str):
            _restrict_files(logger.log_dir)


def _restrict_files(log_dir: str) -> None:
    for pattern in ("events.out.tfevents.*", "hparams.yaml") if has_private_sources() else ():
        for file in Path(log_dir).glob(pattern):
            with suppress(PermissionError):  # It is from another user's run.
                restrict(file)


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


def is_spawned(trainer: Trainer) -> bool:
    """Whether the work is done in processes that end with it, and hand back only the weights."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def run_folder(trainer: Trainer) -> Path:
    """The logger's folder, or a new numbered one if it has none. The first call is a collective."""
    if trainer not in _folders:
        folder = _choose_folder(trainer) if trainer.is_global_zero else Path()
        _folders[trainer] = Path(trainer.strategy.broadcast(str(folder)))
    return _folders[trainer]


def _choose_folder(trainer: Trainer) -> Path:
    if trainer.logger is not None and isinstance(trainer.logger.log_dir, str):
        return Path(trainer.logger.log_dir)
    return numbered_folder(Path(trainer.default_root_dir))


def save_checkpoint(trainer: Trainer, path: Path) -> None:
    """Whole or not at all, whatever the Trainer's own way of writing. All ranks must call this."""
    temporary = path.with_name(f".{path.name}.part")
    trainer.save_checkpoint(temporary, weights_only=False)
    if trainer.is_global_zero:
        with atomic_path(path) as new:
            temporary.rename(new)
    trainer.strategy.barrier()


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


def require_same(trainer: Trainer, found: object, what: str, fix: str) -> None:
    """Refuse, on every rank, if machines have read different things. All ranks must call this."""
    first, *others = ranks_of(trainer).gather(found)
    if differing := [rank for rank, other in enumerate(others, 1) if other != first]:
        raise InputError(f"{what} differs between rank 0 and rank {listing(differing)}. {fix}")


def is_shared(trainer: Trainer, folder: Path) -> bool:
    """Whether every rank sees what the first writes there. All ranks must call this."""
    marker = folder / f".{ranks_of(trainer).gather(uuid4().hex)[0]}.part"
    if trainer.is_global_zero:
        write_text(marker, "")
    trainer.strategy.barrier()
    is_seen = all(ranks_of(trainer).gather(marker.exists()))
    marker.unlink(missing_ok=True)
    return is_seen


def make_way(trainer: Trainer, folder: Path) -> None:
    """Set aside what an earlier run of this Trainer left there. All ranks must call this."""
    trainer.strategy.barrier()
    if trainer.is_global_zero:
        set_aside(folder)
    trainer.strategy.barrier()


def callbacks_of(trainer: Trainer) -> list[Callback]:
    # Lightning documents this attribute and does not declare it.
    return trainer.callbacks  # type: ignore[attr-defined]


def find_callback(trainer: Trainer, kind: type[C]) -> C | None:
    """Return the Trainer's first callback of this class, if it has one."""
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, kind)), None)


def added_callback(trainer: Trainer, kind: type[C]) -> C:
    """Return the Trainer's callback of this class. A new one goes last, but before those that save checkpoints."""
    if (callback := find_callback(trainer, kind)) is None:
        callback, callbacks = kind(), callbacks_of(trainer)
        saving = (index for index, other in enumerate(callbacks) if isinstance(other, Checkpoint))
        callbacks.insert(next(saving, len(callbacks)), callback)
    return callback


def require_only(trainer: Trainer, callback: Callback, fix: str = "Keep one.") -> None:
    if sum(isinstance(other, type(callback)) for other in callbacks_of(trainer)) > 1:
        raise InputError(
            f"The Trainer has two {type(callback).__name__} callbacks, which would write to one folder. {fix}"
        )
