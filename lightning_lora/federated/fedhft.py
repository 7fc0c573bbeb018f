"""FedHFT (Ilhan et al., arXiv 2510.14054): clients send part of their update, and mix the models of clusters.

The server groups similar clients into *clusters*, and a client's *memberships* are its shares in them, which sum to 1.
In this module, *rows* are rows of a weight matrix, and not examples. A *resource level* is a group of clients that send
the same fraction of those rows.

The server keeps each cluster's accumulated update as a *correction*: two low-rank factors, whose product is added to a
layer's frozen weight. A *head* here is all the parameters that are trained in full, such as a classifier's.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_lora.core.seeds import derived_seed
from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator, StateRank, Weighting, parse_state_rank
from lightning_lora.federated.arrays import Arrays, Client, Upload, adapter_product, correction_arrays, get_correction
from lightning_lora.federated.clustering import fit_memberships
from lightning_lora.federated.lowrank import LowRank, exact_sum, stack, truncated_svd
from lightning_lora.federated.partition import assign_levels

_MIN_MEMBERSHIP = 1e-3
"""A smaller membership counts as 0. Otherwise an empty cluster would take a full step from clients outside it."""
_DEFAULT_STATE_RANK_FACTOR = 4
_COLUMNS_AT_ONCE = 2**14


def largest_rows(update: LowRank, ratio: float) -> Tensor:
    """Return the ascending indices of the share ``ratio`` of rows with the largest norms. Ties go to lower indices."""
    count = math.ceil(round(ratio * len(update.left), 9))  # Rounding keeps 0.07 * 100 from counting as more than 7.
    by_norm = update.squared_row_norms().argsort(descending=True, stable=True)
    return by_norm[:count].sort().values


class FedHFT(Aggregator):
    """Keeps an accumulated update for each cluster of clients (Ilhan et al., arXiv 2510.14054).

    In each round a client starts from its own mixture of the clusters' updates, trains a new adapter on top, and sends
    ``A`` with the largest rows of ``B``.

    Args:
        clusters: Number of client clusters, each with its own accumulated update.
        warmup_rounds: Number of rounds before the clients are first clustered.
        keep_ratios: Share of the rows of each ``B`` that a client sends. Give one number for all clients, one for each
            client (as a list, or by name), or one for each resource level.
        level_shares: Share of the clients that is assigned at random to each resource level. By default the levels
            are of equal size.
        state_rank: Highest rank of a cluster's accumulated update, or exact for no limit. By default it is four times
            the adapter's rank.
    """

    mixes_ranks = True

    def __init__(
        self,
        clusters: int = 1,
        warmup_rounds: int = 5,
        keep_ratios: float | Sequence[float] | Mapping[str, float] = 1.0,
        level_shares: Sequence[float] | None = None,
        state_rank: StateRank | None = None,
        weighting: Weighting = "equal",
    ) -> None:
        super().__init__(weighting)
        require_positive("federated.clusters", clusters)
        require_between("federated.warmup_rounds", warmup_rounds, 0, math.inf)
        self.clusters = clusters
        self.warmup_rounds = warmup_rounds
        self._keep_ratios = _KeepRatios(keep_ratios, level_shares)
        if state_rank is not None:
            parse_state_rank(state_rank)
        self._state_rank = state_rank

    def setup(self, initial: Arrays, clients: Sequence[Client], everyone: Client, seed: int = 0) -> None:
        super().setup(initial, clients, everyone, seed)
        if self.clusters > 1 and self.clusters >= len(clients):
            raise InputError(f"federated.clusters is {self.clusters}, for {len(clients)} clients. Give fewer clusters.")
        keep_ratios = self._keep_ratios.for_clients([client.name for client in clients], seed)
        self.state = {
            "memberships": torch.full((len(clients), self.clusters), 1 / self.clusters, dtype=torch.float64),
            "keep_ratios": torch.tensor(keep_ratios, dtype=torch.float64),
        }
        for cluster in range(self.clusters):
            self.state |= {f"{cluster}/{name}": initial[name] for name in self.full_parameters}
            for layer, scale in everyone.scales.items():
                change, _ = truncated_svd(adapter_product(initial, layer, scale))
                self.state |= correction_arrays(f"{cluster}/{layer}", change)

    def model(self, client: Client) -> Arrays:
        """Return the client's mixture of the clusters as an adapter, with which it is evaluated and exported."""
        return self._mixed_model(client, self.memberships(client))

    def cluster_model(self, cluster: int) -> Arrays:
        """Return the model of one cluster, at the adapter's own ranks and scales."""
        memberships = [float(other == cluster) for other in range(self.clusters)]
        return self._mixed_model(self.everyone, memberships)

    def start(self, client: Client, round: int) -> Arrays:
        """Return the arrays that a client trains from: its download, and a new adapter on top."""
        arrays = dict(self.download(client, round))
        for layer in client.ranks:
            zero = get_correction(arrays, layer).first(0)  # A matrix of rank 0 gives B = 0 and a random A.
            arrays |= self.adapter_arrays(zero, client, layer, round)
        return arrays

    def download(self, client: Client, round: int) -> Arrays:
        """Return what the server sends a client: its mixture of the clusters, as corrections and a head."""
        memberships = self.memberships(client)
        arrays = self._mixed_parameters(memberships)
        for layer, rank in client.ranks.items():
            arrays |= correction_arrays(layer, self._mixed_update(layer, memberships, rank))
        return arrays

    def upload(self, client: Client, trained: Arrays) -> Arrays:
        """Return what a client sends back: its trained arrays, with only the largest rows of each ``B``."""
        arrays = dict(trained)
        ratio = float(self.state["keep_ratios"][client.index])
        if ratio >= 1:
            return arrays
        for layer in client.ranks:
            rows = largest_rows(adapter_product(trained, layer, 1), ratio)
            factor = trained[f"{layer}/B"]
            # Adding 0 times the sum spreads a NaN from a row that is not sent, so that the server rejects the upload.
            arrays[f"{layer}/B"] = factor[rows] + 0 * factor.sum()
            index_type = torch.int16 if self.out_features(layer) <= 2**15 else torch.int32
            arrays[f"{layer}/rows"] = rows.to(index_type)
        return arrays

    def client_state(self, client: Client) -> Arrays:
        return {"keep_ratios": self.state["keep_ratios"]}

    def rejection_reason(self, upload: Upload) -> str | None:
        if reason := super().rejection_reason(upload):
            return reason
        for layer in upload.client.ranks:
            if f"{layer}/rows" in upload.arrays:
                rows = upload.arrays[f"{layer}/rows"].long()
                if rows[0] < 0 or rows[-1] >= self.out_features(layer) or (rows.diff() <= 0).any():
                    return f"{layer}/rows does not ascend within the layer's {self.out_features(layer)} rows"
        return None

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        indices = [upload.client.index for upload in uploads]
        memberships = self.state["memberships"][indices]
        # Clients are compared by weights that include the clusters' updates, so compare them before those change.
        is_clustering = self.clusters > 1 and round >= self.warmup_rounds
        gram = self._feature_gram(uploads) if is_clustering else None

        client_weights = torch.tensor(self.weights(upload.client for upload in uploads), dtype=torch.float64)
        weights = memberships.where(memberships >= _MIN_MEMBERSHIP, 0) * client_weights[:, None]
        for cluster, in_cluster in enumerate(weights.T):
            members = [upload for upload, weight in zip(uploads, in_cluster, strict=True) if weight]
            if members:
                member_weights = in_cluster[in_cluster > 0] / in_cluster.sum()
                self._update_cluster(cluster, members, member_weights.tolist())

        if gram is not None:
            fitted = fit_memberships(gram, memberships, derived_seed(self.seed, round))
            self.state["memberships"] = self.state["memberships"].index_copy(0, torch.tensor(indices), fitted)

    def _update_cluster(self, cluster: int, uploads: Sequence[Upload], weights: Sequence[float]) -> None:
        """Add the members' mean update to a cluster's accumulated one, and average their fully trained parameters."""
        for name, mean in self.mean(uploads, self.full_parameters, weights).items():
            self.state[f"{cluster}/{name}"] = mean
        for layer, rank in self.everyone.ranks.items():
            accumulated = get_correction(self.state, f"{cluster}/{layer}")
            total = exact_sum(self._update_terms(accumulated, layer, uploads, weights))
            state_rank = parse_state_rank(self._state_rank or _DEFAULT_STATE_RANK_FACTOR * rank)
            self.state |= correction_arrays(f"{cluster}/{layer}", self.compress(total, state_rank))

    def _update_terms(
        self, accumulated: LowRank, layer: str, uploads: Sequence[Upload], weights: Sequence[float]
    ) -> Iterator[LowRank]:
        """Yield ``accumulated``, and then the terms of the mean update. Each row is averaged over its senders."""
        sender_weight = accumulated.left.new_zeros(len(accumulated.left))
        for upload, weight in zip(uploads, weights, strict=True):
            rows = upload.arrays.get(f"{layer}/rows")
            sender_weight[slice(None) if rows is None else rows.long()] += weight
        yield accumulated
        for upload, weight in zip(uploads, weights, strict=True):
            row_weights = (weight / sender_weight).where(sender_weight > 0, 0)
            yield self._sent_update(upload, layer).scaled(row_weights)

    def _sent_update(self, upload: Upload, layer: str) -> LowRank:
        return adapter_product(upload.arrays, layer, upload.client.scales[layer], self.out_features(layer))

    def _feature_gram(self, uploads: Sequence[Upload]) -> Tensor:
        """Return the inner products of the clients' heads, or of their weight changes if the model has no head."""
        return self._head_gram(uploads) if self.full_parameters else self._weight_change_gram(uploads)

    def _head_gram(self, uploads: Sequence[Upload]) -> Tensor:
        gram = torch.zeros(len(uploads), len(uploads), dtype=torch.float64)
        for name in self.full_parameters:
            for start in range(0, uploads[0].arrays[name].numel(), _COLUMNS_AT_ONCE):
                columns = slice(start, start + _COLUMNS_AT_ONCE)
                features = torch.stack([upload.arrays[name].flatten()[columns].double() for upload in uploads])
                features -= features[0].clone()  # The heads are nearly equal, so this keeps their differences exact.
                gram += features @ features.T
        return gram

    def _weight_change_gram(self, uploads: Sequence[Upload]) -> Tensor:
        """Compare the products ``B @ A``, because different factors can give the same product."""
        gram = torch.zeros(len(uploads), len(uploads), dtype=torch.float64)
        for layer in self.everyone.ranks:
            changes = []
            for upload in uploads:
                start = self._mixed_update(layer, self.memberships(upload.client), upload.client.ranks[layer])
                changes.append(stack([start, self._sent_update(upload, layer)]))
            stacked = stack(changes)
            left = stacked.left.double()
            right = stacked.right.double()
            # This (directions, clients) matrix adds up the rank-one directions that belong to each client.
            owners = torch.block_diag(*(torch.ones(change.rank, 1, dtype=torch.float64) for change in changes))
            gram += owners.T @ ((left.T @ left) * (right @ right.T)) @ owners
        return gram

    def _mixed_update(self, layer: str, memberships: Sequence[float], rank: int) -> LowRank:
        """Mix the clusters' accumulated updates of a layer, and truncate the mixture to ``rank``."""
        terms = [
            get_correction(self.state, f"{cluster}/{layer}").scaled(share) for cluster, share in enumerate(memberships)
        ]
        if len(terms) == 1 and self._state_rank != "exact":  # A compressed update is stored as its SVD already.
            return terms[0].first(rank)
        mixture, _ = truncated_svd(stack(terms), rank)
        return mixture

    def _mixed_parameters(self, memberships: Sequence[float]) -> dict[str, Tensor]:
        """Mix the clusters' fully trained parameters."""
        mixed = {}
        for name in self.full_parameters:
            terms = [share * self.state[f"{cluster}/{name}"] for cluster, share in enumerate(memberships)]
            mixed[name] = torch.stack(terms).sum(0)
        return mixed

    def _mixed_model(self, client: Client, memberships: Sequence[float]) -> Arrays:
        arrays = self._mixed_parameters(memberships)
        for layer, rank in client.ranks.items():
            arrays |= self.adapter_arrays(self._mixed_update(layer, memberships, rank), client, layer)
        return arrays


