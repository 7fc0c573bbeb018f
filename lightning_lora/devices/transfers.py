"""Moving tensors between the host and an accelerator, with as few waits as possible."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_lora.compat.torch import change_count
from lightning_lora.devices.capabilities import uses_pinned_memory

K = TypeVar("K")

_ORIGIN = "lightning_lora_origin"
"""The attribute in which a tensor that :func:`send` has made keeps its :class:`_Origin`."""


class _Origin(NamedTuple):
    """The host's tensor that a device's tensor was copied from, and how often each had been changed by then."""

    tensor: Tensor
    change_counts: tuple[int | None, int | None]


class _SendableBatch(dict[Any, Tensor]):
    """A batch with a method ``to``, which Lightning calls in place of moving each tensor by itself."""

    def to(self, device: torch.device, **_options: Any) -> dict[Any, Tensor]:
        return send_batch(self, torch.device(device))


def sendable(batch: Any) -> Any:
    """Return a plain dictionary of tensors as one that a Trainer moves with :func:`send`. Leave any other batch."""
    is_plain = type(batch) is dict and all(type(value) is Tensor for value in batch.values())
    return _SendableBatch(batch) if is_plain else batch


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on ``device``, without waiting. :func:`on_host` can then read it without waiting too."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    sent = _copy(tensor, device)
    setattr(sent, _ORIGIN, _Origin(tensor, (change_count(tensor), change_count(sent))))
    return sent


def send_batch(batch: Mapping[K, Tensor], device: torch.device) -> dict[K, Tensor]:
    """Return the batch with :func:`send` applied to each tensor."""
    return {name: send(tensor, device) for name, tensor in batch.items()}


def on_host(tensor: Tensor) -> Tensor:
    """Return the tensor's values on the CPU. This waits, unless :func:`send` made the tensor and it is unchanged."""
    origin: _Origin | None = getattr(tensor, _ORIGIN, None)
    if origin is None or None in origin.change_counts:
        return tensor.cpu()
    is_unchanged = origin.change_counts == (change_count(origin.tensor), change_count(tensor))
    return origin.tensor if is_unchanged else tensor.cpu()


def move_together(tensors: Mapping[K, Tensor], device: torch.device) -> dict[K, Tensor]:
    """Return the tensors on ``device``, after one copy for each dtype. Those that are there already stay as they are.

    The tensors that were copied together are views of one buffer.
    """
    moved = dict(tensors)
    groups = defaultdict(list)
    for key, tensor in moved.items():
        if tensor.device.type != device.type:
            groups[tensor.dtype].append(key)
    for keys in groups.values():
        buffer = _copy(torch.cat([moved[key].flatten() for key in keys]), device)
        for key, part in zip(keys, buffer.split([moved[key].numel() for key in keys]), strict=True):
            moved[key] = part.view(moved[key].shape)
    return moved


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and uses_pinned_memory(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
