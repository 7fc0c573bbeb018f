"""Reading and writing any module's LoRA adapter and other trained weights as the named arrays of ``arrays.py``."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lightning_lora.compat.peft import is_plain_lora
from lightning_lora.core.dtypes import at_least_float32
from lightning_lora.core.patching import set_temporarily
from lightning_lora.devices.capabilities import CPU
from lightning_lora.devices.transfers import move_together
from lightning_lora.errors import InputError
from lightning_lora.federated.arrays import Arrays, get_correction, leading_block, weight_change
from lightning_lora.federated.lowrank import LowRank
from lightning_lora.gradients.blocks import running_statistics, trainable_parameters
from lightning_lora.models.adapters import BASE_PRESERVING_INITS

_applies_corrections = ContextVar("applies_corrections", default=True)


class LoRAView:
    """Reads a module's trained weights as named arrays, and writes such arrays into the module in place.

    The arrays may include a *correction*, a low-rank matrix that is added to a layer's frozen weight. It is applied by
    a forward hook, so the frozen base never changes and may be quantised.

    Attributes:
        layers: peft's adapted layers, by name.
        ranks: The adapter's own rank in each layer.
        scales: The adapter's own scale in each layer.
        tensors: The module's LoRA factors, other trained parameters and running statistics, by their array names.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._correction_hooks = ExitStack()
        self.layers: dict[str, Any] = {
            name: layer
            for name, layer in module.named_modules()
            if isinstance(layer, LoraLayer) and layer.r.keys() & set(layer.active_adapters)
        }
        if not self.layers:
            raise InputError(
                f"{type(module).__name__} has no LoRA adapter to federate. Train one, and not all weights."
            )
        self._adapter = next(iter(self.layers.values())).active_adapters[0]
        self._require_plain_lora()
        self.ranks = {name: int(layer.r[self._adapter]) for name, layer in self.layers.items()}
        self.scales = {name: float(layer.scaling[self._adapter]) for name, layer in self.layers.items()}

        self.tensors = {f"{name}/{side}": self._factor(name, side).weight for name in self.layers for side in "AB"}
        factors = set(self.tensors.values())
        for name, tensor in {**trainable_parameters(module), **running_statistics(module)}.items():
            if tensor not in factors and tensor.is_floating_point():
                self.tensors[name] = tensor

    def scales_at(self, ranks: Mapping[str, int]) -> dict[str, float]:
        """Return the scales that an adapter with the same ``lora_alpha`` would have at other ranks."""
        scales = {}
        for name, rank in ranks.items():
            power = 0.5 if self.layers[name].use_rslora[self._adapter] else 1
            scales[name] = self.scales[name] * (self.ranks[name] / rank) ** power
        return scales

    def read(self) -> dict[str, Tensor]:
        """Return a copy of the trained weights on the CPU, in at least float32."""
        weights = {name: at_least_float32(tensor.detach()) for name, tensor in self.tensors.items()}
        # Each gets memory of its own, because pickling a view for another rank would send the whole buffer with it.
        return {name: tensor.clone() for name, tensor in move_together(weights, CPU).items()}

    @torch.no_grad()
    def write(self, arrays: Arrays, scales: Mapping[str, float]) -> None:
        """Copy the arrays into the module, set the layers' scales, and apply any corrections.

        Factors of a lower rank are padded with zeros. The padding is 0 in both factors, so it gets no gradient.
        """
        self._correction_hooks.close()
        arrays = move_together(arrays, next(iter(self.tensors.values())).device)
        for name, tensor in self.tensors.items():
            tensor.zero_()
            tensor[leading_block(arrays[name])].copy_(arrays[name])
        for name, layer in self.layers.items():
            layer.scaling[self._adapter] = scales[name]
            correction = get_correction(arrays, name)
            if correction.rank:
                hook = partial(add_low_rank_output, self.on_device(correction, name))
                self._correction_hooks.enter_context(layer.register_forward_hook(hook))

    def on_device(self, matrix: LowRank, layer: str) -> LowRank:
        """Return ``matrix`` on the device and in the type of a layer's LoRA factors."""
        factor = self.tensors[f"{layer}/A"]
        return LowRank(matrix.left.to(factor), matrix.right.to(factor))

    def release(self) -> None:
        """Remove the corrections, and give the layers their own scales back."""
        self._correction_hooks.close()
        for name, layer in self.layers.items():
            layer.scaling[self._adapter] = self.scales[name]

    def merge_corrections(self, arrays: Arrays, scales: Mapping[str, float]) -> ExitStack:
        """Make the module an ordinary peft model that computes the same as ``arrays``, with no hooks.

        The corrections go into the adapter, whose rank grows if it has to. While the rank is raised, this view is
        out of date and must not be used.

        Returns:
            A context manager. Closing it gives the module its earlier weights and rank back.
        """
        self.release()
        changes = {name: weight_change(arrays, name, scales[name]) for name in self.layers}
        undo = ExitStack()
        undo.callback(self.write, self.read(), self.scales)
        view = self
        if any(change.rank > self.ranks[name] for name, change in changes.items()):
            self._raise_rank(max(change.rank for change in changes.values()), undo)
            view = LoRAView(self._module)
        merged = {name: arrays[name] for name in self.tensors}
        for name, change in changes.items():
            merged[f"{name}/B"] = change.left / view.scales[name]
            merged[f"{name}/A"] = change.right
        view.write(merged, view.scales)
        return undo

    def _raise_rank(self, rank: int, undo: ExitStack) -> None:
        """Give every layer zero factors of ``rank`` and a scale of 1, until ``undo`` is closed."""
        layer_settings = {"r": rank, "lora_alpha": rank, "scaling": 1.0, "use_rslora": False}
        for name, layer in self.layers.items():
            down = self._factor(name, "A")
            set_temporarily(undo, down, "weight", nn.Parameter(down.weight.new_zeros(rank, down.in_features)))
            set_temporarily(undo, down, "out_features", rank)
            up = self._factor(name, "B")
            set_temporarily(undo, up, "weight", nn.Parameter(up.weight.new_zeros(up.out_features, rank)))
            set_temporarily(undo, up, "in_features", rank)
            for key, value in layer_settings.items():
                set_temporarily(undo, layer, key, {**getattr(layer, key), self._adapter: value})
        config_settings = {"r": rank, "lora_alpha": rank, "use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}
        for config in self._peft_configs():
            for key, setting in config_settings.items():
                set_temporarily(undo, config, key, setting)

    def _require_plain_lora(self) -> None:
        for name, layer in self.layers.items():
            if not is_plain_lora(layer, self._adapter) or layer.merged or len(layer.active_adapters) > 1:
                raise InputError(
                    f"The adapter on {name} is not one plain, unmerged LoRA on a linear layer, so its updates do not "
                    "add up. Leave out DoRA, lora_bias, embeddings and convolutions."
                )
        for config in self._peft_configs():
            if config.init_lora_weights not in BASE_PRESERVING_INITS:
                raise InputError(
                    f"The adapter's init_lora_weights is {config.init_lora_weights!r}, which changes the base model. "
                    "Unset it."
                )

    def _peft_configs(self) -> list[Any]:
        configs = (vars(part).get("peft_config", {}).get(self._adapter) for part in self._module.modules())
        return [config for config in configs if config is not None]

    def _factor(self, layer: str, side: str) -> Any:
        """Return the linear module that holds a layer's factor ``A`` or ``B``."""
        return getattr(self.layers[layer], f"lora_{side}")[self._adapter]


@contextmanager
def without_corrections() -> Iterator[None]:
    """Leave out all corrections within the block, so that the frozen layers compute what they did before any round."""
    token = _applies_corrections.set(False)
    try:
        yield
    finally:
        _applies_corrections.reset(token)


def add_low_rank_output(matrix: LowRank, _layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Add ``input @ matrix.T`` to a layer's output. With ``matrix`` bound, this is a forward hook."""
    if not _applies_corrections.get():
        return output
    projected = nn.functional.linear(args[0].to(matrix.right.dtype), matrix.right).to(output.dtype)
    flat_output = output.reshape(-1, output.shape[-1])
    total = flat_output.addmm(projected.reshape(-1, matrix.rank), matrix.left.T.to(output.dtype))
    return total.view_as(output).to(output.dtype)
