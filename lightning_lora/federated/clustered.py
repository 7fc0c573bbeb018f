"""The default aggregator: averaging with momentum and a correction for drift, in clusters that split on a conflict.

A client's *update* is the change that its training made to the weights in one round. Its *drift* is how far its update
was from the mean update of its *cluster*, the group of clients with which it shares a model. A client's *memberships*
are its shares in the clusters, which sum to 1.

``state`` holds these arrays:

- ``memberships``, of shape ``(clients, clusters)``.
- ``model/<cluster>/<name>``, a cluster's weights.
- ``step/<cluster>/<name>``, the change of those weights in the last round in which the cluster trained.
- ``drift/<client>/<name>``, in bfloat16, for each client that took part in the last round.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator, Weighting
from lightning_lora.federated.arrays import Arrays, Client, Upload, is_running_statistic, leading_block
from lightning_lora.federated.conflicts import is_label_skew, opposed_group

_DEFAULT_MAX_CLUSTERS = 8


class Clustered(Aggregator):
    """Averages the updates of clients who agree, and gives groups of clients who conflict a model each.

    Clients start from a point ahead of their cluster's model, along its last step. This is Nesterov's momentum, as in
    FedACG (Kim et al., arXiv 2201.03172). While it trains, a client cancels the drift that it showed in the last round,
    which is the idea of SCAFFOLD (Karimireddy et al., arXiv 1910.06378) in a form that suits any optimizer.

    Args:
        server_momentum: Share of a cluster's last step by which its clients start ahead of its model.
        drift_correction: Whether clients cancel their drift. The server then keeps half an adapter's bytes for each
            client of a round.
        max_clusters: Highest number of clusters. By default it is 8 if the model has a trained head with biases.
            Otherwise it is 1, because a conflict could not be told from a mere difference in the clients' classes.
    """

    mixes_ranks = True  # Clients may have lower ranks than the adapter.
    shares_scale = True  # Such clients keep the adapter's scale, and do not use their own lora_alpha / r.

    def __init__(
        self,
        server_momentum: float = 0.6,
        drift_correction: bool = True,
        max_clusters: int | None = None,
        weighting: Weighting = "rows",
    ) -> None:
        super().__init__(weighting)
        if not 0 <= server_momentum < 1:
            raise InputError(f"federated.server_momentum is {server_momentum}; give a value from 0 to below 1.")
        require_positive("federated.max_clusters", max_clusters)
        self._momentum = server_momentum
        self._corrects_drift = drift_correction
        self._given_max_clusters = max_clusters
        self.needs_only_mean = max_clusters == 1 and not drift_correction

    def setup(self, initial: Arrays, clients: Sequence[Client], everyone: Client, seed: int = 0) -> None:
        super().setup(initial, clients, everyone, seed)
        self._names = list(initial)
        # Running statistics are only averaged, since a step beyond the mean could make a variance negative.
        self._trained_names = [name for name in initial if not is_running_statistic(name)]
        head = self.full_parameters
        has_biases = any(name.endswith("bias") for name in head) and any(initial[name].ndim > 1 for name in head)
        self._max_clusters = self._given_max_clusters or (_DEFAULT_MAX_CLUSTERS if has_biases else 1)
        self.state = {"memberships": torch.ones(len(clients), 1, dtype=torch.float64)}
        self.state |= {f"model/0/{name}": array for name, array in initial.items()}
        self.state |= {f"step/0/{name}": torch.zeros_like(initial[name]) for name in self._trained_names}

    @property
    def clusters(self) -> int:
        """The number of clusters so far."""
        return self.state["memberships"].shape[1]

    def model(self, client: Client) -> Arrays:
        """Return the model of a client's cluster. The global model is the mean of the clusters' weights."""
        return self.slice_to_ranks(self._mixed("model", self._names, self.memberships(client)), client)

    def cluster_model(self, cluster: int) -> Arrays:
        """Return the model of one cluster."""
        return {name: self.state[f"model/{cluster}/{name}"] for name in self._names}

    def start(self, client: Client, round: int) -> Arrays:
        return self.slice_to_ranks(self._look_ahead(self.memberships(client)), client)

    def drift(self, client: Client) -> Arrays:
        names = {name: f"drift/{client.index}/{name}" for name in self._trained_names}
        return {name: self.state[key] for name, key in names.items() if key in self.state}

    def client_state(self, client: Client) -> Arrays:
        return {f"drift/{client.index}/{name}": array for name, array in self.drift(client).items()}

    def download(self, client: Client, round: int) -> Arrays:
        drift = {f"drift/{name}": array for name, array in self.drift(client).items()}
        return {**self.start(client, round), **drift}

    def upload(self, client: Client, trained: Arrays) -> Arrays:
        """Add back the drift that the client has cancelled, so that the upload shows only what its rows taught it."""
        return {**trained, **{name: trained[name] + drift for name, drift in self.drift(client).items()}}

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        # Clients with the same memberships started from the same weights.
        memberships = [self.memberships(upload.client) for upload in uploads]
        shared_starts = {tuple(shares): self._look_ahead(shares) for shares in set(map(tuple, memberships))}
        updates = [
            _Update(upload, shared_starts[tuple(shares)]) for upload, shares in zip(uploads, memberships, strict=True)
        ]

        self.state = {key: array for key, array in self.state.items() if not key.startswith("drift/")}
        for update in updates:
            self._assign_if_undecided(update)
        for cluster in range(self.clusters):
            self._split_if_opposed(cluster, self._members(cluster, updates))
        for cluster in range(self.clusters):
            if members := self._members(cluster, updates):
                self._update_cluster(cluster, members)
        self.notes["clusters"] = self.clusters

    def _members(self, cluster: int, updates: Sequence["_Update"]) -> list["_Update"]:
        return [update for update in updates if self.memberships(update.client)[cluster] == 1]

    def _mixed(self, kind: str, names: Sequence[str], memberships: Sequence[float]) -> dict[str, Tensor]:
        """Return the clusters' arrays of one kind, ``model`` or ``step``, averaged by these memberships."""
        shares = {cluster: share for cluster, share in enumerate(memberships) if share}
        if len(shares) == 1:
            (cluster,) = shares
            return {name: self.state[f"{kind}/{cluster}/{name}"] for name in names}
        return {
            name: torch.stack(
                [share * self.state[f"{kind}/{cluster}/{name}"] for cluster, share in shares.items()]
            ).sum(0)
            for name in names
        }

    def _look_ahead(self, memberships: Sequence[float]) -> dict[str, Tensor]:
        """Return the weights from which a client with these memberships trains, at the adapter's own ranks."""
        arrays = self._mixed("model", self._names, memberships)
        for name, step in self._mixed("step", self._trained_names, memberships).items():
            arrays[name] = arrays[name].add(step, alpha=self._momentum)
        return arrays

    @property
    def _compared_names(self) -> list[str]:
        """The arrays by which clients are compared: the head's if the model has one, and else the LoRA factors."""
        return [name for name in self._trained_names if name in self.full_parameters] or self._trained_names

    def _assign_if_undecided(self, update: "_Update") -> None:
        """Put a client that was absent when its cluster split into the part towards which its update points most."""
        candidates = [cluster for cluster, share in enumerate(self.memberships(update.client)) if share]
        if len(candidates) == 1:
            return

        def alignment(cluster: int) -> float:
            model = self.cluster_model(cluster)
            return sum(float((update.padded(name) * model[name]).sum()) for name in self._compared_names)

        memberships = self.state["memberships"].clone()
        memberships[update.client.index] = 0
        memberships[update.client.index, max(candidates, key=alignment)] = 1
        self.state["memberships"] = memberships

    def _split_if_opposed(self, cluster: int, members: Sequence["_Update"]) -> None:
        """Move one of two groups of members whose updates conflict into a new cluster, with a copy of the model."""
        if self.clusters >= self._max_clusters or not members:
            return
        gram = torch.zeros(len(members), len(members), dtype=torch.float64)
        for name in self._compared_names:
            stacked = _stack_updates(members, name).flatten(1)
            gram += stacked @ stacked.T
        group = opposed_group(gram)
        if group is None:
            return
        stacks = (_stack_updates(members, name) for name in self._compared_names)
        if is_label_skew(stacked[group].mean(0) - stacked[~group].mean(0) for stacked in stacks):
            return

        new = self.clusters
        for kind, names in (("model", self._names), ("step", self._trained_names)):
            self.state |= {f"{kind}/{new}/{name}": self.state[f"{kind}/{cluster}/{name}"] for name in names}
        # An absent client is shared between the two parts until it next takes part.
        moved = self.state["memberships"][:, cluster] / 2
        moved[[update.client.index for update in members]] = group.double()
        memberships = torch.cat([self.state["memberships"], moved[:, None]], 1)
        memberships[:, cluster] -= moved
        self.state["memberships"] = memberships

    def _update_cluster(self, cluster: int, members: Sequence["_Update"]) -> None:
        """Move a cluster's model by its members' mean update, and record the step and each member's drift."""
        start = self._look_ahead([float(other == cluster) for other in range(self.clusters)])
        weights = self.weights(update.client for update in members)
        for name in self._names:
            changes = [update.of(name) for update in members]
            mean = _mean_of_blocks(changes, weights, start[name])
            previous = self.state[f"model/{cluster}/{name}"]
            self.state[f"model/{cluster}/{name}"] = start[name] + mean
            if is_running_statistic(name):
                continue
            self.state[f"step/{cluster}/{name}"] = start[name] + mean - previous
            if self._corrects_drift:
                for update, change in zip(members, changes, strict=True):
                    drift = change - mean[leading_block(change)]
                    self.state[f"drift/{update.client.index}/{name}"] = drift.bfloat16()


