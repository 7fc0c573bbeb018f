"""Flower's private names. Each function is handed Flower's objects, since only the package ``flower`` imports it."""

import os
import sys
from typing import Any, NoReturn


def parse_superlink_arguments(command_module: Any) -> Any:
    """Return the settings that the module of ``flower-superlink`` makes of this process's arguments."""
    return command_module._parse_superlink_lifespan_config()


def runtime_client(grid: Any) -> Any:
    """Return the client through which an ``HttpGrid`` talks to its SuperLink."""
    return grid._runtime_client


def limit_retries(grid: Any, seconds: float) -> None:
    """Have an ``HttpGrid`` give up on a SuperLink that is gone. By default it would try for ever."""
    grid._retry_invoker.max_time = seconds


def end_supernode_process(code: int) -> NoReturn:
    """Exit at once. A SuperNode whose connection has ended leaves a thread running, which would block ``sys.exit``."""
    sys.stderr.flush()
    os._exit(code)
