"""The few collectives that spread a computation over processes. In one process they do nothing."""

from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    """This process's place among those that share the work. Every rank must make the same calls in the same order.

    Tensors travel by way of ``device``, as NCCL needs, and come back on the device that they came from. Curvature is
    fitted there too.
    """

    rank: int = 0
    world_size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device is immutable)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.world_size == 1:
            return tensor
        total = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """The source's tensor. The other ranks pass one of the same shape and type, which may be overwritten."""
        if self.world_size == 1:
            return tensor
        shared = tensor.to(self.device).contiguous()
        dist.broadcast(shared, source)
        return shared.to(tensor.device)

    def concatenate(self, tensor: Tensor) -> Tensor:
        """Every rank's rows, in rank order. A rank may have none."""
        if self.world_size == 1:
            return tensor
        parts = [
            self.broadcast(tensor if rank == self.rank else tensor.new_empty(length, *tensor.shape[1:]), rank)
            if length
            else tensor[:0]
            for rank, length in enumerate(self.all_gather_object(len(tensor)))
        ]
        return torch.cat(parts)

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's small Python value, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values


SINGLE_PROCESS = DistributedContext()


def with_float64(device: torch.device) -> torch.device:
    """``device``, or the CPU in place of Apple's GPU, which has no float64."""
    return torch.device("cpu") if device.type == "mps" else device
