"""Aggregators by name."""

from collections.abc import Mapping
from inspect import isabstract, signature
from typing import Any

from lightning_lora.core.text import listing
from lightning_lora.core.validation import import_object, require_choice
from lightning_lora.errors import InputError
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.averaging import FedAdam, FedAvg, FedExLoRA, FedProx, FFALoRA, HetLoRA
from lightning_lora.federated.fedhft import FedHFT
from lightning_lora.federated.stacking import FlexLoRA, FLoRA

AGGREGATORS: dict[str, type[Aggregator]] = {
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


def make_aggregator(given: str | Aggregator, options: Mapping[str, Any]) -> Aggregator:
    """From a name or an import path, with those of ``options`` that are set; or the one that is given."""
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(given, Aggregator):
        if options:
            raise InputError(
                f"federated.{next(iter(options))} is set, and the aggregator is made already. Set it there."
            )
        return given
    cls = _class_of(given)
    for option in options.keys() - signature(cls).parameters.keys():
        owners = (name for name, other in AGGREGATORS.items() if option in signature(other).parameters)
        raise InputError(f"federated.{option} is set, and {given} has no use for it. It is for {listing(owners, 9)}.")
    return cls(**options)


def name_of(aggregator: Aggregator) -> str:
    cls = type(aggregator)
    return next((name for name, known in AGGREGATORS.items() if known is cls), f"{cls.__module__}.{cls.__name__}")


def _class_of(name: str) -> type[Aggregator]:
    if not {".", ":"} & set(name):
        plain = name.lower().replace("-", "").replace("_", "")
        known = next((key for key in AGGREGATORS if plain in (key.replace("_", ""), key.removesuffix("_lora"))), name)
        require_choice("federated.aggregator", known, list(AGGREGATORS))
        return AGGREGATORS[known]
    cls = import_object("federated.aggregator", name)
    if not (isinstance(cls, type) and issubclass(cls, Aggregator)) or isabstract(cls):
        raise InputError(f"federated.aggregator is {name!r}; give a subclass of Aggregator that has aggregate.")
    return cls
