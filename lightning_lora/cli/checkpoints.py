"""Reading the checkpoint of ``--ckpt_path``, and checking that it fits the other options."""

import pkgutil
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer

from lightning_lora.cat.config import CATConfig, DenseConfig
from lightning_lora.compat.lightning import SHARDED_CHECKPOINT_METADATA
from lightning_lora.errors import InputError
from lightning_lora.models.loading import describe_kind
from lightning_lora.modules.pretraining import PretrainingModule
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.training.checkpoint import UnreadableCheckpointError, checkpoint_metadata, load_checkpoint

MODEL_CLASSES = {
    "causal": "lightning_lora.LoRACausalLM",
    "seq2seq": "lightning_lora.LoRASeq2SeqLM",
    "classifier": "lightning_lora.LoRAClassifier",
    "preference": "lightning_lora.LoRAPreferenceLM",
    "distill": "lightning_lora.Distiller",
    "cat": "lightning_lora.CATLanguageModel",
    "dense": "lightning_lora.DenseLanguageModel",
}
"""The LightningModule of each kind of run. The last four kinds are also the names of their presets.

``cat`` pre-trains a Compress and Attend Transformer (CAT), and ``dense`` an ordinary transformer.
"""

PRETRAINING_KINDS: dict[str | None, str] = {CATConfig.model_type: "cat", DenseConfig.model_type: "dense"}
"""The kind of run that pre-trains each architecture."""


def read_checkpoint(path: str) -> dict[str, Any]:
    """Load a checkpoint, leaving its tensors on disk until they are used.

    A sharded checkpoint is a folder. Only its metadata is loaded, so the result has no ``state_dict``.
    """
    fix = "Give a file from a run's checkpoints/ folder"
    if not Path(path).exists():
        raise InputError(f"--ckpt_path is {path!r}, which does not exist. {fix}.")
    file = Path(path) / SHARDED_CHECKPOINT_METADATA if Path(path).is_dir() else Path(path)
    if not file.exists():
        raise InputError(f"--ckpt_path is {path!r}, a folder. {fix}, or pass an adapter's folder as --model.adapter.")
    damaged = f"--ckpt_path is {path!r}, which is damaged or is not a checkpoint. {fix}."
    try:
        checkpoint = load_checkpoint(file)
    except UnreadableCheckpointError as error:
        raise InputError(damaged) from error
    if not isinstance(checkpoint.get("hyper_parameters"), dict):
        raise InputError(damaged)
    return checkpoint


def checkpoint_kind(checkpoint: dict[str, Any]) -> str:
    """Return the key of ``MODEL_CLASSES`` for the module that saved a checkpoint."""
    return _special_preset(checkpoint) or checkpoint_metadata(checkpoint).get("kind", "causal")


def saved_model_options(checkpoint: dict[str, Any], config: Namespace) -> dict[str, Any]:
    """Return the options with which a checkpoint's module was made, as the value of the option group ``model``.

    Raises:
        InputError: If the checkpoint is from another kind of module than the one that ``config`` names.
    """
    _require_same_kind(checkpoint, str(config.ckpt_path), pkgutil.resolve_name(config.model.class_path))
    options = dict(checkpoint["hyper_parameters"])
    teacher = config.model.get("init_args.teacher")
    if teacher is not None and teacher != options.get("teacher"):
        options |= {"teacher_adapter": None, "teacher_quantization": None}  # These belonged to the earlier teacher.
    return {"class_path": config.model.class_path, "init_args": options}


def require_no_other_adapter(checkpoint: dict[str, Any], config: Namespace) -> None:
    """Raise ``InputError`` if ``--model.adapter`` names weights that the checkpoint would replace.

    The adapter that the checkpoint's run started from may be named again, also if it has moved, since it defines the
    architecture.
    """
    adapter = config.model.get("init_args.adapter")
    if adapter is None:
        return
    original = checkpoint["hyper_parameters"].get("adapter")
    if original is None or (Path(original).exists() and Path(original).resolve() != Path(adapter).resolve()):
        raise InputError(
            f"--model.adapter is {adapter!r}, but --ckpt_path, {str(config.ckpt_path)!r}, would replace its weights. "
            "Set one of them to null."
        )


def load_weights(trainer: Trainer, model: TransformersModule, ckpt_path: str | None) -> None:
    """Build a module's network and load any checkpoint into it, as Lightning does before it runs a loop."""
    checkpoint = None if ckpt_path is None else read_checkpoint(ckpt_path)
    if checkpoint is not None and "state_dict" not in checkpoint:
        raise InputError(f"--ckpt_path is {ckpt_path!r}, which is sharded. Give its run's adapter/ instead.")
    model.trainer = trainer
    model.configure_model()
    if checkpoint is not None:
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)


def _special_preset(checkpoint: dict[str, Any]) -> str | None:
    """Return the preset of a checkpoint's run, unless that was supervised fine-tuning."""
    if "sft_weight" in checkpoint["hyper_parameters"]:
        return "preference"
    if "teacher" in checkpoint["hyper_parameters"]:
        return "distill"
    return PRETRAINING_KINDS.get(checkpoint_metadata(checkpoint).get("architecture"))


def _require_same_kind(checkpoint: dict[str, Any], path: str, model_class: type[TransformersModule]) -> None:
    kind = checkpoint_metadata(checkpoint).get("kind", "causal")
    if kind != model_class.kind:
        raise InputError(f"--ckpt_path is {path!r}, which is from {describe_kind(kind)}.")
    preset = _special_preset(checkpoint)
    if model_class.takes_pairs and preset != "preference":
        raise InputError(
            f"--ckpt_path is {path!r}, which is not from preference tuning. To start from its weights, give its run's "
            "adapter/ as --model.adapter."
        )
    if preset is None:
        fits = not issubclass(model_class, PretrainingModule)
    else:
        fits = issubclass(model_class, pkgutil.resolve_name(MODEL_CLASSES[preset]))
    if not fits:
        raise InputError(f"--ckpt_path is {path!r}, from another kind of run. Use --config {preset or 'finetune'}.")
