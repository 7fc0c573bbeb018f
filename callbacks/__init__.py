"""The callbacks. Each decides when to call a method package, and leaves the mathematics to it."""

from lightning_lora.callbacks.gradient_capture import GradientCapture
from lightning_lora.callbacks.influence_scoring import InfluenceScoring

__all__ = ["GradientCapture", "InfluenceScoring"]
