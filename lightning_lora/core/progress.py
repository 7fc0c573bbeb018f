"""How a long pass reports its progress without knowing who draws the bar."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Progress(Protocol):
    """A progress bar. Calling it yields ``items`` unchanged, and shows how many of them have been taken."""

    def __call__(self, items: Iterable[T], description: str, /) -> Iterable[T]: ...


def silent(items: Iterable[T], description: str, /) -> Iterable[T]:
    """Return ``items`` without showing any progress."""
    return items
