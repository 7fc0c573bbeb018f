"""Running sums of outer products. They are symmetric, so little more than one triangle is worked out."""

from torch import Tensor

_BANDS, _LEAST_BAND = 8, 128


def add_lower(total: Tensor, vectors: Tensor) -> None:
    """Add ``vectors^T vectors`` to ``total``, in place. Only its lower triangle holds, until it is :func:`mirrored`."""
    band = max(_LEAST_BAND, -(-len(total) // _BANDS))
    for start in range(0, len(total), band):
        end = start + band
        total[start:end, :end] += (vectors[:, start:end].T @ vectors[:, :end]).to(total.device)


def mirrored(total: Tensor) -> Tensor:
    """The symmetric matrix that has this one's lower triangle."""
    return total.tril().add_(total.tril(-1).T)
