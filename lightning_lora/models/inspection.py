"""Finding, in any module, its Hugging Face model, its adapter, and the parameters whose gradients are scored.

The *scored* parameters are those whose per-row gradients an influence estimator or a selection strategy compares.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lightning_lora.compat.peft import AdaptedAttention, AuxiliaryTrainingWrapper
from lightning_lora.core.data_settings import TextModel, head_classes
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import is_linear, trainable_parameters
from lightning_lora.models.classifier_head import output_order

Layers = Literal["auto", "trained", "linear"]


class ScoredParameters(NamedTuple):
    """The parameters whose gradients are taken.

    Attributes:
        parameters: The parameters, by name.
        is_whole_model: Whether they were chosen as the weights of the model's linear layers, and not as whatever is
            trained, such as an adapter.
    """

    parameters: dict[str, nn.Parameter]
    is_whole_model: bool


class _AdapterParameters(NamedTuple):
    """The parameters of a module's peft adapters.

    Attributes:
        active: The parameters that take part in a forward pass.
        inactive: The parameters of adapters that are switched off or merged.
        added: The parameters, active or not, that are not copies of the model's own modules.
    """

    active: set[nn.Parameter]
    inactive: set[nn.Parameter]
    added: set[nn.Parameter]

    @property
    def is_on(self) -> bool:
        """Whether an adapter changes the forward pass."""
        return not self.active.isdisjoint(self.added)


def hugging_face_models(module: nn.Module) -> list[Any]:
    """Return the outermost peft and transformers models in ``module``."""
    if isinstance(module, PeftModel | PreTrainedModel):
        return [module]
    return list(dict.fromkeys(model for child in module.children() for model in hugging_face_models(child)))


def tuned_model(module: nn.Module) -> Any:
    """Return the Hugging Face model that ``module`` fine-tunes, or ``None`` if there is no single one.

    Among several, such as a student and its teacher, it is the only one that is trainable or has an active adapter.
    """
    models = hugging_face_models(module)
    trainable = [model for model in models if trainable_parameters(model)]
    adapted = [model for model in models if _adapter_parameters(model).is_on]
    for candidates in (models, trainable, adapted):
        if len(candidates) == 1:
            return candidates[0]
    return None


def own_linear_layers(module: nn.Module) -> list[nn.Module]:
    """Return the linear layers that belong neither to an adapter nor to a second model, such as a teacher.

    If some children of ``module`` are trainable or have an active adapter, only those children are searched.
    """
    learning = [part for part in module.children() if trainable_parameters(part) or _adapter_parameters(part).is_on]
    layers: list[Any] = [layer for part in learning or [module] for layer in part.modules() if is_linear(layer)]
    model = tuned_model(module)
    other_models = [] if model is None else [other for other in hugging_face_models(module) if other is not model]
    in_other_models = {layer for other in other_models for layer in other.modules()}
    added = _adapter_parameters(module).added
    return [layer for layer in layers if layer.weight not in added and layer not in in_other_models]


def scored_parameters(module: nn.Module, layers: Layers) -> ScoredParameters:
    """Return the parameters whose gradients are scored.

    Args:
        module: Any module.
        layers: ``trained`` selects the trainable parameters, and the active adapter's even if it was loaded frozen.
            ``linear`` selects the weights of the linear layers other than the output head, and only the trainable ones
            if there are any. ``auto`` means ``linear`` for a Hugging Face model without an adapter, unless only layers
            on top of that model are trained, and ``trained`` otherwise.
    """
    adapters = _adapter_parameters(module)
    models = hugging_face_models(module)
    # This package's modules may exclude a trained parameter whose gradients would need a pass for each row.
    left_out = adapters.inactive | getattr(module, "unscored_parameters", set())
    trained = {name: parameter for name, parameter in trainable_parameters(module).items() if parameter not in left_out}
    trained_outside_adapters = set(trained.values()) - adapters.active
    is_backbone_trained = any(
        parameter in trained_outside_adapters for model in models for parameter in model.base_model.parameters()
    )
    # A plain model has no adapter, and either its backbone is trained or nothing is.
    is_plain_model = bool(models) and not adapters.is_on and (is_backbone_trained or not trained_outside_adapters)
    if layers == "linear" or (layers == "auto" and is_plain_model):
        return ScoredParameters(_linear_weights(module, adapters), is_whole_model=True)

    if (model := tuned_model(module)) is not None:
        adapters = _adapter_parameters(model)
    is_adapter_frozen = not any(parameter.requires_grad for parameter in adapters.active & adapters.added)
    if is_adapter_frozen:
        named = module.named_parameters()
        trained = {name: parameter for name, parameter in named if name in trained or parameter in adapters.active}
    if not trained:
        raise InputError(f"{type(module).__name__} has no trainable parameter. Set layers to linear, or unfreeze some.")
    return ScoredParameters(trained, is_whole_model=False)


def has_adapter(module: nn.Module) -> bool:
    """Return whether the module has an adapter that :func:`adapter_off` can switch off."""
    model = tuned_model(module)
    if model is None or not _adapter_parameters(model).is_on:
        return False
    return not any(getattr(layer, "merged", False) for layer in _adapter_layers(model))  # peft would unmerge for good.


def has_base(module: nn.Module) -> bool:
    """Return whether the module has an adapter to switch off, and a base model that can answer without it.

    A classifier whose head is new cannot answer without its adapter.
    """
    if not has_adapter(module):
        return False
    model = tuned_model(module)
    base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    # A language model's base always has its own head.
    if base.get_output_embeddings() is not None:
        return True
    # LoRAClassifier.config is the base's configuration from before the model was given the data's classes.
    config = getattr(module, "config", None)
    if not isinstance(config, PreTrainedConfig):
        config = base.config
    if type(base).__name__.endswith("ForSequenceClassification"):
        base_classes = head_classes(config) or []
        classes = module.data_settings.labels if isinstance(module, TextModel) else None
        has_same_classes = classes is None or output_order(classes, base_classes) is not None
        return len(base_classes) == base.config.num_labels and has_same_classes
    # Any other head is trained only if the base was saved as this very class.
    return type(base).__name__ in (config.architectures or ())


@contextmanager
def adapter_off(module: nn.Module) -> Iterator[None]:
    """Switch the module's adapter off within the block, so that it computes what its base model does."""
    model = tuned_model(module)
    with ExitStack() as stack:
        for parameter in module.parameters():  # peft makes an adapter trainable when it turns it back on.
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        if isinstance(model, PeftModel):
            stack.enter_context(model.disable_adapter())
        else:  # The adapter came from transformers' add_adapter, or from peft's inject_adapter_in_model.
            for layer in [layer for layer in _adapter_layers(model) if not layer.disable_adapters]:
                stack.callback(layer.enable_adapters, True)
                layer.enable_adapters(False)
        yield


