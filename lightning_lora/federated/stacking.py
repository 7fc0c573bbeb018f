"""Aggregators that take the exact mean of the products ``B @ A``, which may be of any ranks."""

from collections.abc import Iterator, Sequence

from lightning_lora.federated.aggregator import Aggregator, StateRank, Weighting, state_rank_of
from lightning_lora.federated.arrays import Arrays, Client, Upload, adapter_of, as_correction, correction_of
from lightning_lora.federated.lowrank import LowRank, summed, truncated


class _Stacking(Aggregator):
    """``state`` has each layer's change as a correction, and the parameters that are trained whole."""

    mixes_ranks = True

    def setup(self, initial: Arrays, clients: Sequence[Client], everyone: Client, seed: int = 0) -> None:
        super().setup(initial, clients, everyone, seed)
        self.state = {name: initial[name] for name in self.whole}
        for layer, scale in everyone.scales.items():
            self.state |= as_correction(layer, truncated(adapter_of(initial, layer, scale))[0])

    def _terms(self, uploads: Sequence[Upload], layer: str) -> Iterator[LowRank]:
        for upload, weight in zip(uploads, self.weights(upload.client for upload in uploads), strict=True):
            yield adapter_of(upload.arrays, layer, weight * upload.client.scales[layer])


class FLoRA(_Stacking):
    """The mean goes into the base, and each round trains new adapters (Wang et al., arXiv 2409.05976).

    Args:
        state_rank: The rank at which the server keeps the accumulated correction, or exact.
    """

    def __init__(self, state_rank: StateRank = "exact", weighting: Weighting = "rows") -> None:
        super().__init__(weighting)
        self._state_rank = state_rank_of(state_rank)

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        self.state |= self.mean(uploads, self.whole)
        for layer in self.everyone.ranks:
            total = summed([correction_of(self.state, layer), *self._terms(uploads, layer)])
            self.state |= as_correction(layer, self.compressed(total, self._state_rank))

    def model(self, client: Client) -> Arrays:
        return self.start(client, 0)

    def start(self, client: Client, round: int) -> Arrays:
        found = dict(self.state)
        for layer in client.ranks:
            found |= self.as_adapter(correction_of(self.state, layer).first(0), client, layer, round)
        return found

    def download(self, client: Client, round: int) -> Arrays:
        return dict(self.state)


class FlexLoRA(_Stacking):
    """Each client gets the best approximation of the mean at its own rank (Bai et al., arXiv 2402.11505)."""

    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        self.state |= self.mean(uploads, self.whole)
        for layer, rank in self.everyone.ranks.items():
            self.state |= as_correction(layer, self.compressed(summed(self._terms(uploads, layer)), rank))

    def model(self, client: Client) -> Arrays:
        return self.start(client, 0)

    def start(self, client: Client, round: int) -> Arrays:
        found = {name: self.state[name] for name in self.whole}
        for layer in client.ranks:
            found |= self.as_adapter(correction_of(self.state, layer), client, layer, round)
        return found
