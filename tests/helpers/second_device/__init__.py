"""A second device, ``standin:0``, for a machine that has only a CPU. It refuses what CUDA refuses.

It catches mixed devices in an operator, ``.numpy()``, a CPU's generator, hooks that assume the caller's thread, the
branches for accelerators, and CUDA's rules of autocast. It also counts how often a GPU would make the host wait. It
cannot show kernels, speed, real memory, streams, NCCL or bitsandbytes.

A device cannot be removed from a process again, so this file registers nothing. Tests call :func:`on_second_device`.
To run a command on the device and list its waits, give ``python -m tests.helpers.second_device`` the arguments of
``lightning-lora``.
"""

from importlib import import_module

import pytest
import torch

from tests.helpers.processes import in_new_process


def on_second_device(function, *args):
    """Return ``function(backend, *args)``, run in a new process in which the device is the machine's accelerator.

    ``backend`` is the module ``tests.helpers.second_device.backend``.
    """
    if torch.cuda.is_available():
        pytest.skip("A process can have only one kind of accelerator, and this machine has a real one.")
    return in_new_process(_call_with_backend, function, args)


def install():
    """Register the device with PyTorch and with Lightning, and return the module that implements it."""
    import_module(f"{__name__}.accelerator")
    return import_module(f"{__name__}.backend")


def _call_with_backend(function, args):
    return function(install(), *args)
