"""A language model's output head, applied to a few hundred positions at a time so that full logits are never held."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig


def chunk_size(device: torch.device) -> int:
    """Positions per chunk: about the fewest at which the product is not bound by reading the head's weight."""
    return 256 if device.type == "cpu" else 1024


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
        logits = _at_least_float32(self.layer(hidden))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of each of ``targets``, ``(positions,)``, from ``hidden``, ``(positions, width)``."""
        layer, size = self.layer, chunk_size(hidden.device)
        is_frozen = not any(parameter.requires_grad for parameter in layer.parameters())
        if type(layer) is nn.Linear and is_frozen and self.scale == 1 and self.softcap is None:
            return _FusedCrossEntropy.apply(hidden, layer.weight, layer.bias, targets, size)

        def losses(hidden: Tensor, targets: Tensor) -> Tensor:
            return cross_entropy(self(hidden), targets, reduction="none")

        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])

    def reduce_logits(self, hidden: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """``reduce(logits)``, which must keep the first axis, chunk by chunk."""
        return torch.cat([reduce(self(chunk)) for chunk in hidden.split(chunk_size(hidden.device))])


def uncertainty(logits: Tensor) -> Tensor:
    """``(positions, 3)``: the entropy, the highest probability, and its lead over the second highest."""
    probabilities = logits.softmax(-1)
    first, second = probabilities.topk(2).values.unbind(-1)
    return torch.stack([torch.special.entr(probabilities).sum(-1), first, first - second], dim=-1)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _FusedCrossEntropy(torch.autograd.Function):
    """Cross-entropy through a frozen linear head.

    A position's loss depends on its own hidden state alone, so its gradient is taken while the chunk's logits are at
    hand. The backward pass only scales it: nothing of the vocabulary's width is kept or computed twice.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, size: int) -> Tensor:
        losses = _at_least_float32(hidden.new_empty(len(hidden)))
        gradient = torch.empty_like(hidden) if hidden.requires_grad else None
        # One buffer serves every chunk: on a CPU, faulting in fresh pages costs as much as the product.
        buffer = weight.new_empty(min(size, len(hidden)), len(weight))
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), size):
                chunk = slice(start, start + size)
                chosen = targets[chunk, None]
                logits = torch.mm(hidden[chunk].to(weight.dtype), weight.T, out=buffer[: len(chosen)])
                scores = _at_least_float32(logits if bias is None else logits.add_(bias))
                torch.log_softmax(scores, -1, out=scores)
                chosen_scores = scores.gather(1, chosen)
                losses[chunk] = -chosen_scores.squeeze(1)
                if gradient is not None:
                    errors = scores.exp_().scatter_(1, chosen, chosen_scores.expm1())
                    gradient[chunk] = errors.to(weight.dtype) @ weight
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, loss_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return (gradient * loss_gradients[:, None]).to(gradient.dtype), None, None, None, None
