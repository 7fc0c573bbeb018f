"""S2L in a Trainer: trajectories from a proxy model that is trained on the spot, or from an earlier run."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_lora.callbacks.selection.loss_trajectories import LossTrajectories
from lightning_lora.core.rows import is_same_content
from lightning_lora.core.text import counted, listing
from lightning_lora.core.validation import require_positive
from lightning_lora.datamodules.annotation.pool import PoolRows
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.modules import LoRACausalLM, LoRAClassifier, LoRASeq2SeqLM
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.selection.pool import Ids
from lightning_lora.selection.s2l import MIN_CLUSTER_SIZE, Selection, select_s2l
from lightning_lora.selection.trajectories import FILE, SNAPSHOTS, Trajectories, read_trajectories
from lightning_lora.training.sharding import is_sharded

_PROXY_EPOCHS = 3
_MODULES = {cls.kind: cls for cls in (LoRACausalLM, LoRASeq2SeqLM, LoRAClassifier)}


class SmallToLarge:
    """All ranks must make the same calls. ``trajectories`` is set once they have been read or recorded."""

    def __init__(
        self,
        proxy: str | None,
        proxy_options: Mapping[str, Any] | None,
        proxy_epochs: int | None,
        saved: str | None,
        snapshots: int | None,
        clusters: int | None,
        min_cluster_size: int | None,
    ) -> None:
        sizes = {"proxy_epochs": proxy_epochs, "clusters": clusters, "min_cluster_size": min_cluster_size}
        for name, value in sizes.items():
            require_positive(f"active_learning.{name}", value)
        self._proxy, self._options, self._epochs = proxy, dict(proxy_options or {}), proxy_epochs or _PROXY_EPOCHS
        self._saved, self._snapshots = saved and os.fspath(saved), snapshots
        self._clusters, self._min_size = clusters, min_cluster_size or MIN_CLUSTER_SIZE
        self.trajectories: Trajectories | None = None

    def read(self, trainer: Trainer, rows: PoolRows) -> None:
        """Those that were named, unless a checkpoint has brought its own."""
        if self.trajectories is not None or self._saved is None:
            return
        found = read_trajectories(self._saved)
        if found.fingerprint is None and len(found.rows) != rows.answered.span:
            raise InputError(
                f"active_learning.trajectories is {self._saved!r}, which has {len(found.rows):,} rows, and the pool's "
                f"input has {rows.answered.span:,}. Give those of this pool."
            )
        has_same_content = is_same_content(found.content_sample, rows.answered.content_sample)
        if found.fingerprint not in (None, rows.answered.input_fingerprint) or not has_same_content:
            raise InputError(
                f"active_learning.trajectories is {self._saved!r}, which is from other rows. Give the data.train of "
                "its run, or unset it to train a proxy."
            )
        self.trajectories = found.thinned(self._snapshots or len(found.steps))

    def select(
        self, trainer: Trainer, rows: PoolRows, ids: Ids, count: int, random: np.random.Generator, folder: Path
    ) -> tuple[Selection, list[int]]:
        """The selection, and the steps of its trajectories."""
        if self.trajectories is None:
            self.trajectories = self._record(trainer, rows, int(random.spawn(1)[0].integers(2**32)), folder)
        elif trainer.is_global_zero and not (folder / FILE).exists():
            self.trajectories.save(folder / FILE)
        losses, sources = self.trajectories.of(ids), list(map(rows.source, ids.tolist()))
        options: dict[str, Any] = {"clusters": self._clusters, "min_cluster_size": self._min_size, "seed": random}
        selection = select_s2l(losses.numpy(), count, rows=ids, sources=sources, **options)
        if trainer.is_global_zero:
            _warn(selection, ids[~losses.isfinite().all(1).numpy()])
        return selection, self.trajectories.steps.tolist()

    def _record(self, trainer: Trainer, rows: PoolRows, seed: int, folder: Path) -> Trajectories:
        target, data = trainer.lightning_module, getattr(trainer, "datamodule", None)
        if not isinstance(target, TransformersModule) or not isinstance(data, TextDataModule):
            raise InputError(
                "S2L trains its own proxy only for our modules, on rows that are read as text. Fit a small model with "
                "LossTrajectories(), and give its run as active_learning.trajectories."
            )
        if self._proxy is None and is_sharded(trainer):
            raise InputError(
                "S2L's proxy is not sharded, and by default it is the target. Name a small active_learning.proxy."
            )
        with _naming_the_proxy():
            proxy, data = self._proxy_for(target), data.for_another_model()
        own = "" if self._proxy else ", which is the target itself; active_learning.proxy names a smaller one"
        rank_zero_info(f"S2L's proxy is {proxy.model_name_or_path}{own}.")
        recorder = LossTrajectories(self._snapshots or SNAPSHOTS, output=str(folder / FILE))
        seeding = LambdaCallback(setup=lambda *_, **__: torch.manual_seed(seed))  # Not sooner: DDP sets its own.
        with _naming_the_proxy(), isolate_rng(), data.training_on(rows.ids.tolist()):
            _trainer_like(trainer, self._epochs, [seeding, recorder], folder).fit(proxy, data)
        found: Any = read_trajectories(folder) if trainer.is_global_zero else None
        return trainer.strategy.broadcast(found)

    def _proxy_for(self, target: TransformersModule) -> TransformersModule:
        cls = _MODULES[target.kind]
        parser = ArgumentParser(exit_on_error=False)
        parser.add_class_arguments(cls, skip={"model_name_or_path"})
        try:
            parser.parse_object(self._options)
        except ArgumentError as error:
            raise InputError(" ".join(str(error).split())[:300]) from error
        options: dict[str, Any] = {"lora": {"target_modules": "all-linear"}}
        if self._proxy is None:
            options |= {name: target.hparams[name] for name in ("quantization", "activation_checkpointing", "revision")}
        if target.kind == "classifier":
            options |= {name: getattr(target.data_settings, name) for name in ("labels", "regression", "multi_label")}
        return cls(self._proxy or target.model_name_or_path, **options | self._options)


@contextmanager
def _naming_the_proxy() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"For the model of active_learning.proxy and proxy_options: {error}") from error


def _trainer_like(trainer: Trainer, epochs: int, callbacks: list[Callback], folder: Path) -> Trainer:
    """On the same devices, in the processes that are already running."""
    outer, has_bar = trainer.strategy, trainer.progress_bar_callback is not None
    is_parallel = isinstance(outer, ParallelStrategy) and trainer.world_size > 1
    return Trainer(
        accelerator=trainer.accelerator,
        devices=trainer.num_devices if outer.root_device.type == "cpu" else trainer.device_ids,
        num_nodes=trainer.num_nodes,
        strategy=DDPStrategy(cluster_environment=getattr(outer, "cluster_environment", None))
        if is_parallel
        else "auto",
        precision=trainer.precision,
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        gradient_clip_val=1.0,
        max_epochs=epochs,
        limit_val_batches=0,
        logger=TensorBoardLogger(folder, name="", version="proxy"),
        log_every_n_steps=5,
        callbacks=[*callbacks, *[TQDMProgressBar()] * has_bar],
        enable_progress_bar=has_bar,
        enable_checkpointing=False,
        enable_model_summary=False,
    )


def _warn(selection: Selection, lost: Ids) -> None:
    if len(lost):
        message = f"Left out of the selection: {counted(len(lost), 'row')} with no finite trajectory"
        warnings.warn(f"{message} (row {listing(lost.tolist())}).", InputWarning, stacklevel=1)
    if starved := [found for found in selection.clusters if found.taken.sum() < len(found.sizes)]:
        first = starved[0]
        warnings.warn(
            f"{counted(len(starved), 'source')} had fewer rows to give than clusters, as {first.taken.sum()} from "
            f"{len(first.sizes)}, so the smallest clusters gave none. Lower active_learning.clusters.",
            InputWarning,
            stacklevel=1,
        )
