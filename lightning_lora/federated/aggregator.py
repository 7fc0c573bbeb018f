"""The base class of the aggregators.

In each *round*, every *client* trains the adapter on its own rows, and sends the trained tensors to the server as an
*upload*. An *aggregator* combines the uploads. :mod:`lightning_lora.federated.arrays` explains the tensors' names.
"""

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
from lightning_lora.federated.arrays import Arrays, Client, Upload, full_parameter_names
from lightning_lora.federated.lowrank import LowRank, truncated_svd

Weighting = Literal["rows", "equal"]
StateRank = int | Literal["exact"]


class Aggregator(ABC):
    """The rule by which a server combines its clients' uploads.

    A subclass has to implement :meth:`aggregate`. It keeps everything that must survive a restart in ``state``.

    Args:
        weighting: How much each client counts in a mean: rows, in proportion to its training rows, or equal.

    Attributes:
        state: The server's named arrays, which checkpoints hold. They start as the adapter's factors and the other
            trained parameters.
        clients: All the clients, in the order of their indices.
        everyone: A ``Client`` that stands for the global model. It has the adapter's own ranks and scales.
        notes: Metrics from the last aggregation, which are logged as ``federated/<name>``.
        mixes_ranks: Whether clients may have lower ranks than the adapter.
        shares_scale: Whether a client of lower rank keeps the adapter's scale, and not its own ``lora_alpha / r``.
        frozen_factor: The LoRA factor that clients must not train: ``"A"``, ``"B"`` or ``None``.
        proximal: The weight of FedProx's penalty. Each client adds ``proximal / 2 * |w - w_start|^2`` to its loss.
        needs_only_mean: Whether one upload that holds the clients' mean gives the same result as all their uploads.
            Secure aggregation needs this.
    """

    mixes_ranks = False
    shares_scale = False
    frozen_factor: str | None = None
    proximal = 0.0
    needs_only_mean = False

    def __init__(self, weighting: Weighting = "rows") -> None:
        require_choice("federated.weighting", weighting, get_args(Weighting))
        self.weighting = weighting

    def setup(self, initial: Arrays, clients: Sequence[Client], everyone: Client, seed: int = 0) -> None:
        """Start from the ``initial`` arrays. Call this before the first round, or before restoring ``state``."""
        self.clients = clients
        self.everyone = everyone
        self.seed = seed
        self.state = dict(initial)
        self.notes: dict[str, float] = {}
        # Tensors on the meta device keep the arrays' shapes and types, and take no memory.
        self._meta_arrays = {name: array.to("meta") for name, array in initial.items()}
        if not self.mixes_ranks:
            self._require_equal_ranks()

    @abstractmethod
    def aggregate(self, uploads: Sequence[Upload], round: int) -> None:
        """Update ``state`` from a round's valid uploads, of which there is at least one, in client order.

        Replace the arrays of ``state``, and do not change them in place. ``round`` counts from 0.
        """

    def model(self, client: Client) -> Arrays:
        """Return the arrays with which a client is evaluated and exported."""
        return dict(self.state)

    def start(self, client: Client, round: int) -> Arrays:
        """Return the arrays from which a client starts training in a round."""
        return self.model(client)

    def download(self, client: Client, round: int) -> Arrays:
        """Return those of the :meth:`start` arrays that the server has to send a client.

        The client can make the others itself, such as a new adapter's random factors from the shared seed.
        """
        return self.start(client, round)

    def drift(self, client: Client) -> Arrays:
        """Return arrays that a client subtracts from its weights in a round, an equal part after each step."""
        return {}

    def upload(self, client: Client, trained: Arrays) -> Arrays:
        """Return the part of its trained arrays that a client sends to the server. This runs on the client."""
        return trained

    def client_state(self, client: Client) -> Arrays:
        """Return the part of ``state`` that :meth:`drift` and :meth:`upload` read. A real site has no other part."""
        return {}

    def expected_upload(self, client: Client) -> Arrays:
        """Return an upload of zeros from a client, which shows the names, shapes and types of a valid one."""
        zeros = {name: torch.zeros(array.shape, dtype=array.dtype) for name, array in self._meta_arrays.items()}
        return self.upload(client, self.slice_to_ranks(zeros, client))

    def receive(self, uploads: Iterable[Upload], round: int) -> dict[str, str]:
        """Check a round's uploads, and aggregate the valid ones.

        Returns:
            The reason for each rejected upload, by its client's name.
        """
        by_index: dict[int, Upload] = {}
        rejected: dict[str, str] = {}
        for upload in uploads:
            index = upload.client.index or 0  # Only the stand-in for the global model has no index.
            reason = "it sent two uploads" if index in by_index else self.rejection_reason(upload)
            if reason:
                rejected[upload.client.name] = reason
            by_index[index] = upload
        self.notes = {}
        in_order = [by_index[index] for index in sorted(by_index)]
        valid = [upload for upload in in_order if upload.client.name not in rejected]
        if valid:
            self.aggregate(valid, round)
        return rejected

    def rejection_reason(self, upload: Upload) -> str | None:
        """Return what is wrong with an upload, or ``None`` if it is valid.

        A valid upload is finite, and has the names, shapes and types that :meth:`upload` gives.
        """
        expected = self.expected_upload(upload.client)
        if missing := expected.keys() - upload.arrays.keys():
            return f"it lacks {listing(sorted(missing), 3)}"
        if unexpected := upload.arrays.keys() - expected.keys():
            return f"it has {listing(sorted(unexpected), 3)}"
        for name, wanted in expected.items():
            array = upload.arrays[name]
            if array.shape != wanted.shape or array.dtype != wanted.dtype:
                found = f"{array.dtype} of {tuple(array.shape)}"
                return f"{name} is {found}, and not {wanted.dtype} of {tuple(wanted.shape)}"
            if not array.float().square().sum().isfinite():
                return f"{name} is not finite, or is too large"
        return None

    def weights(self, clients: Iterable[Client]) -> list[float]:
        """Return each client's weight in a mean over these clients. The weights sum to 1."""
        sizes = [client.rows if self.weighting == "rows" else 1 for client in clients]
        return [size / sum(sizes) for size in sizes]

    def memberships(self, client: Client) -> list[float]:
        """Return a client's share in each cluster, if ``state`` has ``memberships``, ``(clients, clusters)``.

        The global model has the clients' weighted mean.
        """
        memberships = self.state["memberships"]
        if client.index is not None:
            return memberships[client.index].tolist()
        weights = torch.tensor(self.weights(self.clients), dtype=memberships.dtype)
        return (weights @ memberships).tolist()

    def mean(
        self, uploads: Sequence[Upload], names: Iterable[str] | None = None, weights: Sequence[float] | None = None
    ) -> dict[str, Tensor]:
        """Return the weighted mean of each named array. By default all arrays are averaged, with :meth:`weights`."""
        weights = weights or self.weights(upload.client for upload in uploads)
        if names is None:
            names = uploads[0].arrays
        means = {}
        for name in names:
            means[name] = torch.zeros_like(uploads[0].arrays[name])
            for upload, weight in zip(uploads, weights, strict=True):
                means[name].add_(upload.arrays[name], alpha=weight)
        return means

    @property
    def full_parameters(self) -> list[str]:
        """The names of the parameters that are trained in full and not through LoRA, such as a classifier's head."""
        return full_parameter_names(self._meta_arrays)

    def out_features(self, layer: str) -> int:
        """Return the number of outputs of an adapted layer, which is the number of rows of its ``B``."""
        return len(self._meta_arrays[f"{layer}/B"])

    def slice_to_ranks(self, arrays: Arrays, client: Client) -> dict[str, Tensor]:
        """Cut each layer's factors down to the client's rank: the first columns of ``B``, and rows of ``A``."""
        sliced = dict(arrays)
        for layer, rank in client.ranks.items():
            factors = LowRank(arrays[f"{layer}/B"], arrays[f"{layer}/A"]).first(rank)
            sliced[f"{layer}/B"] = factors.left
            sliced[f"{layer}/A"] = factors.right
        return sliced

    def adapter_arrays(self, matrix: LowRank, client: Client, layer: str, round: int = 0) -> dict[str, Tensor]:
        """Return LoRA factors, at the client's rank and scale, whose product is the leading part of ``matrix``.

        If ``matrix`` has a lower rank, the other directions start as in a new adapter: 0 in ``B`` and random in ``A``.
        """
        left, right = matrix.first(client.ranks[layer])
        in_features = right.shape[1]
        missing_rank = client.ranks[layer] - len(right)
        client_number = 0 if client.index is None else client.index + 1
        random = np.random.default_rng([self.seed, round, client_number, crc32(layer.encode())])
        # This is how `nn.Linear`, and so peft, initialises A.
        new_rows = random.uniform(-1, 1, (missing_rank, in_features)) / math.sqrt(in_features)
        return {
            f"{layer}/B": torch.nn.functional.pad(left / client.scales[layer], (0, missing_rank)),
            f"{layer}/A": torch.cat([right, torch.from_numpy(new_rows).to(right)]),
        }

    def compress(self, matrix: LowRank, rank: int | None) -> LowRank:
        """Return ``matrix`` truncated to at most ``rank``.

        If ``rank`` is ``None``, nothing is lost: the factors are only shortened to the layer's full rank if they exceed
        it.

        ``notes["discarded_share"]`` keeps the largest share of a matrix's squared norm that was lost in this round.
        """
        if rank is None and matrix.rank <= matrix.full_rank:
            return matrix
        compressed, singular_values = truncated_svd(matrix, rank)
        if rank is not None:
            energy = singular_values.square()
            share = float(energy[rank:].sum() / energy.sum()) if singular_values.any() else 0.0
            self.notes["discarded_share"] = max(share, self.notes.get("discarded_share", 0))
        return compressed

    def _require_equal_ranks(self) -> None:
        for client in self.clients:
            for layer, rank in self.everyone.ranks.items():
                if client.ranks[layer] != rank:
                    raise InputError(
                        f"{type(self).__name__} needs equal ranks, and client {client.name} has {client.ranks[layer]} "
                        f"in {layer}, where the adapter has {rank}. Choose clustered, fedhft, flora, flexlora or "
                        "hetlora."
                    )


def parse_state_rank(state_rank: StateRank) -> int | None:
    """Check the option ``state_rank``, and return it as a rank, or as ``None`` for ``"exact"``."""
    if state_rank == "exact":
        return None
    if not isinstance(state_rank, int) or state_rank <= 0:
        raise InputError(f"federated.state_rank is {state_rank!r}; give exact, or a rank above 0.")
    return state_rank