class _KeepRatios:
    """Checks the options ``keep_ratios`` and ``level_shares``, and turns them into one ratio for each client."""

    def __init__(
        self, keep_ratios: float | Sequence[float] | Mapping[str, float], level_shares: Sequence[float] | None
    ) -> None:
        self._client_names: list[str] | None = None
        if isinstance(keep_ratios, Mapping):
            self._client_names = [str(name) for name in keep_ratios]
            self._ratios = list(keep_ratios.values())
        elif isinstance(keep_ratios, int | float):
            self._ratios = [keep_ratios]
        else:
            self._ratios = list(keep_ratios)
        if not self._ratios or not all(0 < ratio <= 1 for ratio in self._ratios):
            raise InputError(f"federated.keep_ratios is {keep_ratios}; give shares above 0 and up to 1.")

        self._level_shares = level_shares
        if level_shares is not None and not self._are_valid_shares(level_shares):
            raise InputError(f"federated.level_shares is {level_shares}; give one for each keep ratio, which sum to 1.")

    def for_clients(self, names: list[str], seed: int) -> list[float]:
        if self._client_names is not None:
            if set(self._client_names) != set(names):
                raise InputError(
                    f"federated.keep_ratios names {self._client_names}, and the clients are {names}. Name each."
                )
            return [self._ratios[self._client_names.index(name)] for name in names]
        if self._level_shares is None and len(self._ratios) == len(names):
            return self._ratios
        levels = assign_levels(len(names), self._level_shares or [1] * len(self._ratios), seed)
        return [self._ratios[level] for level in levels]

    def _are_valid_shares(self, shares: Sequence[float]) -> bool:
        # The tolerance accepts shares that were rounded to two digits, such as three times 0.33.
        return len(shares) == len(self._ratios) and min(shares) >= 0 and abs(sum(shares) - 1) <= 0.011
