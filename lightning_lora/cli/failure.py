"""Ending a command with one message and no traceback."""

import sys
import traceback
from typing import NoReturn


def fail(error: object, status: int = 2) -> NoReturn:
    """End the command with one message."""
    if isinstance(error, BaseException):
        traceback.clear_frames(error.__traceback__)  # This closes any progress bar, which would share the line.
    print(f"error: {error}", file=sys.stderr)
    raise SystemExit(status) from None
