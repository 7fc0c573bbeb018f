"""The folder of a Trainer's run, and the checkpoints and metrics that are written into it."""

import json
from pathlib import Path
from uuid import uuid4
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, Trainer

from lightning_lora.core.files import (
    atomic_path,
    back_up_existing,
    finite_or_none,
    numbered_folder,
    write_json,
    write_text,
)
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.distributed import distributed_context

CONFIG_FILE = "config.yaml"

_folders: WeakKeyDictionary[Trainer, Path] = WeakKeyDictionary()


class CommandLineRun(Callback):
    """Marks a run that ``lightning-lora`` started, so that a message can give the command that continues it."""

    def can_retrain(self, trainer: Trainer) -> bool:
        """Return whether the command ``retrain`` takes this run as it is. Only rank 0 may call this."""
        return True


def saved_config(trainer: Trainer) -> Path | None:
    """Return the file that holds a run's options, if ``lightning-lora`` started the run."""
    return None if find_callback(trainer, CommandLineRun) is None else run_folder(trainer) / CONFIG_FILE


def is_dry_run(trainer: Trainer) -> bool:
    """Return whether ``fast_dev_run`` is set. Lightning writes nothing then, and neither does this package."""
    return bool(getattr(trainer, "fast_dev_run", False))


def run_folder(trainer: Trainer) -> Path:
    """Return the logger's folder, or a new numbered one if there is none. All ranks must make the first call."""
    if trainer not in _folders:
        folder = _choose_folder(trainer) if trainer.is_global_zero else Path()
        _folders[trainer] = Path(trainer.strategy.broadcast(str(folder)))
    return _folders[trainer]


def chosen_run_folder(trainer: Trainer) -> Path | None:
    """Return the run's folder if anything has asked for it yet. Any rank may call this alone."""
    return _folders.get(trainer)


def _choose_folder(trainer: Trainer) -> Path:
    if trainer.logger is not None and isinstance(trainer.logger.log_dir, str):
        return Path(trainer.logger.log_dir)
    return numbered_folder(Path(trainer.default_root_dir))


def save_checkpoint(trainer: Trainer, path: Path) -> None:
    """Save a checkpoint atomically, whichever plugin the Trainer writes with. All ranks must call this."""
    # All ranks need the same temporary name, and the one that `atomic_path` gives is different in each process.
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
        write_json(path, earlier | finite_or_none(latest))


def is_shared(trainer: Trainer, folder: Path) -> bool:
    """Return whether every rank can see a file that rank 0 writes into ``folder``. All ranks must call this."""
    ranks = distributed_context(trainer)
    name = ranks.all_gather_object(uuid4().hex)[0]
    marker = folder / f".{name}.part"
    if trainer.is_global_zero:
        write_text(marker, "")
    trainer.strategy.barrier()
    is_seen = all(ranks.all_gather_object(marker.exists()))
    marker.unlink(missing_ok=True)
    return is_seen


def back_up_on_rank_zero(trainer: Trainer, folder: Path) -> None:
    """Rename an earlier result at ``folder``, so that a new one does not overwrite it. All ranks must call this."""
    trainer.strategy.barrier()
    if trainer.is_global_zero:
        back_up_existing(folder)
    trainer.strategy.barrier()
