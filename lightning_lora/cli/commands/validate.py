"""The ``validate`` command, which measures a model on the validation rows."""

from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.modules.language_model import LanguageModel


def _measure_answers_by_default(session: Session) -> None:
    """Score generated answers too. That is too slow to be the default for the validations during training."""
    if isinstance(session.model, LanguageModel) and session.model.answer_metrics is None:
        session.model.answer_metrics = True


def _validate(session: Session) -> None:
    session.trainer.validate(**session.loop_arguments(), verbose=session.config.verbose)


COMMAND = Command(
    name="validate",
    prepare_session=_measure_answers_by_default,
    run=_validate,
    needed_split="validation",
    scores_rows=True,
)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
