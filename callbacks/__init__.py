"""The Lightning callbacks.

Each decides when to call the package that implements its method, such as ``lightning_lora.influence``, and leaves the
mathematics to that package.
"""

from lightning_lora.callbacks.audit.data_audit import DataAudit
from lightning_lora.callbacks.federated.rounds import FederatedRounds
from lightning_lora.callbacks.gradients.capture import GradientCapture
from lightning_lora.callbacks.influence.scoring import InfluenceScoring
from lightning_lora.callbacks.privacy.differential_privacy import DifferentialPrivacy
from lightning_lora.callbacks.selection.active_learning import ActiveLearning
from lightning_lora.callbacks.selection.loss_trajectories import LossTrajectories

__all__ = [
    "ActiveLearning",
    "DataAudit",
    "DifferentialPrivacy",
    "FederatedRounds",
    "GradientCapture",
    "InfluenceScoring",
    "LossTrajectories",
]
