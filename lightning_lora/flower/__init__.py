"""Carrying the messages of ``lightning_lora.sites`` on Flower's deployment runtime. Only this package imports Flower.

Importing it turns off Flower's telemetry, update check and installing of packages, in this process and in all that it
starts. Flower reads some of those settings only when it is imported itself.
"""

import os
from importlib.util import find_spec

from lightning_lora.errors import InputError

if find_spec("flwr") is None:
    raise InputError("Training across sites needs Flower. Install it with: pip install 'lightning-lora[flower]'")

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1"
)
