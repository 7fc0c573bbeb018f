"""Turning the server's models into ordinary peft models: in the module after training, and in folders.

A model is given as ``arrays``, which are its named tensors, and ``scales``, the LoRA scale of each layer. The arrays
may include *corrections*: low-rank changes to the frozen weights, which have to be merged into the adapter for peft.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning.pytorch import LightningModule, Trainer
from peft import PeftModel
from safetensors.torch import save_file

from lightning_lora.core.files import atomic_path, back_up_existing, require_new_folder
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Arrays
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.round_state import RoundState, global_metric_name
from lightning_lora.federated.server import cluster_count, model_arrays
from lightning_lora.gradients.blocks import running_statistics, trainable_parameters
from lightning_lora.gradients.identity import BASE_SAMPLE, frozen_sample
from lightning_lora.models.export import save_model
from lightning_lora.models.inspection import tuned_model
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.training.best_weights import Best


class _ModuleWeights(Protocol):
    """How the server's models get into a module, and from there into a folder."""

    saves_final_model: bool
    """Whether the module saves its own adapter when training ends."""

    def load(self, arrays: Arrays, scales: Mapping[str, float]) -> None:
        """Give the module the model that ``arrays`` describe, to keep."""

    def record_best(self, best: Best) -> None:
        """Tell the module which round its final weights are from."""

    def save(self, folder: Path, merge: bool) -> None:
        """Write the module's current model into a new folder."""


class _NativeWeights:
    """The weights of one of this package's modules, which has methods of its own for each step."""

    saves_final_model = True

    def __init__(self, module: TransformersModule) -> None:
        self._module = module

    def load(self, arrays: Arrays, scales: Mapping[str, float]) -> None:
        self._module.load_lora_state(arrays, scales)

    def record_best(self, best: Best) -> None:
        self._module.record_best(best)

    def save(self, folder: Path, merge: bool) -> None:
        self._module.export(folder, merge=merge)


class _ExternalWeights:
    """The weights of a user's own module."""

    saves_final_model = False

    def __init__(self, module: LightningModule) -> None:
        self._module = module

    def load(self, arrays: Arrays, scales: Mapping[str, float]) -> None:
        # The merge takes effect at once. It lasts, because the context that would undo it is never closed.
        LoRAView(self._module).merge_corrections(arrays, scales)

    def record_best(self, best: Best) -> None:
        """Do nothing, since the run's manifest names the best round."""

    def save(self, folder: Path, merge: bool) -> None:
        """Save the adapter, and beside it the trained parameters outside the peft model and all running statistics."""
        if merge:
            raise InputError(
                "merge is for our own modules. Export the adapter, and call peft's merge_and_unload on it."
            )
        model = tuned_model(self._module)
        in_peft_model = set(model.parameters())
        trained = trainable_parameters(self._module)
        others = {name: tensor for name, tensor in trained.items() if tensor not in in_peft_model}
        statistics = running_statistics(self._module)
        tensors = {name: tensor.detach().cpu() for name, tensor in {**others, **statistics}.items()}
        with atomic_path(folder) as temporary:
            metadata = {BASE_SAMPLE: frozen_sample(model.get_base_model())}
            config = model.active_peft_config
            base = config.base_model_name_or_path or None
            save_model(temporary, model, None, metadata, base=base, revision=config.revision)
            if tensors:
                save_file(tensors, temporary / "other_weights.safetensors")


def _weights_of(module: LightningModule) -> _ModuleWeights:
    return _NativeWeights(module) if isinstance(module, TransformersModule) else _ExternalWeights(module)


def export_model(
    module: LightningModule, arrays: Arrays, scales: Mapping[str, float], folder: Path, merge: bool = False
) -> None:
    """Write the model that ``arrays`` describe into a new folder. The module gets its own weights back afterwards."""
    require_new_folder(folder)
    if not isinstance(tuned_model(module), PeftModel):
        raise InputError(f"{type(module).__name__} does not wrap one PeftModel, so there is no peft folder to write.")
    with LoRAView(module).merge_corrections(arrays, scales):
        _weights_of(module).save(folder, merge)


def finish_module(trainer: Trainer, aggregator: Aggregator, state: RoundState, folder: Path) -> None:
    """Load the final global model into the module, and export any models that the module does not save itself.

    The final model is that of the best round if the user chose a metric to monitor, and else that of the last round.
    """
    module = trainer.lightning_module
    if state.best.record is not None and state.best.server_arrays is not None:
        aggregator.state = dict(state.best.server_arrays)
        _report_best_round(trainer, state, state.best.record)
    _weights_of(module).load(*model_arrays(aggregator))
    if trainer.is_global_zero:
        _export_final_models(module, aggregator, folder)


def _report_best_round(trainer: Trainer, state: RoundState, best: Mapping[str, Any]) -> None:
    """Replace the Trainer's latest metrics with those of the best round, whose model the run ends on."""
    metrics = state.rounds[best["round"] - 1]
    for name in trainer.callback_metrics:
        recorded_name = global_metric_name(name) if name.startswith(("val/", "val_")) else name
        if metrics.get(recorded_name) is not None:
            trainer.callback_metrics[name] = torch.tensor(float(metrics[recorded_name]))
    _weights_of(trainer.lightning_module).record_best(Best(best["monitor"], best["score"], best["step"], best["round"]))


def _export_final_models(module: LightningModule, aggregator: Aggregator, folder: Path) -> None:
    """Write ``cluster_<k>/`` for each cluster of clients if there are several, and ``global/`` for a user's module."""
    if not isinstance(tuned_model(module), PeftModel):
        return
    clusters: dict[str, int | None] = {}
    if cluster_count(aggregator) > 1:
        clusters = {f"cluster_{cluster}": cluster for cluster in range(cluster_count(aggregator))}
    if not _weights_of(module).saves_final_model:
        clusters["global"] = None  # Given no cluster, `model_arrays` returns the global model.
    for name, cluster in clusters.items():
        back_up_existing(folder / name)
        export_model(module, *model_arrays(aggregator, cluster=cluster), folder / name)
