"""Cross-entropy through a frozen linear head, a tile of logits at a time.

A *tile* is the logits of some positions for some of the vocabulary. A position's loss depends only on its own hidden
state. Its gradient is therefore computed in the forward pass, while the logits exist, and the backward pass only scales
it. No tensor as wide as the vocabulary is kept or recomputed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lightning_lora.core.dtypes import at_least_float32
from lightning_lora.models.onednn import frozen_linear


def tile_shape(device: torch.device) -> tuple[int, int]:
    """Return the positions and vocabulary entries per tile: few enough for a CPU's cache, or enough to fill a GPU."""
    return (256, 2048) if device.type == "cpu" else (1024, 32768)


def fused_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Return the cross-entropy of each target, ``(positions,)``, under the logits ``hidden @ weight.T + bias``."""
    with_gradient = hidden.requires_grad and torch.is_grad_enabled()
    return _FusedCrossEntropy.apply(hidden, weight, bias, targets, with_gradient)


def cross_entropy_with_trained_tokens(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, tokens: Tensor, token_weights: Tensor
) -> Tensor:
    """Return :func:`fused_cross_entropy` for a head that is frozen except for a few tokens.

    ``tokens`` holds their ids, and ``token_weights``, ``(tokens, width)``, takes the place of ``weight[tokens]``.

    The frozen tokens go through the fused loss, which gives the log of their total odds against one of them, the
    pivot. The pivot is the target if that is frozen, and otherwise any frozen token. The few trained logits are taken
    relative to the same pivot and added to that total.
    """
    hidden = at_least_float32(hidden)
    token_weights = at_least_float32(token_weights)
    bias = hidden.new_zeros(len(weight)) if bias is None else at_least_float32(bias)
    frozen_bias = bias.index_fill(0, tokens, -torch.inf)
    is_target = targets[:, None] == tokens
    pivots = targets.where(~is_target.any(1), frozen_bias.argmax())
    with torch.autocast(hidden.device.type, enabled=False):
        frozen_log_odds = fused_cross_entropy(hidden, weight, frozen_bias, pivots)
        pivot_logits = (hidden * weight[pivots]).sum(1) + bias[pivots]
        trained_logits = hidden @ token_weights.T + bias[tokens] - pivot_logits[:, None]
    log_total = torch.cat([frozen_log_odds[:, None], trained_logits], 1).logsumexp(1)
    # A frozen target is its own pivot, so its relative logit is 0.
    target_logits = (trained_logits * is_target).sum(1)
    return log_total - target_logits


class _FusedCrossEntropy(torch.autograd.Function):
    """Computes the losses and their gradients in the hidden states together, and saves only the gradients."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, with_gradient: bool
    ) -> Tensor:
        size, _ = tile_shape(hidden.device)
        chunks = zip(hidden.to(weight.dtype).split(size), targets.split(size), strict=True)
        with torch.autocast(hidden.device.type, enabled=False):
            results = [_losses_and_gradients(states, weight, bias, chosen, with_gradient) for states, chosen in chunks]
        losses, gradients = (torch.cat(parts) for parts in zip(*results, strict=True))
        ctx.dtype = hidden.dtype
        # In float16, a well-predicted token's gradient would underflow before the loss scale has been applied.
        ctx.save_for_backward(gradients if hidden.dtype == torch.float16 else gradients.to(hidden.dtype))
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, loss_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradients,) = ctx.saved_tensors
        return (gradients * loss_gradients[:, None]).to(ctx.dtype), None, None, None, None


def _losses_and_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Return each position's loss, ``(positions,)``, and its gradient in the hidden state, ``(positions, width)``.

    The online softmax runs over the entries *other* than the target, which stays exact where the model is nearly sure.
    With ``odds = log(p(others) / p(target))``, the loss is ``softplus(odds)``. Its gradient is ``sigmoid(odds)`` times
    the difference between the others' probability-weighted mean row of ``weight`` and the target's row.
    """
    weighted_rows = at_least_float32(torch.zeros_like(hidden))
    target_logits = weighted_rows.new_zeros(len(hidden), 1)
    total = torch.zeros_like(target_logits)
    peak = torch.full_like(total, torch.finfo(total.dtype).min)
    _, tile_entries = tile_shape(hidden.device)
    for start in range(0, len(weight), tile_entries):
        rows = weight[start : start + tile_entries]
        logits = at_least_float32(frozen_linear(hidden, rows))
        if bias is not None:
            logits += bias[start : start + tile_entries]

        # Where a position's target is in this tile, note its logit and take it out of the softmax.
        columns = (targets[:, None] - start).clamp(0, len(rows) - 1)
        is_in_tile = columns + start == targets[:, None]
        gathered = logits.gather(1, columns)
        target_logits = gathered.where(is_in_tile, target_logits)
        logits.scatter_(1, columns, gathered.masked_fill(is_in_tile, -torch.inf))

        # The running sums are relative to the largest logit so far, and shrink when a larger one appears.
        earlier_peak = peak
        peak = peak.maximum(logits.amax(1, keepdim=True))
        shrink = (earlier_peak - peak).exp()
        exponentials = logits.sub_(peak).exp_()
        total = total * shrink + exponentials.sum(1, keepdim=True)
        if with_gradient:
            weighted_rows.mul_(shrink).add_(frozen_linear(exponentials.to(rows.dtype), rows.T))

    odds = (peak - target_logits) + total.log()
    losses = softplus(odds, threshold=40).squeeze(1)  # PyTorch's threshold of 20 would cost accuracy in float64.
    return losses, odds.sigmoid() * (weighted_rows / total - weight[targets])
