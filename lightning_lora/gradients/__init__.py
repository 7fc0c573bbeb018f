"""Per-row gradients: capturing them from one batched backward pass, projecting them, and storing them on disk."""

from lightning_lora.gradients.store import read_gradients

__all__ = ["read_gradients"]
