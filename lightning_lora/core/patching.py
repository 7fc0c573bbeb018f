"""Changing an attribute of another object for a limited time."""

from contextlib import ExitStack
from typing import Any


def set_temporarily(changes: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute, and put its present value back when ``changes`` is closed."""
    changes.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
