"""Influence of training rows on queries. A positive score means that training on the row lowers the query's loss.

A *row* is one training example, and a *query* is an example that the user asks about. An *estimator* computes the
scores from *features* of both, which are usually their gradients. Features are held as *blocks*, one for each trained
matrix. A row's *self-influence* is its score for itself. Its *harm* is the sum of its scores over the queries, signed
so that a higher value is worse.
"""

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
