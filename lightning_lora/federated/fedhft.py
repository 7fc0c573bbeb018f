"""FedHFT (Ilhan et al., arXiv 2510.14054): masked uploads, and a mixture of clusters for each client."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_lora.core.seeds import derived_seed
from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator, StateRank, Weighting, state_rank_of
from lightning_lora.federated.arrays import Arrays, Client, Upload, adapter_of, as_correction, correction_of
from lightning_lora.federated.clustering import refitted
from lightning_lora.federated.lowrank import LowRank, stacked, summed, truncated
from lightning_lora.federated.partition import dealt_levels

_NO_MEMBER = 1e-3
"""Below this a membership counts as 0, or an empty cluster would take a whole step from those who are not in it."""
_STATE_RANKS, _COLUMNS_AT_ONCE = 4, 2**14


def kept_rows(update: LowRank, ratio: float) -> Tensor:
    """The indices, ascending, of the largest rows. Ties go to the lower index."""
    count = math.ceil(round(ratio * len(update.left), 9))
    return update.row_scores().argsort(descending=True, stable=True)[:count].sort().values


class FedHFT(Aggregator):
    """Each round trains new adapters on top of the client's mixture of the clusters' accumulated updates.

    Args:
        clusters: How many.
        warmup_rounds: Before the clusters are first fitted.
        keep_ratios: The share of each ``B``'s rows that a client sends: one for all, one for each client (as a list,
            or by name), or one for each resource level.
        level_shares: The share of the clients that is dealt into each level. By default equal shares.
        state_rank: At which a cluster's update is kept, or ``exact``. By default four times the adapter's.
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
        self._names = list(map(str, keep_ratios)) if isinstance(keep_ratios, Mapping) else None
        ratios = keep_ratios.values() if isinstance(keep_ratios, Mapping) else keep_ratios
        self._ratios = [ratios] if isinstance(ratios, int | float) else list(ratios)
        if not self._ratios or not all(0 < ratio <= 1 for ratio in self._ratios):
            raise InputError(f"federated.keep_ratios is {keep_ratios}; give shares above 0 and up to 1.")
        shares = level_shares
        if shares is not None and (len(shares) != len(self._ratios) or min(shares) < 0 or abs(sum(shares) - 1) > 0.011):
            raise InputError(f"federated.level_shares is {shares}; give one for each keep ratio, which sum to 1.")
        self.clusters, self.warmup_rounds, self._shares = clusters, warmup_rounds, shares
        self._has_own_rank, self._state_rank = (
            state_rank is not None,
            None if state_rank is None else state_rank_of(state_rank),
        )

    def setup(self, initial: Arrays, clients: Sequence[Client], everyone: Client, seed: int = 0) -> None:
        super().setup(initial, clients, everyone, seed)
        if self.clusters > 1 and self.clusters >= len(clients):
            raise InputError(f"federated.clusters is {self.clusters}, for {len(clients)} clients. Give fewer clusters.")
        self.state = {
            "memberships": torch.full((len(clients), self.clusters), 1 / self.clusters, dtype=torch.float64),
            "keep_ratios": torch.tensor(self._keep_ratios(), dtype=torch.float64),
        }
        for cluster in range(self.clusters):
            self.state |= {f"{cluster}/{name}": initial[name] for name in self.whole}
            for layer, scale in everyone.scales.items():
                self.state |= as_correction(f"{cluster}/{layer}", truncated(adapter_of(initial, layer, scale))[0])

    def model(self, client: Client) -> Arrays:
        return self._model(client, self._memberships(client))

    def cluster_model(self, cluster: int) -> Arrays:
        """At the ranks and scales of ``everyone``."""
        return self._model(self.everyone, [float(other == cluster) for other in range(self.clusters)])

    def start(self, client: Client, round: int) -> Arrays:
        found = dict(self.download(client, round))
        for layer in client.ranks:
            found |= self.as_adapter(correction_of(found, layer).first(0), client, layer, round)
        return found

    def download(self, client: Client, round: int) -> Arrays:
        found = self._head(shares := self._memberships(client))
        for layer, rank in client.ranks.items():
            found |= as_correction(layer, self._merged(layer, shares, rank))
        return found

    def upload(self, client: Client, trained: Arrays) -> Arrays:
        found, ratio = dict(trained), float(self.state["keep_ratios"][client.index])
        for layer in client.ranks if ratio < 1 else ():
            rows = kept_rows(adapter_of(trained, layer, 1), ratio)
            # A row that is not finite has no rank, and must not be left behind unnoticed.
            found[f"{layer}/B"] = trained[f"{layer}/B"][rows] + 0 * trained[f"{layer}/B"].sum()
            found[f"{layer}/rows"] = rows.to(torch.int16 if self.outputs(layer) <= 2**15 else torch.int32)
        return found

    def fault_in(self, upload: Upload) -> str | None:
        if fault := super().fault_in(upload):
            return fault
        for layer in (layer for layer in upload.client.ranks if f"{layer}/rows" in upload.arrays):
            rows = upload.arrays[f"{layer}/rows"].long()
            if rows[0] < 0 or rows[-1] >= self.outputs(layer) or (rows.diff() <= 0).any():
                return f"{layer}/rows does not ascend within the layer's {self.outputs(layer)} rows"
        return None

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        indices = [upload.client.index for upload in uploads]
        before, weights = self.state["memberships"][indices], self.weights(upload.client for upload in uploads)
        # Now, since without a head the features need the merges that the clients started from.
        gram = self._gram(uploads) if self.clusters > 1 and round >= self.warmup_rounds else None
        shares = before.where(before >= _NO_MEMBER, 0) * torch.tensor(weights, dtype=torch.float64)[:, None]
        for cluster, own in enumerate(shares.T):
            if members := [upload for upload, share in zip(uploads, own, strict=True) if share]:
                self._step(cluster, members, (own[own > 0] / own.sum()).tolist())
        if gram is not None:
            seed = derived_seed(self.seed, round)
            self.state["memberships"] = self.state["memberships"].index_copy(
                0, torch.tensor(indices), refitted(gram, before, seed)
            )

    def _step(self, cluster: int, uploads: Sequence[Upload], shares: Sequence[float]) -> None:
        self.state |= {f"{cluster}/{name}": mean for name, mean in self.mean(uploads, self.whole, shares).items()}
        for layer, rank in self.everyone.ranks.items():
            total = summed(self._terms(correction_of(self.state, f"{cluster}/{layer}"), layer, uploads, shares))
            kept = self.compressed(total, self._state_rank if self._has_own_rank else _STATE_RANKS * rank)
            self.state |= as_correction(f"{cluster}/{layer}", kept)

    def _terms(
        self, past: LowRank, layer: str, uploads: Sequence[Upload], shares: Sequence[float]
    ) -> Iterator[LowRank]:
        """Each row's mean is over the clients that sent it."""
        sent = past.left.new_zeros(len(past.left))
        for upload, share in zip(uploads, shares, strict=True):
            rows = upload.arrays.get(f"{layer}/rows")
            sent[slice(None) if rows is None else rows.long()] += share
        yield past
        for upload, share in zip(uploads, shares, strict=True):
            yield self._update(upload, layer).scaled((share / sent).where(sent > 0, 0))

    def _update(self, upload: Upload, layer: str) -> LowRank:
        return adapter_of(upload.arrays, layer, upload.client.scales[layer], self.outputs(layer))

    def _gram(self, uploads: Sequence[Upload]) -> Tensor:
        """Of the heads, or else of the products: factors differ for the same update."""
        gram = torch.zeros(len(uploads), len(uploads), dtype=torch.float64)
        for name in self.whole:
            for start in range(0, uploads[0].arrays[name].numel(), _COLUMNS_AT_ONCE):
                parts = (upload.arrays[name].flatten()[start : start + _COLUMNS_AT_ONCE] for upload in uploads)
                features = torch.stack([part.double() for part in parts])
                features -= features[0].clone()
                gram += features @ features.T
        for layer in () if self.whole else self.everyone.ranks:
            pasts = (self._merged(layer, self._memberships(u.client), u.client.ranks[layer]) for u in uploads)
            changes = [stacked([past, self._update(u, layer)]) for past, u in zip(pasts, uploads, strict=True)]
            left, right = (side.double() for side in stacked(changes))
            owners = torch.block_diag(*(torch.ones(change.rank, 1, dtype=torch.float64) for change in changes))
            gram += owners.T @ ((left.T @ left) * (right @ right.T)) @ owners
        return gram

    def _memberships(self, client: Client) -> list[float]:
        memberships = self.state["memberships"]
        if client.index is not None:
            return memberships[client.index].tolist()
        return (torch.tensor(self.weights(self.clients), dtype=memberships.dtype) @ memberships).tolist()

    def _merged(self, layer: str, shares: Sequence[float], rank: int) -> LowRank:
        terms = [correction_of(self.state, f"{cluster}/{layer}").scaled(share) for cluster, share in enumerate(shares)]
        is_ordered = len(terms) == 1 and not (self._has_own_rank and self._state_rank is None)  # As its SVD is.
        return terms[0].first(rank) if is_ordered else truncated(stacked(terms), rank)[0]

    def _head(self, shares: Sequence[float]) -> dict[str, Tensor]:
        return {
            name: torch.stack([share * self.state[f"{k}/{name}"] for k, share in enumerate(shares)]).sum(0)
            for name in self.whole
        }

    def _model(self, client: Client, shares: Sequence[float]) -> Arrays:
        found = self._head(shares)
        for layer, rank in client.ranks.items():
            found |= self.as_adapter(self._merged(layer, shares, rank), client, layer)
        return found

    def _keep_ratios(self) -> list[float]:
        names = [client.name for client in self.clients]
        if self._names is not None:
            if set(self._names) != set(names):
                raise InputError(f"federated.keep_ratios names {self._names}, and the clients are {names}. Name each.")
            return [self._ratios[self._names.index(name)] for name in names]
        if self._shares is None and len(self._ratios) == len(names):
            return self._ratios
        levels = dealt_levels(len(names), self._shares or [1] * len(self._ratios), self.seed)
        return [self._ratios[level] for level in levels]
