"""The ``fit`` command, which trains a model."""

from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command


def _fit(session: Session) -> None:
    session.trainer.fit(**session.loop_arguments())


COMMAND = Command(
    name="fit",
    run=_fit,
    needed_split="train",
    trains=True,
    scores_rows=True,
    audits_rows=True,
    uses_pretrained_model_as_base=True,
)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
