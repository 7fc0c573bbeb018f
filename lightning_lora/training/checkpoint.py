"""Checkpoints that hold only what was trained, and still load strictly.

Some keys belong to federated training. There, in each *round*, several *clients* train copies of the adapter on their
own rows, and a server combines the copies. What does not fit into the adapter becomes a *correction* of the base.
"""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from lightning_lora.compat.lightning import attached_trainer
from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.manifest import require_version
from lightning_lora.core.text import listing
from lightning_lora.datamodules.requirements import data_requirements
from lightning_lora.errors import InputError, warn
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.gradients.identity import BASE_SAMPLE, is_base_of
from lightning_lora.models.export import IMPROVED_CAT_VERSION

VERSION = 1
CORRECTIONS = "base_corrections"
"""The key of what federated rounds have added to the frozen weights, as low-rank factors."""
WITHIN_ROUND = "within_a_round"
"""The key that marks a checkpoint from within a federated round, which holds one client's weights."""

_KEY = "lightning_lora"


class UnreadableCheckpointError(Exception):
    """A file is damaged, is not a checkpoint, or holds objects that only unsafe unpickling could restore."""


def load_checkpoint(file: str | Path) -> dict[str, Any]:
    """Load a checkpoint without running any code in it. Its tensors stay on disk until they are used."""
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise UnreadableCheckpointError(str(error)) from error
    if not isinstance(checkpoint, dict):
        raise UnreadableCheckpointError(f"The file holds a {type(checkpoint).__name__}, and not a dictionary.")
    return checkpoint


