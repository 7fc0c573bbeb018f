"""Digests that tell whether a stored result belongs to the present model and data."""

import hashlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def fingerprint(*parts: "str | Tensor") -> str:
    """Return a short digest of texts and tensors, which is the same on every machine and device.

    Example:
        >>> len(fingerprint("some text"))
        16
    """
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else _tensor_bytes(part)
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()[:16]


def _tensor_bytes(tensor: "Tensor") -> bytes:
    import torch  # Imported here, so that commands which only digest text start quickly.

    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
