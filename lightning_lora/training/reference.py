"""Deciding which reference a preference-tuning module has, and keeping it through a run, its checkpoints and its files.

The *reference* is the model as it was when training started. Outside ``fit``, it is the one that the weights record.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_lora.datamodules.batching.plans import evaluation_plan
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.devices.transfers import send_batch
from lightning_lora.errors import InputError
from lightning_lora.models.builder import PretrainedBuilder
from lightning_lora.preference.cache import LogProbCache
from lightning_lora.preference.reference import (
    BaseReference,
    ModelReference,
    Reference,
    present_adapter,
    read_reference,
    restore_reference,
)
from lightning_lora.runtime.console import progress_bars
from lightning_lora.runtime.distributed import distributed_context

METADATA_KEY = "preference"
"""The entry of a manifest that holds the ``loss`` and the ``reference`` of preference tuning."""


class ReferenceKeeper:
    """The reference of the model that ``builder`` makes.

    Attributes:
        cache: The log-probabilities that have been computed under the reference.
    """

    def __init__(self, builder: PretrainedBuilder) -> None:
        self.cache = LogProbCache()
        self._builder = builder
        self._reference: Reference | None = None
        self._is_starting = False  # Whether the reference is to be the model's present weights.
        self._has_loaded_weights = True  # Whether the model still has the weights of its files.

    def restart(self) -> None:
        """Forget the reference. :meth:`settle` will take the model's present weights as the next one."""
        self.cache = LogProbCache()
        self._reference = None
        self._is_starting = True

    def note_changed_weights(self) -> None:
        """Record that the model no longer has the weights of its files."""
        self._has_loaded_weights = False

    def settle(self, model: Any) -> Reference:
        """Return the reference, after deciding on it if that has not been done."""
        if self._reference is None:
            self._reference = self._present(model) if self._is_starting else self._recorded(model)
        return self._reference

    def applied(self, model: Any) -> AbstractContextManager[Any]:
        """Return a context that yields a model which computes the reference. It is ``model`` itself if possible."""
        reference = self.settle(model)
        is_unchanged = self._builder.train_all_weights and self._is_starting and self._has_loaded_weights
        return nullcontext(model) if is_unchanged else reference.applied(model)

    def before_first_update(self, trainer: Trainer, compute: Callable[[Mapping[str, Tensor]], object]) -> None:
        """Pass every pair to ``compute`` if all weights are about to change. Later, that would take a second model."""
        data = getattr(trainer, "datamodule", None)
        if self._builder.train_all_weights and self._has_loaded_weights and isinstance(data, RowDataModule):
            ranks = distributed_context(trainer)
            for split, rows in data.splits.items():
                if split == "predict":
                    continue
                size = None if data.tokens_per_batch else data.batch_size
                plan = evaluation_plan(
                    rows.ids,
                    rows.lengths,
                    processes=ranks.world_size,
                    batch_size=size,
                    tokens_per_batch=data.tokens_per_batch,
                )
                if split == "train":  # The first steps then get their references from the same batches, rounded alike.
                    plan = [[*own, *others] for own, others in zip(data.plan(0), plan, strict=True)]
                with torch.no_grad(), trainer.precision_plugin.forward_context():
                    for ids in progress_bars(trainer)(plan[ranks.rank], f"Reference of the {split} rows"):
                        compute(send_batch(rows.batch(ids), trainer.strategy.root_device))
            self.cache.share(ranks)
        self.note_changed_weights()

    def to_save(self, model: Any, is_merged: bool) -> tuple[dict[str, Any] | None, Mapping[str, Tensor]]:
        """Return the record for a folder's manifest, and the tensors to save beside it.

        Merged weights cannot name a reference that has an adapter, so their record is then ``None``.
        """
        if self._reference is None and not self._is_starting and self._has_lost_reference:
            return None, {}
        reference = self.settle(model)
        if not is_merged or isinstance(reference, ModelReference):
            return reference.record(), reference.tensors
        is_base = isinstance(reference, BaseReference)
        return self._base_files(sample=None).record() if is_base else None, {}

    def state_dict(self, model: Any, with_log_probs: bool) -> dict[str, Any]:
        """Return what a checkpoint needs in order to have the same reference."""
        reference = self.settle(model)
        cache = self.cache if with_log_probs else LogProbCache()
        return {"record": reference.record(), "tensors": dict(reference.tensors), "log_probs": cache.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the reference that :meth:`state_dict` described."""
        self._reference = restore_reference(state["record"], state["tensors"])
        self.cache = LogProbCache()
        self.cache.load_state_dict(state["log_probs"])
        self.note_changed_weights()

    def require_known_start(self) -> None:
        """Raise ``InputError`` if a training of all weights starts from weights that no files hold."""
        if self._builder.train_all_weights and self._reference is None and not self._has_loaded_weights:
            raise InputError(
                f"model.train_all_weights is set, and the weights are no longer those of {self._builder.name_or_path}, "
                "so their reference could not be loaded again. Export them, and give that folder as "
                "model.model_name_or_path. To resume a run instead, give its checkpoint as ckpt_path."
            )

    @property
    def _has_lost_reference(self) -> bool:
        entry = self._builder.metadata().get(METADATA_KEY)
        return self._builder.adapter is None and entry is not None and not entry.get("reference")

    def _present(self, model: Any) -> Reference:
        if not self._builder.train_all_weights:
            return present_adapter(model, self._builder.changes_base)
        if not self._has_loaded_weights:
            return self._base_files(sample=None)
        return self._base_files(self._builder.base.sample_weights(model, is_left_out=lambda _: False))

    def _recorded(self, model: Any) -> Reference:
        builder = self._builder
        folder = builder.adapter or builder.name_or_path
        metadata = builder.metadata()
        if record := metadata.get(METADATA_KEY, {}).get("reference"):
            return read_reference(record, Path(folder))
        if builder.adapter is None:
            if self._has_lost_reference:
                raise InputError(
                    f"{folder} was merged from an adapter whose reference was another adapter, and has lost that "
                    "reference. Give the adapter that it was merged from as model.adapter."
                )
            self._is_starting = True
            return self._present(model)
        if builder.changes_base or model.active_peft_config.is_prompt_learning:
            raise InputError(
                f"{folder} records no reference, and its base cannot be run without it. Set model.loss to simpo, "
                "which needs none."
            )
        rank_zero_info(f"{folder} records no reference, so its base model is taken as the reference.")
        return BaseReference()

    def _base_files(self, sample: str | None) -> ModelReference:
        return ModelReference(self._builder.name_or_path, self._builder.commit() or self._builder.base.revision, sample)
