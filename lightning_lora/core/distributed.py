"""The few collective operations that spread a computation over processes. In a single process they do nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

K = TypeVar("K")
T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    """This process's place among those that share the work. Every rank must make the same calls in the same order.

    Attributes:
        rank: The index of this process.
        world_size: The number of processes.
        device: The device through which tensors are sent, as NCCL requires. A result comes back on the device of the
            input. Influence scoring also uses this device to fit its approximation of the Hessian.
    """

    rank: int = 0
    world_size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device is immutable)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of every rank's tensor. The input is not changed."""
        if self.world_size == 1:
            return tensor
        total = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Return the ``tensor`` of the rank ``source`` on every rank.

        Every other rank must pass a tensor of the same shape and dtype, whose contents may be overwritten.
        """
        if self.world_size == 1:
            return tensor
        shared = tensor.to(self.device).contiguous()
        dist.broadcast(shared, source)
        return shared.to(tensor.device)

    def concatenate(self, tensor: Tensor) -> Tensor:
        """Concatenate every rank's tensor along the first dimension, in rank order. A rank's tensor may be empty."""
        if self.world_size == 1:
            return tensor
        parts = [tensor[:0]]  # With this empty part, `torch.cat` works even if every rank's tensor is empty.
        for rank, length in enumerate(self.all_gather_object(len(tensor))):
            if length:
                part = tensor if rank == self.rank else tensor.new_empty(length, *tensor.shape[1:])
                parts.append(self.broadcast(part, rank))
        return torch.cat(parts)

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's small Python value, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_gather_dict(self, entries: Mapping[K, T]) -> dict[K, T]:
        """Merge every rank's small dictionary into one."""
        return {key: value for part in self.all_gather_object(entries) for key, value in part.items()}


SINGLE_PROCESS = DistributedContext()


def float64_device(device: torch.device) -> torch.device:
    """Return a device that supports float64: ``device`` itself, or the CPU in place of Apple's GPU."""
    return torch.device("cpu") if device.type == "mps" else device
