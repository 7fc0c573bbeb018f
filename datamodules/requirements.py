"""How a callback tells a datamodule to read its files differently."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from lightning.pytorch import Trainer

from lightning_lora.compat.lightning import callbacks_of


@dataclass(frozen=True)
class DataRequirements:
    """What a callback needs of the way in which the training files are read.

    Attributes:
        keep_unlabeled_rows: Whether training rows without a label are kept, so that they can be selected and labelled.
        one_client_per_file: Whether each training file is a federated client, so that a process reads only its own.
        is_private: Whether the rows are trained on privately, so that no setting may be inferred from their text.
    """

    keep_unlabeled_rows: bool = False
    one_client_per_file: bool = False
    is_private: bool = False


@runtime_checkable
class HasDataRequirements(Protocol):
    """A callback that has requirements. The datamodule asks for them, because it is set up before the callbacks."""

    def data_requirements(self) -> DataRequirements:
        """Return what the callback needs."""


def data_requirements(trainer: Trainer | None) -> DataRequirements:
    """Combine the requirements of all the Trainer's callbacks."""
    callbacks = [] if trainer is None else callbacks_of(trainer)
    declared = [callback.data_requirements() for callback in callbacks if isinstance(callback, HasDataRequirements)]
    return DataRequirements(
        keep_unlabeled_rows=any(each.keep_unlabeled_rows for each in declared),
        one_client_per_file=any(each.one_client_per_file for each in declared),
        is_private=any(each.is_private for each in declared),
    )
