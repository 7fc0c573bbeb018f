"""What a device supports, how much memory it has free, and its random state."""

from contextlib import AbstractContextManager

import torch

CPU = torch.device("cpu")

PINNING_DEVICE_TYPES = {"cuda", "xpu"}
"""The kinds of device that copy from pinned memory while the host goes on."""


def default_device() -> torch.device:
    """Return the machine's accelerator if it has one, and else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or CPU


def uses_pinned_memory(device: torch.device) -> bool:
    """Return whether tensors for this device should be pinned."""
    return device.type in PINNING_DEVICE_TYPES


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether the device is an accelerator that computes in bfloat16 without emulating it."""
    if device.type == "cuda" and torch.version.hip is None:  # `is_bf16_supported` asks only the current GPU.
        return torch.cuda.get_device_capability(device) >= (8, 0)
    is_supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return is_supported is not None and is_supported(including_emulation=False)


def free_memory(device: torch.device) -> int | None:
    """Return an accelerator's free bytes, including those that PyTorch has reserved and is not using.

    The result is ``None`` for a device that uses the main memory, such as the CPU or Apple's GPU.
    """
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return None
    free, _total = backend.mem_get_info(device)
    return free + backend.memory_reserved(device) - backend.memory_allocated(device)


def forked_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Return a context after which PyTorch's generators for the CPU and for ``device`` are as they were before."""
    accelerators = [] if device.type == "cpu" else [device]
    return torch.random.fork_rng(accelerators, device_type=device.type)
