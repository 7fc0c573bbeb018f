"""The capture of gradients that a Trainer's callbacks share: how it is planned, and where the gradients are stored.

*Features* are the numbers by which an estimator compares two rows: their gradients, their gradients at several saved
copies of the weights (*snapshots*), or their hidden states. A *store* is a folder that holds the training rows'
features, with a *manifest* that describes them. An *emptied* store has kept its manifest but not its features.
"""

import json
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_info

from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.gradients.options import CaptureOptions
from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.text import counted, size
from lightning_lora.errors import InputError, warn
from lightning_lora.gradients.blocks import block_shapes, model_fingerprint
from lightning_lora.gradients.cleanup import empty_store, is_emptied, reopen_store, store_bytes
from lightning_lora.gradients.collection import Features, Gradients, map_batches, probe_capture_plan
from lightning_lora.gradients.projection import Projection
from lightning_lora.gradients.sources import (
    GradientSource,
    StoredSource,
    StreamedSource,
    curvature_sample,
    open_store,
    store_identity,
    store_mismatch,
)
from lightning_lora.gradients.store import read_manifest
from lightning_lora.influence.budget import CURVATURE_ROWS, MemoryBudget, Workload, is_worth_keeping
from lightning_lora.influence.estimator import Estimator
from lightning_lora.influence.files import MANIFEST_FILE
from lightning_lora.influence.registry import store_subfolders
from lightning_lora.models.inspection import scored_parameters
from lightning_lora.runtime.memory import free_bytes
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, run_folder

GRADIENTS_FOLDER = "gradients"


class CaptureRequirements(NamedTuple):
    """What one callback needs of the shared capture.

    Attributes:
        estimators: The estimators that will read the gradients.
        queries: The number of queries, which are the examples that the rows are scored for.
        snapshots: The number of snapshots of the training.
        needs_store: Whether the gradients have to stay on disk after the run.
    """

    estimators: Sequence[Estimator]
    queries: int = 0
    snapshots: int = 0
    needs_store: bool = False


