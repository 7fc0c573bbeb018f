"""The named arrays that pass between clients and the server.

An adapted layer has ``<layer>/A`` and ``<layer>/B``; ``<layer>/rows`` if only those rows of ``B`` are sent; and
``<layer>/left`` and ``<layer>/right`` if their product corrects its frozen weight. Any name without a slash is that of
a parameter that is trained whole, such as a head.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from lightning_lora.federated.lowrank import LowRank, stacked

Arrays = Mapping[str, Tensor]


@dataclass(frozen=True)
class Client:
    """What the server knows of a client.

    Attributes:
        index: Its place among the clients; ``None`` for the one that stands for the global model.
        name: As in the run's files.
        rows: Its number of training rows.
        ranks: Of its adapter, for each layer.
        scales: For each layer, the factor on its ``B @ A``.
    """

    index: int | None
    name: str
    rows: int
    ranks: Mapping[str, int]
    scales: Mapping[str, float]


@dataclass(frozen=True)
class Upload:
    """What a client sends after its round.

    Attributes:
        client: The sender.
        arrays: ``<layer>/A``, ``<layer>/B``, and the parameters that are trained whole, by their names.
    """

    client: Client
    arrays: Arrays


def whole_names(arrays: Iterable[str]) -> list[str]:
    return [name for name in arrays if "/" not in name]


def byte_count(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def adapter_of(arrays: Arrays, layer: str, scale: float, outputs: int | None = None) -> LowRank:
    """``scale * B @ A``. Of ``outputs`` rows, those that were not sent are 0."""
    left = arrays[f"{layer}/B"]
    if outputs is not None and f"{layer}/rows" in arrays:
        left = left.new_zeros(outputs, left.shape[1]).index_copy_(0, arrays[f"{layer}/rows"].long(), left)
    return LowRank(left * scale, arrays[f"{layer}/A"])


def correction_of(arrays: Arrays, layer: str) -> LowRank:
    if f"{layer}/left" in arrays:
        return LowRank(arrays[f"{layer}/left"], arrays[f"{layer}/right"])
    return LowRank(arrays[f"{layer}/B"], arrays[f"{layer}/A"]).first(0)


def as_correction(layer: str, matrix: LowRank) -> dict[str, Tensor]:
    return {f"{layer}/left": matrix.left, f"{layer}/right": matrix.right}


def change_of(arrays: Arrays, layer: str, scale: float) -> LowRank:
    """All that a model adds to the layer's frozen weight."""
    return stacked([correction_of(arrays, layer), adapter_of(arrays, layer, scale)])
