"""Products with frozen float32 weights through oneDNN, on AMD processors.

PyTorch ships oneDNN but takes MKL for float32, which leaves part of an AMD processor's vector units idle. On
Intel's, MKL is the faster. Setting ``torch.backends.mkldnn.enabled`` to false gives MKL back.
"""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

_FEWEST_POSITIONS = 32
"""Below this, as in generation, rearranging the weight for oneDNN takes longer than its product saves."""
_FEWEST_MULTIPLICATIONS = 2**21
"""Below this, the call does."""


def frozen_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``inputs @ weight.T + bias``, for use where autograd is not recording."""
    if not _suits(inputs, weight):
        return linear(inputs, weight, bias)
    # The result is a view, which autograd would not let a model change in place.
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "").detach()


class OneDNNLinear(nn.Linear):
    """An ``nn.Linear`` that takes oneDNN while it is frozen and its input suits, and the usual way otherwise."""

    is_plain_linear = True

    def forward(self, input: Tensor) -> Tensor:
        is_trained = self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        if is_trained or not _suits(input, self.weight):
            # For a slice, such as a prompt's last position, PyTorch would take a frozen weight once for each row.
            return super().forward(input.contiguous())
        return _FrozenLinear.apply(input, self.weight, self.bias)


class OneDNNConv1D(Conv1D):
    """The same for GPT-2's linear layer, whose weight is transposed."""

    is_plain_linear = True

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.requires_grad or self.bias.requires_grad or not _suits(x, self.weight.T):
            return super().forward(x)
        return _FrozenLinear.apply(x, self.weight.T, self.bias)


def use_onednn(model: nn.Module) -> None:
    """Give every plain, frozen linear layer one of these classes. Its parameters, names and hooks stay."""
    classes: dict[type, type] = {nn.Linear: OneDNNLinear, Conv1D: OneDNNConv1D}
    for layer in model.modules():
        if type(layer) in classes and not layer.weight.requires_grad:
            layer.__class__ = classes[type(layer)]


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return frozen_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return _FrozenLinear.apply(gradients, weight.T, None), None, None


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    return (
        inputs.is_cpu
        and not torch.compiler.is_compiling()
        and type(weight) in (Tensor, nn.Parameter)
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
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


@cache
def _prepare_onednn() -> bool:
    """Whether oneDNN can be used here."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    # Both caches keep the code for 1,024 shapes, half a gigabyte, and rows come in every length. A pass needs a dozen
    # shapes and compiles them in milliseconds. The capacities have no other switch, and are read at the first product.
    for capacity in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "64")
    return True
