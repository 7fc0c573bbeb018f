"""Aggregators that average the LoRA factors ``A`` and ``B`` separately.

Each client sends its trained factors to the server as an *upload*. A *correction* is a low-rank matrix that is added to
a layer's frozen weight, as :mod:`lightning_lora.federated.arrays` describes.

An aggregator's ``state`` holds the server's arrays, and ``everyone`` has the ranks and scales of the global adapter.
``upload`` and ``download`` return the arrays that a client sends and is sent, and ``model`` those with which it is
evaluated.
"""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.federated.aggregator import Aggregator, StateRank, Weighting, parse_state_rank
from lightning_lora.federated.arrays import Arrays, Client, Upload, adapter_product, correction_arrays, get_correction
from lightning_lora.federated.lowrank import LowRank, exact_sum


class FedAvg(Aggregator):
    """Averages every array. This is inexact for LoRA, since ``mean(B) @ mean(A)`` differs from ``mean(B @ A)``."""

    needs_only_mean = True

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        self.state |= self.mean(uploads)


class FedProx(FedAvg):
    """FedAvg with a penalty that keeps each client near its starting weights (Li et al., arXiv 1812.06127).

    Args:
        mu: Weight of the penalty. Each client adds ``mu / 2 * |w - w_start|^2`` to its loss.
    """

    def __init__(self, mu: float = 0.01, weighting: Weighting = "rows") -> None:
        super().__init__(weighting)
        require_between("federated.mu", mu, 0, math.inf)
        self.proximal = mu


class FFALoRA(FedAvg):
    """Freezes one shared random ``A``, which makes averaging ``B`` exact (Sun et al., arXiv 2403.12313)."""

    frozen_factor = "A"

    def upload(self, client: Client, trained: Arrays) -> Arrays:
        return {name: array for name, array in trained.items() if not name.endswith("/A")}

    def download(self, client: Client, round: int) -> Arrays:
        return self.upload(client, self.state)


class FedExLoRA(Aggregator):
    """FedAvg, made exact by adding its error to the frozen weights (Singhal et al., arXiv 2410.09432).

    The error is ``mean(B @ A) - mean(B) @ mean(A)``, and it accumulates over the rounds.

    Args:
        state_rank: Highest rank of the accumulated correction that the server keeps, or exact for no limit.
    """

    def __init__(self, state_rank: StateRank = "exact", weighting: Weighting = "rows") -> None:
        super().__init__(weighting)
        self._state_rank = parse_state_rank(state_rank)

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        means = self.mean(uploads)
        weights = self.weights(upload.client for upload in uploads)
        for layer, scale in self.everyone.scales.items():
            terms = [get_correction(self.state, layer)]
            # The error equals the weighted sum of (B - mean(B)) @ (A - mean(A)).
            for upload, weight in zip(uploads, weights, strict=True):
                left = upload.arrays[f"{layer}/B"] - means[f"{layer}/B"]
                right = upload.arrays[f"{layer}/A"] - means[f"{layer}/A"]
                terms.append(LowRank(left, right).scaled(scale * weight))
            self.state |= correction_arrays(layer, self.compress(exact_sum(terms), self._state_rank))
        self.state |= means


class HetLoRA(Aggregator):
    """Averages factors of different ranks after padding them with zeros (Cho et al., arXiv 2401.06432).

    In each layer, a client's weight is proportional to the Frobenius norm of its ``B @ A``.

    Args:
        weighting: How much each client counts for the fully trained parameters, such as a head: rows or equal.
    """

    mixes_ranks = True  # Clients may have lower ranks than the adapter.
    shares_scale = True  # Such clients keep the adapter's scale, and do not use their own lora_alpha / r.

    def model(self, client: Client) -> Arrays:
        return self.slice_to_ranks(self.state, client)

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        self.state |= self.mean(uploads, self.full_parameters)
        for layer, rank in self.everyone.ranks.items():
            products = [adapter_product(upload.arrays, layer, scale=1) for upload in uploads]
            mean = _norm_weighted_mean(products, rank)
            # A keeps its rows beyond every client's rank. With both factors at 0, a direction could never learn again.
            highest_rank = max(product.rank for product in products)
            untouched_rows = self.state[f"{layer}/A"][highest_rank:]
            self.state[f"{layer}/A"] = torch.cat([mean.right[:highest_rank], untouched_rows])
            self.state[f"{layer}/B"] = mean.left


def _norm_weighted_mean(products: Sequence[LowRank], rank: int) -> LowRank:
    """Pad each pair of factors to ``rank``, and average each factor with weights that follow the products' norms."""
    norms = [math.sqrt(product.squared_norm()) for product in products]
    weights = [norm / sum(norms) if any(norms) else 1 / len(norms) for norm in norms]
    lefts = []
    rights = []
    for product, weight in zip(products, weights, strict=True):
        lefts.append(weight * pad(product.left, (0, rank - product.rank)))
        rights.append(weight * pad(product.right, (0, 0, 0, rank - product.rank)))
    return LowRank(torch.stack(lefts).sum(0), torch.stack(rights).sum(0))


class FedAdam(Aggregator):
    """Runs Adam on the server, with the clients' mean change as its step direction (Reddi et al., arXiv 2003.00295).

    As in the paper, the moments have no bias correction.

    Args:
        server_learning_rate: Learning rate of the server's Adam.
        betas: Decay rates of the first and second moments.
        tau: Constant that is added to the square root of the second moment, like Adam's epsilon.
    """

    needs_only_mean = True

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
        self._learning_rate = server_learning_rate
        self._betas = betas
        self._tau = tau

    def model(self, client: Client) -> Arrays:
        # `<name>/first` and `<name>/second` are Adam's moments, which stay on the server.
        return {name: array for name, array in self.state.items() if not name.endswith(("/first", "/second"))}

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        for name, mean in self.mean(uploads).items():
            change = mean - self.state[name]
            zeros = torch.zeros_like(mean)
            first_moment = self.state.get(f"{name}/first", zeros).lerp(change, 1 - self._betas[0])
            second_moment = self.state.get(f"{name}/second", zeros).lerp(change.square(), 1 - self._betas[1])
            step = self._learning_rate * first_moment / (second_moment.sqrt() + self._tau)
            self.state[name] = self.state[name] + step
            self.state[f"{name}/first"] = first_moment
            self.state[f"{name}/second"] = second_moment
