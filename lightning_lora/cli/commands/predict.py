"""The ``predict`` command, which writes an answer or a class for every row."""

from functools import partial

from lightning_lora.cli.checks import require_rows_of_text
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.cli.predictions import PredictionWriter
from lightning_lora.compat.lightning import callbacks_of


def _predict(session: Session) -> None:
    callbacks_of(session.trainer).append(PredictionWriter(session.config.output))
    session.trainer.predict(**session.loop_arguments(), return_predictions=False)


COMMAND = Command(
    name="predict",
    prepare_session=partial(require_rows_of_text, "predict"),
    run=_predict,
    needed_split="predict",
    uses_pretrained_model_as_base=True,
)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
