"""Running sums of outer products.

Such a sum is symmetric, so it is computed in horizontal bands that cover little more than its lower triangle. That
saves almost half of the multiplications on a CPU. An accelerator is faster with one large product.
"""

import math

from torch import Tensor

_MAX_BANDS = 8
_MIN_BAND_ROWS = 128


def add_lower(total: Tensor, vectors: Tensor) -> None:
    """Add ``vectors^T vectors`` to the lower triangle of ``total``, in place.

    Args:
        total: The running sum, of shape ``(n, n)``. Its upper triangle is wrong until :func:`mirror_lower` is called.
        vectors: The vectors whose outer products are added, of shape ``(count, n)``.
    """
    for start, end in _bands(total):
        total[start:end, :end] += (vectors[:, start:end].T @ vectors[:, :end]).to(total.device)


def mirror_lower(total: Tensor) -> Tensor:
    """Fill in the part of ``total`` that :func:`add_lower` left out, in place, and return ``total``."""
    for start, end in _bands(total):
        total[:start, start:end] = total[start:end, :start].T
    return total


def _bands(total: Tensor) -> list[tuple[int, int]]:
    """Return the start and the end of each band of rows of a square matrix."""
    size = len(total)
    band_rows = max(_MIN_BAND_ROWS, math.ceil(size / _MAX_BANDS) if total.is_cpu else size)
    return [(start, start + band_rows) for start in range(0, size, band_rows)]
