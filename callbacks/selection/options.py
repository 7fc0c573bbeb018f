"""The options of ``ActiveLearning`` that control its rounds, and the check that a checkpoint fits them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from lightning.pytorch import LightningModule

from lightning_lora.callbacks.common.round_schedule import RoundSchedule
from lightning_lora.callbacks.selection.outputs import CHECKPOINT
from lightning_lora.core.manifest import require_version
from lightning_lora.core.validation import require_between, require_choice, require_positive
from lightning_lora.datamodules.annotation.files import LabelFormat
from lightning_lora.errors import InputError
from lightning_lora.modules.base import RowLossModule
from lightning_lora.selection.files import FOLDER, VERSION

DEFAULT_EPOCHS_PER_ROUND = 10


@dataclass(frozen=True, kw_only=True)
class RoundOptions:
    """How the rounds are trained, and where their labels come from. ``ActiveLearning`` describes each option."""

    rounds: int
    epochs_per_round: int | None
    restart: bool
    pool: str | None
    labels: str | None
    label_format: LabelFormat
    annotate: bool | None
    seed: int | None

    def __post_init__(self) -> None:
        require_positive("active_learning.rounds", self.rounds)
        require_positive("active_learning.epochs_per_round", self.epochs_per_round)
        require_choice("active_learning.label_format", self.label_format, get_args(LabelFormat))
        require_between("active_learning.seed", self.seed or 0, 0, 2**32 - 1)

    def rounds_and_epochs(self) -> tuple[int, int | None]:
        """Return the number of rounds, and the number of epochs in each.

        The epochs are ``None`` if there is a single round, whose length the Trainer's own settings decide.
        """
        if self.epochs_per_round is None and self.rounds > 1:
            return self.rounds, DEFAULT_EPOCHS_PER_ROUND
        return self.rounds, self.epochs_per_round

    def require_resumable(self, state: Mapping[str, Any], schedule: RoundSchedule, module: LightningModule) -> None:
        """Raise ``InputError`` if training with these options cannot continue from the callback's saved state."""
        require_version("The checkpoint's pool", state["version"], VERSION)
        if schedule.count > 1 or state["begun"] > 1:  # `begun` is the number of the round that started last.
            # A user's own module cannot resume within a round: its random draws would differ, and its optimizer would
            # be set up as for the first round.
            if not state["is_between_rounds"] and not isinstance(module, RowLossModule):
                raise InputError(f"The checkpoint is from within a round. Give its run's {FOLDER}/{CHECKPOINT}.")
            if state["epochs_per_round"] != schedule.epochs:
                raise InputError(
                    f"The checkpoint's rounds had {state['epochs_per_round']} epochs, and these have "
                    f"{schedule.epochs}. Set active_learning.epochs_per_round as it was."
                )
        # `initial` holds the weights from before the first round, from which every round would restart.
        if self.restart and not state["initial"]:
            raise InputError("The checkpoint lacks the first weights. Set active_learning.restart to false, as it was.")
