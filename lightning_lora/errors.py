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
    if on_every_rank or global_rank() == 0:
        warnings.warn(message, InputWarning, stacklevel=2)


def global_rank() -> int:
    """Return the rank that Lightning has recorded for this process, without importing Lightning."""
    rank_zero = sys.modules.get("lightning_utilities.core.rank_zero")
    return 0 if rank_zero is None else getattr(rank_zero.rank_zero_only, "rank", 0)
