"""A divergence and a cross-entropy from two models' hidden states, a chunk of logits at a time.

A chunk's gradient is taken while its logits are at hand, and the backward pass only scales it. Nothing of the
vocabulary's width is kept, or computed twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lora.distillation.divergences import Divergence, log_probabilities
from lightning_lora.models.cross_entropy import at_least_float32, tile_shape
from lightning_lora.models.lm_head import Head
from lightning_lora.models.onednn import frozen_linear

_Pullback = Callable[[Tensor, Sequence[Tensor]], Tensor]
"""Takes the logits' gradient, adds that of the head's trained parameters to the totals, and gives the states'."""


class TokenLosses(NamedTuple):
    """Each is ``(positions,)``. Only ``loss`` has a gradient."""

    loss: Tensor
    divergence: Tensor
    cross_entropy: Tensor


@dataclass(frozen=True)
class DistillationLoss:
    """``divergence_weight * divergence + cross_entropy_weight * cross-entropy``, over ``vocabulary`` logits of each."""

    student: Head
    teacher: Head
    vocabulary: int
    divergence: Divergence
    divergence_weight: float = 1.0
    cross_entropy_weight: float = 0.0

    def __call__(self, student: Tensor, teacher: Tensor, targets: Tensor, weights: Tensor | None = None) -> TokenLosses:
        """From hidden states ``(positions, width)``. ``weights`` multiply each position's ``loss``."""
        weights = at_least_float32(student.new_ones(len(student)) if weights is None else weights)
        is_recorded = torch.is_grad_enabled() and (student.requires_grad or bool(self.parameters))
        return TokenLosses(*_Chunked.apply(self, is_recorded, student, teacher, targets, weights, *self.parameters))

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.student.layer.parameters() if parameter.requires_grad]

    def in_chunks(
        self, student: Tensor, teacher: Tensor, targets: Tensor, weights: Tensor, with_gradients: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The divergences and cross-entropies, ``(2, positions)``; and the summed loss's gradients, states first."""
        values = weights.new_zeros(2, len(student))
        gradients = [torch.zeros_like(tensor) for tensor in (student, *self.parameters) if with_gradients]
        # The largest weight is left until the end, since small slopes underflow in float16.
        largest = torch.cat([weights.abs(), weights.new_full([1], 1e-30)]).max()
        size, at_once = _chunk_shape(student.device, self.vocabulary)
        for start in range(0, len(student), size):
            chunk = slice(start, start + size)
            logits, pullback = _linearised(self.student, student[chunk], self.vocabulary, with_gradients)
            taught, _ = _linearised(self.teacher, teacher[chunk], self.vocabulary, with_gradients=False)
            for first in range(0, len(logits), at_once):
                own, place = slice(first, first + at_once), slice(start + first, start + min(first + at_once, size))
                values[:, place], slopes = self._measure(logits[own], taught[own], targets[place], place)
                logits[own] = slopes.mul_(
                    weights[place, None] / largest
                )  # They have served, and make room for their gradient.
            if with_gradients:
                gradients[0][chunk] = pullback(logits, gradients[1:])
            del logits, taught, pullback
        return values, [gradient.mul_(largest) for gradient in gradients]

    def _measure(self, student: Tensor, teacher: Tensor, targets: Tensor, place: slice) -> tuple[Tensor, Tensor]:
        divergences, gradients = self.divergence.at(place).measure(student, teacher)
        log_q, chosen = log_probabilities(student), targets[:, None]
        losses = -log_q.gather(1, chosen)
        if self.divergence_weight != 1:
            gradients *= self.divergence_weight
        if self.cross_entropy_weight:
            gradients.add_(log_q.exp_().scatter_(1, chosen, (-losses).expm1()), alpha=self.cross_entropy_weight)
        return torch.stack([divergences, losses[:, 0]]), gradients


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        loss: DistillationLoss,
        is_recorded: bool,
        student: Tensor,
        teacher: Tensor,
        targets: Tensor,
        weights: Tensor,
        *_parameters: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        values, gradients = loss.in_chunks(student, teacher, targets, weights, is_recorded)
        device, (divergences, entropies) = student.device.type, (row.clone() for row in values)
        ctx.loss, ctx.autocast = loss, (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.save_for_backward(student, teacher, targets, weights, *gradients)
        ctx.mark_non_differentiable(divergences, entropies)
        total = loss.divergence_weight * divergences + loss.cross_entropy_weight * entropies
        return weights * total, divergences, entropies

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factors: Tensor, *_others: Tensor) -> tuple[Tensor | None, ...]:
        student, teacher, targets, weights, of_states, *of_head = ctx.saved_tensors
        if (
            of_head and (factors != factors[:1]).any()
        ):  # A trained head's gradient is a sum, which cannot be reweighted.
            with torch.autocast(*ctx.autocast):
                _, (_, *of_head) = ctx.loss.in_chunks(student, teacher, targets, weights * factors, True)
        elif len(factors) and of_head and factors[0] != 1:
            of_head = [gradient * factors[0] for gradient in of_head]
        return None, None, (of_states * factors[:, None]).to(student.dtype), None, None, None, *of_head


def _chunk_shape(device: torch.device, vocabulary: int) -> tuple[int, int]:
    """Positions for each product with the heads, and for each pass of the formulas, which stays in a CPU's cache."""
    return (128, max(1, 2**17 * torch.get_num_threads() // vocabulary)) if device.type == "cpu" else (256, 64)


def _linearised(head: Head, hidden: Tensor, vocabulary: int, with_gradients: bool) -> tuple[Tensor, _Pullback]:
    """The first ``vocabulary`` logits, in float32 at least, which may be written over."""
    if head.is_plain:
        return _by_tiles(head.layer, hidden, vocabulary)
    with torch.set_grad_enabled(with_gradients):
        hidden = hidden.detach().requires_grad_(with_gradients)
        logits = head(hidden)[:, :vocabulary]

    def pullback(slopes: Tensor, totals: Sequence[Tensor]) -> Tensor:
        trained = [parameter for parameter in head.layer.parameters() if parameter.requires_grad]
        of_states, *found = torch.autograd.grad(logits, [hidden, *trained], slopes, materialize_grads=True)
        for total, gradient in zip(totals, found, strict=True):
            total += gradient
        return of_states

    return logits.detach().clone() if with_gradients else logits, pullback


def _by_tiles(layer: Any, hidden: Tensor, vocabulary: int) -> tuple[Tensor, _Pullback]:
    """For a plain linear layer. A tile of its weight stays in the cache, and its gradient is summed in place."""
    width = tile_shape(hidden.device)[1]
    tiles = [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]
    weight, bias = layer.weight.detach(), layer.bias
    logits = at_least_float32(hidden[:0]).new_empty(len(hidden), vocabulary)
    hidden = hidden.to(weight.dtype)
    for tile in tiles:
        logits[:, tile] = frozen_linear(hidden, weight[tile], None if bias is None else bias[tile].detach())

    def pullback(slopes: Tensor, totals: Sequence[Tensor]) -> Tensor:
        of_states = slopes.new_zeros(hidden.shape)
        for tile in tiles:
            part = slopes[:, tile].to(weight.dtype).contiguous()
            of_states += frozen_linear(part, weight[tile].T)
            for total in totals:
                total[tile] += part.sum(0) if total.ndim == 1 else frozen_linear(part.T.contiguous(), hidden.T)
        return of_states

    return logits, pullback
