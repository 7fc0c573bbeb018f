"""Adjusting the parsed options to what a command needs, before any object is built from them."""

import pkgutil
import re
from pathlib import Path

import torch
from jsonargparse import Namespace

from lightning_lora.cli.command import Command
from lightning_lora.devices.capabilities import default_device, has_fast_bfloat16
from lightning_lora.errors import InputError

_DEFAULT_EPOCHS = 3
_DEFAULT_PREFERENCE_EPOCHS = 1
_ROW_OPTIONS = ("train", "validation", "test", "predict", "plain")  # `data.plain` is the plain text of distillation.


def apply_command_defaults(command: Command, config: Namespace) -> None:
    """Fill in the defaults that differ from Lightning's, and drop the options that the command has no use for.

    A run's ``config.yaml`` can be given to any command, so the options may name more than this one needs.
    """
    trainer = config.trainer
    if command.trains and trainer.max_epochs is None and trainer.max_steps == -1:
        takes_pairs = getattr(pkgutil.resolve_name(config.model.class_path), "takes_pairs", False)
        trainer.max_epochs = _DEFAULT_PREFERENCE_EPOCHS if takes_pairs else _DEFAULT_EPOCHS
    if trainer.enable_model_summary is None:  # `fit` prints the counts itself, which are right for 4-bit weights too.
        trainer.enable_model_summary = False
    if not command.writes_run:
        trainer.update(Namespace(strategy="auto", devices=1, num_nodes=1, logger=False))
    if command.loads_weights and command.runs_model and trainer.precision is None and not trainer.plugins:
        trainer.precision = _default_precision(trainer)
    if not command.scores_rows:
        config.update(Namespace(trajectories=None, gradients=None, influence=None))
    if not command.audits_rows:
        config.audit = None
    if not command.trains and (config.influence is not None or config.gradients is not None):
        set_trained_pool(config)
    if not command.reads_rows:
        for name in _ROW_OPTIONS:
            if f"init_args.{name}" in config.data:
                config.data.init_args[name] = None


def _default_precision(trainer: Namespace) -> str | None:
    """Return ``bf16-mixed`` if all the Trainer's devices are fast in it, and else Lightning's default."""
    kind = default_device().type
    # Asking a GPU starts CUDA, which a process that is forked afterwards cannot use.
    is_forked = re.search(r"ddp_fork|ddp_notebook|start_method='fork'", str(trainer.strategy)) is not None
    if kind == "cpu" or trainer.accelerator not in ("auto", "gpu", kind) or is_forked:
        return None
    indices = list(range(torch.get_device_module(kind).device_count()))
    if isinstance(trainer.devices, list) or "," in str(trainer.devices):
        indices = [index for index in indices if str(index) in re.findall(r"\d+", str(trainer.devices))]
    elif str(trainer.devices).isdigit():
        indices = indices[: int(trainer.devices)]
    return "bf16-mixed" if all(has_fast_bfloat16(torch.device(kind, index)) for index in indices) else None


def set_trained_pool(config: Namespace) -> None:
    """Set ``active_learning.pool`` to the run that trained the weights, if they come from active learning.

    That run recorded which rows it selected, so only those are scored. ``InputError`` is raised if the run cannot be
    found and the option is not set.
    """
    if config.active_learning is None:
        return
    weights = config.get("model.init_args.adapter") or config.get("model.init_args.model_name_or_path")
    if config.ckpt_path is None and weights and (Path(weights).parent / "selection/manifest.json").is_file():
        config.active_learning.init_args.pool = str(Path(weights).parent)
    if config.active_learning.init_args.pool is None:
        raise InputError(
            "It is not known which rows these weights were trained on. Set --active_learning.pool to their run."
        )


def base_without_adapter(config: Namespace) -> str | None:
    """Return the name of the base model if the options name no adapter or checkpoint, and otherwise ``None``.

    The result is also ``None`` for a module that has no option ``train_all_weights``.
    """
    if config.ckpt_path is not None or config.get("model.init_args.adapter") is not None:
        return None
    if "init_args.train_all_weights" not in config.model:
        return None
    return config.get("model.init_args.model_name_or_path")
