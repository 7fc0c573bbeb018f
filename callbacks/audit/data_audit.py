"""The callback that finds the training rows which are wrong."""

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from lightning.pytorch import LightningModule, Trainer

from lightning_lora.audit.report import summarize_audit
from lightning_lora.callbacks.audit.auditor import AuditOptions, Auditor, start_audit
from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.periodic import PeriodicCallback
from lightning_lora.compat.lightning import callbacks_of
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.io.objects import is_in_memory
from lightning_lora.runtime.callbacks import require_only
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.run_folder import save_metrics

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from lightning_lora.datamodules.text import DataSource

    TrustedOption: TypeAlias = DataSource | DataLoader[Any]
else:
    TrustedOption = list[str] | str  # jsonargparse reads this annotation, and a command line can only give strings.


@runtime_checkable
class AuditsRows(Protocol):
    """A callback that may make the audit itself, with the options of ``DataAudit``, to add evidence of its own."""

    def makes_audit(self, trainer: Trainer) -> bool:
        """Return whether it does so under this Trainer."""


class DataAudit(PeriodicCallback):
    """Finds the training rows that are wrong, and writes them to the run's audit/ folder with a repair for each.

    It needs no trusted rows and no gradients. It judges labels and replies by the frozen model, and after a fit by the
    trained model too. Of preference pairs it finds those that are the wrong way round. It also finds repeats, and
    validation and test rows that leak from the training rows.

    Args:
        trusted: Rows that a person has checked: a file with the same columns as the training data and the right
            answers, a review that was saved from the report, or a list of such files. From Python, also DataFrames
            or a DataLoader.
        tokens_per_batch: The most tokens in a batch of the audit's passes, padding included. The default is 1,024 on a
            CPU, and on a GPU as many as fit in its memory.
        loss_fn: A function (module, batch) that runs the module and returns one loss per row. It is needed for a module
            that has no row_losses method and does not wrap a Hugging Face model.
    """

    def __init__(
        self,
        trusted: TrustedOption | None = None,
        *,
        tokens_per_batch: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> None:
        super().__init__("audit", every_n_epochs=None)
        require_positive("audit.tokens_per_batch", tokens_per_batch)
        self.options = AuditOptions(_as_sources(trusted), tokens_per_batch, loss_fn)
        self._auditor: Auditor | None = None
        self._summary: str | None = None
        self._is_left_to_another = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_only(trainer, self)
        super().setup(trainer, pl_module, stage)
        others = (callback for callback in callbacks_of(trainer) if isinstance(callback, AuditsRows))
        self._is_left_to_another = any(other.makes_audit(trainer) for other in others)
        if not self._is_left_to_another:
            self.options.make_runner(trainer)  # This raises at once if the module cannot be run on rows.

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        # The summary is printed this late so that it comes after the progress bars and Lightning's table of metrics.
        if self._summary is not None:
            print_paragraph(self._summary)
        self._summary = None
        self._auditor = None

    def _prepare(self, trainer: Trainer) -> None:
        if not self._is_left_to_another:
            self._auditor = start_audit(trainer, self.options)

    def _run(self, trainer: Trainer, subfolder: str) -> None:
        if self._auditor is None:
            return
        self._auditor = self._auditor.for_current_rows()
        result = self._auditor.audit(is_trained=trainer.global_step > 0 or _has_trained_weights(trainer))
        self._auditor.save(result)
        if trainer.is_global_zero:
            self._summary = summarize_audit(result, self._auditor.describe_run())
        save_metrics(trainer)


def _has_trained_weights(trainer: Trainer) -> bool:
    """Return whether the module's weights come from a checkpoint or from a saved adapter."""
    return trainer.ckpt_path is not None or getattr(trainer.lightning_module, "adapter", None) is not None


def _as_sources(trusted: Any) -> list[Any]:
    """Return ``trusted`` as a list of sources. A list of dicts is one source, and any other list is several."""
    if trusted is None:
        return []
    is_several = isinstance(trusted, list | tuple) and not is_in_memory(trusted)
    return list(trusted) if is_several else [trusted]