class CaptureSession:
    """The plan for capturing the training rows' gradients, and the sources from which callbacks then read them.

    A session is created before training. It chooses the projection and the storage, and logs what they will cost.

    Gradients that the user did not ask to keep are kept only if their store is small. A larger store is emptied after
    scoring. A later query then computes the gradients again, which takes longer and gives the same scores.

    Attributes:
        epoch: The epoch in which the session was created.
        folder: The folder of the store.
        storage_plan: The projection and the storage that were chosen.
        gradients: Computes the per-row gradients at the model's present weights.
    """

    def __init__(
        self, runner: LightningRunner, options: CaptureOptions, requirements: Sequence[CaptureRequirements]
    ) -> None:
        self.runner = runner
        self.options = options
        self.epoch = runner.trainer.current_epoch
        self.folder = options.store_folder or run_folder(runner.trainer) / GRADIENTS_FOLDER
        rows = runner.train
        scored = scored_parameters(runner.model, options.layers)

        is_store_requested = options.store is not None and not _has_been_emptied(self.folder, runner.ranks)
        estimators = {estimator.name: estimator for needs in requirements for estimator in needs.estimators}
        self._work = Workload(
            shapes=list(block_shapes(scored.parameters).values()),
            rows=len(rows),
            queries=sum(needs.queries for needs in requirements),
            estimators=list(estimators.values()),
            sample_rows=min(options.curvature_rows or CURVATURE_ROWS, len(rows)),
            snapshots=sum(needs.snapshots for needs in requirements),
            is_whole_model=scored.is_whole_model,
            needs_store=is_store_requested or any(needs.needs_store for needs in requirements),
            activation_bytes=runner.activation_bytes(rows),
        )
        # What a named store takes already is not needed again, so it counts as free disk space.
        already_stored = store_bytes(self.folder) if options.store else 0
        disk, host, device = free_bytes(runner.trainer, self.folder)
        self.storage_plan = options.choose_plan(self._work, MemoryBudget(disk + already_stored, host, device))
        self._keeps_gradients = self._should_keep_gradients()
        # Gradients that are not kept still go into a temporary store if an estimator reads them twice, once to fit the
        # curvature and once to score. Snapshots are saved in the store's folder, so they need a store too.
        needs_temporary_store = any(each.has_curvature or each.needs_snapshots for each in estimators.values())
        if not self._keeps_gradients and not needs_temporary_store:
            self.storage_plan = self.storage_plan._replace(storage="none")

        capture_plan = probe_capture_plan(runner, scored.parameters, rows)
        self.gradients = Gradients(runner, capture_plan, Projection(self.storage_plan.projection_dim))
        if self._work.gradients_per_row and not self._is_named_store_complete():
            self._log_plan()

    def provenance(self) -> dict[str, Any]:
        """Return what a result or a store records about the present weights and the training rows."""
        module = self.runner.module
        return {
            "reduction": self.options.reduction,
            "layers": "linear" if self._work.is_whole_model else "trained",
            "model": str(getattr(module, "model_name_or_path", None) or type(module).__name__),
            "model_fingerprint": model_fingerprint(module, self.gradients.capture_plan.parameters),
            "data_fingerprint": self.runner.train.fingerprint,
            # A user's own datamodule has no `provenance`, and `dict()` then adds nothing.
            **getattr(self.runner.datamodule, "provenance", dict)(),
        }

    def settings(self, features: Features) -> dict[str, Any]:
        """Return what a result records about how these features were computed and stored."""
        settings = dict(features.identity())
        if features is self.gradients:
            settings["curvature_rows"] = self._work.sample_rows
        settings["storage"] = self.storage_plan.storage
        return settings

    @contextmanager
    def source(self, features: Features, subfolder: str, keep: bool = True) -> Iterator[GradientSource]:
        """Provide the training rows' features at the present weights. Stored features are not computed again.

        All ranks must call this.

        Args:
            features: The features to provide.
            subfolder: The subfolder of the store for this pass, such as ``epoch_2``, or empty for the final weights.
            keep: Whether the store may outlast the context. If not, any store is temporary.
        """
        rows = self.runner.train
        ranks = self.runner.ranks
        is_gradients = features is self.gradients
        streamed = StreamedSource(features, rows, curvature_sample(rows.ids, self._work.sample_rows))
        # Features other than gradients are read only once, so they are stored only if they are to be kept.
        if self.options.storage == "none" or not (keep or is_gradients):
            yield streamed
            return

        folder = self.folder / (subfolder if keep else f".{subfolder}.part")
        if not is_gradients:
            folder /= features.name
        provenance = self._store_provenance()
        is_named_by_user = keep and self.options.store is not None
        is_outdated = is_named_by_user and self._was_tokenized_differently(folder, provenance)
        manifest = None if is_outdated else self._matching_manifest(folder, features, provenance, is_named_by_user)
        if is_outdated or (self.options.store is not None and not self._keeps_gradients):
            # The store that the user named stays as it is, and a temporary one is used instead.
            folder = run_folder(self.runner.trainer) / f".{GRADIENTS_FOLDER}.part"
            keep = False
            manifest = None

        if self.storage_plan.storage == "none":
            yield streamed
        else:
            if manifest is not None and is_emptied(manifest):
                reopen_store(folder, manifest, self.storage_plan.storage, ranks)
            try:
                yield self._open_store(folder, features, provenance)
                ranks.all_gather_object(None)  # Wait until all ranks have read the store.
            finally:
                if not keep and self.runner.trainer.local_rank == 0:
                    shutil.rmtree(folder, ignore_errors=True)
            ranks.all_gather_object(None)  # Wait for the removal, because the next features may use the same folder.
        # Leave only a manifest, from which a later query can compute the same features again.
        if keep and not self._keeps_gradients:
            identity = {**provenance, **store_identity(features, rows, provenance)}
            empty_store(folder, read_manifest(folder, ranks) or identity, ranks)

    def storage_message(self) -> str:
        """Return a message on whether the gradients were kept, and how to delete or to keep them. It may be empty."""
        if self._keeps_gradients and self.folder.is_dir():
            return (
                f"The gradients are kept for later queries, and take {size(store_bytes(self.folder))}. "
                f"To delete them: rm -r {shlex.quote(str(self.folder))}"
            )
        if not self._work.gradients_per_row or self.options.storage == "none":
            return ""
        full_bytes = self._work.needs(self.storage_plan._replace(storage="float32")).disk
        return (
            f"The gradients are not kept, as they would take about {size(full_bytes)}, so each `ask` computes "
            "them again. To keep them for quicker answers, add --influence.storage float32 to a run or to an `ask`."
        )

    def _should_keep_gradients(self) -> bool:
        if self._work.needs_store or self.options.storage in ("float32", "bfloat16"):
            return True
        model_bytes = sum(parameter.numel() * parameter.element_size() for parameter in self.runner.module.parameters())
        return self.options.store is None and is_worth_keeping(self._work, self.storage_plan, model_bytes)

    def _is_named_store_complete(self) -> bool:
        if not self.options.store:
            return False
        manifest = read_manifest(self.folder, self.runner.ranks)
        return bool(manifest and manifest.get("complete"))

    def _store_provenance(self) -> dict[str, Any]:
        storage = self.storage_plan.storage
        return self.provenance() | {
            "dtype": "float32" if storage == "none" else storage,
            "curvature_rows": self._work.sample_rows,
            # A later run may repeat these options, even where the plan chose other values than they asked for.
            "asked": {"projection": self.options.projection, "curvature_rows": self.options.curvature_rows},
        }

    def _open_store(self, folder: Path, features: Features, provenance: dict[str, Any]) -> StoredSource:
        """Open and fill the store. If an estimator needs EK-FAC's Kronecker factors, they are summed along the way."""
        saved_fit_names = [
            estimator.saved_fit_name
            for estimator in self._work.estimators
            if estimator.saved_fit_name is not None and estimator.features_name == features.name
        ]
        with_factors = bool(saved_fit_names)
        return open_store(folder, features, self.runner.train, provenance, with_factors, saved_fit_names)

    def _was_tokenized_differently(self, folder: Path, provenance: dict[str, Any]) -> bool:
        """Return whether the store was made from the same weights and input file, but from other tokens. Warn if so.

        That happens when this version of the package reads the rows better than the version that made the store.
        """
        manifest = read_manifest(folder, self.runner.ranks) or {}
        try:
            # The run's influence result, beside the store, records the fingerprint of the input files.
            result = json.loads((self.folder.parent / "influence" / MANIFEST_FILE).read_bytes())
            input_fingerprint = result["source"]["fingerprint"]
        except (OSError, ValueError, LookupError, TypeError):
            input_fingerprint = None
        compared = ("model_fingerprint", "data_fingerprint", "max_length", "template", "train_on_prompts", "layout")
        differing = [name for name in compared if manifest.get(name) != provenance.get(name)]
        is_same_input = differing == ["data_fingerprint"] and input_fingerprint == self.runner.train.input_fingerprint
        if not any(self.runner.ranks.all_gather_object(is_same_input)):
            return False
        warn(
            f"The run's data is unchanged, but gives other rows or tokens than when {self.folder} was made. "
            "The gradients are computed again, from the rows as they are read now."
        )
        return True

    def _matching_manifest(
        self, folder: Path, features: Features, provenance: dict[str, Any], is_named_by_user: bool
    ) -> dict[str, Any] | None:
        """Return the manifest of the store in ``folder``, if there is one and it holds these features.

        A store of other features is refused if the user named it, and is otherwise renamed as a backup.
        """
        manifest = read_manifest(folder, self.runner.ranks)
        if manifest is not None and is_emptied(manifest):  # It holds no gradients, so their type cannot differ.
            provenance = provenance | {"dtype": manifest["dtype"]}
        mismatch = store_mismatch(folder, features, self.runner.train, provenance)
        if mismatch is None:
            return manifest
        if is_named_by_user:
            raise InputError(
                f"{self.options.group}.store is {self.options.store!r}, which was made with {mismatch}. Give the "
                "adapter and the data of its run, or name a new folder."
            )
        back_up_on_rank_zero(self.runner.trainer, folder)
        return None

    def _log_plan(self) -> None:
        work = self._work
        projection_dim, storage = self.storage_plan
        description = f"{counted(work.rows, 'row')} of {work.values_per_row(projection_dim):,} values"
        if work.is_whole_model:
            description += " from the model's linear layers"
        if projection_dim is not None:
            description += f", projected to at most {projection_dim} x {projection_dim} for each matrix"
        if storage == "none":
            description += ", scored as they are computed and not stored"
        elif self._keeps_gradients:
            description += f", stored in {storage}"
        else:
            description += f", stored in {storage} until they are scored"
        disk, host, device = work.needs(self.storage_plan)
        rank_zero_info(
            f"Gradients: {description}. That takes about {size(disk)} of disk, {size(host + (device or 0))} of memory "
            f"and {_format_duration(self._estimate_seconds())}."
        )
        if obstacle := self.gradients.capture_plan.obstacle:
            rank_zero_info(f"Rows are captured one at a time, which is slower, because {obstacle}.")

    def _estimate_seconds(self) -> float:
        """Estimate the time of capturing and scoring, by timing one batch of median length and one matrix product."""
        runner = self.runner
        work = self._work
        batches = self.gradients.plan(runner.train, runner.train.ids)
        square = torch.ones(256, 256, device=runner.ranks.device)

        # Copying a result to the CPU waits for the device to finish.
        start = time.perf_counter()
        median_batch = [batches[len(batches) // 2]]
        for _, gradients in map_batches(
            runner, runner.train, median_batch, lambda _, batch: self.gradients.compute(batch)
        ):
            gradients.finite.cpu()
        seconds_per_batch = time.perf_counter() - start
        start = time.perf_counter()
        (square @ square).cpu()
        seconds_per_multiplication = (time.perf_counter() - start) / len(square) ** 3

        # The queries need gradients too, which adds their number as a fraction of a pass over the rows.
        passes = sum(work.gradients_per_row.values()) * (1 + work.queries / work.rows)
        if self.storage_plan.storage == "none" and any(estimator.has_curvature for estimator in work.estimators):
            passes += work.sample_rows / work.rows  # With no store, the sample's gradients are computed twice.
        multiplications = work.multiplications(self.storage_plan) / runner.ranks.world_size
        return seconds_per_batch * len(batches) * passes + seconds_per_multiplication * multiplications


def _has_been_emptied(folder: Path, ranks: DistributedContext) -> bool:
    """Return whether the store has been emptied.

    Features other than plain gradients are stored in subfolders, so those are checked too.
    """
    return any(is_emptied(read_manifest(folder / name, ranks)) for name in ("", *store_subfolders()))


def _format_duration(seconds: float) -> str:
    if seconds > 2 * 3600:
        return counted(round(seconds / 3600), "hour")
    if seconds > 2 * 60:
        return counted(round(seconds / 60), "minute")
    return counted(max(1, round(seconds)), "second")
