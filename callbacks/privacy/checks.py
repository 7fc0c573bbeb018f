"""Refusing whatever would use the training rows in a way that the privacy accountant does not count."""

import json
import shlex

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler, LearningRateFinder
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lightning_lora.callbacks.common.compatibility import require_compatible_callbacks
from lightning_lora.callbacks.common.periodic import PeriodicCallback
from lightning_lora.compat.lightning import callbacks_of, is_spawned
from lightning_lora.core.text import listing
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.datamodules.tokens import TokenDataModule
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import running_statistics
from lightning_lora.modules.base import RowLossModule
from lightning_lora.modules.classifier import LoRAClassifier
from lightning_lora.runtime.run_folder import is_dry_run

_REFUSED_CALLBACKS = {
    PeriodicCallback: "reports on the training rows without noise",
    LearningRateFinder: "trains without noise",
    BatchSizeFinder: "trains without noise",
    GradientAccumulationScheduler: "changes the size of the updates, on which the noise depends",
}


def require_private_trainer(trainer: Trainer) -> None:
    """Raise ``InputError`` if the Trainer's strategy, limits or callbacks do not allow private training."""
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy) or is_spawned(trainer):
        raise InputError(
            "Private training cannot run in spawned processes or on a sharded model. Set trainer.strategy to ddp."
        )
    # The float 1.0 means all batches, while the integer 1 means a single batch.
    takes_all_batches = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
    if not takes_all_batches and not is_dry_run(trainer):
        raise InputError(
            "trainer.limit_train_batches is set, and would cut private updates short. Set trainer.max_steps instead."
        )
    for callback in callbacks_of(trainer):
        for kind, reason in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise InputError(f"{type(callback).__name__} {reason}, so a private run cannot have it. Remove it.")
    require_compatible_callbacks(trainer)


def require_private_data(data: object) -> RowDataModule:
    """Return the datamodule, or raise ``InputError`` if its rows cannot be sampled and protected one by one."""
    if not isinstance(data, RowDataModule):
        raise InputError(
            "DifferentialPrivacy has to sample the rows itself. Give the Trainer datamodule=RowDataModule(train, "
            "validation, collate_fn=...), or RowDataModule.wrap(your_datamodule)."
        )
    if isinstance(data, TokenDataModule):
        raise InputError(
            "Private training protects rows, and TokenDataModule has windows of one long text, which may each hold "
            "parts of several rows. Use PromptDataModule, as --config finetune does."
        )
    if data.tokens_per_batch:
        raise InputError(
            f"data.tokens_per_batch is {data.tokens_per_batch}, and a private batch must not depend on the lengths of "
            "the rows. Unset it, and set data.batch_size. Private training limits its memory by itself."
        )
    if isinstance(data, TextDataModule) and data.validation_fraction is not None:
        raise InputError(
            f"data.validation is {data.validation_fraction}, so private rows would be measured without noise. Give a "
            "file of rows that need no protection, or unset it."
        )
    validation = data.splits.get("validation") if isinstance(data, TextDataModule) else None
    if validation is not None and validation.input_fingerprint == data.rows("train").input_fingerprint:
        raise InputError(
            "data.validation has the rows of data.train, which would then be measured without noise. Give a file of "
            "rows that need no protection, or unset it."
        )
    return data


def require_named_classes(module: LightningModule) -> None:
    """Raise ``InputError`` if a classifier has its task from the rows, where a single row could have changed it."""
    if not isinstance(module, LoRAClassifier) or module.has_given_task:
        return
    settings = module.data_settings
    options = ["--model.regression", "true"]
    if settings.labels:
        options = ["--model.labels", json.dumps(settings.labels, ensure_ascii=False)]
    if settings.multi_label:
        options += ["--model.multi_label", "true"]
    raise InputError(
        "The adapter will name its classes, so a private run must not take them from the rows. If they are not "
        f"secret, add: {shlex.join(options)}"
    )


def require_private_module(module: LightningModule) -> None:
    """Raise ``InputError`` if a module, whose model is built, learns anything but the gradients of its rows' losses."""
    name = type(module).__name__
    if not module.automatic_optimization:
        raise InputError(
            f"{name} uses manual optimization, and private training has to set the gradients. Set "
            "automatic_optimization to True."
        )
    if isinstance(module, RowLossModule) and not module.trains_on_row_losses:
        raise InputError(
            f"The steps of this {name} learn from more than each row's own loss, which private training cannot do. "
            "Distil on the rows' own answers and without data.plain, or give a CAT one chunk size."
        )
    if statistics := running_statistics(module):
        raise InputError(
            f"{name} has running statistics ({listing(statistics, 2)}), which would record the rows without noise. "
            "Replace batch normalisation with group or layer normalisation."
        )
