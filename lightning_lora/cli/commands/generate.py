"""The ``generate`` command, which answers prompts through the template that the model was trained with."""

import sys
from collections.abc import Iterator

from lightning_lora.cli.checkpoints import load_weights
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.errors import InputError
from lightning_lora.models.generation import Decoding
from lightning_lora.modules.language_model import LanguageModel
from lightning_lora.runtime.console import print_safely


def _generate(session: Session) -> None:
    model = session.model
    config = session.config
    if not isinstance(model, LanguageModel):
        raise InputError(f"A {type(model).__name__} generates no text. Use the predict command.")
    Decoding(model.max_new_tokens, config.temperature, config.top_p)  # This checks the values before weights load.
    model.to(session.trainer.strategy.root_device)
    load_weights(session.trainer, model, config.ckpt_path)
    prompts = _prompts_from_standard_input() if config.prompt is None else [config.prompt]
    for prompt in prompts:
        (answer,) = model.generate([prompt], temperature=config.temperature, top_p=config.top_p)
        print_safely(answer)


def _prompts_from_standard_input() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Type a prompt on each line. Ctrl-D ends.", file=sys.stderr)
    for line in sys.stdin:
        if line.strip():
            yield line.rstrip("\r\n")


COMMAND = Command(name="generate", run=_generate, reads_rows=False, writes_run=False)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
