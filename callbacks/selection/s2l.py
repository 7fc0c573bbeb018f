"""The selection strategy S2L (SmallToLarge).

S2L trains a small model, the *proxy*, on all rows, and records each row's loss at several steps. That series is the
row's *trajectory*. The trajectories may also come from an earlier run. The *target* is the user's own model, which is
then trained on the chosen rows.
"""

import copy
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_lora.callbacks.selection.loss_trajectories import LossTrajectories
from lightning_lora.callbacks.selection.selectors import SelectionRequest, Selector, SelectorOptions
from lightning_lora.core.rows import RowText, is_same_content
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.annotation.pool import PoolRows
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.devices.capabilities import forked_random_state
from lightning_lora.errors import InputError, warn
from lightning_lora.modules import LoRACausalLM, LoRAClassifier, LoRAPreferenceLM, LoRASeq2SeqLM
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.run_folder import is_dry_run
from lightning_lora.selection.pool import Ids
from lightning_lora.selection.s2l import DEFAULT_MIN_CLUSTER_SIZE, Selection, select_s2l
from lightning_lora.selection.sources import find_sources
from lightning_lora.selection.trajectories import DEFAULT_SNAPSHOTS, FILE, Trajectories, read_trajectories
from lightning_lora.training.sharding import is_sharded

_DEFAULT_PROXY_EPOCHS = 3
_SOURCE_CHARACTERS = 500
_PROXY_CLASSES = {cls.kind: cls for cls in (LoRACausalLM, LoRASeq2SeqLM, LoRAClassifier)}
_OWN_OPTIONS = {
    "proxy",
    "proxy_options",
    "proxy_epochs",
    "trajectories",
    "find_sources",
    "clusters",
    "min_cluster_size",
    "snapshots",
}


