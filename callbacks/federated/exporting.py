"""A client's, a cluster's or the global model as an ordinary peft adapter."""

from collections.abc import Mapping
from pathlib import Path

from lightning.pytorch import LightningModule
from peft import PeftModel
from safetensors.torch import save_file

from lightning_lora.errors import InputError
from lightning_lora.federated.arrays import Arrays
from lightning_lora.files import require_new_folder
from lightning_lora.gradients.blocks import running_statistics, trainable_parameters
from lightning_lora.modules import saved
from lightning_lora.modules.adapted import AdaptedModel
from lightning_lora.modules.inspection import tuned_model
from lightning_lora.modules.lora_view import LoRAView


def peft_model(module: LightningModule) -> PeftModel | None:
    found = tuned_model(module)
    return found if isinstance(found, PeftModel) else None


def export(
    module: LightningModule, arrays: Arrays, scales: Mapping[str, float], folder: Path, merge: bool = False
) -> None:
    """The module is as it was afterwards."""
    require_new_folder(folder)
    if (model := peft_model(module)) is None:
        raise InputError(f"{type(module).__name__} does not wrap one PeftModel, so there is no peft folder to write.")
    with LoRAView(module).settle(arrays, scales):
        if isinstance(module, AdaptedModel):
            module.export(folder, merge)
            return
        saved.save(folder, model, None, {})
        inside = set(model.parameters())
        others = {name: p for name, p in trainable_parameters(module).items() if p not in inside}
        if rest := {**others, **running_statistics(module)}:
            save_file({name: part.detach().cpu() for name, part in rest.items()}, folder / "other_weights.safetensors")
