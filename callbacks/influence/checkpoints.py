"""Reading TracIn's snapshots from Lightning checkpoints.

The estimator TracIn compares gradients at several steps of a training. A *snapshot* holds the trained weights, their
learning rates and Adam's moments at one such step.
"""

from collections.abc import Mapping, Sequence
from glob import glob
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_lora.callbacks.common.module_adapters import ModuleAdapter
from lightning_lora.core.text import first_line, listing
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.influence.estimator import Snapshot
from lightning_lora.influence.tracin import adam_state, weighted_by_span
from lightning_lora.training.checkpoint import UnreadableCheckpointError, has_same_base, load_checkpoint

_REQUIRED_KEYS = ("state_dict", "optimizer_states", "global_step")


class _OptimizerEntry(NamedTuple):
    """The parameter group and the state that a saved optimiser has for one parameter."""

    group: Mapping[str, Any]
    state: Mapping[str, Any]


def checkpoint_files(given: Sequence[str]) -> list[str]:
    """Return the files that the user named, each as a file, a folder of ``*.ckpt`` files, or a glob pattern."""
    files = []
    for name in given:
        path = Path(name).expanduser()
        pattern = path / "*.ckpt" if path.is_dir() else path
        matches = [str(path)] if path.is_file() else glob(str(pattern))  # noqa: PTH207
        if not matches:
            raise InputError(f"influence.checkpoints has {name!r}, which matches no file. Give a run's checkpoints/.")
        files += matches
    return files


def read_snapshots(files: Sequence[str], adapter: ModuleAdapter) -> list[Snapshot]:
    """Return one snapshot for each distinct step among the checkpoints, in the order of the steps.

    A snapshot's learning rate is the mean of its checkpoint's and the previous checkpoint's. Most schedules end at 0,
    so the last checkpoint's own rate would make it count for nothing.
    """
    by_step = {}
    for file in files:
        checkpoint = _load_with_optimizer(file)
        by_step[checkpoint["global_step"]] = (file, checkpoint)

    snapshots = []
    previous_rates: dict[str, float] = {}
    for step in sorted(by_step):
        file, checkpoint = by_step[step]
        snapshot = _trained_weights(file, checkpoint, adapter)
        for name, (group, state) in _optimizer_entries(file, checkpoint["optimizer_states"], adapter):
            rate = float(group["lr"])
            previous_rate = previous_rates.get(name, float(group.get("initial_lr", rate)))
            snapshot[f"rate/{name}"] = torch.tensor((rate + previous_rate) / 2)
            snapshot |= adam_state(name, group, state)
            previous_rates[name] = rate
        snapshots.append(snapshot)
    # Each learning rate is also weighted by the number of updates since the previous checkpoint.
    return weighted_by_span(snapshots, sorted(by_step))


def _load_with_optimizer(file: str) -> dict[str, Any]:
    try:
        checkpoint = load_checkpoint(file)
    except (UnreadableCheckpointError, OSError) as error:
        raise InputError(
            f"influence.checkpoints has {file!r}, which is damaged or holds more than weights: {first_line(error)}"
        ) from error
    if not all(checkpoint.get(key) for key in _REQUIRED_KEYS):
        raise InputError(
            f"influence.checkpoints has {file!r}, which is not a Lightning checkpoint with its optimiser's state. "
            "Give checkpoints that were saved during training, without save_weights_only."
        )
    return checkpoint


def _trained_weights(file: str, checkpoint: dict[str, Any], adapter: ModuleAdapter) -> Snapshot:
    """Return a snapshot's entries for the weights, after checking that the checkpoint belongs to this model."""
    weights = checkpoint["state_dict"]
    trained = trainable_parameters(adapter.module)
    lacking = [
        name for name, parameter in trained.items() if name not in weights or weights[name].shape != parameter.shape
    ]
    if lacking:
        raise InputError(
            f"influence.checkpoints has {file!r}, which lacks {listing(lacking, 2)}. Give checkpoints of this model."
        )
    if not has_same_base(checkpoint, adapter.module):
        raise InputError(
            f"influence.checkpoints has {file!r}, which was trained on another base model. Give checkpoints of this "
            "model."
        )
    return {f"weights/{name}": weights[name].clone() for name in trained}


def _optimizer_entries(
    file: str, optimizer_states: Sequence[Mapping[str, Any]], adapter: ModuleAdapter
) -> list[tuple[str, _OptimizerEntry]]:
    """Return each parameter's name with what the saved optimisers have for it.

    A checkpoint only numbers the parameters, in the order of the optimisers' groups, so the module has to name them.
    """
    entries = [
        _OptimizerEntry(group, optimizer["state"].get(number, {}))
        for optimizer in optimizer_states
        for group in optimizer["param_groups"]
        for number in group["params"]
    ]
    parameters = adapter.optimized_parameters()
    # Adam's running mean `exp_avg` has its parameter's shape. An entry that lacks it passes this check.
    is_same_optimizer = len(entries) == len(parameters) and all(
        entry.state.get("exp_avg", parameter).shape == parameter.shape
        for entry, parameter in zip(entries, parameters, strict=True)
    )
    if not is_same_optimizer:
        raise InputError(
            f"influence.checkpoints has {file!r}, whose optimiser is not the one that the module makes. Give "
            "checkpoints of this module."
        )
    names = {parameter: name for name, parameter in adapter.module.named_parameters()}
    return [
        (names[parameter], entry) for parameter, entry in zip(parameters, entries, strict=True) if parameter in names
    ]