def _linear_weights(module: nn.Module, adapters: _AdapterParameters) -> dict[str, nn.Parameter]:
    """Return the linear layers' weights, without adapters and output heads: the trainable ones, or else all."""
    weights = {layer.weight for layer in module.modules() if is_linear(layer)} - adapters.active - adapters.inactive
    for model in hugging_face_models(module):
        if head := model.get_output_embeddings():
            weights -= set(head.parameters())
    linear = {name: parameter for name, parameter in module.named_parameters() if parameter in weights}
    if not linear:
        raise InputError(f"{type(module).__name__} has no unquantised linear layer to score. Set layers to trained.")
    return {name: parameter for name, parameter in linear.items() if parameter.requires_grad} or linear


def _adapter_layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)]


def _adapter_parameters(module: nn.Module) -> _AdapterParameters:
    active: set[nn.Parameter] = set()
    inactive: set[nn.Parameter] = set()
    added: set[nn.Parameter] = set()
    for layer in module.modules():
        if isinstance(layer, AdaptedAttention):  # peft takes the layers of inactive adapters out of the model.
            active.update(layer.parameters(recurse=False))
            added.update(layer.parameters(recurse=False))
            continue
        containers, active_names = _adapter_containers(layer)
        for container in containers:
            for name, parameter in container.named_parameters():
                if name.partition(".")[0] in active_names and parameter.is_floating_point():
                    active.add(parameter)
                else:
                    inactive.add(parameter)
                if not isinstance(layer, AuxiliaryTrainingWrapper):
                    added.add(parameter)
    return _AdapterParameters(active, inactive - active, added)


def _adapter_containers(layer: Any) -> tuple[list[nn.Module], list[str]]:
    """Return the modules in which a layer keeps parameters by adapter name, and the names of its active adapters."""
    if isinstance(layer, PeftModel) and hasattr(layer, "prompt_encoder"):
        return [layer.prompt_encoder], layer.active_adapters
    if not isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
        return [], []
    attributes = [getattr(layer, name, None) for name in layer.adapter_layer_names]
    containers = [attribute for attribute in attributes if isinstance(attribute, nn.Module)]
    is_off = layer.disable_adapters or getattr(layer, "merged", False)
    return containers, [] if is_off else layer.active_adapters