class S2LSelector(Selector):
    """Clusters the rows by how their loss falls while a small model trains, and samples evenly from the clusters."""

    option_names = Selector.option_names - {"max_candidates"} | _OWN_OPTIONS
    needs_labels = True
    chooses_first_round = True
    trains_a_proxy = True

    def __init__(self, name: str, options: SelectorOptions) -> None:
        super().__init__(name, options)
        self._trajectories: Trajectories | None = None

    def prepare(self, rows: PoolRows) -> None:
        """Read the trajectories that the user named, unless a checkpoint has brought its own."""
        if self._trajectories is not None or self.options.trajectories is None:
            return
        path = os.fspath(self.options.trajectories)
        saved = read_trajectories(path)
        # Files from S2L's published code have no fingerprint, so only their number of rows can be checked.
        # `span` is the number of rows in the input, including those that were dropped.
        if saved.fingerprint is None and len(saved.rows) != rows.answered.span:
            raise InputError(
                f"active_learning.trajectories is {path!r}, which has {len(saved.rows):,} rows, and the pool's "
                f"input has {rows.answered.span:,}. Give the trajectories of this pool."
            )
        has_same_content = is_same_content(saved.content_sample, rows.answered.content_sample)
        if saved.fingerprint not in (None, rows.answered.input_fingerprint) or not has_same_content:
            raise InputError(
                f"active_learning.trajectories is {path!r}, which is from other rows. Give the data.train of "
                "its run, or unset it to train a proxy."
            )
        self._trajectories = saved.subsample_steps(self.options.snapshots or len(saved.steps))

    def select(self, request: SelectionRequest) -> Ids:
        if is_dry_run(request.trainer):
            return request.random_choice()
        folder = request.outputs.folder
        if self._trajectories is None:
            # A child generator leaves `request.random` as it is, so saved trajectories lead to the same choice.
            (proxy_random,) = request.random.spawn(1)
            seed = int(proxy_random.integers(2**32))
            self._trajectories = self._train_proxy(request.trainer, request.rows, seed, folder)
        elif request.trainer.is_global_zero and not (folder / FILE).exists():
            self._trajectories.save(folder / FILE)

        ids = request.candidates
        losses = self._trajectories.losses_of_rows(ids)
        selection = select_s2l(
            losses.numpy(),
            request.count,
            rows=ids,
            sources=self._sources(request),
            clusters=self.options.clusters,
            min_cluster_size=self.options.min_cluster_size or DEFAULT_MIN_CLUSTER_SIZE,
            seed=request.random,
        )
        _warn_of_rows_left_out(selection, not_finite=ids[~losses.isfinite().all(1).numpy()])
        request.outputs.save_clusters(selection.clusters, self._trajectories.steps.tolist())
        return selection.rows

    def state_dict(self) -> dict[str, Any]:
        return {"trajectories": None if self._trajectories is None else vars(self._trajectories)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["trajectories"] is not None:
            self._trajectories = Trajectories(**state["trajectories"])

    def _sources(self, request: SelectionRequest) -> Sequence[str | None]:
        """Return each candidate's source. If no column names any, they are found from the candidates' inputs."""
        ids = request.candidates.tolist()
        named = [request.rows.source(row) for row in ids]
        if any(named) or self.options.find_sources is False:
            return named
        texts = [_input_text(request.rows.answered.describe(row)) for row in ids]
        found = find_sources(texts, copy.deepcopy(request.random))  # The copy leaves the later draws as they are.
        if found is None:
            return named
        sizes = "; ".join(f"{name}, with {counted(size, 'row')}" for name, size in sorted(Counter(found).items()))
        rank_zero_info(f"No column names the rows' sources. By their words, S2L takes these as the sources: {sizes}.")
        return found

    def _train_proxy(self, trainer: Trainer, rows: PoolRows, seed: int, folder: Path) -> Trajectories:
        """Train the proxy on the whole pool in a Trainer of its own, and return its loss trajectories on every rank."""
        target = trainer.lightning_module
        data = getattr(trainer, "datamodule", None)
        if not isinstance(target, TransformersModule) or not isinstance(data, TextDataModule):
            raise InputError(
                "S2L trains its own proxy only for our modules, on rows that are read as text. Fit a small model with "
                "LossTrajectories(), and give its run as active_learning.trajectories."
            )
        if self.options.proxy is None and target.model_name_or_path is None:
            raise InputError(
                "S2L's proxy is by default the target's base, and this model is trained from scratch. Name a small "
                "pretrained model as active_learning.proxy."
            )
        if self.options.proxy is None and is_sharded(trainer):
            raise InputError(
                "S2L's proxy is not sharded, and by default it is the target. Name a small active_learning.proxy."
            )
        with _blaming_the_proxy():
            proxy = self._build_proxy(target)
            proxy_data = data.for_another_model()
        advice = "" if self.options.proxy else ", which is the target itself; active_learning.proxy names a smaller one"
        rank_zero_info(f"S2L's proxy is {proxy.model_name_or_path}{advice}.")

        # The seed is set in a hook, because DDP sets its own when it starts.
        seeding = LambdaCallback(setup=lambda *_, **__: torch.manual_seed(seed))
        recorder = LossTrajectories(self.options.snapshots or DEFAULT_SNAPSHOTS, output=str(folder / FILE))
        epochs = self.options.proxy_epochs or _DEFAULT_PROXY_EPOCHS
        random_state = forked_random_state(trainer.strategy.root_device)
        with (
            _blaming_the_proxy(),
            isolate_rng(include_cuda=False),
            random_state,
            proxy_data.training_on(rows.ids.tolist()),
        ):
            _proxy_trainer(trainer, epochs, [seeding, recorder], folder).fit(proxy, proxy_data)
        recorded: Any = read_trajectories(folder) if trainer.is_global_zero else None
        return trainer.strategy.broadcast(recorded)

    def _build_proxy(self, target: TransformersModule) -> TransformersModule:
        """Return a module of the target's kind. If no proxy is named, it loads the target's base in the same way."""
        cls = LoRAPreferenceLM if target.takes_pairs else _PROXY_CLASSES[target.kind]
        given = dict(self.options.proxy_options or {})
        parser = ArgumentParser(exit_on_error=False)
        parser.add_class_arguments(cls, skip={"model_name_or_path"})
        try:
            parser.parse_object(given)
        except ArgumentError as error:
            raise InputError(" ".join(str(error).split())[:300]) from error
        defaults: dict[str, Any] = {"lora": {"target_modules": "all-linear"}}
        if self.options.proxy is None:
            for name in ("quantization", "activation_checkpointing", "revision"):
                if name in target.hparams:
                    defaults[name] = target.hparams[name]
        if isinstance(target, LoRAClassifier):
            for name in ("labels", "regression", "multi_label"):
                defaults[name] = getattr(target.data_settings, name)
        if isinstance(target, LoRAPreferenceLM) and "loss" not in given:
            defaults |= target.loss.options()
        return cls(self.options.proxy or target.model_name_or_path, **defaults | given)


def _input_text(row: RowText) -> str:
    """Return the start of a row's input, which is enough to tell its source."""
    return " ".join(row.input_fields)[:_SOURCE_CHARACTERS]


@contextmanager
def _blaming_the_proxy() -> Iterator[None]:
    """Say in any ``InputError`` from the block that it is about the proxy, and not about the user's main model."""
    try:
        yield
    except InputError as error:
        raise InputError(f"For the model of active_learning.proxy and proxy_options: {error}") from error


def _proxy_trainer(trainer: Trainer, epochs: int, callbacks: list[Callback], folder: Path) -> Trainer:
    """Return a Trainer that runs on the same devices as ``trainer``, in the processes that are already running."""
    strategy: str | Strategy = "auto"
    if isinstance(trainer.strategy, ParallelStrategy) and trainer.world_size > 1:
        strategy = DDPStrategy(cluster_environment=trainer.strategy.cluster_environment)
    has_progress_bar = trainer.progress_bar_callback is not None
    if has_progress_bar:
        callbacks = [*callbacks, TQDMProgressBar()]
    return Trainer(
        accelerator=trainer.accelerator,
        devices=trainer.num_devices if trainer.strategy.root_device.type == "cpu" else trainer.device_ids,
        num_nodes=trainer.num_nodes,
        strategy=strategy,
        precision=trainer.precision,
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        gradient_clip_val=1.0,
        max_epochs=epochs,
        limit_val_batches=0,
        logger=TensorBoardLogger(folder, name="", version="proxy"),
        log_every_n_steps=5,
        callbacks=callbacks,
        enable_progress_bar=has_progress_bar,
        enable_checkpointing=False,
        enable_model_summary=False,
    )


def _warn_of_rows_left_out(selection: Selection, not_finite: Ids) -> None:
    if len(not_finite):
        warn(
            f"Left out of the selection: {counted(len(not_finite), 'row')} with no finite trajectory "
            f"(row {listing(not_finite.tolist())})."
        )
    short_sources = [source for source in selection.clusters if source.taken.sum() < len(source.sizes)]
    if short_sources:
        example = short_sources[0]
        warn(
            f"{counted(len(short_sources), 'source')} had fewer rows to give than clusters (for example "
            f"{example.taken.sum()} rows from {len(example.sizes)} clusters), so the smallest clusters gave none. "
            "Lower active_learning.clusters."
        )
