"""How a long pass reports its progress without knowing who draws the bar."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Progress(Protocol):
    """Yields ``items`` unchanged, and shows how far the caller has come."""

    def __call__(self, items: Iterable[T], description: str, /) -> Iterable[T]: ...


def silent(items: Iterable[T], description: str, /) -> Iterable[T]:
    return items
