"""Aggregators that take the exact mean of the products ``B @ A`` by stacking factors, which may differ in rank.

They keep the result as a *correction*: a low-rank matrix in the format that :mod:`lightning_lora.federated.arrays`
describes. :class:`Aggregator` explains the methods: ``start`` gives the arrays that a client trains from, ``download``
those of them that the server sends, and ``model`` those that are evaluated. ``everyone`` stands for the global model.
"""

from collections.abc import Iterator, Sequence

from lightning_lora.federated.aggregator import Aggregator, StateRank, Weighting, parse_state_rank
from lightning_lora.federated.arrays import Arrays, Client, Upload, adapter_product, correction_arrays, get_correction
from lightning_lora.federated.lowrank import LowRank, exact_sum, truncated_svd


class _StackingAggregator(Aggregator):
    """Keeps each layer's whole weight change as a correction in ``state``, beside the fully trained parameters."""

    mixes_ranks = True

    def setup(self, initial: Arrays, clients: Sequence[Client], everyone: Client, seed: int = 0) -> None:
        super().setup(initial, clients, everyone, seed)
        self.state = {name: initial[name] for name in self.full_parameters}
        for layer, scale in everyone.scales.items():
            change, _ = truncated_svd(adapter_product(initial, layer, scale))
            self.state |= correction_arrays(layer, change)

    def _weighted_products(self, uploads: Sequence[Upload], layer: str) -> Iterator[LowRank]:
        """Yield the terms whose sum is the clients' mean ``scale * B @ A`` in a layer."""
        weights = self.weights(upload.client for upload in uploads)
        for upload, weight in zip(uploads, weights, strict=True):
            yield adapter_product(upload.arrays, layer, weight * upload.client.scales[layer])


class FLoRA(_StackingAggregator):
    """Adds the clients' mean ``B @ A`` to the frozen weights after each round (Wang et al., arXiv 2409.05976).

    Each round then trains new adapters.

    Args:
        state_rank: Highest rank of the accumulated correction that the server keeps, or exact for no limit.
    """

    def __init__(self, state_rank: StateRank = "exact", weighting: Weighting = "rows") -> None:
        super().__init__(weighting)
        self._state_rank = parse_state_rank(state_rank)

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        self.state |= self.mean(uploads, self.full_parameters)
        for layer in self.everyone.ranks:
            total = exact_sum([get_correction(self.state, layer), *self._weighted_products(uploads, layer)])
            self.state |= correction_arrays(layer, self.compress(total, self._state_rank))

    def model(self, client: Client) -> Arrays:
        return self.start(client, 0)

    def start(self, client: Client, round: int) -> Arrays:
        arrays = dict(self.state)
        for layer in client.ranks:
            # A matrix of rank 0 makes `adapter_arrays` return a new adapter, with B = 0 and a random A.
            zero = get_correction(self.state, layer).first(0)
            arrays |= self.adapter_arrays(zero, client, layer, round)
        return arrays

    def download(self, client: Client, round: int) -> Arrays:
        return dict(self.state)


class FlexLoRA(_StackingAggregator):
    """Gives each client the SVD of the mean ``B @ A``, truncated to its own rank (Bai et al., arXiv 2402.11505)."""

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        self.state |= self.mean(uploads, self.full_parameters)
        for layer, rank in self.everyone.ranks.items():
            mean = exact_sum(self._weighted_products(uploads, layer))
            self.state |= correction_arrays(layer, self.compress(mean, rank))

    def model(self, client: Client) -> Arrays:
        return self.start(client, 0)

    def start(self, client: Client, round: int) -> Arrays:
        arrays = {name: self.state[name] for name in self.full_parameters}
        for layer in client.ranks:
            arrays |= self.adapter_arrays(get_correction(self.state, layer), client, layer, round)
        return arrays
