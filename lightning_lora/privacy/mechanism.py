"""The three parts of a private update: sampling the rows, clipping their gradients, and adding noise.

The guarantee holds only while the samples and the noise are secret. Their seeds therefore come from the operating
system, and never from a run's own seed.
"""

import math
import secrets

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_lora.gradients.blocks import Blocks

_NORM_FLOOR = 1e-6
"""Added to each norm, as in Opacus, so that a gradient of 0 needs no special case."""


def secret_seed() -> int:
    """Return a seed of 128 bits that nothing can predict or reproduce."""
    return secrets.randbits(128)


def updates_per_epoch(rows: int, batch_size: int) -> int:
    """Return the number of updates in an epoch. Each samples a row with the inverse of this as its probability.

    Example:
        >>> updates_per_epoch(1000, 256)
        4
    """
    return math.ceil(rows / batch_size)


def poisson_sample(rows: int, sample_rate: float, random: np.random.Generator) -> NDArray[np.int64]:
    """Return the positions of a sample that holds each of ``rows`` independently with probability ``sample_rate``."""
    # A binomial size and then a uniform subset of that size has this distribution, and needs no draw for each row.
    return random.choice(rows, random.binomial(rows, sample_rate), replace=False)


def clipped_sum(gradients: Blocks, max_norm: float) -> tuple[dict[str, Tensor], int]:
    """Scale each row's gradient down to a norm of at most ``max_norm``, and add the rows up.

    Args:
        gradients: Each parameter's gradients, of shape ``(rows, out, in)``. A row's norm is taken over all of them.
        max_norm: The largest norm that a row may contribute.

    Returns:
        Each parameter's flat sum, and the number of rows that were left out because their norm is not finite.
    """
    flat = {name: block.flatten(1) for name, block in gradients.items()}
    norms = torch.stack([torch.linalg.vector_norm(block, dim=1) for block in flat.values()]).norm(dim=0)
    is_finite = norms.isfinite()
    non_finite = int((~is_finite).sum())
    if non_finite:
        norms = norms[is_finite]
        flat = {name: block[is_finite] for name, block in flat.items()}
    factors = (max_norm / (norms + _NORM_FLOOR)).clamp(max=1)
    return {name: factors.to(block.dtype) @ block for name, block in flat.items()}, non_finite


def secret_noise(size: int, device: torch.device) -> Tensor:
    """Return ``size`` standard normal values on ``device``, from a new secret seed."""
    if device.type == "cuda":
        generator = torch.Generator(device).manual_seed(secret_seed() % 2**64)
        return torch.randn(size, generator=generator, device=device)
    # PyTorch's generator for the CPU uses only 32 bits of its seed, which are few enough to try them all.
    values = np.random.default_rng(secret_seed()).standard_normal(size, dtype=np.float32)
    return torch.from_numpy(values).to(device)
