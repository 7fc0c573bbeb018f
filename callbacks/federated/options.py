"""The options of ``FederatedRounds``, grouped by what they control.

The docstring of ``FederatedRounds`` explains each field. There, ``every_n_rounds`` is ``evaluate_every_n_rounds``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.core.validation import require_between, require_choice, require_positive

LocalSchedule = Literal["constant", "linear"]


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """How many rounds there are, who takes part in each, and how a client trains."""

    rounds: int
    sample_rate: float
    client_ranks: Sequence[int] | None
    local_epochs: int
    local_schedule: LocalSchedule
    round_decay: float

    def __post_init__(self) -> None:
        require_positive("federated.rounds", self.rounds)
        require_positive("federated.sample_rate", self.sample_rate)
        require_between("federated.sample_rate", self.sample_rate, 0, 1)
        require_positive("federated.local_epochs", self.local_epochs)
        require_choice("federated.local_schedule", self.local_schedule, get_args(LocalSchedule))
        require_positive("federated.round_decay", self.round_decay)
        require_between("federated.round_decay", self.round_decay, 0, 1)

    def epochs_of(self, round_: int) -> range:
        """Return the numbers of a client's epochs in a round, counted over the whole run."""
        return range(round_ * self.local_epochs, (round_ + 1) * self.local_epochs)


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """When and how the models and the clients' contributions are measured."""

    every_n_rounds: int
    monitor: str | None
    mode: str | None
    trusted: Any  # Rows that are known to be right, on which each client's contribution is measured.
    contribution: bool
    loss_fn: LossFunction | None

    def __post_init__(self) -> None:
        require_positive("federated.evaluate_every_n_rounds", self.every_n_rounds)
        require_choice("federated.mode", self.mode or "min", ["min", "max"])
