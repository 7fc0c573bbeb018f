"""The aggregators that can be chosen by name. A new one is added to ``AGGREGATORS``.

An *aggregator* is the rule by which the server of federated training combines what its clients have trained.
"""

from collections.abc import Mapping
from inspect import isabstract, signature
from typing import Any

from lightning_lora.core.text import listing
from lightning_lora.core.validation import import_object, is_import_path, require_choice
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.averaging import FedAdam, FedAvg, FedExLoRA, FedProx, FFALoRA, HetLoRA
from lightning_lora.federated.clustered import Clustered
from lightning_lora.federated.fedhft import FedHFT
from lightning_lora.federated.stacking import FlexLoRA, FLoRA

AUTO = "auto"
"""The name that stands for the first of ``AGGREGATORS`` that has all the options which are set."""

AGGREGATORS: dict[str, type[Aggregator]] = {
    "clustered": Clustered,
    "fedhft": FedHFT,
    "fedavg": FedAvg,
    "ffa_lora": FFALoRA,
    "fedex_lora": FedExLoRA,
    "flora": FLoRA,
    "flexlora": FlexLoRA,
    "hetlora": HetLoRA,
    "fedprox": FedProx,
    "fedadam": FedAdam,
}


class AggregatorChoice:
    """An aggregator as the user chose it. :func:`make_aggregator` explains the arguments.

    Attributes:
        aggregator: The aggregator.
        options: The options, if the aggregator can be built again from them and its name.
    """

    def __init__(self, aggregator: str | Aggregator, options: Mapping[str, Any]) -> None:
        self.aggregator = make_aggregator(aggregator, options)
        self.options = dict(options) if isinstance(aggregator, str) else None
        self._is_auto = aggregator == AUTO

    def follow(self, name: str) -> bool:
        """Take a checkpoint's aggregator if the choice was ``AUTO``. Return whether the aggregator has this name."""
        if self._is_auto and name in AGGREGATORS:
            self.aggregator = make_aggregator(name, self.options or {})
        return aggregator_name(self.aggregator) == name


def make_aggregator(aggregator: str | Aggregator, options: Mapping[str, Any]) -> Aggregator:
    """Build an aggregator from its name or import path. An instance is returned as it is.

    Args:
        aggregator: ``AUTO``, a key of ``AGGREGATORS``, the import path of a subclass of ``Aggregator``, or an instance.
        options: Arguments for the class. Those that are ``None`` are left out.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(aggregator, Aggregator):
        if options:
            raise InputError(
                f"federated.{next(iter(options))} is set, but the aggregator was given as an object. Pass the option "
                "to the aggregator's own constructor."
            )
        return aggregator
    if aggregator == AUTO:
        aggregator = max(AGGREGATORS, key=lambda name: sum(_accepts(AGGREGATORS[name], option) for option in options))
    cls = _import_class(aggregator) if is_import_path(aggregator) else _registered_class(aggregator)
    for option in options:
        if not _accepts(cls, option):
            owners = [name for name, other in AGGREGATORS.items() if _accepts(other, option)]
            raise InputError(
                f"federated.{option} is set, and {aggregator} has no use for it. It is for {listing(owners, 10)}."
            )
    return cls(**options)


def aggregator_name(aggregator: Aggregator) -> str:
    """Return the name under which an aggregator's class is registered, or else the import path of that class."""
    cls = type(aggregator)
    for name, registered in AGGREGATORS.items():
        if registered is cls:
            return name
    return f"{cls.__module__}.{cls.__name__}"


def _accepts(cls: type[Aggregator], option: str) -> bool:
    return option in signature(cls).parameters


def _registered_class(name: str) -> type[Aggregator]:
    """Look up a name, ignoring case, hyphens, underscores and the suffix ``_lora``."""
    normalized = name.lower().replace("-", "").replace("_", "")
    for key, cls in AGGREGATORS.items():
        if normalized in (key.replace("_", ""), key.removesuffix("_lora")):
            return cls
    # No key matched, so this raises the error that lists them.
    require_choice("federated.aggregator", name, [AUTO, *AGGREGATORS])
    return AGGREGATORS[name]


def _import_class(path: str) -> type[Aggregator]:
    cls = import_object("federated.aggregator", path)
    if not (isinstance(cls, type) and issubclass(cls, Aggregator)) or isabstract(cls):
        raise InputError(f"federated.aggregator is {path!r}; give a subclass of Aggregator that implements aggregate.")
    return cls
