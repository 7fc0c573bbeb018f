"""Errors and warnings as plain sentences."""

import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from tqdm import tqdm

from lightning_lora.errors import InputError, InputWarning

# What other libraries log that does not apply to this command, by the logger's name.
_NOISE = {
    "lightning.pytorch.utilities.rank_zero": " Tip: ",
    "bitsandbytes.backends.cpu.ops": "gemm_4bit_forward",
    "bitsandbytes.autograd._functions": "inputs will be cast",
}


@contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input ends in one message and status 2. Anything else keeps its traceback."""
    try:
        yield
    except (InputError, MisconfigurationException, OSError) as error:
        _fail(error)
    except (ValueError, RuntimeError) as error:
        if isinstance(error.__cause__, InputError):  # jsonargparse wraps what a constructor raises.
            _fail(error.__cause__)
        if _is_lightnings_refusal(error):
            _fail(error)
        raise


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
        yield


def _is_lightnings_refusal(error: Exception) -> bool:
    """Lightning refuses some options with a plain ValueError, and an unknown metric with a RuntimeError."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    raiser = "lightning." if isinstance(error, ValueError) else "lightning.pytorch.callbacks.early_stopping"
    return frame.f_globals["__name__"].startswith(raiser)


def _fail(error: Exception) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    raise SystemExit(2) from None
