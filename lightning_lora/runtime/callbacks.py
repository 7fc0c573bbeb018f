"""Finding and adding a Trainer's callbacks."""

from typing import TypeVar

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_lora.compat.lightning import callbacks_of
from lightning_lora.errors import InputError

C = TypeVar("C", bound=Callback)


def find_callback(trainer: Trainer, kind: type[C]) -> C | None:
    """Return the Trainer's first callback of this class, if it has one."""
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, kind)), None)


def ensure_callback(trainer: Trainer, kind: type[C]) -> C:
    """Return the Trainer's callback of this class. If it has none, add one before those that save checkpoints."""
    callback = find_callback(trainer, kind)
    if callback is None:
        callback = kind()
        callbacks = callbacks_of(trainer)
        checkpointing = [index for index, other in enumerate(callbacks) if isinstance(other, Checkpoint)]
        callbacks.insert(min(checkpointing, default=len(callbacks)), callback)
    return callback


def move_before(trainer: Trainer, callback: Callback, kind: type[Callback]) -> None:
    """Have the Trainer call ``callback`` before all its callbacks of this class."""
    callbacks = callbacks_of(trainer)
    place = callbacks.index(callback)
    earlier = [index for index, other in enumerate(callbacks[:place]) if isinstance(other, kind)]
    if earlier:
        callbacks.insert(earlier[0], callbacks.pop(place))


def require_only(trainer: Trainer, callback: Callback, fix: str = "Keep one.") -> None:
    """Raise ``InputError`` if the Trainer has another callback of the same class as ``callback``."""
    if sum(isinstance(other, type(callback)) for other in callbacks_of(trainer)) > 1:
        raise InputError(
            f"The Trainer has two {type(callback).__name__} callbacks, which would write to one folder. {fix}"
        )
