"""Influence of training rows on queries. A positive score means that training on the row lowers the query's loss."""

from lightning_lora.influence.datamodeling import Retrainings, linear_datamodeling_score
from lightning_lora.influence.metrics import Cover, GroupAUC, Top1
from lightning_lora.influence.scoring import score

__all__ = ["Cover", "GroupAUC", "Retrainings", "Top1", "linear_datamodeling_score", "score"]
