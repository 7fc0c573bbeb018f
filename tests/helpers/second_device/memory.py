"""Showing the same memory as a tensor of the CPU and as one of the second device."""

import ctypes

import torch

CPU = torch.device("cpu")
_DLPACK_PRIVATE_USE = 12
_DEVICE_OFFSET = 8
"""In DLPack's structure of a tensor, the device's code and index follow the pointer to the data."""

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_storage(storage):
    """Return the memory of a CPU's storage as the device's."""
    whole = torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage if storage.nbytes() else torch.UntypedStorage(1))
    return _relabelled(whole).untyped_storage()


def host_storage(storage):
    """Return the memory of the device's storage as the CPU's. The result does not keep that memory alive."""
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())


def as_device_tensor(tensor):
    """Return a tensor of the device that shows the memory of a CPU's tensor."""
    empty = _relabelled(torch.empty(1, dtype=tensor.dtype, device=CPU))
    return point_at(empty, tensor.resolve_conj().resolve_neg())


def as_host_tensor(tensor):
    """Return a tensor of the CPU that shows the memory of any tensor."""
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = host_storage(tensor.untyped_storage())
    empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def point_at(tensor, target):
    """Make ``tensor``, of the device, show the memory of ``target``, of the CPU. Return it."""
    place = device_storage(target.untyped_storage()), target.storage_offset(), target.shape, target.stride()
    return with_cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset, tensor, *place)


def with_cpu_kernel(operator, *args, **kwargs):
    """Apply an operator that touches no values, such as a view, to tensors of the device."""
    return operator._op_dk(torch.DispatchKey.CPU, *args, **kwargs)


def _relabelled(tensor):
    capsule = torch._C._to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + _DEVICE_OFFSET)
    device[:] = _DLPACK_PRIVATE_USE, 0
    return torch._C._from_dlpack(capsule)
