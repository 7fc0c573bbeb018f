"""Random projection of a block's long sides, applied to inputs and output gradients so that the block is never formed.

A side of length ``n`` is multiplied by a ``(side, n)`` matrix of random signs over ``sqrt(side)``, which keeps inner
products in expectation. Blocks share one matrix for each length. Each flips the signs of its coordinates first, in a
way of its own, so that the errors of different blocks are uncorrelated.
"""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

Shape = tuple[int, int]


class Projection:
    """Shortens every side that is longer than ``side`` to that length. ``None`` changes nothing."""

    def __init__(self, side: int | None = None) -> None:
        self.dim = side
        self._signs: dict[tuple[str, torch.device, torch.dtype], Tensor] = {}

    def shape(self, shape: Shape) -> Shape:
        return shape if self.dim is None else (min(shape[0], self.dim), min(shape[1], self.dim))

    def vectors(self, vectors: Tensor, block: str, axis: int) -> Tensor:
        """``(..., n)``, along the block's first axis (0) or its second (1)."""
        length = vectors.shape[-1]
        if self.dim is None or length <= self.dim:
            return vectors
        flips = self._cached(f"{block} {axis} {length}", (length,), vectors)
        matrix = self._cached(f"{self.dim} x {length}", (self.dim, length), vectors)
        return (vectors * flips) @ matrix.T / math.sqrt(self.dim)

    def matrices(self, matrices: Tensor, block: str) -> Tensor:
        """``(rows, out, in)``."""
        return self.vectors(self.vectors(matrices, block, 1).mT, block, 0).mT.contiguous()

    def _cached(self, seed: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
        key = seed, like.device, like.dtype
        if key not in self._signs:
            self._signs[key] = random_signs(seed, math.prod(shape)).view(shape).to(like)
        return self._signs[key]


WHOLE = Projection()


def random_signs(seed: str, count: int) -> Tensor:
    """From a hash, which unlike a library's generator is the same in every version: stores depend on it."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(seed.encode()).digest(-(-count // 8)), np.uint8), count=count)
    return torch.from_numpy(bits).float() * 2 - 1
