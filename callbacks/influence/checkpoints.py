"""TracIn's snapshots from Lightning checkpoints."""

import pickle
from collections.abc import Mapping, Sequence
from glob import glob
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.optim import Optimizer

from lightning_lora.core.text import first_line, listing
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.influence.tracin import Snapshot, optimizer_parts, weighted_by_span
from lightning_lora.modules.base import RowLossModule
from lightning_lora.training.checkpoint import has_same_base


def checkpoint_files(given: Sequence[str]) -> list[str]:
    """Each is a file, a folder of them or a glob."""
    files = []
    for name in given:
        path = Path(name).expanduser()
        found = [str(path)] if path.is_file() else glob(str(path / "*.ckpt" if path.is_dir() else path))  # noqa: PTH207
        if not found:
            raise InputError(f"influence.checkpoints has {name!r}, which matches no file. Give a run's checkpoints/.")
        files += found
    return files


def read_snapshots(files: Sequence[str], module: LightningModule) -> list[Snapshot]:
    """By step, each step once. A rate is the mean of the checkpoint's and the one before, since schedules end at 0."""
    checkpoints = {checkpoint["global_step"]: (file, checkpoint) for file in files for checkpoint in [_read(file)]}
    trained, snapshots = trainable_parameters(module), []
    earlier: dict[str, float] = {}
    for _, (file, checkpoint) in sorted(checkpoints.items()):
        weights = checkpoint["state_dict"]
        if wrong := [name for name, p in trained.items() if name not in weights or weights[name].shape != p.shape]:
            raise InputError(f"influence.checkpoints has {file!r}, which lacks {listing(wrong, 2)}. Give this model's.")
        if not has_same_base(checkpoint, module):
            raise InputError(
                f"influence.checkpoints has {file!r}, which was trained on another base. Give this model's."
            )
        snapshot = {f"weights/{name}": weights[name].clone() for name in trained}
        for name, group, state in _by_parameter(file, checkpoint["optimizer_states"], module):
            rate = float(group["lr"])
            snapshot[f"rate/{name}"] = torch.tensor(
                (rate + earlier.get(name, float(group.get("initial_lr", rate)))) / 2
            )
            snapshot |= optimizer_parts(name, group, state)
            earlier[name] = rate
        snapshots.append(snapshot)
    return weighted_by_span(snapshots, sorted(checkpoints))


def _read(file: str) -> dict[str, Any]:
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InputError(
            f"influence.checkpoints has {file!r}, which is damaged or holds more than weights: {first_line(error)}"
        ) from error
    if not isinstance(checkpoint, dict) or not all(
        map(checkpoint.get, ("state_dict", "optimizer_states", "global_step"))
    ):
        raise InputError(f"influence.checkpoints has {file!r}, which is no Lightning checkpoint with its optimiser.")
    return checkpoint


def _by_parameter(file: str, states: Sequence[Any], module: LightningModule) -> list[tuple[str, Any, Any]]:
    """A checkpoint numbers its parameters in the order of the optimiser's groups, which only the module knows."""
    saved = [
        (group, found["state"].get(at, {}))
        for found in states
        for group in found["param_groups"]
        for at in group["params"]
    ]
    names, parameters = {parameter: name for name, parameter in module.named_parameters()}, _optimized(module)
    fits = len(saved) == len(parameters) and all(
        state.get("exp_avg", parameter).shape == parameter.shape
        for (_, state), parameter in zip(saved, parameters, strict=True)
    )
    if not fits:
        raise InputError(f"influence.checkpoints has {file!r}, whose optimiser is not the one that the module makes.")
    return [
        (names[parameter], *found) for parameter, found in zip(parameters, saved, strict=True) if parameter in names
    ]


def _optimized(module: LightningModule) -> list[torch.nn.Parameter]:
    if isinstance(module, RowLossModule):  # Its schedule needs a Trainer that is about to train.
        return list(trainable_parameters(module).values())

    def within(made: Any) -> list[Optimizer]:
        if isinstance(made, Mapping):
            return within(made.get("optimizer"))
        parts = made if isinstance(made, list | tuple) else ()
        return [made] if isinstance(made, Optimizer) else [found for part in parts for found in within(part)]

    optimizers = module.trainer.optimizers or within(module.configure_optimizers())
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]
