"""What the coordinator and a site send each other: plain values and named arrays, as one safetensors file.

| Request | It holds | The reply holds |
|---|---|---|
| describe | | the site's numbers of rows |
| train | the round, and the arrays ``start/`` and ``state/`` | the numbers of rows, ``upload/``, ``local/``, epsilon |
| evaluate | the arrays ``personalised/``, and perhaps ``global/`` | the metric sums under the same prefixes |
| finish | the arrays ``model/`` | |

Every request also holds the coordinator's ``description`` of its model. A reply may instead hold only a ``failure``.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from lightning_lora.federated.arrays import Arrays

VERSION = 1
_VALUES = "values.json"


class Request(StrEnum):
    """The things that the coordinator can ask a site to do."""

    DESCRIBE = auto()
    TRAIN = auto()
    EVALUATE = auto()
    FINISH = auto()


class UnusableError(ValueError):
    """A payload has not come, or is not what its receiver can use. The message is a clause that says why."""


@dataclass(frozen=True)
class Payload:
    """A request's or a reply's contents.

    Example:
        >>> sent = Payload({"round": 2}, under("start", {"head": torch.ones(1)}))
        >>> Payload.decode(sent.encode()).group("start")
        {'head': tensor([1.])}
    """

    values: Mapping[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    def group(self, prefix: str) -> dict[str, Tensor]:
        """Return the arrays that were put :func:`under` a prefix, with their own names."""
        start = f"{prefix}/"
        return {name.removeprefix(start): array for name, array in self.arrays.items() if name.startswith(start)}

    def number(self, name: str, low: int, high: int) -> int:
        """Return a value, or raise ``UnusableError`` unless it is a whole number from ``low`` to ``high``."""
        value = self.values.get(name)
        if type(value) is not int or not low <= value <= high:
            raise UnusableError(f"its {name} is not a whole number from {low:,} to {high:,}")
        return value

    def encode(self) -> bytes:
        """Return the bytes to send. Equal payloads give equal bytes."""
        text = json.dumps({"version": VERSION, **self.values}, sort_keys=True)
        # safetensors refuses arrays that share memory.
        arrays = {name: array.clone(memory_format=torch.contiguous_format) for name, array in self.arrays.items()}
        return safetensors.torch.save(arrays | {_VALUES: torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)})

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Read what :meth:`encode` gave. Raise ``UnusableError`` for anything else."""
        try:
            arrays = safetensors.torch.load(data)
            values = json.loads(arrays.pop(_VALUES).numpy().tobytes())
            version = values["version"]
        except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UnusableError("it cannot be read") from error
        if version != VERSION:
            raise UnusableError("it is from another version of lightning_lora")
        return cls(values, arrays)


def under(prefix: str, arrays: Arrays) -> dict[str, Tensor]:
    """Return the arrays with ``<prefix>/`` before their names, so that one payload can hold several sets."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}
