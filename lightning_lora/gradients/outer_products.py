"""Running sums of outer products. They are symmetric, so little more than one triangle is worked out."""

from torch import Tensor

_BANDS, _LEAST_BAND = 8, 128


def add_lower(total: Tensor, vectors: Tensor) -> None:
    """Add ``vectors^T vectors`` to ``total``, in place. Only its lower triangle holds, until :func:`mirror_lower`."""
    for start, end in _bands(len(total)):
        total[start:end, :end] += (vectors[:, start:end].T @ vectors[:, :end]).to(total.device)


def mirror_lower(total: Tensor) -> Tensor:
    """Fill in what :func:`add_lower` left out, in place, and return ``total``."""
    for start, end in _bands(len(total)):
        total[:start, start:end] = total[start:end, :start].T
    return total


def _bands(side: int) -> list[tuple[int, int]]:
    band = max(_LEAST_BAND, -(-side // _BANDS))
    return [(start, start + band) for start in range(0, side, band)]
