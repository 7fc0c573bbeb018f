"""What scoring has to find out about any module: its Hugging Face model, its adapter, and which weights to score."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedModel

from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import is_linear, trainable_parameters
from lightning_lora.text_model import head_classes

Layers = Literal["auto", "trained", "linear"]


class Scored(NamedTuple):
    """The parameters whose gradients are taken, and whether they are the model's own linear layers."""

    parameters: dict[str, nn.Parameter]
    is_whole_model: bool


def hugging_face_models(module: nn.Module) -> list[Any]:
    """The outermost peft and transformers models in ``module``."""
    if isinstance(module, PeftModel | PreTrainedModel):
        return [module]
    return list(dict.fromkeys(model for child in module.children() for model in hugging_face_models(child)))


def scored_parameters(module: nn.Module, layers: Layers) -> Scored:
    """``trained`` is the trainable parameters, and the active adapter's even if it was loaded frozen.

    ``linear`` is the weights of the linear layers, without the output head: the trainable ones, if any are. ``auto``
    takes that for a Hugging Face model with no adapter, unless only something on top of it is trained.
    """
    active, inactive = _adapter_parameters(module)
    trained = {name: p for name, p in trainable_parameters(module).items() if p not in inactive}
    models = hugging_face_models(module)
    is_tuned = any(p.requires_grad and p not in inactive for model in models for p in model.base_model.parameters())
    if layers == "linear" or (layers == "auto" and models and not active and (is_tuned or not trained)):
        heads = {p for model in models if (head := model.get_output_embeddings()) for p in head.parameters()}
        weights = {layer.weight for layer in filter(is_linear, module.modules())} - heads - active - inactive
        linear = {name: p for name, p in module.named_parameters() if p in weights}
        if linear:
            return Scored({name: p for name, p in linear.items() if p.requires_grad} or linear, True)
        raise InputError(f"{type(module).__name__} has no unquantised linear layer to score. Set layers to trained.")
    if not any(parameter.requires_grad for parameter in active):
        trained = {name: p for name, p in module.named_parameters() if name in trained or p in active}
    if not trained:
        raise InputError(f"{type(module).__name__} has no trainable parameter. Set layers to linear, or unfreeze some.")
    return Scored(trained, False)


def has_base(module: nn.Module) -> bool:
    """Whether there is an adapter to turn off, and a model that can answer without it. A new head cannot."""
    models = [model for model in hugging_face_models(module) if isinstance(model, PeftModel)]
    if len(models) != 1 or not _adapter_parameters(module)[0]:
        return False
    # Our classifier's own configuration is the base's, before it was given the rows' classes.
    config = getattr(module, "config", models[0].config)
    if models[0].active_peft_config.task_type == "SEQ_CLS":
        return len(head_classes(config) or ()) == models[0].config.num_labels
    return True


@contextmanager
def adapter_off(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in module.parameters():  # peft makes an adapter trainable when it turns it back on.
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        for model in hugging_face_models(module):
            if isinstance(model, PeftModel):
                stack.enter_context(model.disable_adapter())
        yield


def _adapter_parameters(module: nn.Module) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
    """Those of the peft adapters that take part in a forward pass, and those of the others."""
    active: set[nn.Parameter] = set()
    inactive: set[nn.Parameter] = set()
    layer: Any
    containers: list[Any]
    for layer in module.modules():
        if isinstance(layer, PeftModel) and hasattr(layer, "prompt_encoder"):
            containers, in_use = [layer.prompt_encoder], layer.active_adapters
        elif isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
            containers = [getattr(layer, name, None) for name in layer.adapter_layer_names]
            in_use = [] if layer.disable_adapters or getattr(layer, "merged", False) else layer.active_adapters
        else:
            continue
        for container in containers:
            for name, parameter in container.named_parameters() if isinstance(container, nn.Module) else ():
                (active if name.partition(".")[0] in in_use else inactive).add(parameter)
    return active, inactive - active
