"""The capture that a Trainer's callbacks share: what it will take, the way that it is done, and where it is kept."""

import json
import shlex
import shutil
import time
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info

from lightning_lora.callbacks.common.periodic import PeriodicCallback
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.gradients.options import CaptureOptions
from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.text import counted, size
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.blocks import block_shapes, model_fingerprint
from lightning_lora.gradients.collection import Features, Gradients, probe_capture_plan
from lightning_lora.gradients.emptying import empty_store, is_emptied, reopen_store, store_bytes
from lightning_lora.gradients.projection import Projection
from lightning_lora.gradients.sources import (
    GradientSource,
    Streamed,
    curvature_sample,
    identity_of,
    open_store,
    store_mismatch,
)
from lightning_lora.gradients.store import read_manifest
from lightning_lora.influence.budget import (
    CURVATURE_ROWS,
    MemoryBudget,
    Workload,
    choose_way,
    duration,
    is_worth_keeping,
)
from lightning_lora.influence.estimators import TRACIN, Estimator
from lightning_lora.models.inspection import scored_parameters
from lightning_lora.modules.classifier import LoRAClassifier
from lightning_lora.runtime.callbacks import callbacks_of
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.memory import free_bytes
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, run_folder

_GRADIENTS = "gradients"


class CaptureRequirements(NamedTuple):
    """What a callback wants of the capture."""

    estimators: Sequence[Estimator]
    queries: int = 0
    snapshots: int = 0
    needs_store: bool = False


