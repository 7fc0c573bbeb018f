"""Choosing the rows to train on or to label. The public names take and return row ids, and never positions.

The *pool* is the set of all training rows, and a row's *id* is its position in the user's input. Each training is a
*round*, and the *candidates* are the rows of the pool that no round has chosen yet.
"""

from lightning_lora.selection.candidates import Candidates
from lightning_lora.selection.files import read_pool
from lightning_lora.selection.s2l import select_s2l
from lightning_lora.selection.trajectories import read_trajectories

__all__ = ["Candidates", "read_pool", "read_trajectories", "select_s2l"]
