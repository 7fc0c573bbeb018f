"""A divergence and a cross-entropy from two models' hidden states, a chunk of logits at a time.

A chunk's gradient is computed in the forward pass, while its logits exist, and the backward pass only scales it. No
tensor as wide as the vocabulary is kept or recomputed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lora.core.dtypes import at_least_float32
from lightning_lora.distillation.divergences import Divergence, log_probabilities
from lightning_lora.models.cross_entropy import tile_shape
from lightning_lora.models.lm_head import Head
from lightning_lora.models.onednn import frozen_linear

_Pullback = Callable[[Tensor, Sequence[Tensor]], Tensor]
"""A head's backward pass.

It takes the gradient in the logits, adds the gradients of the head's trained parameters to the given totals, and
returns the gradient in the hidden states.
"""


class TokenLosses(NamedTuple):
    """The loss and its two unweighted terms, each ``(positions,)``. Only ``loss`` has a gradient."""

    loss: Tensor
    divergence: Tensor
    cross_entropy: Tensor


@dataclass(frozen=True)
class DistillationLoss:
    """The loss ``divergence_weight * divergence + cross_entropy_weight * cross-entropy`` at each position.

    Attributes:
        student: The student's output head.
        teacher: The teacher's output head.
        vocabulary: The number of each head's logits that take part. A head may be padded beyond the tokenizer.
    """

    student: Head
    teacher: Head
    vocabulary: int
    divergence: Divergence
    divergence_weight: float = 1.0
    cross_entropy_weight: float = 0.0

    def __call__(self, student: Tensor, teacher: Tensor, targets: Tensor, weights: Tensor | None = None) -> TokenLosses:
        """Compute the losses from hidden states, ``(positions, width)``. ``weights`` scale each position's ``loss``."""
        weights = at_least_float32(student.new_ones(len(student)) if weights is None else weights)
        with_gradients = torch.is_grad_enabled() and (student.requires_grad or bool(self.parameters))
        return TokenLosses(
            *_ChunkedLoss.apply(self, with_gradients, student, teacher, targets, weights, *self.parameters)
        )

    @property
    def parameters(self) -> list[Tensor]:
        """The trained parameters of the student's head."""
        return [parameter for parameter in self.student.layer.parameters() if parameter.requires_grad]

    def values_and_gradients(
        self, student: Tensor, teacher: Tensor, targets: Tensor, weights: Tensor, with_gradients: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the divergences and cross-entropies, ``(2, positions)``, and the gradients of the summed loss.

        The first gradient is in the student's hidden states, and the others are in :attr:`parameters`.
        """
        values = weights.new_zeros(2, len(student))
        gradients = [torch.zeros_like(tensor) for tensor in (student, *self.parameters)] if with_gradients else []
        # The largest weight is factored out until the end, since small gradients would underflow in float16.
        # The tiny extra value keeps it above 0 if there are no weights, or all are 0.
        largest = torch.cat([weights.abs(), weights.new_full([1], 1e-30)]).max()
        size, slice_size = _chunk_shape(student.device, self.vocabulary)
        for start in range(0, len(student), size):
            chunk = slice(start, start + size)
            logits, pullback = _logits_with_pullback(self.student, student[chunk], self.vocabulary, with_gradients)
            teacher_logits, _ = _logits_with_pullback(
                self.teacher, teacher[chunk], self.vocabulary, with_gradients=False
            )
            for first in range(0, len(logits), slice_size):
                local = slice(first, first + slice_size)
                positions = slice(start + first, start + min(first + slice_size, size))
                values[:, positions], logit_gradient = self._measure(
                    logits[local], teacher_logits[local], targets[positions], positions
                )
                # These logits are no longer needed, so their gradient takes their memory.
                logits[local] = logit_gradient.mul_(weights[positions, None] / largest)
            if with_gradients:
                gradients[0][chunk] = pullback(logits, gradients[1:])
            del logits, teacher_logits, pullback
        return values, [gradient.mul_(largest) for gradient in gradients]

    def _measure(self, student: Tensor, teacher: Tensor, targets: Tensor, positions: slice) -> tuple[Tensor, Tensor]:
        """Return the two terms, ``(2, positions)``, and the gradient of the loss in the student's logits."""
        divergences, gradients = self.divergence.at(positions).measure(student, teacher)
        log_q = log_probabilities(student)
        chosen = targets[:, None]
        losses = -log_q.gather(1, chosen)
        if self.divergence_weight != 1:
            gradients *= self.divergence_weight
        if self.cross_entropy_weight:
            # The cross-entropy's gradient is q - one_hot(target). expm1 keeps q - 1 accurate where q is nearly 1.
            gradients.add_(log_q.exp_().scatter_(1, chosen, (-losses).expm1()), alpha=self.cross_entropy_weight)
        return torch.stack([divergences, losses[:, 0]]), gradients


class _ChunkedLoss(torch.autograd.Function):
    """Computes the loss and its gradients together, and saves the gradients for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        loss: DistillationLoss,
        with_gradients: bool,
        student: Tensor,
        teacher: Tensor,
        targets: Tensor,
        weights: Tensor,
        *_parameters: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        values, gradients = loss.values_and_gradients(student, teacher, targets, weights, with_gradients)
        divergences, cross_entropies = (row.clone() for row in values)
        device = student.device.type
        ctx.loss = loss
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.save_for_backward(student, teacher, targets, weights, *gradients)
        ctx.mark_non_differentiable(divergences, cross_entropies)
        total = loss.divergence_weight * divergences + loss.cross_entropy_weight * cross_entropies
        return weights * total, divergences, cross_entropies

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factors: Tensor, *_others: Tensor) -> tuple[Tensor | None, ...]:
        # `factors` is the incoming gradient of each position's loss, by which the saved gradients have to be scaled.
        student, teacher, targets, weights, hidden_gradient, *head_gradients = ctx.saved_tensors
        if head_gradients and (factors != factors[:1]).any():
            # A trained head's gradient is a sum over positions, so unequal factors mean computing it again.
            with torch.autocast(*ctx.autocast):
                _, (_, *head_gradients) = ctx.loss.values_and_gradients(
                    student, teacher, targets, weights * factors, with_gradients=True
                )
        elif len(factors) and head_gradients and factors[0] != 1:
            head_gradients = [gradient * factors[0] for gradient in head_gradients]
        return None, None, (hidden_gradient * factors[:, None]).to(student.dtype), None, None, None, *head_gradients


def _chunk_shape(device: torch.device, vocabulary: int) -> tuple[int, int]:
    """Return the number of positions in a chunk, and in a slice of a chunk.

    The heads compute the logits of a chunk at once. The divergence then runs on one slice at a time, which on a CPU is
    small enough to stay in the cache.
    """
    if device.type != "cpu":
        return 512, 256
    logits_per_thread = 2**17
    return 128, max(1, logits_per_thread * torch.get_num_threads() // vocabulary)


def _logits_with_pullback(
    head: Head, hidden: Tensor, vocabulary: int, with_gradients: bool
) -> tuple[Tensor, _Pullback]:
    """Return the first ``vocabulary`` logits, in float32 at least and safe to overwrite, and their backward pass."""
    if head.is_plain:  # The head is a bare linear layer, whose backward pass needs no autograd.
        return _tiled_logits_with_pullback(head.layer, hidden, vocabulary)
    with torch.set_grad_enabled(with_gradients):
        hidden = hidden.detach().requires_grad_(with_gradients)
        logits = head(hidden)[:, :vocabulary]

    def pullback(logit_gradient: Tensor, totals: Sequence[Tensor]) -> Tensor:
        trained = [parameter for parameter in head.layer.parameters() if parameter.requires_grad]
        hidden_gradient, *gradients = torch.autograd.grad(
            logits, [hidden, *trained], logit_gradient, materialize_grads=True
        )
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient
        return hidden_gradient

    return logits.detach().clone() if with_gradients else logits, pullback


def _tiled_logits_with_pullback(layer: Any, hidden: Tensor, vocabulary: int) -> tuple[Tensor, _Pullback]:
    """Return a plain linear layer's logits and their backward pass, in tiles of its weight that stay in the cache."""
    width = tile_shape(hidden.device)[1]
    tiles = [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]
    weight = layer.weight.detach()
    bias = layer.bias
    logits = hidden.new_empty(len(hidden), vocabulary, dtype=torch.promote_types(hidden.dtype, torch.float32))
    hidden = hidden.to(weight.dtype)
    for tile in tiles:
        logits[:, tile] = frozen_linear(hidden, weight[tile], None if bias is None else bias[tile].detach())

    def pullback(logit_gradient: Tensor, totals: Sequence[Tensor]) -> Tensor:
        hidden_gradient = logit_gradient.new_zeros(hidden.shape)
        for tile in tiles:
            part = logit_gradient[:, tile].to(weight.dtype).contiguous()
            hidden_gradient += frozen_linear(part, weight[tile].T)
            for total in totals:  # A total is the gradient of the bias, a vector, or that of the weight.
                total[tile] += part.sum(0) if total.ndim == 1 else frozen_linear(part.T.contiguous(), hidden.T)
        return hidden_gradient

    return logits, pullback
