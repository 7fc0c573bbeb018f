"""Progress bars and messages, in a terminal or a notebook."""

import math
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, TextIO, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import RichProgressBar
from tqdm.auto import tqdm

from lightning_lora.core.progress import Progress
from lightning_lora.runtime.signals import raise_if_interrupted

if TYPE_CHECKING:
    from rich.progress import Progress as RichProgress

T = TypeVar("T")


def progress_bars(trainer: Trainer) -> Progress:
    """Return a function that wraps a loop in the kind of progress bar that the Trainer uses, if it uses any.

    The wrapped loop also stops on a signal, which Lightning checks for only between its own steps.
    """
    bar = trainer.progress_bar_callback if trainer.is_global_zero else None

    def progress(items: Iterable[T], description: str, /) -> Iterator[T]:
        if bar is not None and _is_in_notebook():
            # A cell cannot move its cursor up to a second bar, and Rich shows no bar there without ipywidgets.
            items = tqdm(items, desc=description, leave=False, position=0, file=_past_rich(sys.stderr))
        elif isinstance(bar, RichProgressBar) and bar.progress is not None and bar.progress.live.is_started:
            items = _rich_task(bar.progress, items, description)
        elif bar is not None:
            items = tqdm(items, desc=description, leave=False, dynamic_ncols=True)
        for item in items:
            raise_if_interrupted(trainer)
            yield item

    return progress


def _rich_task(display: "RichProgress", items: Iterable[T], description: str) -> Iterator[T]:
    task = display.add_task(description, total=len(items) if isinstance(items, Sized) else math.inf)
    try:
        for item in items:
            yield item
            display.update(task, advance=1, refresh=True)
    finally:
        display.update(task, visible=False)  # Lightning 2.6.0 finds its bars by position, so none may be removed.


def print_paragraph(text: str) -> None:
    """Print ``text`` after an empty line."""
    print_safely(f"\n{text}")


def print_safely(text: str) -> None:
    """Print ``text``, escaping characters that the terminal's encoding lacks, so that a row cannot crash a run."""
    encoding = sys.stdout.encoding or "utf-8"
    stream = _past_rich(sys.stdout) if _is_in_notebook() else sys.stdout
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _past_rich(stream: TextIO) -> TextIO:
    """Return the stream that Rich's progress bar has redirected. In a notebook, Rich fails on an unfinished line."""
    return getattr(stream, "rich_proxied_file", stream)
