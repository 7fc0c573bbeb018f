"""The ``influence`` command, which scores the training rows of a model that is already trained."""

from contextlib import ExitStack

from jsonargparse import Namespace

from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.defaults import base_without_adapter, set_trained_pool
from lightning_lora.cli.parser import run_command
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.runtime.callbacks import ensure_callback


def _prepare_config(config: Namespace) -> None:
    if base_without_adapter(config) is not None:  # With no adapter, the gradients are those of the base's weights.
        config.model.init_args.train_all_weights = True
    if config.trainer.limit_val_batches == 0:  # Scoring follows the validation loop, so that loop has to run.
        config.trainer.limit_val_batches = None
    set_trained_pool(config)  # After active learning, only the rows that it selected are scored.


def _score(session: Session) -> None:
    scoring = ensure_callback(session.trainer, InfluenceScoring)
    with ExitStack() as contexts:
        if isinstance(session.data, RowDataModule) and scoring.options.store and not scoring.queries.is_validation:
            # Validating could take far longer than answering from stored gradients.
            contexts.enter_context(session.data.skipping_validation())
        session.trainer.validate(**session.loop_arguments(), verbose=False)


COMMAND = Command(
    name="influence",
    prepare_config=_prepare_config,
    run=_score,
    needed_split="train",
    needed_callbacks=(InfluenceScoring,),
    base_alone="accept",
    scores_rows=True,
    audits_rows=True,
)


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    run_command(COMMAND, args)
