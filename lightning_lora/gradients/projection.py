"""Random projection of gradients, along each dimension of a block separately.

A *block* is one parameter seen as a matrix of shape ``(out, in)``.

A dimension of length ``n`` is multiplied by a ``(dim, n)`` matrix of random signs divided by ``sqrt(dim)``, which
keeps inner products in expectation. Because the two dimensions are projected separately, a layer's inputs and output
gradients can be projected before they are multiplied, and the full gradient is never formed.

All blocks share one matrix for each length ``n``. Each block first flips the signs of its coordinates in a random
pattern of its own, so that the errors of different blocks are uncorrelated.
"""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from lightning_lora.devices.transfers import move_together

Shape = tuple[int, int]
"""The shape ``(out, in)`` of a block."""


class Projection:
    """A projection that shortens every dimension longer than ``dim`` to that length. ``None`` changes nothing.

    Example:
        >>> Projection(64).shape((8, 4096))
        (8, 64)
    """

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim
        self._signs: dict[tuple[str, torch.device, torch.dtype], Tensor] = {}

    def shape(self, shape: Shape) -> Shape:
        """Return the shape that a block has after the projection."""
        if self.dim is None:
            return shape
        return min(shape[0], self.dim), min(shape[1], self.dim)

    def vectors(self, vectors: Tensor, block: str, axis: int) -> Tensor:
        """Project vectors of shape ``(..., n)`` that lie along a block's output axis (0) or input axis (1)."""
        length = vectors.shape[-1]
        if self.dim is None or length <= self.dim:
            return vectors
        flips = self._cached_signs(f"{block} {axis} {length}", (length,), vectors)
        matrix = self._cached_signs(f"{self.dim} x {length}", (self.dim, length), vectors)
        return (vectors * flips) @ matrix.T / math.sqrt(self.dim)

    def matrices(self, matrices: Tensor, block: str) -> Tensor:
        """Project both dimensions of a block's gradients, which have shape ``(rows, out, in)``."""
        short_inputs = self.vectors(matrices, block, axis=1)
        return self.vectors(short_inputs.mT, block, axis=0).mT.contiguous()

    def _cached_signs(self, seed: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
        key = (seed, like.device, like.dtype)
        if key not in self._signs:
            signs = random_signs(seed, math.prod(shape)).view(shape).to(like.dtype)
            self._signs[key] = move_together({key: signs}, like.device)[key]
        return self._signs[key]


NO_PROJECTION = Projection()


def random_signs(seed: str, count: int) -> Tensor:
    """Return ``count`` pseudo-random values of 1 or -1, in float32.

    The signs are the bits of a hash of ``seed``. Stored gradients depend on them, and a hash, unlike a library's
    random number generator, is the same in every version.
    """
    digest = hashlib.shake_128(seed.encode()).digest(math.ceil(count / 8))
    bits = np.unpackbits(np.frombuffer(digest, np.uint8), count=count)
    return torch.from_numpy(bits).float() * 2 - 1
