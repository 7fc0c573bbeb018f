"""Per-row gradients: which blocks a model has, how one backward pass gives every row's gradient, and their files."""

from lightning_lora.gradients.store import read_gradients

__all__ = ["read_gradients"]
