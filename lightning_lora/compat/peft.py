"""The undocumented parts of peft and bitsandbytes that this package uses."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import peft
from packaging.version import Version
from peft.tuners.adaption_prompt.layer import AdaptedAttention
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils.other import AuxiliaryTrainingWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from lightning_lora.core.patching import set_temporarily

__all__ = ["AdaptedAttention", "AuxiliaryTrainingWrapper", "TrainableTokensWrapper", "check_target_module_exists"]

_INDIRECT_LAYERS = ("MultiheadAttention", "ParamWrapper")
"""The LoRA layers whose output is not the product of their input and the adapted weight."""


def frozen_layer(layer: nn.Module) -> Any:
    """Return the base model's own layer if peft has wrapped it, and any other layer as it is."""
    return getattr(layer, "original_module", getattr(layer, "base_layer", layer))


@contextmanager
def adapters_switched(model: nn.Module, on: bool) -> Iterator[None]:
    """Switch the adapted layers on or off within the block.

    peft's own methods also change which parameters require a gradient, which must not happen in the middle of a step.
    """
    with ExitStack() as changes:
        for layer in model.modules():
            if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
                set_temporarily(changes, layer, "_disable_adapters", not on)
        yield


def is_plain_lora(layer: Any, adapter: str) -> bool:
    """Return whether a LoRA layer adds ``scale * B @ A`` to a linear layer, and does nothing else."""
    is_linear = adapter in layer.lora_A and isinstance(layer.lora_A[adapter], nn.Linear)
    is_indirect = type(layer).__name__ in _INDIRECT_LAYERS
    return is_linear and not (is_indirect or layer.lora_variant or layer.lora_bias[adapter])


def trained_token_rows(layer: TrainableTokensWrapper) -> tuple[list[int], Tensor]:
    """Return the ids of the tokens that the layer trains, and the rows that replace theirs in its weight."""
    adapter: Any = layer.token_adapter
    (name,) = adapter.active_adapters
    return adapter.token_indices[name], adapter.trainable_tokens_delta[name]


def drops_bias_of_trained_tokens(model: nn.Module) -> bool:
    """Return whether the model trains some tokens of a head with a bias, which peft before 0.22 then leaves out."""
    layers = (frozen_layer(layer) for layer in model.modules() if isinstance(layer, TrainableTokensWrapper))
    has_bias = any(getattr(layer, "bias", None) is not None for layer in layers)
    return has_bias and Version(peft.__version__).release < (0, 22)


def quantization_flags(model: nn.Module) -> Mapping[str, Any]:
    """Return the attributes from which peft learns that a model's layers are those of bitsandbytes."""
    names = ("is_loaded_in_4bit", "is_loaded_in_8bit")
    return {name: getattr(model, name) for name in names if hasattr(model, name)}


def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes, if it is installed, before peft or transformers does.

    On some CPUs its import fetches a kernel from the Hub, through the package ``kernels``, which is therefore hidden
    from it. Only the repacked layers that :func:`keep_differentiable` prevents would use that kernel.
    """
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    modules: dict[str, Any] = sys.modules
    with ExitStack() as changes:
        set_temporarily(changes, logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True)
        if "kernels" in modules:
            changes.callback(modules.update, kernels=modules["kernels"])
        modules["kernels"] = None  # Python refuses to import a name that has this value.
        changes.callback(modules.pop, "kernels")
        import_module("bitsandbytes")


def keep_differentiable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit layers on some CPUs, into a form that has no backward pass."""
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
