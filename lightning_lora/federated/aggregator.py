"""The interface of the aggregators, and what they have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Literal, get_args
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError
from lightning_lora.federated.arrays import Arrays, Client, Upload, whole_names
from lightning_lora.federated.lowrank import LowRank, truncated

Weighting = Literal["rows", "equal"]
StateRank = int | Literal["exact"]


class Aggregator(ABC):
    """A server's rule. A new one needs :meth:`aggregate`, and keeps all that it has to remember in ``state``.

    Args:
        weighting: Whether clients count by their training rows, or equally.

    Attributes:
        state: Named arrays, which checkpoints hold. At first, the adapter and the other trained parameters.
        clients: All of them, by index.
        everyone: Stands for the global model, with the adapter's own ranks and scales.
        notes: Figures from the last aggregation, to be logged.
        mixes_ranks: Whether clients may have lower ranks than the adapter.
        shares_scale: Whether those keep the adapter's scale, in place of their own ``lora_alpha / r``.
        frozen_factor: ``A`` or ``B``, if clients must not train it.
        proximal: Clients add this, over 2, times their squared distance from where they started to their loss.
    """

    mixes_ranks = shares_scale = False
    frozen_factor: str | None = None
    proximal = 0.0

    def __init__(self, weighting: Weighting = "rows") -> None:
        require_choice("federated.weighting", weighting, get_args(Weighting))
        self.weighting = weighting

    def setup(self, initial: Arrays, clients: Sequence[Client], everyone: Client, seed: int = 0) -> None:
        """Before the first round, and before a saved ``state`` is put back."""
        self.clients, self.everyone, self.seed = clients, everyone, seed
        self.state, self.notes = dict(initial), dict[str, float]()
        self._like = {name: array.to("meta") for name, array in initial.items()}
        for client in clients if not self.mixes_ranks else ():
            for layer in (layer for layer, rank in everyone.ranks.items() if client.ranks[layer] != rank):
                raise InputError(
                    f"{type(self).__name__} needs equal ranks, and client {client.name} has {client.ranks[layer]} in "
                    f"{layer}, where the adapter has {everyone.ranks[layer]}. Choose fedhft, flora, flexlora or "
                    "hetlora."
                )

    @abstractmethod
    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        """Bring ``state`` up to date from at least one sound upload, in client order. Change no array in place."""

    def model(self, client: Client) -> Arrays:
        """What a client is measured and exported as."""
        return dict(self.state)

    def start(self, client: Client, round: int) -> Arrays:
        """What it trains from."""
        return self.model(client)

    def download(self, client: Client, round: int) -> Arrays:
        """The part of that which it has to be sent, and cannot draw from the seed."""
        return self.start(client, round)

    def upload(self, client: Client, trained: Arrays) -> Arrays:
        """On the client: what it sends."""
        return trained

    def receive(self, uploads: Iterable[Upload], round: int) -> dict[str, str]:
        """Aggregate the sound uploads, if there are any. Returns why each other client's was rejected."""
        sound, rejected = dict[int, Upload](), {}
        for upload in uploads:
            index = upload.client.index or 0
            if fault := "it sent two uploads" if index in sound else self.fault_in(upload):
                rejected[upload.client.name] = fault
            sound[index] = upload
        self.notes = {}
        if kept := [sound[index] for index in sorted(sound) if sound[index].client.name not in rejected]:
            self.aggregate(kept, round)
        return rejected

    def fault_in(self, upload: Upload) -> str | None:
        """An upload has the names, shapes and types that :meth:`upload` gives, and is finite."""
        zeros = {name: torch.zeros_like(like, device="cpu") for name, like in self._like.items()}
        arrays, expected = upload.arrays, self.upload(upload.client, self.sliced(zeros, upload.client))
        for verb, names in (("lacks", expected.keys() - arrays.keys()), ("has", arrays.keys() - expected.keys())):
            if names:
                return f"it {verb} {listing(sorted(names), 3)}"
        for name, like in expected.items():
            if ((array := arrays[name]).shape, array.dtype) != (like.shape, like.dtype):
                return f"{name} is {array.dtype} of {tuple(array.shape)}, and not {like.dtype} of {tuple(like.shape)}"
            if not array.float().square().sum().isfinite():
                return f"{name} is not finite, or is too large"
        return None

    def weights(self, clients: Iterable[Client]) -> list[float]:
        """They sum to 1."""
        sizes = [client.rows if self.weighting == "rows" else 1 for client in clients]
        return [size / sum(sizes) for size in sizes]

    def mean(
        self, uploads: Sequence[Upload], names: Iterable[str] | None = None, weights: Sequence[float] | None = None
    ) -> dict[str, Tensor]:
        """Of these arrays, by default all."""
        pairs = list(zip(uploads, weights or self.weights(upload.client for upload in uploads), strict=True))
        means = {}
        for name in uploads[0].arrays if names is None else names:
            means[name] = torch.zeros_like(uploads[0].arrays[name])
            for upload, weight in pairs:
                means[name].add_(upload.arrays[name], alpha=weight)
        return means

    @property
    def whole(self) -> list[str]:
        """The names of the parameters that are trained whole."""
        return whole_names(self._like)

    def outputs(self, layer: str) -> int:
        return len(self._like[f"{layer}/B"])

    def sliced(self, arrays: Arrays, client: Client) -> dict[str, Tensor]:
        """With the first columns of each ``B`` and rows of each ``A``, as many as the client's rank."""
        found = dict(arrays)
        for layer, rank in client.ranks.items():
            found[f"{layer}/B"], found[f"{layer}/A"] = LowRank(arrays[f"{layer}/B"], arrays[f"{layer}/A"]).first(rank)
        return found

    def as_adapter(self, matrix: LowRank, client: Client, layer: str, round: int = 0) -> dict[str, Tensor]:
        """``matrix`` at the client's rank and scale. What it lacks is 0 in ``B`` and random in ``A``, to be learnt."""
        (left, right), inputs = matrix.first(client.ranks[layer]), matrix.right.shape[1]
        lacking, index = client.ranks[layer] - len(right), -1 if client.index is None else client.index
        random = np.random.default_rng([self.seed, round, index + 1, crc32(layer.encode())])
        fresh = torch.from_numpy(random.uniform(-1, 1, (lacking, inputs)) / math.sqrt(inputs)).to(right)
        padded = torch.nn.functional.pad(left / client.scales[layer], (0, lacking))
        return {f"{layer}/B": padded, f"{layer}/A": torch.cat([right, fresh])}

    def compressed(self, matrix: LowRank, rank: int | None) -> LowRank:
        """For ``state``: at most of ``rank``, and of the layer's full rank. The largest loss goes into ``notes``."""
        if rank is None and matrix.rank <= min(len(matrix.left), matrix.right.shape[1]):
            return matrix
        kept, values = truncated(matrix, rank)
        if rank is not None:
            share = float(values[rank:].square().sum() / values.square().sum()) if values.any() else 0.0
            self.notes["discarded_share"] = max(share, self.notes.get("discarded_share", 0))
        return kept


def state_rank_of(given: StateRank) -> int | None:
    if given != "exact" and not (isinstance(given, int) and given > 0):
        raise InputError(f"federated.state_rank is {given!r}; give exact, or a rank above 0.")
    return given if isinstance(given, int) else None
