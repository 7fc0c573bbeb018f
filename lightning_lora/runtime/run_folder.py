"""What modules, datamodules and callbacks share about a Trainer's run: its processes, bars, folder and metrics."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer

from lightning_lora.core.files import atomic_path, back_up_existing, numbered_folder, write_json, write_text
from lightning_lora.runtime.distributed import distributed_context

if TYPE_CHECKING:
    pass


_folders: WeakKeyDictionary[Trainer, Path] = WeakKeyDictionary()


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


def is_shared(trainer: Trainer, folder: Path) -> bool:
    """Whether every rank sees what the first writes there. All ranks must call this."""
    marker = folder / f".{distributed_context(trainer).all_gather_object(uuid4().hex)[0]}.part"
    if trainer.is_global_zero:
        write_text(marker, "")
    trainer.strategy.barrier()
    is_seen = all(distributed_context(trainer).all_gather_object(marker.exists()))
    marker.unlink(missing_ok=True)
    return is_seen


def back_up_on_rank_zero(trainer: Trainer, folder: Path) -> None:
    """Set aside what an earlier run of this Trainer left there. All ranks must call this."""
    trainer.strategy.barrier()
    if trainer.is_global_zero:
        back_up_existing(folder)
    trainer.strategy.barrier()
