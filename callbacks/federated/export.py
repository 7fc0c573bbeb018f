"""A client's, a cluster's or the global model as an ordinary peft adapter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from peft import PeftModel
from safetensors.torch import save_file

from lightning_lora.core.files import atomic_path, require_new_folder
from lightning_lora.errors import InputError
from lightning_lora.federated.arrays import Arrays
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.gradients.blocks import running_statistics, trainable_parameters
from lightning_lora.gradients.identity import BASE_SAMPLE, frozen_sample, is_base_of
from lightning_lora.models.export import save_model
from lightning_lora.models.inspection import tuned_model
from lightning_lora.modules.transformers_module import TransformersModule


def peft_model(module: LightningModule) -> PeftModel | None:
    found = tuned_model(module)
    return found if isinstance(found, PeftModel) else None


def require_same_base(state: Mapping[str, Any], module: LightningModule) -> None:
    """Refuse a module with other frozen weights than those that the rounds in a callback's ``state`` were run on."""
    if not is_base_of(module, state.get(BASE_SAMPLE)):
        raise InputError(
            f"The rounds were run on a base with other weights than this {type(module).__name__} has. Give it the "
            "base of that run."
        )


def export(
    module: LightningModule, arrays: Arrays, scales: Mapping[str, float], folder: Path, merge: bool = False
) -> None:
    """The module is as it was afterwards."""
    require_new_folder(folder)
    if (model := peft_model(module)) is None:
        raise InputError(f"{type(module).__name__} does not wrap one PeftModel, so there is no peft folder to write.")
    if merge and not isinstance(module, TransformersModule):
        raise InputError("merge is for our own modules. Export the adapter, and call peft's merge_and_unload on it.")
    with LoRAView(module).merge_corrections(arrays, scales):
        if isinstance(module, TransformersModule):
            module.export(folder, merge=merge)
            return
        inside = set(model.parameters())
        others = {name: p for name, p in trainable_parameters(module).items() if p not in inside}
        with atomic_path(folder) as new:
            save_model(new, model, None, {BASE_SAMPLE: frozen_sample(model.get_base_model())})
            if rest := {**others, **running_statistics(module)}:
                save_file({name: part.detach().cpu() for name, part in rest.items()}, new / "other_weights.safetensors")