class CaptureSession:
    """Chooses the way when it is made, which is before training, and says what that will take.

    Gradients that nobody asked to keep are kept only if they are in proportion to the job. Otherwise their store is
    emptied after scoring, and a later query computes them again, which takes longer and gives the same scores.
    """

    def __init__(
        self, runner: LightningRunner, options: CaptureOptions, demands: Sequence[CaptureRequirements]
    ) -> None:
        self.runner, self.options, self.epoch = runner, options, runner.trainer.current_epoch
        rows, scored = runner.train, scored_parameters(runner.model, options.layers)
        self.folder = Path(options.store).expanduser() if options.store else run_folder(runner.trainer) / _GRADIENTS
        is_named = options.store is not None and not _is_emptied(self.folder, runner.ranks)
        self._work = Workload(
            list(block_shapes(scored.parameters).values()),
            len(rows),
            sum(demand.queries for demand in demands),
            list({found.name: found for demand in demands for found in demand.estimators}.values()),
            min(options.curvature_rows or CURVATURE_ROWS, len(rows)),
            sum(demand.snapshots for demand in demands),
            scored.is_whole_model,
            is_named or any(demand.needs_store for demand in demands),
        )
        held = store_bytes(self.folder) if options.store else 0
        disk, host, device = free_bytes(runner.trainer, self.folder)
        self.way = choose_way(
            self._work, options.projection, options.storage, MemoryBudget(disk + held, host, device), options.group
        )
        self._full_bytes = self._work.needs(self.way._replace(storage="float32")).disk
        model_bytes = sum(parameter.numel() * parameter.element_size() for parameter in runner.module.parameters())
        self._is_kept = self._work.needs_store or options.storage in ("float32", "bfloat16")
        self._is_kept |= options.store is None and is_worth_keeping(self._work, self.way, model_bytes)
        # Curvature reads the gradients more than once, and TracIn's snapshots need a folder.
        if not (self._is_kept or any(found.has_curvature or found.name in TRACIN for found in self._work.estimators)):
            self.way = self.way._replace(storage="none")
        self.gradients = Gradients(
            runner, probe_capture_plan(runner, scored.parameters, rows), Projection(self.way.side)
        )
        self._layers = "linear" if scored.is_whole_model else "trained"
        if self._work.passes and not (
            options.store and (read_manifest(self.folder, runner.ranks) or {}).get("complete")
        ):
            self._announce()

    def provenance(self) -> dict[str, Any]:
        """What a result should record about the present weights and the rows."""
        module, rows = self.runner.module, self.runner.train
        return {
            "reduction": self.options.reduction,
            "layers": self._layers,
            "model": str(getattr(module, "model_name_or_path", None) or type(module).__name__),
            "model_fingerprint": model_fingerprint(module, self.gradients.method.parameters),
            "data_fingerprint": rows.fingerprint,
            **getattr(self.runner.datamodule, "provenance", dict)(),
        }

    def settings(self, features: Features) -> dict[str, Any]:
        """How those features are taken and kept."""
        sample = {"curvature_rows": self._work.sample} if features is self.gradients else {}
        return {**features.identity(), **sample, "storage": self.way.storage}

    @contextmanager
    def source(self, features: Features, subfolder: str, keep: bool = True) -> Iterator[GradientSource]:
        """The training rows' features at the present weights. What a store already has is not captured again."""
        rows, ranks, is_gradients = self.runner.train, self.runner.ranks, features is self.gradients
        streamed = Streamed(features, rows, curvature_sample(rows.ids, self._work.sample))
        if self.options.storage == "none" or not (keep or is_gradients):
            yield streamed
            return
        folder = self.folder / (subfolder if keep else f".{subfolder}.part") / ("" if is_gradients else features.name)
        provenance = self.provenance() | {
            "dtype": "float32" if self.way.storage == "none" else self.way.storage,
            "curvature_rows": self._work.sample,
            "asked": {"projection": self.options.projection, "curvature_rows": self.options.curvature_rows},
        }
        is_named = keep and self.options.store is not None
        is_outdated = is_named and self._has_other_tokens(folder, provenance)
        earlier = None if is_outdated else self._agreeing_manifest(folder, features, provenance, is_named)
        if is_outdated or (self.options.store is not None and not self._is_kept):  # The named store stays as it is.
            folder, keep, earlier = run_folder(self.runner.trainer) / f".{_GRADIENTS}.part", False, None
        if self.way.storage == "none":
            yield streamed
        else:
            if earlier is not None and is_emptied(earlier):
                reopen_store(folder, earlier, self.way.storage, ranks)
            with_factors = is_gradients and any(estimator.name == "ekfac" for estimator in self._work.estimators)
            try:
                yield open_store(folder, features, rows, provenance, with_factors)
                ranks.all_gather_object(None)  # All have read it.
            finally:
                if not keep and self.runner.trainer.local_rank == 0:
                    shutil.rmtree(folder, ignore_errors=True)
            ranks.all_gather_object(None)  # The next features may use the same folder.
        if keep and not self._is_kept:
            made_from = {**provenance, **identity_of(features, rows, provenance)}
            empty_store(folder, read_manifest(folder, ranks) or made_from, ranks)

    def outcome(self) -> str:
        """Tell the user what became of the gradients, and how to delete or to keep them. It may be empty."""
        if self._is_kept and self.folder.is_dir():
            return (
                f"The gradients are kept for later queries, and take {size(store_bytes(self.folder))}. "
                f"To delete them: rm -r {shlex.quote(str(self.folder))}"
            )
        if not self._work.passes or self.options.storage == "none":
            return ""
        return (
            f"The gradients are not kept, as they would take about {size(self._full_bytes)}, so each `ask` computes "
            "them again. To keep them for quicker answers, add --influence.storage float32 to a run or to an `ask`."
        )

    def _has_other_tokens(self, folder: Path, provenance: dict[str, Any]) -> bool:
        """Say, with a warning, whether a run's store is of these weights and this very input, with other tokens.

        That happens where the rows are read better than by the version that made the store.
        """
        store, results = read_manifest(folder, self.runner.ranks) or {}, self.folder.parent / "influence/manifest.json"
        try:
            source = json.loads(results.read_bytes())["source"]["fingerprint"]
        except (OSError, ValueError, LookupError, TypeError):
            source = None
        compared = ("model_fingerprint", "data_fingerprint", "max_length", "template", "train_on_prompts", "layout")
        differing = [name for name in compared if store.get(name) != provenance.get(name)]
        is_same_input = differing == ["data_fingerprint"] and source == self.runner.train.input_fingerprint
        if not any(self.runner.ranks.all_gather_object(is_same_input)):
            return False
        warnings.warn(
            f"The run's data is unchanged, but gives other rows or tokens than when {self.folder} was made. "
            "The gradients are computed again, from the rows as they are read now.",
            InputWarning,
            stacklevel=1,
        )
        return True

    def _agreeing_manifest(
        self, folder: Path, features: Features, provenance: dict[str, Any], is_named: bool
    ) -> dict[str, Any] | None:
        """Return the manifest of the store in ``folder``, if there is one and it is of these features.

        A store of other features is refused if the user named it, and is otherwise set aside.
        """
        manifest = read_manifest(folder, self.runner.ranks)
        if manifest is not None and is_emptied(manifest):  # It holds no gradients, so their type cannot disagree.
            provenance = provenance | {"dtype": manifest["dtype"]}
        if (reason := store_mismatch(folder, features, self.runner.train, provenance)) is None:
            return manifest
        if is_named:
            raise InputError(
                f"{self.options.group}.store is {self.options.store!r}, which was made with {reason}. Give the "
                "adapter and the data of its run, or name a new folder."
            )
        back_up_on_rank_zero(self.runner.trainer, folder)
        return None

    def _announce(self) -> None:
        work, way, needs = self._work, self.way, self._work.needs(self.way)
        what = f"{counted(work.rows, 'row')} of {work.values(way.side):,} values"
        what += " from the model's linear layers" if work.is_whole_model else ""
        what += "" if way.side is None else f", projected to sides of {way.side}"
        kept = f"stored in {way.storage}" + ("" if self._is_kept else " until they are scored")
        kept = "scored as they pass and not stored" if way.storage == "none" else kept
        rank_zero_info(
            f"Gradients: {what}, {kept}. That takes about {size(needs.disk)} of disk, "
            f"{size(needs.host + (needs.device or 0))} of memory and {duration(self._seconds())}."
        )
        if obstacle := self.gradients.method.obstacle:
            rank_zero_info(f"Rows are captured one at a time, which is slower: {obstacle}.")

    def _seconds(self) -> float:
        """From one batch of middling length, and one product."""
        runner, work = self.runner, self._work
        plan = runner.plan(runner.train, runner.train.ids, self.gradients.one_at_a_time)
        batch, square = (
            runner.load(runner.train, plan[len(plan) // 2]),
            torch.ones(256, 256, device=runner.ranks.device),
        )
        began = time.perf_counter()
        self.gradients.of_rows(batch).finite.cpu()
        middle = time.perf_counter()
        (square @ square).cpu()
        per_batch, per_multiplication = middle - began, (time.perf_counter() - middle) / len(square) ** 3
        refits = work.sample * (self.way.storage == "none" and any(found.has_curvature for found in work.estimators))
        passes = sum(work.passes.values()) * (1 + work.queries / work.rows) + refits / work.rows
        return (
            per_batch * len(plan) * passes
            + per_multiplication * work.multiplications(self.way) / runner.ranks.world_size
        )


class CapturingCallback(PeriodicCallback):
    """The first of a Trainer's such callbacks makes the ``CaptureSession`` for them all."""

    def __init__(self, options: CaptureOptions, every_n_epochs: int | None) -> None:
        super().__init__(options.group, every_n_epochs)
        self.options = options
        self._shared: CaptureSession | None = None

    @abstractmethod
    def demand(self, runner: LightningRunner) -> CaptureRequirements: ...

    def takes_part(self) -> bool:
        return True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._shared = None
        if self.takes_part():
            _shared_options(trainer).runner(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._shared = None

    def _capturing(self, trainer: Trainer) -> CaptureSession:
        first = sharing(trainer)[0]
        may_have_changed = vars(trainer)["reload_dataloaders_every_n_epochs"]
        if first._shared is None or (may_have_changed and first._shared.epoch != trainer.current_epoch):
            options = _shared_options(trainer)
            runner = options.runner(trainer)
            if trainer.state.fn == TrainerFn.FITTING and first._shared is None:
                _require_new_store(options, runner.ranks)
                back_up_on_rank_zero(trainer, run_folder(trainer) / _GRADIENTS)
            first._shared = CaptureSession(runner, options, [callback.demand(runner) for callback in sharing(trainer)])
        return first._shared


def default_estimator(module: LightningModule | None) -> str:
    """On our classifiers, plain products find wrong labels and predict retraining better than EK-FAC does."""
    return "dot" if isinstance(module, LoRAClassifier) else "ekfac"


def sharing(trainer: Trainer) -> list[CapturingCallback]:
    return [found for found in callbacks_of(trainer) if isinstance(found, CapturingCallback) and found.takes_part()]


def _shared_options(trainer: Trainer) -> CaptureOptions:
    merged = reduce(CaptureOptions.merged, (callback.options for callback in sharing(trainer)))
    return merged.with_store_settings(distributed_context(trainer))


def _require_new_store(options: CaptureOptions, ranks: DistributedContext) -> None:
    if options.store is not None and any(
        ranks.all_gather_object(any(Path(options.store).expanduser().rglob("manifest.json")))
    ):
        raise InputError(
            f"{options.group}.store is {options.store!r}, which has the gradients of other weights than training will "
            "end on. Name a new folder; or, to use that one, run the influence command."
        )


def _is_emptied(folder: Path, ranks: DistributedContext) -> bool:
    """Say whether the store has been emptied. A run of TracIn or of repsim alone has it in a subfolder."""
    return any(is_emptied(read_manifest(folder / name, ranks)) for name in ("", *TRACIN, "representations"))
