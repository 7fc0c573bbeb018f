"""Errors and warnings as plain sentences."""

import errno
import logging
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.distributed import DistError
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from tqdm import tqdm

from lightning_lora.cli.failure import fail
from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.runtime.signals import SIGTERM_STATUS

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
# What other libraries log that does not apply to this command, by the logger's name.
_NOISE = {
    "lightning.pytorch.utilities.rank_zero": " Tip: ",
    "bitsandbytes.backends.cpu.ops": "gemm_4bit_forward",
    "bitsandbytes.autograd._functions": "inputs will be cast",
}


@contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input, and a fault of the machine, end in one message. Anything else keeps its traceback."""
    # The hook is not put back, because TensorBoard's thread may fail after the command has ended.
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = _report_thread_failure
    try:
        yield
    except SIGTERMException as error:
        fail(f"The run was told to stop.{_advice(error)}", SIGTERM_STATUS)
    except ProcessExitedException as error:
        if error.exit_code == SIGTERM_STATUS:
            fail("The run was told to stop.", SIGTERM_STATUS)
        raise
    except OSError as error:
        fix = ". Make room, or set trainer.default_root_dir to a folder that can be written."
        fail(f"{error}{fix if error.errno in _CANNOT_WRITE else ''}{_advice(error)}")
    except (InputError, MisconfigurationException) as error:
        fail(error)
    except ProcessRaisedException as error:  # A spawned process hands back its traceback as text.
        if found := re.search(r"^\S*InputError: (.*)\s*\Z", str(error), re.MULTILINE):
            fail(found[1])
        raise
    except (ValueError, RuntimeError) as error:
        if isinstance(error.__cause__, InputError):  # jsonargparse wraps what a constructor raises.
            fail(error.__cause__)
        if _is_lightnings_refusal(error):
            fail(error)
        if _is_from_a_collective(error):
            message = f"Another process has died or does not answer ({first_line(error)}). See its output."
            fail(f"{message}{_advice(error)}", 1)
        raise


def _report_thread_failure(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard raises its writing thread's error again in the main thread, so that thread need not print it."""
    is_from_tensorboard = type(failure.thread).__module__.startswith("tensorboard.")
    if not (is_from_tensorboard and isinstance(failure.exc_value, OSError)):
        threading.__excepthook__(failure)


@contextmanager
def plain_warnings() -> Iterator[None]:
    show = warnings.showwarning

    def show_plainly(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
        if issubclass(category, InputWarning):
            rank_zero_only(tqdm.write)(f"warning: {message}", file=sys.stderr)
        else:
            show(message, category, *rest, **more)

    def is_wanted(record: logging.LogRecord) -> bool:
        return _NOISE[record.name] not in record.getMessage()

    with warnings.catch_warnings(), ExitStack() as filters:
        for logger in map(logging.getLogger, _NOISE):
            logger.addFilter(is_wanted)
            filters.callback(logger.removeFilter, is_wanted)
        warnings.showwarning = show_plainly
        warnings.simplefilter("always", InputWarning)
        warnings.filterwarnings("ignore", ".*does not have many workers", PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*isinstance.treespec, LeafSpec")
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")  # No validation rows.
        warnings.filterwarnings("ignore", "Total length of `(Data|Combined)Loader` across")  # No labels yet.
        warnings.filterwarnings("ignore", ".*resuming from a checkpoint that ended before")  # Our plans go on exactly.
        warnings.filterwarnings("ignore", "The dirpath has changed")  # Each run has a folder of its own.
        yield


def _advice(error: BaseException) -> str:
    """Return what the run has noted on the error about how to go on. Only the run knows what it has saved."""
    return "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))


def _is_from_a_collective(error: Exception) -> bool:
    """Gloo raises a plain RuntimeError, from wherever the result is awaited."""
    is_gloos = "gloo" in str(error).lower() and re.search("closed|reset|Timed out|Broken pipe", str(error))
    return isinstance(error, DistError) or bool(is_gloos)


def _is_lightnings_refusal(error: Exception) -> bool:
    """Lightning refuses some options with a plain ValueError, and an unknown metric with a RuntimeError."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    raiser = "lightning." if isinstance(error, ValueError) else "lightning.pytorch.callbacks.early_stopping"
    return frame.f_globals["__name__"].startswith(raiser)
