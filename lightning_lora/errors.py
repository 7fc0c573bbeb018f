"""The error and the warning by which bad input is reported.

A message names the option, or the file and line, then the value that was found, and then the fix.
"""

import sys
import warnings

__all__ = ["InputError", "InputWarning"]


class InputError(ValueError):
    """An option or a file that the user has to change. The command line prints it without a traceback."""


class InputWarning(UserWarning):
    """A warning that input was dropped, cut or read by a guess, or that a result may not be reliable."""


def warn(message: str, *, on_every_rank: bool = False) -> None:
    """Issue an ``InputWarning``.

    Args:
        message: Whole sentences that say what happened and what the user can do about it.
        on_every_rank: Whether every process of a distributed run warns, and not rank 0 alone. Set it where the other
            processes may not have seen the same input.
    """
    if on_every_rank or _distributed_rank() == 0:
        warnings.warn(message, InputWarning, stacklevel=2)


def _distributed_rank() -> int:
    """Return this process's rank in its process group, or 0 if it has joined none, without importing torch.

    Lightning's ``rank_zero_only`` would also silence an independent job that merely has ``RANK`` in its environment.
    """
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return 0
    return distributed.get_rank()
