"""Federated LoRA: the server's aggregation rules, written over named arrays.

Nothing here knows of Lightning, or of how the arrays travel between the clients and the server.

A *client* is a party that has training rows of its own. In each *round*, the clients train the adapter and send the
result, their *upload*, to the *server*. The server's *aggregator* combines the uploads into the *global model*.
"""

from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Client, Upload
from lightning_lora.federated.averaging import FedAdam, FedAvg, FedExLoRA, FedProx, FFALoRA, HetLoRA
from lightning_lora.federated.clustered import Clustered
from lightning_lora.federated.fedhft import FedHFT
from lightning_lora.federated.stacking import FlexLoRA, FLoRA

__all__ = [
    "Aggregator",
    "Client",
    "Clustered",
    "FFALoRA",
    "FLoRA",
    "FedAdam",
    "FedAvg",
    "FedExLoRA",
    "FedHFT",
    "FedProx",
    "FlexLoRA",
    "HetLoRA",
    "Upload",
]
