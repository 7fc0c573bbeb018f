"""The callbacks that cannot share a Trainer, in one table."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Protocol, runtime_checkable

from lightning.pytorch import Trainer

from lightning_lora.compat.lightning import callbacks_of
from lightning_lora.errors import InputError


class Role(Enum):
    """Something that a callback does during ``fit``, and that another callback may be unable to work with."""

    FOLLOWS_ONE_TRAINING = auto()
    """The callback records a single training from its first step to its last."""
    RECORDS_TRAJECTORIES = auto()
    """The callback writes loss trajectories (each row's loss over the training) into the run's own folder."""
    SELECTS_ROWS = auto()
    """The callback decides which rows are trained on."""
    TRAINS_IN_ROUNDS = auto()
    """The callback runs several trainings within one ``fit``."""
    TRAINS_A_PROXY = auto()
    """The callback trains a small proxy model, whose loss trajectories go into the run's own folder."""
    TRAINS_CLIENTS = auto()
    """The callback trains different weights in each process: those of a federated client."""
    DIVIDES_BY_CLASS = auto()
    """The callback assigns the rows to clients by their classes, so that one row's class moves other rows."""
    TRAINS_PRIVATELY = auto()
    """The callback allows no use of the training rows but its own noisy updates."""


@runtime_checkable
class HasRoles(Protocol):
    """A callback that takes part in the check for conflicts."""

    def roles(self) -> Mapping[Role, str]:
        """Return each of the callback's roles, with the words that stand for it in a message about a conflict.

        These are usually the callback's class name or an option. For ``TRAINS_IN_ROUNDS`` they are a clause, such as
        "active_learning.rounds is 5".
        """


_NOT_WITH_CLIENTS = "{first} cannot be used with federated rounds. Remove it from this run."
_NOT_PRIVATE = "{first} measures the training rows without noise, so a private run cannot have it. Remove it."
_CONFLICTS = {
    (Role.DIVIDES_BY_CLASS, Role.TRAINS_PRIVATELY): (
        "{first} depends on the rows' classes without noise, so a private run cannot have it. Divide the rows at "
        "random, by a column, or by files."
    ),
    (Role.FOLLOWS_ONE_TRAINING, Role.TRAINS_PRIVATELY): _NOT_PRIVATE,
    (Role.SELECTS_ROWS, Role.TRAINS_PRIVATELY): _NOT_PRIVATE,
    (Role.FOLLOWS_ONE_TRAINING, Role.TRAINS_CLIENTS): _NOT_WITH_CLIENTS,
    (Role.SELECTS_ROWS, Role.TRAINS_CLIENTS): _NOT_WITH_CLIENTS,
    (Role.RECORDS_TRAJECTORIES, Role.TRAINS_A_PROXY): (
        "{first} would write over the trajectories of the S2L proxy. Remove it and set active_learning.snapshots, or "
        "set trajectories.output to another file."
    ),
    (Role.FOLLOWS_ONE_TRAINING, Role.TRAINS_IN_ROUNDS): (
        "{first} follows one training from start to end, and {second}. Remove it, or set the rounds to 1."
    ),
}


def callback_roles(trainer: Trainer) -> dict[Role, str]:
    """Return the roles of all the Trainer's callbacks, each with the words that stand for it in a message."""
    names: dict[Role, str] = {}
    for callback in callbacks_of(trainer):
        if isinstance(callback, HasRoles):
            names |= callback.roles()
    return names


def require_compatible_callbacks(trainer: Trainer) -> None:
    """Raise ``InputError`` if two of the Trainer's callbacks have roles that conflict."""
    names = callback_roles(trainer)
    for (first, second), message in _CONFLICTS.items():
        if first in names and second in names:
            raise InputError(message.format(first=names[first], second=names[second]))
