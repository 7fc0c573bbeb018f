"""A language model's output head, applied to a few hundred positions at a time so that full logits are never held."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from lightning_lora.modules.cross_entropy import at_least_float32, fused_cross_entropy, tile_shape
from lightning_lora.modules.onednn import OneDNNLinear


@dataclass(frozen=True)
class Head:
    """Hidden states to logits: ``layer``, and then what some architectures do to its output."""

    layer: nn.Module
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, layer: nn.Module, config: PreTrainedConfig) -> "Head":
        config = config.get_text_config()

        def setting(name: str) -> Any:
            return getattr(config, name, None)

        scale = (setting("logit_scale") or setting("lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        return cls(layer, scale, setting("final_logit_softcapping") or setting("logits_soft_cap"))

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = at_least_float32(self.layer(hidden))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of each of ``targets``, ``(positions,)``, from ``hidden``, ``(positions, width)``."""
        layer, size = self.layer, tile_shape(hidden.device)[0]
        is_frozen = not any(parameter.requires_grad for parameter in layer.parameters())
        is_plain = is_frozen and self.scale == 1 and self.softcap is None
        if (type(layer) is nn.Linear or type(layer) is OneDNNLinear) and is_plain:
            return fused_cross_entropy(hidden, layer.weight, layer.bias, targets)

        def losses(hidden: Tensor, targets: Tensor) -> Tensor:
            return cross_entropy(self(hidden), targets, reduction="none")

        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])

    def reduce_logits(self, hidden: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """``reduce(logits)``, which must keep the first axis, chunk by chunk."""
        return torch.cat([reduce(self(chunk)) for chunk in hidden.split(tile_shape(hidden.device)[0])])
