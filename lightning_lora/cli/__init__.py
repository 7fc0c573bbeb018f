"""The ``lightning-lora`` command. Importing torch takes seconds, so only the commands that need torch import it."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from lightning_lora.cli.messages import plain_errors, plain_warnings
from lightning_lora.cli.usage import USAGE, ModelUsage
from lightning_lora.core.validation import require_choice

__all__ = ["main"]

_HELP_FLAGS = ("--help", "-h")


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line on ``args``, by default the process's own."""
    name, *arguments = (sys.argv[1:] if args is None else args) or ["--help"]
    if name in _HELP_FLAGS:
        _print_commands()
    elif name == "--version":
        print(version("lightning-lora"))
    else:
        with plain_errors(), plain_warnings():
            _run_command(name, arguments)


def _run_command(name: str, arguments: list[str]) -> None:
    require_choice("The command", name, list(USAGE))
    usage = USAGE[name]
    if isinstance(usage, ModelUsage) and any(flag in arguments for flag in _HELP_FLAGS):
        usage.help_parser().print_help()
        raise SystemExit(0)
    import_module(f"lightning_lora.cli.commands.{name}").main(arguments)


def _print_commands() -> None:
    print("usage: lightning-lora COMMAND [OPTIONS]\n")
    for name, usage in USAGE.items():
        print(f"  {name:<11}{usage.summary}")
    print("\nlightning-lora COMMAND --help lists a command's options.")
