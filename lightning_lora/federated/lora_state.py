"""Any module's LoRA adapter and other trained weights, as the named arrays of ``federated/arrays.py``."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lightning_lora.errors import InputError
from lightning_lora.federated.arrays import Arrays, change_of, correction_of
from lightning_lora.federated.lowrank import LowRank
from lightning_lora.gradients.blocks import running_statistics, trainable_parameters
from lightning_lora.models.adapters import BASE_PRESERVING_INITS

_INDIRECT = ("MultiheadAttention", "ParamWrapper")
"""peft's layers whose output is not that of the adapted weight."""


class LoRAView:
    """Writes arrays into the module in place. A correction becomes a frozen branch, so the base is never changed.

    Attributes:
        layers: The adapted ones, by name.
        ranks: Their own.
        scales: Their own.
        tensors: By the names of their arrays.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._branches = module, ExitStack()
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
        for name, layer in self.layers.items():
            is_linear = self._adapter in layer.lora_A and isinstance(layer.lora_A[self._adapter], nn.Linear)
            is_plain = is_linear and not layer.lora_variant and not layer.lora_bias[self._adapter]
            if not is_plain or type(layer).__name__ in _INDIRECT or layer.merged or len(layer.active_adapters) > 1:
                raise InputError(
                    f"The adapter on {name} is not one plain, unmerged LoRA on a linear layer, so its updates do not "
                    "add up. Leave out DoRA, lora_bias, embeddings and convolutions."
                )
        for start in (config.init_lora_weights for config in self._configs()):
            if start not in BASE_PRESERVING_INITS:
                raise InputError(f"The adapter's init_lora_weights is {start!r}, which changes the base. Unset it.")
        self.ranks = {name: int(layer.r[self._adapter]) for name, layer in self.layers.items()}
        self.scales = {name: float(layer.scaling[self._adapter]) for name, layer in self.layers.items()}
        factors = {f"{name}/{side}": self._factor(name, side).weight for name in self.layers for side in "AB"}
        known, others = set(factors.values()), {**trainable_parameters(module), **running_statistics(module)}
        self.tensors = factors | {n: t for n, t in others.items() if t not in known and t.is_floating_point()}

    def scales_at(self, ranks: Mapping[str, int]) -> dict[str, float]:
        """Those of adapters of other ranks, with the same ``lora_alpha``."""
        powers = {name: 0.5 if layer.use_rslora[self._adapter] else 1 for name, layer in self.layers.items()}
        return {name: self.scales[name] * (self.ranks[name] / rank) ** powers[name] for name, rank in ranks.items()}

    def read(self) -> dict[str, Tensor]:
        """A copy on the CPU, in float32 at least."""
        return {
            name: tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)
            for name, tensor in self.tensors.items()
        }

    @torch.no_grad()
    def write(self, arrays: Arrays, scales: Mapping[str, float]) -> None:
        """Factors of a lower rank are padded with zeros on both sides, which therefore get no gradient."""
        self._branches.close()
        for name, tensor in self.tensors.items():
            tensor.zero_()[tuple(map(slice, arrays[name].shape))].copy_(arrays[name])
        for name, layer in self.layers.items():
            layer.scaling[self._adapter] = scales[name]
            if (correction := correction_of(arrays, name)).rank:
                on_device = LowRank(*(side.to(self.tensors[f"{name}/A"]) for side in correction))
                self._branches.enter_context(layer.register_forward_hook(partial(add_branch, on_device)))

    def release(self) -> None:
        """Take the branches off, and give the layers their own scales back."""
        self._branches.close()
        for name, layer in self.layers.items():
            layer.scaling[self._adapter] = self.scales[name]

    def merge_corrections(self, arrays: Arrays, scales: Mapping[str, float]) -> ExitStack:
        """Make the module an ordinary peft model that equals ``arrays``. Closing the result undoes that.

        Corrections go into the adapter, whose rank grows if it has to. This view must not be used while it has.
        """
        self.release()
        undo, changes = ExitStack(), {name: change_of(arrays, name, scales[name]) for name in self.layers}
        undo.callback(self.write, self.read(), self.scales)
        view = self
        if any(change.rank > self.ranks[name] for name, change in changes.items()):
            undo.enter_context(self._widened(max(change.rank for change in changes.values())))
            view = LoRAView(self._module)
        plain = {name: arrays[name] for name in self.tensors}
        for name, change in changes.items():
            plain |= {f"{name}/B": change.left / view.scales[name], f"{name}/A": change.right}
        view.write(plain, view.scales)
        return undo.pop_all()

    def _widened(self, rank: int) -> ExitStack:
        undo = ExitStack()

        def put(owner: Any, **values: Any) -> None:
            for name, value in values.items():
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        for name, layer in self.layers.items():
            a, b = (self._factor(name, side) for side in "AB")
            put(a, weight=nn.Parameter(a.weight.new_zeros(rank, a.in_features)), out_features=rank)
            put(b, weight=nn.Parameter(b.weight.new_zeros(b.out_features, rank)), in_features=rank)
            own = {"r": rank, "lora_alpha": rank, "scaling": 1.0, "use_rslora": False}
            put(layer, **{key: {**getattr(layer, key), self._adapter: value} for key, value in own.items()})
        for config in self._configs():
            put(config, r=rank, lora_alpha=rank, use_rslora=False, rank_pattern={}, alpha_pattern={})
        return undo

    def _configs(self) -> list[Any]:
        found = (vars(part).get("peft_config", {}).get(self._adapter) for part in self._module.modules())
        return list(filter(None, found))

    def _factor(self, layer: str, side: str) -> Any:
        return getattr(self.layers[layer], f"lora_{side}")[self._adapter]


def add_branch(branch: LowRank, _layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook."""
    thin = nn.functional.linear(args[0].to(branch.right.dtype), branch.right).to(output.dtype)
    flat = output.reshape(-1, output.shape[-1])
    return flat.addmm(thin.reshape(-1, branch.rank), branch.left.T.to(output.dtype)).view_as(output).to(output.dtype)
