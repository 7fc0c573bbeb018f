"""Importing this makes a Trainer of one process choose the second device, as it would a GPU."""

import torch
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector as Connector

from lightning_lora.devices.capabilities import PINNING_DEVICE_TYPES
from tests.helpers.second_device.backend import DEVICE, NAME


class SecondAccelerator(CPUAccelerator):
    """The accelerator of the second device."""

    def setup_device(self, device):
        pass

    @staticmethod
    def parse_devices(devices):
        return len(devices) if isinstance(devices, list) else int(devices)

    @staticmethod
    def get_parallel_devices(devices):
        return [DEVICE] * devices


def _choose_strategy(connector, usual=Connector._choose_strategy):
    return SingleDeviceStrategy(DEVICE) if connector._parallel_devices == [DEVICE] else usual(connector)


def _choose_precision(connector, usual=Connector._check_and_init_precision):
    """Return mixed precision for this device. Lightning's own choice is only ever for the CPU or for CUDA."""
    precision = connector._precision_flag
    if connector._parallel_devices != [DEVICE] or precision not in ("16-mixed", "bf16-mixed"):
        return usual(connector)
    scaler = torch.amp.GradScaler(NAME) if precision == "16-mixed" else None
    return connector._precision_plugin_flag or MixedPrecision(precision, NAME, scaler)


AcceleratorRegistry.register(NAME, SecondAccelerator)
Connector._choose_auto_accelerator = staticmethod(lambda: NAME)
Connector._choose_strategy = _choose_strategy
Connector._check_and_init_precision = _choose_precision
PINNING_DEVICE_TYPES.add(NAME)
