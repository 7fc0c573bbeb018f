"""The state of one ``fit`` with active learning, whose epochs are divided into *rounds* that each add rows."""

from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer

from lightning_lora.callbacks.common.round_schedule import RoundSchedule, ValidationMetrics
from lightning_lora.callbacks.selection.growth import GrowingPool
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.selection.round_state import SelectionState


@dataclass
class Fit:
    """What the hooks of ``ActiveLearning`` share during one ``fit``."""

    trainer: Trainer
    data: RowDataModule
    schedule: RoundSchedule
    state: SelectionState = field(default_factory=SelectionState)
    validation: ValidationMetrics = field(default_factory=ValidationMetrics)
    pool: GrowingPool | None = None
    resumed_state: dict[str, Any] | None = None
    last_checkpoint: str | None = None

    def validate_once_a_round(self) -> None:
        """Have the Trainer validate only at the end of each round, if there are several."""
        if self.schedule.count > 1 and "validation" in self.data.splits and self.trainer.enable_validation:
            self.schedule.validate_every_n_epochs(self.schedule.epochs)

    def follow_saved_epochs(self, epochs: int | None) -> None:
        """Give several rounds the length that those of a resumed checkpoint had."""
        if self.schedule.count > 1 and epochs:
            self.schedule.set_epochs(epochs)
            self.validate_once_a_round()
