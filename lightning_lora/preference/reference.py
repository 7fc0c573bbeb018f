"""The *reference* of preference tuning, which is the model as it was when training started.

Under an adapter, the model that is being trained stands in for its own reference, so there is no second model.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_lora.compat.peft import adapters_switched
from lightning_lora.core.manifest import require_version
from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.text import first_line, listing
from lightning_lora.errors import InputError
from lightning_lora.federated.lora_state import without_corrections
from lightning_lora.gradients.blocks import learnt_state, trainable_parameters
from lightning_lora.gradients.identity import is_same_base
from lightning_lora.models.builder import PretrainedBuilder
from lightning_lora.models.export import REFERENCE_FILE
from lightning_lora.models.vocabulary import grow_embeddings

_VERSION = 1
_SCALE = ".scaling"


class Reference(ABC):
    """A reference. :meth:`record` and :attr:`tensors` are all that has to be saved of it."""

    kind: ClassVar[str]

    @abstractmethod
    def applied(self, model: Any) -> AbstractContextManager[Any]:
        """Return a context that yields a model which computes the reference. It is ``model`` itself if possible."""

    def record(self) -> dict[str, Any]:
        """Return the description of the reference in a manifest."""
        return {"version": _VERSION, "kind": self.kind}

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The weights that no other file has."""
        return {}


class BaseReference(Reference):
    """The base model, which is the model with its adapter switched off."""

    kind = "base"

    @contextmanager
    def applied(self, model: Any) -> Iterator[Any]:
        with adapters_switched(model, on=False), without_corrections():
            yield model


class AdapterReference(Reference):
    """The base model under the adapter that training started from.

    Args:
        tensors: The trained parameters by name, and the scale of each LoRA layer.
    """

    kind = "adapter"

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        with torch.inference_mode(False):
            self._tensors = {name: tensor.clone() for name, tensor in tensors.items()}

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in self._tensors.items()}

    @contextmanager
    def applied(self, model: Any) -> Iterator[Any]:
        # In inference mode, the parameters would be left unable to have gradients.
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as changes:
            self._put_in_place(model, changes)
            # Autocast keeps its converted copy of each trained parameter, which must not outlast either set of values.
            torch.clear_autocast_cache()
            changes.callback(torch.clear_autocast_cache)
            changes.enter_context(adapters_switched(model, on=True))
            changes.enter_context(without_corrections())
            yield model

    def _put_in_place(self, model: nn.Module, changes: ExitStack) -> None:
        """Give the model these values. Their rank is lower than the model's if federated rounds have raised that."""
        parameters = dict(model.named_parameters())
        layers = _lora_layers(model)
        if unknown := sorted(self._tensors.keys() - parameters.keys() - layers.keys()):
            raise InputError(f"{REFERENCE_FILE} has {listing(unknown, 2)}, which the adapter lacks. Copy both again.")
        for name, tensor in self._tensors.items():
            if name in layers:
                set_temporarily(changes, layers[name], "scaling", dict.fromkeys(layers[name].scaling, float(tensor)))
            else:
                self._tensors[name] = tensor.to(parameters[name])
                set_temporarily(changes, parameters[name], "data", self._tensors[name])


@dataclass
class ModelReference(Reference):
    """The model in other files, for weights that were all trained or that have had their adapter merged into them.

    Attributes:
        name_or_path: The model's name on the Hub, or its folder.
        revision: Its revision on the Hub.
        sample: A sample of its weights by which it is recognised, once they have been loaded.
    """

    kind: ClassVar[str] = "model"

    name_or_path: str
    revision: str | None = None
    sample: str | None = None
    _model: Any = field(default=None, repr=False)

    def record(self) -> dict[str, Any]:
        return super().record() | {"name_or_path": self.name_or_path, "revision": self.revision, "sample": self.sample}

    def applied(self, model: Any) -> AbstractContextManager[Any]:
        if self._model is None:
            with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
                self._model = self._load(model.get_input_embeddings().weight)
        return nullcontext(self._model.to(model.device))

    def _load(self, embeddings: Tensor) -> Any:
        """Load the model, with the type and the number of the trained model's embeddings."""
        try:
            builder = PretrainedBuilder.from_options("causal", self.name_or_path, revision=self.revision)
            model, _ = builder.load_base(builder.load_config(), embeddings.dtype, embeddings.device)
        except InputError as error:
            raise InputError(
                f"The reference of these weights, {self.name_or_path}, cannot be loaded. {error}"
            ) from error
        if not is_same_base(self.sample, builder.base.sample_weights(model, is_left_out=lambda _: False)):
            raise InputError(
                f"The reference of these weights is {self.name_or_path}, whose files have changed since. Restore them."
            )
        if len(embeddings) > model.config.get_text_config().vocab_size:
            torch.default_generator.manual_seed(0)
            grow_embeddings(model, len(embeddings), True)
        return model.requires_grad_(False).eval()


def present_adapter(model: nn.Module, changes_base: bool) -> Reference:
    """Return the reference that a model with an adapter is now. ``changes_base`` is true for PiSSA and its kin."""
    trained = trainable_parameters(model)
    up = [parameter for name, parameter in trained.items() if ".lora_B." in name]
    has_only_factors = all(".lora_A." in name or ".lora_B." in name for name in trained)
    if has_only_factors and not changes_base and not torch.stack([factor.any() for factor in up]).any():
        return BaseReference()
    layers = _lora_layers(model).items()
    scales = {
        name: torch.tensor(layer.scaling[layer.active_adapters[0]], dtype=torch.float64) for name, layer in layers
    }
    return AdapterReference(learnt_state(model, trained) | scales)


def restore_reference(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Reference:
    """Return the reference that had this record and these tensors."""
    require_version("The reference of preference tuning", record["version"], _VERSION)
    if record["kind"] == ModelReference.kind:
        return ModelReference(record["name_or_path"], record["revision"], record["sample"])
    return AdapterReference(tensors) if record["kind"] == AdapterReference.kind else BaseReference()


def read_reference(record: Mapping[str, Any], folder: Path) -> Reference:
    """Return the reference that the manifest of a saved adapter or model describes."""
    path = folder / REFERENCE_FILE
    try:
        return restore_reference(record, load_file(path) if record["kind"] == AdapterReference.kind else {})
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} holds the adapter's reference, and cannot be read: {first_line(error)}. Copy the folder again."
        ) from error


def _lora_layers(model: nn.Module) -> dict[str, Any]:
    """Return each LoRA layer under the name of its scale."""
    return {name + _SCALE: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
