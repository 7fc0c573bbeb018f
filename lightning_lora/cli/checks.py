"""Finding bad input in one process, before other processes are started and a run's folder is made."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lightning_lora.callbacks import DataAudit, DifferentialPrivacy, InfluenceScoring
from lightning_lora.cli.command import Command, Session
from lightning_lora.compat.lightning import callbacks_of
from lightning_lora.datamodules.row import FileDataModule
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.datamodules.tokens import TokenDataModule
from lightning_lora.errors import InputError, warn
from lightning_lora.models.hub import model_metadata
from lightning_lora.modules import Distiller, LoRAClassifier
from lightning_lora.modules.language_model import LanguageModel
from lightning_lora.modules.pretraining import PretrainingModule
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.training.monitoring import require_right_direction

_NAME_THE_WEIGHTS = "Set --model.adapter or --ckpt_path, or give a run's model/ as --model.model_name_or_path."


def check_inputs(command: Command, session: Session, checkpoint: dict[str, Any] | None) -> None:
    """Read the rows, and check them and the model's options. The cheapest checks come first."""
    if command.writes_token_files:  # The datamodule checks its own input as it writes them.
        return
    model = session.model
    data = session.data
    if isinstance(data, FileDataModule) and command.needed_split is not None:
        data.check_sources(needed=command.needed_split)
    require_right_direction(session.trainer)
    if isinstance(model, TransformersModule) and checkpoint is not None:
        model.follow_checkpoint(checkpoint)  # The rows are then read with the checkpoint's tokenizer and settings.
    # A language model's options can be checked before the rows are read, and a classifier's only afterwards. The
    # later call checks a language model again only if the rows have changed its options, as added tokens do.
    if isinstance(model, LanguageModel) and command.loads_weights:
        model.check_options()
    if isinstance(data, FileDataModule):
        data.trainer = session.trainer
        data.load_for(model)
    if command.trains and (privacy := find_callback(session.trainer, DifferentialPrivacy)) is not None:
        privacy.check(session.trainer, model, data)
    if command.scores_rows:
        _check_queries(session)
    if (audit := find_callback(session.trainer, DataAudit)) is not None and isinstance(data, TextDataModule):
        audit.options.check_trusted_files(data)
    if isinstance(model, TransformersModule) and command.loads_weights:
        if not command.trains and checkpoint is None and model.adapter is None and command.base_alone != "expect":
            _check_base_alone(command, model)
        model.check_options()
    if isinstance(model, Distiller) and (command.trains or command.scores_rows):
        model.check_teacher()


def require_rows_of_text(command: str, session: Session) -> None:
    """Raise ``InputError`` if the datamodule serves windows of a token stream, which have no file, line or text."""
    if isinstance(session.data, TokenDataModule):
        raise InputError(
            f"{command} takes rows, and TokenDataModule has windows of one long text. Leave out the --config that "
            "names this datamodule, such as cat, to read the file as rows, or use generate."
        )


def _check_queries(session: Session) -> None:
    for callback in callbacks_of(session.trainer):
        if isinstance(callback, InfluenceScoring):
            callback.queries.read_table(session.data)
            callback.options.with_store_settings()  # This raises if an option contradicts the stored gradients.


def _check_base_alone(command: Command, model: TransformersModule) -> None:
    """Refuse or point out a base model that is used with neither an adapter nor a checkpoint.

    ``command.base_alone`` says what to do if this package did not train that model: refuse it, accept it, or warn.
    """
    was_trained_here = bool(model.model_name_or_path and model_metadata(model.model_name_or_path))
    if not was_trained_here and (command.base_alone == "refuse" or isinstance(model, PretrainingModule)):
        raise InputError(f"There is nothing trained for {command.name}. {_NAME_THE_WEIGHTS}")
    if isinstance(model, LoRAClassifier):
        model.require_trained_head(_NAME_THE_WEIGHTS)
    if was_trained_here:
        return
    message = f"No adapter or checkpoint is given, so this is {model.model_name_or_path} as it stands."
    if command.base_alone == "accept":  # The model may have been fine-tuned with another tool.
        rank_zero_info(f"{message} It is taken to have been trained on these rows.")
    else:
        warn(message)
