"""Mistakes in a command that would otherwise run, and give a wrong result."""

import warnings

from lightning.pytorch.utilities import rank_zero_info

from lightning_lora.errors import InputError, InputWarning
from lightning_lora.models.export import read_metadata
from lightning_lora.modules import LoRAClassifier
from lightning_lora.modules.pretraining import PretrainingModule
from lightning_lora.modules.transformers_module import TransformersModule


def check_untrained(model: TransformersModule, command: str) -> None:
    """For a command other than ``fit``, that was given neither an adapter nor a checkpoint."""
    is_ours = bool(model.model_name_or_path and read_metadata(model.model_name_or_path))
    fix = "Set --model.adapter or --ckpt_path, or give a run's model/ as --model.model_name_or_path."
    if not is_ours and (command == "export" or isinstance(model, PretrainingModule)):
        raise InputError(f"There is nothing trained for {command}. {fix}")
    if isinstance(model, LoRAClassifier):
        model.require_trained_head(fix)
    message = f"No adapter or checkpoint is given, so this is {model.model_name_or_path} as it stands."
    if not is_ours and command == "influence":
        rank_zero_info(f"{message} It is taken to have been trained on these rows.")
    elif not is_ours:
        warnings.warn(message, InputWarning, stacklevel=1)
