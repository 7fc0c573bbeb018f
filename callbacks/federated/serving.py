"""The server's part of a round, which the first process plays."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from lightning_lora.callbacks.federated.clients import Clients
from lightning_lora.core.text import listing
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Arrays, Client, Upload, byte_count
from lightning_lora.federated.fedhft import FedHFT
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.updates import aggregation_error, length_of, update_of
from lightning_lora.federated.upload_buffer import UploadBuffer

Figures = dict[str, Any]
Gains = Callable[[Arrays, Sequence[Arrays]], list[float]]
"""The global model and some updates -> what each would gain."""


class Outcome(NamedTuple):
    """The round's figures, and each participant's by index."""

    overall: Figures
    clients: dict[int, Figures]


def described_clients(
    clients: Clients, view: LoRAView, client_ranks: Sequence[int] | None, shares_scale: bool
) -> tuple[list[Client], Client]:
    """As an aggregator knows them; and one that stands for them all."""
    names, sizes, most = clients.names, clients.sizes, max(view.ranks.values())
    wanted = client_ranks or [most]
    if not 0 < min(wanted) <= max(wanted) <= most or len(wanted) > len(names):
        raise InputError(
            f"federated.client_ranks is {wanted}; give ranks from 1 to the adapter's {most} (model.lora.r), for at "
            f"most the {len(names)} clients."
        )
    ranks = [{layer: min(own, rank) for layer, own in view.ranks.items()} for rank in wanted]
    scales = [view.scales if shares_scale else view.scales_at(own) for own in ranks]
    each = [Client(i, names[i], sizes[i], ranks[i % len(ranks)], scales[i % len(ranks)]) for i in range(len(names))]
    return each, Client(None, "global", sum(sizes), view.ranks, view.scales)


def serve(
    aggregator: Aggregator, uploads: Sequence[Upload], round_: int, shelf: UploadBuffer, gains: Gains | None
) -> Outcome:
    earlier, everyone = copy.copy(aggregator), aggregator.everyone
    earlier.state = dict(aggregator.state)
    rejected = aggregator.receive(uploads, round_)
    clients: dict[int, Figures] = {
        upload.client.index or 0: {
            "bytes_up": byte_count(upload.arrays),
            "bytes_down": byte_count(earlier.download(upload.client, round_)),
            "rejected": rejected.get(upload.client.name),
        }
        for upload in uploads
    }
    overall: Figures = {name: sum(own[name] for own in clients.values()) for name in ("bytes_up", "bytes_down")}
    overall |= {"rejected": len(rejected), **aggregator.notes}
    if sound := [upload for upload in uploads if upload.client.name not in rejected]:
        updates = [shelf.put(update_of(upload, earlier.start(upload.client, round_))) for upload in sound]
        before, weights = earlier.model(everyone), aggregator.weights(upload.client for upload in sound)
        overall["aggregation_error"] = aggregation_error(before, aggregator.model(everyone), everyone, updates, weights)
        for upload, update, gain in zip(sound, updates, gains(before, updates) if gains else (), strict=False):
            length = length_of(update, list(everyone.ranks))
            clients[upload.client.index or 0] |= {"contribution": gain / length if length else 0.0, "gain": gain}
    return Outcome(overall, clients)


def server_state(aggregator: Aggregator) -> dict[str, Any]:
    clients = [asdict(client) for client in (*aggregator.clients, aggregator.everyone)]
    return {"arrays": dict(aggregator.state), "clients": clients, "seed": aggregator.seed}


def restore_server(aggregator: Aggregator, state: Mapping[str, Any], like: Arrays) -> None:
    """``like`` has the shapes of the adapter as it is trained."""
    *clients, everyone = (Client(**client) for client in state["clients"])
    aggregator.setup(like, clients, everyone, state["seed"])
    aggregator.state = {name: array.cpu() for name, array in state["arrays"].items()}


def model_of(
    aggregator: Aggregator, client: str | int | None, cluster: int | None
) -> tuple[Arrays, Mapping[str, float]]:
    """The arrays and scales of a client, by name; of a cluster; or else of the global model."""
    if client is not None and cluster is not None:
        raise InputError("Both a client and a cluster are named. Export one at a time.")
    if cluster is not None:
        if not isinstance(aggregator, FedHFT) or not 0 <= cluster < aggregator.clusters:
            raise InputError(f"The cluster is {cluster}, and the run has {getattr(aggregator, 'clusters', 0)}, from 0.")
        return aggregator.cluster_model(cluster), aggregator.everyone.scales
    known = {found.name: found for found in aggregator.clients}
    if client is not None and str(client) not in known:
        raise InputError(f"The client is {client!r}, and the run has {listing(map(repr, known), 20)}. Name one.")
    chosen = aggregator.everyone if client is None else known[str(client)]
    return aggregator.model(chosen), chosen.scales
