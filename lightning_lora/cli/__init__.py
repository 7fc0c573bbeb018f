"""The ``lightning-lora`` command. Torch takes seconds to import, so what needs none is answered here."""

import sys
from collections.abc import Sequence
from importlib.metadata import version

from lightning_lora.cli.commands.cache import run_cache
from lightning_lora.cli.commands.presets import run_presets
from lightning_lora.cli.failure import fail
from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError

__all__ = ["main"]

COMMANDS = {
    "fit": "Train. --config names a preset or a file, and may be repeated.",
    "validate": "Measure a model on the validation rows.",
    "test": "Measure a model on the test rows.",
    "predict": "Write an answer or a class for every row.",
    "generate": "Answer a prompt, or continue a text.",
    "export": "Write an adapter for plain peft, or a merged model.",
    "preview": "Show what is read, dropped and trained, without loading any weights.",
    "tokenize": "Write the rows as indexed token files.",
    "influence": "Score every training row's influence on a model that is already trained.",
    "ask": "Answer new queries about a run's training rows.",
    "filter": "Write a run's training data back without the flagged rows.",
    "retrain": "Check, by training again, that dropping those rows helps.",
    "presets": "List, show or copy the presets.",
    "cache": "Show or clear the cache of parsed and tokenised rows.",
}


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line on ``args``, by default the process's own."""
    given = sys.argv[1:] if args is None else list(args)
    command = next(iter(given), "--help")
    try:
        if command in ("--help", "-h"):
            print("usage: lightning-lora COMMAND [OPTIONS]\n")
            print(*(f"  {name:<11}{purpose}" for name, purpose in COMMANDS.items()), sep="\n")
            print("\nlightning-lora COMMAND --help lists a command's options.")
        elif command == "--version":
            print(version("lightning-lora"))
        elif command == "presets":
            run_presets(given[1:])
        elif command == "cache":
            run_cache(given[1:])
        else:
            require_choice("The command", command, list(COMMANDS))
            from lightning_lora.cli.dispatch import dispatch

            dispatch(given)
    except (InputError, OSError) as error:
        fail(error)
