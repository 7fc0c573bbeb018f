"""Keeping trained weights and sums in float32, and gradients within float16's range, under any Trainer's precision."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_lora.core.text import counted
from lightning_lora.errors import InputError, warn

_OVERFLOWS_IN_A_ROW = 3
_FLOAT16_FIX = "Set trainer.precision to bf16-mixed or 32-true, or lower model.learning_rate."


def replace_true_half_precision(trainer: Trainer) -> None:
    """Give a Trainer with ``bf16-true`` or ``16-true`` the mixed precision of the same type.

    Frozen weights are held in 16 bits either way. True half precision would also round the trained weights, the labels
    of a regression and every sum, so that a count would stop growing at 256.
    """
    if not isinstance(trainer.precision_plugin, HalfPrecision):
        return
    is_float16 = trainer.precision == "16-true"
    if is_float16 and trainer.state.fn == TrainerFn.FITTING:
        raise InputError("trainer.precision is '16-true', in which AdamW underflows. Use 16-mixed or bf16-mixed.")
    plugin = MixedPrecision("16-mixed" if is_float16 else "bf16-mixed", trainer.strategy.root_device.type)
    rank_zero_info(f"{trainer.precision} runs as {plugin.precision}, which keeps trained weights and sums in float32.")
    trainer.strategy.precision_plugin = plugin


@contextmanager
def dividing_gradients(parameters: Iterable[Tensor], divisor: Tensor) -> Iterator[None]:
    """Divide the gradients that a backward pass within the context brings to these parameters, before they add up."""
    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_hook(lambda gradient: gradient / divisor))
        yield


@dataclass
class SkippedUpdates:
    """Follows the updates that a gradient scaler skips.

    An overflow of the gradient is normal, and the scaler mends it by lowering its scale. An overflow of the loss comes
    from the forward pass, and no scale mends it.
    """

    applied: int = 0
    overflowed_gradients: int = 0
    overflowed_losses: int = 0
    _overflowed_losses_in_a_row: int = 0

    def record(self, has_finite_loss: bool, has_finite_gradient: bool) -> None:
        """Count an update."""
        self._overflowed_losses_in_a_row = 0 if has_finite_loss else self._overflowed_losses_in_a_row + 1
        if not has_finite_loss:
            self.overflowed_losses += 1
        elif has_finite_gradient:
            self.applied += 1
        else:
            self.overflowed_gradients += 1

    def require_recent_finite_loss(self) -> None:
        """Raise ``InputError`` if the loss has not been finite several times in a row."""
        if self._overflowed_losses_in_a_row >= _OVERFLOWS_IN_A_ROW:
            raise InputError(
                f"The loss was not finite in {_OVERFLOWS_IN_A_ROW} updates in a row, so training has stopped. The "
                f"model's activations may exceed 65,504, the most that float16 holds. {_FLOAT16_FIX}"
            )

    def require_applied(self) -> None:
        """Raise ``InputError`` if every update so far was skipped."""
        skipped = self.overflowed_losses + self.overflowed_gradients
        if skipped and not self.applied:
            raise InputError(
                f"Nothing was trained, because float16 overflowed in every update, of {skipped:,}. {_FLOAT16_FIX}"
            )

    def warn_of_lost_rows(self) -> None:
        """Warn if any update was skipped for its loss, since no later update makes up for it."""
        if self.overflowed_losses:
            warn(f"Skipped {counted(self.overflowed_losses, 'update')} whose loss was not finite. {_FLOAT16_FIX}")
