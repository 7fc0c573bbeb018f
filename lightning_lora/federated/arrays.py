"""The named arrays that pass between the clients and the server.

An adapted layer can have these arrays:

- ``<layer>/A`` and ``<layer>/B``, its LoRA factors, of shapes ``(rank, in)`` and ``(out, rank)``.
- ``<layer>/rows``, the indices of the rows of ``B``, if only some of them are sent.
- ``<layer>/left`` and ``<layer>/right``, a *correction*: their product is added to the layer's frozen weight.

A name without a slash is that of a parameter that is trained in full, such as a classifier's head.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from lightning_lora.federated.lowrank import LowRank, stack

Arrays = Mapping[str, Tensor]


@dataclass(frozen=True)
class Client:
    """What the server knows of a client.

    Attributes:
        index: The client's position among the clients. It is ``None`` for the stand-in for the global model.
        name: The name under which the client appears in the run's files.
        rows: The client's number of training rows.
        ranks: The client's LoRA rank in each layer.
        scales: The factor by which the client multiplies ``B @ A`` in each layer.
    """

    index: int | None
    name: str
    rows: int
    ranks: Mapping[str, int]
    scales: Mapping[str, float]


@dataclass(frozen=True)
class Upload:
    """What a client sends to the server after training in a round.

    Attributes:
        client: The client that sends it.
        arrays: The LoRA factors as ``<layer>/A`` and ``<layer>/B``, and each fully trained parameter under its name.
    """

    client: Client
    arrays: Arrays


def full_parameter_names(names: Iterable[str]) -> list[str]:
    """Return the names of the parameters that are trained in full.

    Example:
        >>> full_parameter_names(["query/A", "query/B", "head.weight"])
        ['head.weight']
    """
    return [name for name in names if "/" not in name]


def is_running_statistic(name: str) -> bool:
    """Return whether an array is measured and not trained, as the mean and variance of batch normalisation are."""
    return name.endswith((".running_mean", ".running_var"))


def leading_block(array: Tensor) -> tuple[slice, ...]:
    """Return the index of the place that a LoRA factor of a lower rank has within that of the adapter's own rank."""
    return tuple(slice(size) for size in array.shape)


def byte_count(arrays: Arrays) -> int:
    """Return the total size of the arrays in bytes."""
    return sum(array.nbytes for array in arrays.values())


def adapter_product(arrays: Arrays, layer: str, scale: float, out_features: int | None = None) -> LowRank:
    """Return a layer's ``scale * B @ A``. Given ``out_features``, the rows of ``B`` that were not sent are 0."""
    left = arrays[f"{layer}/B"]
    if out_features is not None and f"{layer}/rows" in arrays:
        sent_rows = arrays[f"{layer}/rows"].long()
        left = left.new_zeros(out_features, left.shape[1]).index_copy_(0, sent_rows, left)
    return LowRank(left * scale, arrays[f"{layer}/A"])


def get_correction(arrays: Arrays, layer: str) -> LowRank:
    """Return the correction of a layer's frozen weight. It has rank 0 if the arrays hold none."""
    if f"{layer}/left" in arrays:
        return LowRank(arrays[f"{layer}/left"], arrays[f"{layer}/right"])
    return LowRank(arrays[f"{layer}/B"], arrays[f"{layer}/A"]).first(0)


def correction_arrays(layer: str, matrix: LowRank) -> dict[str, Tensor]:
    """Return the named arrays that store ``matrix`` as a layer's correction."""
    return {f"{layer}/left": matrix.left, f"{layer}/right": matrix.right}


def corrections_in(arrays: Arrays) -> dict[str, Tensor]:
    """Return only the arrays that hold corrections."""
    return {name: array for name, array in arrays.items() if name.endswith(("/left", "/right"))}


def weight_change(arrays: Arrays, layer: str, scale: float) -> LowRank:
    """Return all that the arrays add to a layer's frozen weight: the correction plus ``scale * B @ A``."""
    return stack([get_correction(arrays, layer), adapter_product(arrays, layer, scale)])
