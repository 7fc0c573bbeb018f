"""The ``preview`` command, which shows what a datamodule makes of the rows."""

import json
import sys
from functools import partial

from lightning_lora.cli.checks import require_rows_of_text
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.core.validation import require_between, require_choice
from lightning_lora.datamodules.preview import preview
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.errors import InputError
from lightning_lora.runtime.console import print_safely


def _preview(session: Session) -> None:
    data = session.data
    config = session.config
    if not isinstance(data, TextDataModule):
        raise InputError(f"data is a {type(data).__name__}, which has no text to preview.")
    require_between("--examples", config.examples, 0, sys.maxsize)
    split = config.split or next(iter(data.splits), "train")
    require_choice("--split", split, ["train", "validation", "test", "predict"])
    result = preview(data, split, config.examples)
    if config.json:
        print_safely(json.dumps(result.as_json(), indent=2))
    else:
        print_safely(result.as_text(color=sys.stdout.isatty()))


COMMAND = Command(
    name="preview",
    prepare_session=partial(require_rows_of_text, "preview"),
    run=_preview,
    loads_weights=False,
    writes_run=False,
    uses_pretrained_model_as_base=True,
)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
