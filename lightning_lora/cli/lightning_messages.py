"""Turning the errors of Lightning and torch into plain sentences."""

import re
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch.distributed import DistBackendError, DistError
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from lightning_lora.cli.messages import fail, resume_advice
from lightning_lora.core.text import first_line
from lightning_lora.devices.out_of_memory import PASS_ADVICE, add_advice
from lightning_lora.errors import InputError
from lightning_lora.runtime.signals import SIGTERM_STATUS


@contextmanager
def plain_lightning_errors() -> Iterator[None]:
    """End the command with one message on a signal, a refused option or a dead process. Bugs keep their traceback."""
    # The hook is not put back, because TensorBoard's thread may fail after the command has ended.
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = _report_thread_failure
    try:
        yield
    except InputError:
        raise
    except SIGTERMException as error:
        fail(f"The run was told to stop.{resume_advice(error)}", SIGTERM_STATUS)
    except MisconfigurationException as error:
        fail(error)
    except torch.OutOfMemoryError as error:
        add_advice(error, PASS_ADVICE)  # A Trainer has added its own advice already.
        fail(_out_of_memory_message(str(error)) + resume_advice(error), status=1)
    except ProcessExitedException as error:
        if error.exit_code == SIGTERM_STATUS:
            fail("The run was told to stop.", SIGTERM_STATUS)
        raise
    except ProcessRaisedException as error:  # A spawned process hands back only its traceback, as text.
        # Look for an `InputError` on the traceback's last line.
        if match := re.search(r"^\S*InputError: (?P<message>.*)\s*\Z", str(error), re.MULTILINE):
            fail(match["message"])
        if match := re.search(r"^\S*OutOfMemoryError: (?P<message>.*)(?P<notes>(\n.+)*)", str(error), re.MULTILINE):
            fail(_out_of_memory_message(match["message"]) + match["notes"], status=1)
        raise
    except (ValueError, RuntimeError) as error:
        if isinstance(error.__cause__, InputError):  # jsonargparse wraps what a constructor raises.
            fail(error.__cause__)
        if _is_refusal_by_lightning(error):
            fail(error)
        if isinstance(error, DistBackendError):  # NCCL gives the cause, such as a GPU used twice, in its last lines.
            fail(f"The processes could not communicate. {' '.join(str(error).split())}{resume_advice(error)}", status=1)
        if _is_from_a_collective(error):
            message = f"Another process has died or does not answer ({first_line(error)}). See its output."
            fail(message + resume_advice(error), status=1)
        raise


def _report_thread_failure(failure: threading.ExceptHookArgs) -> None:
    """Print a thread's traceback, unless it is TensorBoard's failure to write, which the main thread raises again."""
    is_from_tensorboard = type(failure.thread).__module__.startswith("tensorboard.")
    if not (is_from_tensorboard and isinstance(failure.exc_value, OSError)):
        threading.__excepthook__(failure)


def _out_of_memory_message(text: str) -> str:
    """Return a sentence with PyTorch's figures, and without its advice on the allocator's settings."""
    figures = re.search(r"Tried to allocate .*?\.(?= |$)( .*? is free\.)?", text)
    return "The accelerator has run out of memory." + (f" {figures[0]}" if figures else "")


def _is_from_a_collective(error: Exception) -> bool:
    """Recognise a failure of distributed communication. Gloo reports one as a plain ``RuntimeError``."""
    is_from_gloo = "gloo" in str(error).lower() and re.search("closed|reset|Timed out|Broken pipe", str(error))
    return isinstance(error, DistError) or bool(is_from_gloo)


def _is_refusal_by_lightning(error: Exception) -> bool:
    """Recognise Lightning's plain ``ValueError`` for a bad option, and its ``RuntimeError`` for an unknown metric."""
    *_, (innermost_frame, _) = traceback.walk_tb(error.__traceback__)
    package = "lightning." if isinstance(error, ValueError) else "lightning.pytorch.callbacks.early_stopping"
    return innermost_frame.f_globals["__name__"].startswith(package)
