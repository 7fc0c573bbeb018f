"""The server's side of federated training: aggregating a round, saving its state, and handing out models.

In each *round*, every client sends its trained tensors to the server as an *upload*. Its *update* is the change from
the weights that it started with. The update's *gain* is how much it lowers the loss of rows that the user trusts, and
the client's *contribution* is that gain divided by the update's norm.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from lightning_lora.core.text import listing
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.arrays import Arrays, Client, Upload, byte_count
from lightning_lora.federated.clustered import Clustered
from lightning_lora.federated.fedhft import FedHFT
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.round_state import Metrics, RoundMetrics
from lightning_lora.federated.updates import aggregation_error, client_update, update_norm
from lightning_lora.federated.upload_buffer import UploadBuffer

GainFunction = Callable[[Arrays, Sequence[Arrays]], list[float]]
"""Takes the global model and some updates, and returns by how much each update would lower the trusted rows' loss."""


def set_up_aggregator(
    aggregator: Aggregator, sizes: Mapping[str, int], view: LoRAView, client_ranks: Sequence[int] | None, seed: int
) -> None:
    """Introduce the clients to an aggregator, and start it from the module's current weights.

    ``sizes`` has each client's number of rows, by its name. ``client_ranks`` is repeated over the clients. By default
    they all have the adapter's rank.
    """
    adapter_rank = max(view.ranks.values())
    client_ranks = client_ranks or [adapter_rank]
    if min(client_ranks) <= 0 or max(client_ranks) > adapter_rank or len(client_ranks) > len(sizes):
        raise InputError(
            f"federated.client_ranks is {client_ranks}; give ranks from 1 to the adapter's {adapter_rank} "
            f"(model.lora.r), for at most the {len(sizes)} clients."
        )
    clients = []
    for index, (name, rows) in enumerate(sizes.items()):
        client_rank = client_ranks[index % len(client_ranks)]
        ranks = {layer: min(rank, client_rank) for layer, rank in view.ranks.items()}
        scales = view.scales if aggregator.shares_scale else view.scales_at(ranks)
        clients.append(Client(index, name, rows, ranks, scales))
    everyone = Client(None, "global", sum(sizes.values()), view.ranks, view.scales)
    aggregator.setup(view.read(), clients, everyone, seed)


def set_client_rows(aggregator: Aggregator, sizes: Mapping[str, int]) -> None:
    """Change the numbers of rows by which the named clients are weighted. A real site may join late, or gain rows."""
    aggregator.clients = [replace(client, rows=sizes.get(client.name, client.rows)) for client in aggregator.clients]
    aggregator.everyone = replace(aggregator.everyone, rows=sum(client.rows for client in aggregator.clients))


def aggregate_round(
    aggregator: Aggregator, uploads: Sequence[Upload], round_: int, buffer: UploadBuffer, gains: GainFunction | None
) -> RoundMetrics:
    """Aggregate a round's uploads, and measure the traffic, the aggregation error and each client's contribution.

    Args:
        aggregator: The aggregator, whose state is updated.
        uploads: One upload for each client that took part.
        round_: The round's index, from 0.
        buffer: Holds the clients' updates while they are measured.
        gains: Measures each update on trusted rows. Without it, there are no contributions.
    """
    previous = copy.copy(aggregator)
    previous.state = dict(aggregator.state)
    rejected = aggregator.receive(uploads, round_)

    clients: dict[int, Metrics] = {}
    for upload in uploads:
        clients[upload.client.index or 0] = {
            "bytes_up": byte_count(upload.arrays),
            "bytes_down": byte_count(previous.download(upload.client, round_)),
            "rejected": rejected.get(upload.client.name),
        }
    overall: Metrics = {
        "bytes_up": sum(client["bytes_up"] for client in clients.values()),
        "bytes_down": sum(client["bytes_down"] for client in clients.values()),
        "rejected": len(rejected),
        **aggregator.notes,
    }

    valid = [upload for upload in uploads if upload.client.name not in rejected]
    if valid:
        everyone = aggregator.everyone
        updates = [buffer.put(client_update(upload, previous.start(upload.client, round_))) for upload in valid]
        weights = aggregator.weights(upload.client for upload in valid)
        before = previous.model(everyone)
        overall["aggregation_error"] = aggregation_error(before, aggregator.model(everyone), everyone, updates, weights)
        if gains is not None:
            for upload, update, gain in zip(valid, updates, gains(before, updates), strict=True):
                norm = update_norm(update, list(everyone.ranks))
                clients[upload.client.index or 0] |= {"contribution": gain / norm if norm else 0.0, "gain": gain}
    return RoundMetrics({f"federated/{name}": value for name, value in overall.items()}, clients)


def server_state(aggregator: Aggregator) -> dict[str, Any]:
    """Return all that :func:`restore_server` needs, as plain values and tensors."""
    clients = [asdict(client) for client in (*aggregator.clients, aggregator.everyone)]
    return {"arrays": dict(aggregator.state), "clients": clients, "seed": aggregator.seed}


def restore_server(aggregator: Aggregator, state: Mapping[str, Any], module_arrays: Arrays) -> None:
    """Put an aggregator back into a saved state. ``module_arrays`` only gives the shapes of the trained weights."""
    *clients, everyone = (Client(**client) for client in state["clients"])
    aggregator.setup(module_arrays, clients, everyone, state["seed"])
    aggregator.state = {name: array.cpu() for name, array in state["arrays"].items()}


def has_same_clients(aggregator: Aggregator, state: Mapping[str, Any]) -> bool:
    """Return whether a saved state has the clients of ``aggregator``, whatever their sizes, and as many clusters."""
    saved, own = ([client | {"rows": 0} for client in each["clients"]] for each in (state, server_state(aggregator)))
    if saved != own:
        return False
    # FedHFT's number of clusters is an option, while the default aggregator's grows during a run.
    return not isinstance(aggregator, FedHFT) or state["arrays"]["memberships"].shape[1] == aggregator.clusters


def cluster_count(aggregator: Aggregator) -> int:
    """Return the number of clusters that have a model of their own. It is 0 for an aggregator without clusters."""
    return aggregator.clusters if isinstance(aggregator, Clustered | FedHFT) else 0


def cluster_memberships(aggregator: Aggregator) -> Tensor | None:
    """Return each client's share in each cluster, with shape ``(clients, clusters)``, if there are several clusters."""
    memberships = aggregator.state.get("memberships")
    return memberships if memberships is not None and memberships.shape[1] > 1 else None


def model_arrays(
    aggregator: Aggregator, *, client: str | int | None = None, cluster: int | None = None
) -> tuple[Arrays, Mapping[str, float]]:
    """Return the arrays and scales of the named client's model, of a cluster's, or by default of the global model."""
    if client is not None and cluster is not None:
        raise InputError("Both a client and a cluster are named. Export one at a time.")
    if cluster is not None:
        if not isinstance(aggregator, Clustered | FedHFT) or not 0 <= cluster < aggregator.clusters:
            raise InputError(
                f"The cluster is {cluster}, and the run has {cluster_count(aggregator)}, which are numbered from 0."
            )
        return aggregator.cluster_model(cluster), aggregator.everyone.scales
    if client is None:
        return aggregator.model(aggregator.everyone), aggregator.everyone.scales
    by_name = {each.name: each for each in aggregator.clients}
    if str(client) not in by_name:
        raise InputError(f"The client is {client!r}, and the run has {listing(map(repr, by_name), 20)}. Name one.")
    chosen = by_name[str(client)]
    return aggregator.model(chosen), chosen.scales