def hide_frozen(module: LightningModule) -> None:
    """Leave the frozen tensors out of ``state_dict()`` itself, where they are sharded or quantised.

    A sharding strategy gathers that dictionary, and loads into it, before any checkpoint hook runs; and a quantised
    layer cannot load its own. Loading has to be lenient then, and :func:`restore_frozen` checks the names and shapes.
    """

    def keep_trained(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
        for name in state.keys() - {prefix + name for name in trainable_parameters(module)}:
            del state[name]

    module.register_state_dict_post_hook(keep_trained)
    module.strict_loading = False


def drop_frozen(checkpoint: dict[str, Any], module: nn.Module, metadata: Mapping[str, Any]) -> None:
    """Remove the frozen tensors, which the base model's files have, and record ``metadata`` in the checkpoint."""
    shapes = _trained_shapes(module)
    checkpoint["state_dict"] = {name: tensor for name, tensor in checkpoint["state_dict"].items() if name in shapes}
    add_metadata(checkpoint, {"shapes": shapes, **metadata})


def add_metadata(saved: dict[str, Any], metadata: Mapping[str, Any]) -> None:
    """Record ``metadata`` in a checkpoint or a state dictionary, for :func:`checkpoint_metadata`."""
    saved[_KEY] = {"version": VERSION, **metadata}


def has_metadata(saved: Mapping[str, Any]) -> bool:
    """Return whether :func:`add_metadata` has recorded anything in ``saved``."""
    return _KEY in saved


def without_metadata(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of ``saved``, except what :func:`add_metadata` has recorded."""
    return {key: value for key, value in saved.items() if key != _KEY}


def checkpoint_metadata(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return what :func:`drop_frozen` recorded. Raise ``InputError`` for a checkpoint from elsewhere."""
    if _KEY not in checkpoint:
        raise InputError("ckpt_path is not a checkpoint of lightning_lora. For a peft folder, use model.adapter.")
    require_version("The checkpoint", checkpoint[_KEY]["version"], IMPROVED_CAT_VERSION)
    return checkpoint[_KEY]


def with_row_settings(settings: DataSettings, checkpoint: Mapping[str, Any]) -> DataSettings:
    """Return ``settings`` with the checkpoint's way of turning rows into tokens, such as its template.

    ``labels``, ``regression`` and ``layout``, which says what kind of rows the data has, stay as they are.
    """
    saved = DataSettings.of(checkpoint_metadata(checkpoint)).known()
    return replace(settings, **{name: saved[name] for name in saved.keys() - {"labels", "regression", "layout"}})


def compare_settings(checkpoint: Mapping[str, Any], settings: DataSettings) -> None:
    """Refuse other classes than the checkpoint's, and warn of any other setting that the user has changed."""
    saved = DataSettings.of(checkpoint_metadata(checkpoint)).known()
    for name, value in settings.known().items():
        if saved.get(name, value) != value:
            message = f"The checkpoint was trained with {name} {saved[name]!r}, and the data has {value!r}."
            if name == "labels":
                raise InputError(f"{message} Give the checkpoint's as model.labels.")
            warn(f"{message} Use the data options of its run.")


def has_same_base(checkpoint: Mapping[str, Any], module: nn.Module) -> bool:
    """Return whether the checkpoint's frozen weights were the module's, as far as the checkpoint has recorded them."""
    return is_base_of(module, checkpoint.get(_KEY, {}).get(BASE_SAMPLE))


def require_same_base(checkpoint: Mapping[str, Any], module: nn.Module, name_or_path: str | None) -> None:
    """Refuse a checkpoint that was trained on another base than the module's, which is at ``name_or_path``."""
    if not has_same_base(checkpoint, module):
        trained_on = checkpoint["hyper_parameters"].get("model_name_or_path")
        cause = "its files have changed since" if trained_on == name_or_path else f"that was {trained_on}"
        raise InputError(
            f"The checkpoint was trained on a base with other weights than those of {name_or_path} ({cause}). Set "
            "model.model_name_or_path to the model that it was trained on. To move to this base on purpose, give the "
            "run's adapter/ as model.adapter in place of the checkpoint, and set model.allow_other_base to true."
        )


def restore_frozen(checkpoint: dict[str, Any], module: nn.Module) -> None:
    """Check that the checkpoint has just the tensors that ``module`` trains, and fill in the rest from ``module``."""
    needed = _trained_shapes(module)
    saved = checkpoint_metadata(checkpoint)["shapes"]
    # A sharding strategy has already taken the tensors out and loaded them.
    if "state_dict" in checkpoint:
        saved = {name: list(tensor.shape) for name, tensor in checkpoint["state_dict"].items()}
    if differing := sorted(name for name in needed | saved if needed.get(name) != saved.get(name)):
        raise InputError(
            f"The checkpoint and the model differ in {listing(differing, 2)}. "
            "Use the base model and the model.lora options that it was trained with, which its run's config.yaml has."
        )
    if "state_dict" in checkpoint:
        # A tied tensor has several names, and the checkpoint has only the first. The others are found by identity.
        live = module.state_dict(keep_vars=True)
        trained = {id(live[name]): tensor for name, tensor in checkpoint["state_dict"].items()}
        checkpoint["state_dict"] = {name: trained.get(id(tensor), tensor.detach()) for name, tensor in live.items()}


def require_complete(checkpoint: Mapping[str, Any]) -> None:
    """Refuse a checkpoint from within a federated round, whose weights are only one client's."""
    if WITHIN_ROUND in checkpoint:
        raise InputError("The checkpoint is from within a round, with one client's weights. Give federated/round.ckpt.")


def require_private_resuming(checkpoint: Mapping[str, Any], trainer: Trainer | None) -> None:
    """Refuse to go on without privacy from a checkpoint of a private run."""
    is_resuming = trainer is not None and trainer.state.fn == TrainerFn.FITTING
    if is_resuming and "privacy" in checkpoint_metadata(checkpoint) and not data_requirements(trainer).is_private:
        raise InputError(
            "The checkpoint is from a private run, and this run is not private. Give that run's config.yaml, or add "
            "DifferentialPrivacy. To go on without privacy on purpose, give the run's adapter/ as model.adapter."
        )


def load_corrections(
    checkpoint: dict[str, Any],
    module: LightningModule,
    load_lora_state: Callable[[Mapping[str, Tensor], Mapping[str, float]], None],
) -> None:
    """Merge a federated checkpoint's corrections of the base into the module's adapter, whose rank grows.

    The checkpoint's ``state_dict`` is replaced by one that fits the grown adapter. Other checkpoints are left alone.
    """
    if CORRECTIONS not in checkpoint:
        return
    trainer = attached_trainer(module)
    if trainer is not None and trainer.state.fn == TrainerFn.FITTING:
        raise InputError("The checkpoint is from federated rounds. Go on with those, or from its run's adapter/.")
    module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
    view = LoRAView(module)
    corrections = {name: array.cpu() for name, array in checkpoint[CORRECTIONS].items()}
    load_lora_state(view.read() | corrections, view.scales)
    checkpoint["state_dict"] = module.state_dict()


def _trained_shapes(module: nn.Module) -> dict[str, list[int]]:
    return {name: list(parameter.shape) for name, parameter in trainable_parameters(module).items()}
