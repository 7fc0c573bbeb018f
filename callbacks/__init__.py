"""The callbacks. Each decides when to call a method package, and leaves the mathematics to it."""

from lightning_lora.callbacks.active_learning import ActiveLearning
from lightning_lora.callbacks.federated_rounds import FederatedRounds
from lightning_lora.callbacks.gradient_capture import GradientCapture
from lightning_lora.callbacks.influence_scoring import InfluenceScoring
from lightning_lora.callbacks.loss_trajectories import LossTrajectories

__all__ = ["ActiveLearning", "FederatedRounds", "GradientCapture", "InfluenceScoring", "LossTrajectories"]
