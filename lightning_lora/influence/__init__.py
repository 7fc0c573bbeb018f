"""Influence of training rows on queries. A positive score means that training on the row lowers the query's loss."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_lora.influence.datamodeling import Retrainings, linear_datamodeling_score
    from lightning_lora.influence.metrics import Cover, GroupAUC, Top1
    from lightning_lora.influence.scoring import score

__all__ = ["Cover", "GroupAUC", "Retrainings", "Top1", "linear_datamodeling_score", "score"]

_SUBMODULES = {
    "Cover": "metrics",
    "GroupAUC": "metrics",
    "Retrainings": "datamodeling",
    "Top1": "metrics",
    "linear_datamodeling_score": "datamodeling",
    "score": "scoring",
}


def __getattr__(name: str) -> Any:
    # The public names are loaded on first use, so that `lightning_lora.influence.files` imports without torch.
    if name in _SUBMODULES:
        return getattr(import_module(f"{__name__}.{_SUBMODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
