"""Stopping a long loop when the process gets a signal."""

import signal

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_lora.compat.lightning import callbacks_of

SIGTERM_STATUS = 128 + signal.SIGTERM


def raise_if_interrupted(trainer: Trainer) -> None:
    """Raise an exception if the process has been told to stop. A long loop calls this between its steps."""
    if trainer.received_sigterm:
        raise SIGTERMException(SIGTERM_STATUS)
    for callback in callbacks_of(trainer):
        if hasattr(callback, "heed_signal"):  # This is SafeStop, which handles signals in place of Lightning.
            callback.heed_signal(trainer)
