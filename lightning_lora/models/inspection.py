"""What scoring has to find out about any module: its Hugging Face model, its adapter, and which weights to score."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

from peft import PeftModel
from peft.tuners.adaption_prompt.layer import AdaptedAttention
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lightning_lora.core.data_settings import TextModel, head_classes
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import is_linear, trainable_parameters
from lightning_lora.models.classifier_head import output_order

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


def tuned_model(module: nn.Module) -> Any:
    """The only Hugging Face model; or of several, such as a student and its teacher, the only one that learns."""
    models = hugging_face_models(module)
    adapted = [model for model in models if _adapters(model).is_on]
    for found in (models, [model for model in models if trainable_parameters(model)], adapted):
        if len(found) == 1:
            return found[0]
    return None


def own_linear_layers(module: nn.Module) -> list[nn.Module]:
    """Those that are no adapter's, in the parts of ``module`` that learn if any does."""
    parts = [part for part in module.children() if trainable_parameters(part) or _adapters(part).is_on] or [module]
    model, added = tuned_model(module), _adapters(module).added
    beside = {layer for other in hugging_face_models(module) if model not in (None, other) for layer in other.modules()}
    layers: list[Any] = [layer for part in parts for layer in part.modules() if is_linear(layer)]
    return [layer for layer in layers if layer.weight not in added and layer not in beside]


def scored_parameters(module: nn.Module, layers: Layers) -> Scored:
    """``trained`` is the trainable parameters, and the active adapter's even if it was loaded frozen.

    ``linear`` is the weights of the linear layers, without the output head: the trainable ones, if any are. ``auto``
    takes that for a Hugging Face model with no adapter, unless only something on top of it is trained.
    """
    adapters, models = _adapters(module), hugging_face_models(module)
    left_out = adapters.inactive | getattr(module, "unscored_parameters", set())
    trained = {name: p for name, p in trainable_parameters(module).items() if p not in left_out}
    own = set(trained.values()) - adapters.active
    is_tuned = any(p in own for model in models for p in model.base_model.parameters())
    if layers == "linear" or (layers == "auto" and models and not adapters.is_on and (is_tuned or not own)):
        heads = {p for model in models if (head := model.get_output_embeddings()) for p in head.parameters()}
        weights = {layer.weight for layer in filter(is_linear, module.modules())}
        weights -= heads | adapters.active | adapters.inactive
        linear = {name: p for name, p in module.named_parameters() if p in weights}
        if linear:
            return Scored({name: p for name, p in linear.items() if p.requires_grad} or linear, True)
        raise InputError(f"{type(module).__name__} has no unquantised linear layer to score. Set layers to trained.")
    model = tuned_model(module)
    adapters = adapters if model is None else _adapters(model)
    if not any(parameter.requires_grad for parameter in adapters.active & adapters.added):
        trained = {name: p for name, p in module.named_parameters() if name in trained or p in adapters.active}
    if not trained:
        raise InputError(f"{type(module).__name__} has no trainable parameter. Set layers to linear, or unfreeze some.")
    return Scored(trained, False)


def has_base(module: nn.Module) -> bool:
    """Whether there is an adapter to turn off, and a model that can answer without it. A new head cannot."""
    model = tuned_model(module)
    if model is None or not _adapters(model).is_on:
        return False
    if any(getattr(layer, "merged", False) for layer in _switches(model)):  # peft would unmerge it for good.
        return False
    base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    if base.get_output_embeddings() is not None:
        return True
    # Our classifier's own configuration is the base's, before it was given the rows' classes.
    config = getattr(module, "config", None)
    config = config if isinstance(config, PreTrainedConfig) else base.config
    if type(base).__name__.endswith("ForSequenceClassification"):
        theirs = head_classes(config) or []
        ours = module.data_settings.labels if isinstance(module, TextModel) else None
        return len(theirs) == base.config.num_labels and (ours is None or output_order(ours, theirs) is not None)
    return type(base).__name__ in (config.architectures or ())


@contextmanager
def adapter_off(module: nn.Module) -> Iterator[None]:
    model = tuned_model(module)
    with ExitStack() as stack:
        for parameter in module.parameters():  # peft makes an adapter trainable when it turns it back on.
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        if isinstance(model, PeftModel):
            stack.enter_context(model.disable_adapter())
        else:  # transformers' own add_adapter, or peft's inject_adapter_in_model.
            for layer in [layer for layer in _switches(model) if not layer.disable_adapters]:
                stack.callback(layer.enable_adapters, True)
                layer.enable_adapters(False)
        yield


class _Adapters(NamedTuple):
    """The parameters of the peft adapters that take part in a forward pass, and of the others.

    ``added`` are those of either that are not copies of the model's own modules.
    """

    active: set[nn.Parameter]
    inactive: set[nn.Parameter]
    added: set[nn.Parameter]

    @property
    def is_on(self) -> bool:
        return not self.active.isdisjoint(self.added)


def _switches(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)]


def _adapters(module: nn.Module) -> _Adapters:
    active, inactive, added = found = _Adapters(set(), set(), set())
    layer: Any
    containers: list[Any]
    for layer in module.modules():
        if isinstance(layer, AdaptedAttention):  # peft takes those of the other adapters out of the model.
            for kind in (active, added):
                kind.update(layer.parameters(recurse=False))
            continue
        if isinstance(layer, PeftModel) and hasattr(layer, "prompt_encoder"):
            containers, in_use = [layer.prompt_encoder], layer.active_adapters
        elif isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
            containers = [getattr(layer, name, None) for name in layer.adapter_layer_names]
            in_use = [] if layer.disable_adapters or getattr(layer, "merged", False) else layer.active_adapters
        else:
            continue
        for container in containers:
            for name, parameter in container.named_parameters() if isinstance(container, nn.Module) else ():
                (active if name.partition(".")[0] in in_use and parameter.is_floating_point() else inactive).add(
                    parameter
                )
                if not isinstance(layer, AuxiliaryTrainingWrapper):
                    added.add(parameter)
    inactive -= active
    return found
