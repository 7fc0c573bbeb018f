"""Showing errors and warnings as plain sentences, without a traceback."""

import errno
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from tqdm import tqdm

from lightning_lora.errors import InputError, InputWarning

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def fail(error: object, status: int = 2) -> NoReturn:
    """Print one error message, and exit with ``status``."""
    if isinstance(error, BaseException):
        traceback.clear_frames(error.__traceback__)  # This closes any progress bar, which would share the line.
    print(f"error: {error}", file=sys.stderr)
    raise SystemExit(status) from None


def resume_advice(error: BaseException) -> str:
    """Return the notes that a run has added to an error, which say how to continue from what it has saved."""
    return "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))


@contextmanager
def plain_errors() -> Iterator[None]:
    """End the command with one message on bad input, or on a failure of the operating system such as a full disk."""
    try:
        yield
    except InputError as error:
        fail(error)
    except OSError as error:
        message = str(error)
        if error.errno in _CANNOT_WRITE:
            message += ". Make room, or set trainer.default_root_dir to a folder that can be written."
        fail(message + resume_advice(error))


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print every ``InputWarning`` as one line, from rank 0 only and without breaking a progress bar."""
    show_as_usual = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if not issubclass(category, InputWarning):
            show_as_usual(message, category, *args, **kwargs)
        elif _launched_rank() == 0:
            tqdm.write(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        warnings.simplefilter("always", InputWarning)
        yield


def _launched_rank() -> int:
    """Return the rank that Lightning found at launch, before the processes connect, without importing Lightning."""
    rank_zero = sys.modules.get("lightning_utilities.core.rank_zero")
    return 0 if rank_zero is None else getattr(rank_zero.rank_zero_only, "rank", 0)
