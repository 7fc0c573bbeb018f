"""Matrix products with frozen float32 weights through oneDNN, on AMD processors.

PyTorch ships oneDNN but uses MKL for float32, which leaves part of an AMD processor's vector units idle. On Intel's
processors MKL is faster. Setting ``torch.backends.mkldnn.enabled`` to false switches back to MKL.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from lightning_lora.compat.torch import cpu_name, has_onednn_linear, limit_onednn_caches, onednn_linear

_FEWEST_POSITIONS = 32
"""With fewer positions, as in generation, rearranging the weight for oneDNN takes longer than the product saves."""
_FEWEST_MULTIPLICATIONS = 2**21
"""With fewer multiplications, the overhead of the call outweighs the saving."""


def frozen_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``inputs @ weight.T + bias``. Call this only where autograd is not recording."""
    if not _is_faster_with_onednn(inputs, weight):
        return linear(inputs, weight, bias)
    return onednn_linear(inputs, weight, bias)


def use_onednn(model: nn.Module) -> None:
    """Route the model's plain, frozen linear layers through oneDNN. On other makers' processors, change nothing.

    A layer gets a ``forward`` of its own, and keeps its class, parameters and hooks. Code that looks for linear layers
    therefore finds the same ones on every machine.
    """
    if not _is_amd():
        return
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and not layer.weight.requires_grad:
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    """Apply a linear layer through oneDNN while it is frozen and that is faster, and in its usual way otherwise."""
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # GPT-2 stores its weights transposed.
    is_trained = layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
    if is_trained or not _is_faster_with_onednn(inputs, weight):
        return type(layer).forward(layer, inputs)
    return _FrozenLinear.apply(inputs, weight, layer.bias)


class _FrozenLinear(torch.autograd.Function):
    """A linear map that is differentiated in its inputs only, so that it saves no activations."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return frozen_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return _FrozenLinear.apply(gradients, weight.T, None), None, None


def _is_faster_with_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        inputs.is_cpu
        and not torch.compiler.is_compiling()
        and type(weight) in (Tensor, nn.Parameter)  # A subclass, such as a sharded weight, has its own kernels.
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.numel() >= _FEWEST_POSITIONS * weight.shape[1]
        and inputs.numel() * weight.shape[0] >= _FEWEST_MULTIPLICATIONS
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
        and _is_amd()
        and _prepare_onednn()
    )


@cache
def _is_amd() -> bool:
    return "AMD" in cpu_name()


@cache
def _prepare_onednn() -> bool:
    """Limit the size of oneDNN's caches, and return whether oneDNN can be used on this machine."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and has_onednn_linear()):
        return False
    # By default each cache keeps the code for 1,024 shapes, half a gigabyte, and rows come in every length. A forward
    # pass needs a dozen shapes and compiles them in milliseconds.
    limit_onednn_caches(64)
    return True
