"""Estimating the memory that a model's activations take in a pass with gradients, and the batch that fits."""

import math

from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_lora.compat.transformers import checkpointed_layers

_FEWEST_TOKENS = 256
_MOST_TOKENS = 16_384
"""A batch of this many tokens keeps any accelerator busy, so a larger one would only take more memory."""


def activation_bytes_per_token(model: nn.Module) -> int:
    """Estimate the bytes that a forward pass keeps for its backward pass, for each token.

    Each linear layer counts with its input and its output, which stand in for what the operations around it keep. A
    checkpointed layer keeps only its input, except while the backward pass computes it again.
    """
    checkpointed = [_linear_widths(layer) for layer in checkpointed_layers(model)]
    dropped = [sum(map(sum, widths)) for widths in checkpointed]
    kept_inputs = sum(widths[0][0] for widths in checkpointed if widths)
    values = sum(map(sum, _linear_widths(model))) - sum(dropped) + max(dropped, default=0) + kept_inputs
    weights = (parameter for parameter in model.parameters() if parameter.is_floating_point())
    bytes_per_value = min((weight.element_size() for weight in weights), default=4)
    return values * max(bytes_per_value, 2)


def tokens_that_fit(available_bytes: float, bytes_per_token: int) -> int:
    """Return the tokens per batch whose activations fit. It is a power of 2, so that it seldom changes between runs.

    Example:
        >>> [tokens_that_fit(gigabytes * 1e9, 10_000_000) for gigabytes in (1, 15, 1000)]
        [256, 1024, 16384]
    """
    tokens = min(max(available_bytes / max(bytes_per_token, 1), _FEWEST_TOKENS), _MOST_TOKENS)
    return 2 ** math.floor(math.log2(tokens))


def _linear_widths(module: nn.Module) -> list[tuple[int, int]]:
    """Return the width of the input and of the output of each linear layer in the module."""
    widths = []
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            widths.append((layer.in_features, layer.out_features))
        elif isinstance(layer, Conv1D):
            widths.append((layer.nx, layer.nf))
    return widths
