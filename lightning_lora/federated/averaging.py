"""Aggregators that average the factors ``A`` and ``B`` apart."""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.federated.aggregator import Aggregator, StateRank, Weighting, state_rank_of
from lightning_lora.federated.arrays import Arrays, Client, Upload, adapter_of, as_correction, correction_of
from lightning_lora.federated.lowrank import LowRank, summed


class FedAvg(Aggregator):
    """The mean of every array. The product of the mean factors is not the mean of the products."""

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        self.state |= self.mean(uploads)


class FedProx(FedAvg):
    """FedAvg, with clients held near where they started (Li et al., arXiv 1812.06127).

    Args:
        mu: Half of it weighs a client's squared distance from there.
    """

    def __init__(self, mu: float = 0.01, weighting: Weighting = "rows") -> None:
        super().__init__(weighting)
        require_between("federated.mu", mu, 0, math.inf)
        self.proximal = mu


class FFALoRA(FedAvg):
    """One random ``A`` is shared and frozen, so the mean of ``B`` is exact (Sun et al., arXiv 2403.12313)."""

    frozen_factor = "A"

    def upload(self, client: Client, trained: Arrays) -> Arrays:
        return {name: array for name, array in trained.items() if not name.endswith("/A")}

    def download(self, client: Client, round: int) -> Arrays:
        return self.upload(client, self.state)


class FedExLoRA(Aggregator):
    """FedAvg, and what that misses of the exact mean corrects the base (Singhal et al., arXiv 2410.09432).

    Args:
        state_rank: The rank at which the server keeps the accumulated correction, or exact.
    """

    def __init__(self, state_rank: StateRank = "exact", weighting: Weighting = "rows") -> None:
        super().__init__(weighting)
        self._state_rank = state_rank_of(state_rank)

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        means, weights = self.mean(uploads), self.weights(upload.client for upload in uploads)
        for layer, scale in self.everyone.scales.items():
            terms = [correction_of(self.state, layer)]
            for upload, weight in zip(uploads, weights, strict=True):
                apart = (upload.arrays[name] - means[name] for name in (f"{layer}/B", f"{layer}/A"))
                terms.append(LowRank(*apart).scaled(scale * weight))
            self.state |= as_correction(layer, self.compressed(summed(terms), self._state_rank))
        self.state |= means


class HetLoRA(Aggregator):
    """Factors of any ranks, padded with zeros and weighed by their products' norms (Cho et al., arXiv 2401.06432).

    Args:
        weighting: Of heads and other parameters that are trained whole: by rows, or equal.
    """

    mixes_ranks = shares_scale = True

    def model(self, client: Client) -> Arrays:
        return self.sliced(self.state, client)

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        self.state |= self.mean(uploads, self.whole)
        for layer, rank in self.everyone.ranks.items():
            factors = [adapter_of(upload.arrays, layer, 1) for upload in uploads]
            norms = [math.sqrt(found.squared_norm()) for found in factors]
            pairs = [(n / sum(norms) if any(norms) else 1 / len(norms), f) for n, f in zip(norms, factors, strict=True)]
            left = torch.stack([weight * pad(found.left, (0, rank - found.rank)) for weight, found in pairs]).sum(0)
            right = torch.stack([weight * pad(found.right, (0, 0, 0, rank - found.rank)) for weight, found in pairs])
            # Where no client had a direction, A stays: with both factors at 0 it could never learn again.
            reached = max(found.rank for found in factors)
            self.state[f"{layer}/A"] = torch.cat([right.sum(0)[:reached], self.state[f"{layer}/A"][reached:]])
            self.state[f"{layer}/B"] = left


class FedAdam(Aggregator):
    """Adam on the server, with the mean change for its gradient and no bias correction (Reddi et al., 2003.00295).

    Args:
        server_learning_rate: The server's step size.
        betas: The decays of the first and second moments.
        tau: Added to the root of the second moment.
    """

    def __init__(
        self,
        server_learning_rate: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        tau: float = 1e-3,
        weighting: Weighting = "rows",
    ) -> None:
        super().__init__(weighting)
        require_positive("federated.server_learning_rate", server_learning_rate)
        require_positive("tau", tau)
        for beta in betas:
            require_between("Each of betas", beta, 0, 1)
        self._rate, self._betas, self._tau = server_learning_rate, betas, tau

    def model(self, client: Client) -> Arrays:
        return {name: array for name, array in self.state.items() if not name.endswith(("/first", "/second"))}

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        for name, mean in self.mean(uploads).items():
            change, zeros = mean - self.state[name], torch.zeros_like(mean)
            first = self.state.get(f"{name}/first", zeros).lerp(change, 1 - self._betas[0])
            second = self.state.get(f"{name}/second", zeros).lerp(change.square(), 1 - self._betas[1])
            stepped = self.state[name] + self._rate * first / (second.sqrt() + self._tau)
            self.state |= {name: stepped, f"{name}/first": first, f"{name}/second": second}
