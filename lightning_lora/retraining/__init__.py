"""Checking a repair, or influence scores, against the truth, by training again on changed rows.

A *repair* drops some training rows and gives others a new label. Its *control* drops and relabels as many rows at
random. A *query* is an example whose loss the influence scores explain, usually a validation row.
"""

from lightning_lora.retraining.checks import RepairCheck, removal_check, repair_check
from lightning_lora.retraining.subsets import retrain_on_subsets

__all__ = ["RepairCheck", "removal_check", "repair_check", "retrain_on_subsets"]
