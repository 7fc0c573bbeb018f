"""The ``test`` command, which measures a model on the test rows."""

from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command


def _test(session: Session) -> None:
    session.trainer.test(**session.loop_arguments(), verbose=session.config.verbose)


COMMAND = Command(name="test", run=_test, needed_split="test", scores_rows=True)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