class _Update:
    """A client's update, computed one array at a time, since the upload may be on disk."""

    def __init__(self, upload: Upload, start: Arrays) -> None:
        self.client = upload.client
        self._trained = upload.arrays
        self._start = start

    def of(self, name: str) -> Tensor:
        """Return the change of an array. A LoRA factor has the client's rank."""
        trained = self._trained[name]
        return trained - self._start[name][leading_block(trained)]

    def padded(self, name: str) -> Tensor:
        """Return the change of an array, with zeros for the ranks that the client does not have."""
        change = self.of(name)
        padded = torch.zeros_like(self._start[name])
        padded[leading_block(change)] = change
        return padded


def _stack_updates(updates: Sequence[_Update], name: str) -> Tensor:
    return torch.stack([update.padded(name) for update in updates])


def _mean_of_blocks(blocks: Sequence[Tensor], weights: Sequence[float], like: Tensor) -> Tensor:
    """Average leading blocks of an array like ``like``, each entry over the blocks that have it. Others are 0."""
    total = torch.zeros_like(like)
    total_weight = torch.zeros_like(like)
    for block, weight in zip(blocks, weights, strict=True):
        total[leading_block(block)].add_(block, alpha=weight)
        total_weight[leading_block(block)] += weight
    return (total / total_weight).where(total_weight > 0, 0)
