"""Models, data, Trainers and reference implementations that the tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
"""The root of the repository."""
