"""Turning the server's models into ordinary peft models: in the module after training, and in folders.

A model is given as ``arrays``, which are its named tensors, and ``scales``, the LoRA scale of each layer. The arrays
may include *corrections*: low-rank changes to the frozen weights, which have to be merged into the adapter for peft.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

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


def export_model(
    module: LightningModule, arrays: Arrays, scales: Mapping[str, float], folder: Path, merge: bool = False
) -> None:
    """Write the model that ``arrays`` describe into a new folder. The module gets its own weights back afterwards."""
    require_new_folder(folder)
    model = tuned_model(module)
    if not isinstance(model, PeftModel):
        raise InputError(f"{type(module).__name__} does not wrap one PeftModel, so there is no peft folder to write.")
    if merge and not isinstance(module, TransformersModule):
        raise InputError("merge is for our own modules. Export the adapter, and call peft's merge_and_unload on it.")
    with LoRAView(module).merge_corrections(arrays, scales):
        if isinstance(module, TransformersModule):
            module.export(folder, merge=merge)
        else:
            _save_external_module(module, model, folder)


def finish_module(trainer: Trainer, aggregator: Aggregator, state: RoundState, folder: Path) -> None:
    """Load the final global model into the module, and export any models that the module does not save itself.

    The final model is that of the best round if the user chose a metric to monitor, and else that of the last round.
    """
    module = trainer.lightning_module
    if state.best.record is not None and state.best.server_arrays is not None:
        aggregator.state = dict(state.best.server_arrays)
        _report_best_round(trainer, state, state.best.record)
    arrays, scales = model_arrays(aggregator)
    if isinstance(module, TransformersModule):
        module.load_lora_state(arrays, scales)
    else:
        # The merge takes effect at once. It lasts, because the context that would undo it is never closed.
        LoRAView(module).merge_corrections(arrays, scales)
    if trainer.is_global_zero:
        _export_final_models(module, aggregator, folder)


def _report_best_round(trainer: Trainer, state: RoundState, best: Mapping[str, Any]) -> None:
    """Replace the Trainer's latest metrics with those of the best round, whose model the run ends on."""
    metrics = state.rounds[best["round"] - 1]
    for name in trainer.callback_metrics:
        recorded_name = global_metric_name(name) if name.startswith(("val/", "val_")) else name
        if metrics.get(recorded_name) is not None:
            trainer.callback_metrics[name] = torch.tensor(float(metrics[recorded_name]))
    module = trainer.lightning_module
    if isinstance(module, TransformersModule):
        module.record_best(Best(best["monitor"], best["score"], best["step"], best["round"]))


def _export_final_models(module: LightningModule, aggregator: Aggregator, folder: Path) -> None:
    """Write ``cluster_<k>/`` for each cluster of clients if there are several, and ``global/`` for a user's module."""
    if not isinstance(tuned_model(module), PeftModel):
        return
    clusters: dict[str, int | None] = {}
    if cluster_count(aggregator) > 1:
        clusters = {f"cluster_{cluster}": cluster for cluster in range(cluster_count(aggregator))}
    if not isinstance(module, TransformersModule):
        clusters["global"] = None  # Given no cluster, `model_arrays` returns the global model.
    for name, cluster in clusters.items():
        back_up_existing(folder / name)
        export_model(module, *model_arrays(aggregator, cluster=cluster), folder / name)


def _save_external_module(module: LightningModule, model: PeftModel, folder: Path) -> None:
    """Save the adapter, and beside it the trained parameters outside the peft model and all running statistics."""
    in_peft_model = set(model.parameters())
    others = {name: tensor for name, tensor in trainable_parameters(module).items() if tensor not in in_peft_model}
    tensors = {name: tensor.detach().cpu() for name, tensor in {**others, **running_statistics(module)}.items()}
    with atomic_path(folder) as temporary:
        save_model(temporary, model, None, {BASE_SAMPLE: frozen_sample(model.get_base_model())})
        if tensors:
            save_file(tensors, temporary / "other_weights.safetensors")
