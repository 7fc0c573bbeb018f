"""Choosing the rows to train on or to label. The public names take and return row ids, and never positions."""

from lightning_lora.selection.candidates import Candidates
from lightning_lora.selection.files import read_pool
from lightning_lora.selection.s2l import select_s2l
from lightning_lora.selection.trajectories import read_trajectories

__all__ = ["Candidates", "read_pool", "read_trajectories", "select_s2l"]
