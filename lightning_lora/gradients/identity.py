"""Recognising a base model by a few values from each of its weights.

Those values, encoded as one string, are the model's *sample*. A digest would change with the precision that the weights
are held in. The values themselves can be compared up to rounding, which still tells a model from a fine-tuned copy.
"""

import base64
import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lora.errors import InputError

BASE_SAMPLE = "base_sample"
"""The key under which checkpoints and manifests hold the sample of their base."""

_VALUES_PER_TENSOR = 4
_MAX_TENSORS = 512
_RECORD = np.dtype([("key", "<u4"), ("values", "<f4", _VALUES_PER_TENSOR)])
_RELATIVE_ROUNDING = 2**-7 + 2**-10
"""The two samples may each have been rounded to bfloat16 and to float16, in either order."""
_ABSOLUTE_ROUNDING = 2**-24
"""The spacing of float16's smallest numbers."""
_WRAPPERS = ("base_layer", "token_adapter")
"""peft moves a module's own weights under these names."""
_UNUSED_SHARE = 0.05
"""The share of frozen tensors that may differ in a module whose class is not from this package.

A user's own module may hold layers that it never runs, like BERT's pooler, which get new random weights at each load.
"""


def is_unquantized(tensor: Tensor) -> bool:
    """Return whether the tensor holds weights as ordinary floating-point numbers."""
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1


def sample_tensors(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Return, in base64, a few evenly spread values of each named tensor under a checksum of its name and shape.

    Stored files depend on this choice of values. Quantised and sharded tensors are left out.
    """
    records = []
    for name, tensor in tensors:
        if is_unquantized(tensor) and tensor.numel() and not isinstance(tensor, DTensor):
            own_name = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
            key = zlib.crc32(f"{own_name} {list(tensor.shape)}".encode())
            size = tensor.numel()
            # The checksum also serves as an offset, so that each tensor is sampled at other positions.
            positions = [(key + index * size // _VALUES_PER_TENSOR) % size for index in range(_VALUES_PER_TENSOR)]
            records.append((key, tensor.detach().take(torch.tensor(positions, device=tensor.device)).tolist()))
    # Of a model with many tensors, those with the lowest checksums are kept, whatever order they came in.
    return base64.b64encode(np.array(sorted(records)[:_MAX_TENSORS], _RECORD).tobytes()).decode()


def frozen_sample(model: nn.Module) -> str:
    """Return a sample of the frozen weights.

    This package's own modules keep the sample that they took when they loaded their base model, and that is returned.
    """
    if hasattr(model, BASE_SAMPLE):
        return getattr(model, BASE_SAMPLE)
    frozen = ((name, tensor) for name, tensor in model.named_parameters() if not tensor.requires_grad)
    # peft keeps the original of a module that it trains whole, and does not run it.
    return sample_tensors((name, tensor) for name, tensor in frozen if ".original_module." not in name)


def is_same_base(first: str | None, second: str | None, tolerated_share: float = 0) -> bool:
    """Return whether the tensors that both samples have agree up to rounding. A missing sample always agrees.

    Up to ``tolerated_share`` of those tensors, a fraction from 0 to 1, may differ.
    """
    ours = _decode(first)
    theirs = _decode(second)
    differing = [
        not np.allclose(ours[key], theirs[key], _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING, equal_nan=True)
        for key in ours.keys() & theirs.keys()
    ]
    return sum(differing) <= tolerated_share * len(differing)


def is_base_of(model: nn.Module, sample: str | None) -> bool:
    """Return whether a stored ``sample`` is that of the model's frozen weights."""
    tolerated_share = 0 if hasattr(model, BASE_SAMPLE) else _UNUSED_SHARE
    return is_same_base(sample, frozen_sample(model), tolerated_share)


def _decode(sample: str | None) -> Mapping[int, np.ndarray]:
    """Return the sampled values of each tensor, by the checksum of its name and shape."""
    try:
        records = np.frombuffer(base64.b64decode(sample or "", validate=True), _RECORD)
    except (ValueError, TypeError) as error:
        raise InputError(f"The entry {BASE_SAMPLE} of a saved file is damaged. Copy the file again.") from error
    return dict(zip(records["key"].tolist(), records["values"], strict=True))
