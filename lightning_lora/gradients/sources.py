"""The sources from which an estimator reads the training rows' gradients: memory, a store, or the model itself.

All three have one interface, so an estimator does not know which of them it reads.

A *store* is a folder of gradients on disk. A row's *features* are its gradient, or whatever else an estimator compares
rows by, and come in *blocks*, one for each parameter. The *curvature* is the approximation of the Hessian whose inverse
an estimator applies. It is fitted to a random sample of the rows, from their gradients or from Kronecker factors.
A linear layer's two *Kronecker factors* are the sums of ``v v^T`` over its inputs ``v``, and over its output gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lora.core.progress import Progress, silent
from lightning_lora.core.rows import DATA_SAMPLE, Rows, is_same_content
from lightning_lora.core.text import listing
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import Blocks, Factors, row_count, scales_and_statistics_fingerprint
from lightning_lora.gradients.chunks import RowGradients, join_into_chunks, rows_per_chunk, values_per_row
from lightning_lora.gradients.collection import Features, Gradients, row_losses
from lightning_lora.gradients.identity import BASE_SAMPLE, frozen_sample, is_base_of
from lightning_lora.gradients.store import GradientStore, read_manifest

FACTORS = "factors"
"""The name under which a store saves the Kronecker factors."""

SamplePart = Literal["whole", "bases", "eigenvalues"]
CurvatureSample = Mapping[SamplePart, Tensor]
"""The ascending ids of the rows from which the curvature is estimated.

``whole`` has all of them. An estimator that fits eigenvectors and eigenvalues separately takes them from the parts
``bases`` and ``eigenvalues``.
"""

_CHECKED_ROWS = 4
_LOSS_TOLERANCE = 0.05
_MISMATCH_WORDING = {
    "model_fingerprint": "other weights",
    "scale_fingerprint": "another lora_alpha, or other running statistics",
    "data_fingerprint": "other training rows",
    "data_checksum": "other training rows",
    "snapshots_fingerprint": "other snapshots of the training",
    "blocks": "other layers",
}


def curvature_sample(ids: Sequence[int], size: int) -> CurvatureSample:
    """Draw ``size`` of the ids at random, always in the same way, for estimating the curvature.

    If that is fewer than all rows, the eigenvectors and the eigenvalues each get half of the sample. The rows that the
    eigenvectors were fitted to have unusually small components along the eigenvectors of least variance. Eigenvalues
    from the same rows would be too small there, and their inverses would inflate the scores of all other rows.
    """
    # Stores depend on this draw, and NumPy guarantees that the stream of its legacy generator never changes.
    whole = np.asarray(ids, dtype=np.int64)[np.random.RandomState(0).permutation(len(ids))[:size]]
    bases, eigenvalues = np.array_split(whole, 2) if 1 < size < len(ids) else (whole, whole)
    parts: Mapping[SamplePart, np.ndarray] = {"whole": whole, "bases": bases, "eigenvalues": eigenvalues}
    return {name: torch.from_numpy(np.sort(part)) for name, part in parts.items()}


class GradientSource(ABC):
    """This rank's share of the training rows' gradients or other features. All ranks must make the same calls."""

    @abstractmethod
    def chunks(self, description: str) -> Iterable[RowGradients]:
        """Return the features of all the rows, in chunks. ``description`` is the title of the progress bar."""

    @abstractmethod
    def sample(self, part: SamplePart, description: str) -> Iterable[RowGradients]:
        """Return the features of the rows in one part of the curvature sample, in chunks."""

    @abstractmethod
    def factors(self) -> dict[str, Factors]:
        """Return each block's Kronecker factors, summed over the tokens of all ranks' rows in the part ``bases``.

        The result is empty if the source has no access to the layers' inputs and output gradients.
        """

    def load(self, name: str) -> dict[str, Tensor] | None:
        """Return the tensors that an earlier call of :meth:`save` left under this name, if there are any."""
        return None

    def save(self, name: str, tensors: Mapping[str, Tensor], replaces: str | None = None) -> None:
        """Save tensors for a later scoring, and delete those named by ``replaces``. Only a store does anything here."""


class InMemorySource(GradientSource):
    """Gradients that are in memory. A row's id is its position, and the curvature is estimated from all rows."""

    def __init__(self, blocks: Blocks, chunk_rows: int | None = None) -> None:
        ids = torch.arange(row_count(blocks))
        self._gradients = RowGradients(ids, torch.zeros(len(ids)), torch.ones_like(ids), blocks)
        self._chunk_rows = chunk_rows or rows_per_chunk(values_per_row(blocks))

    def chunks(self, description: str) -> Iterator[RowGradients]:
        for start in range(0, len(self._gradients), self._chunk_rows):
            yield self._gradients.select(slice(start, start + self._chunk_rows))

    def sample(self, part: SamplePart, description: str) -> Iterator[RowGradients]:
        return self.chunks(description)

    def factors(self) -> dict[str, Factors]:
        return {}


class StreamedSource(GradientSource):
    """Features that are computed by running the model each time that they are read. They stay on the device."""

    def __init__(self, features: Features, rows: Rows, sample: CurvatureSample) -> None:
        self._features = features
        self._rows = rows
        self._sample = sample
        self._device = features.runner.ranks.device

    def chunks(self, description: str) -> Iterator[RowGradients]:
        return join_into_chunks(self._features.stream(self._rows, self._rows.ids, self._device))

    def sample(self, part: SamplePart, description: str) -> Iterator[RowGradients]:
        return join_into_chunks(self._features.stream(self._rows, self._sample[part].tolist(), self._device))

    def factors(self) -> dict[str, Factors]:
        factors: dict[str, Factors] = {}
        # Only hooks on the layers see the inputs and output gradients that the factors are made of.
        if isinstance(self._features, Gradients) and self._features.capture_plan.is_hooked:
            # Running through the stream fills `factors`. The gradients themselves are not needed.
            for _ in self._features.stream_with_factors(
                self._rows, self._sample["bases"].tolist(), factors, self._device
            ):
                pass
        return factors


class StoredSource(GradientSource):
    """Features that are read from a store on disk."""

    def __init__(self, store: GradientStore, sample: CurvatureSample, progress: Progress = silent) -> None:
        self.store = store
        self._sample = sample
        self._progress = progress
        self._fresh_factors: dict[str, Factors] | None = None

    def chunks(self, description: str) -> Iterable[RowGradients]:
        return self._progress(self.store.read(), description)

    def sample(self, part: SamplePart, description: str) -> Iterable[RowGradients]:
        return self._progress(self.store.read(self._sample[part]), description)

    def factors(self) -> dict[str, Factors]:
        # Factors that were just summed are handed over and not kept, because they can be larger than the model.
        factors = self._fresh_factors
        self._fresh_factors = None
        if factors is not None:
            return factors
        saved = self.store.load(FACTORS) or {}
        names = (key.removeprefix("outputs/") for key in saved if key.startswith("outputs/"))
        return {name: Factors(saved[f"outputs/{name}"], saved[f"inputs/{name}"]) for name in names}

    def load(self, name: str) -> dict[str, Tensor] | None:
        return self.store.load(name)

    def save(self, name: str, tensors: Mapping[str, Tensor], replaces: str | None = None) -> None:
        self.store.save(name, tensors)
        if replaces is not None:
            self.store.delete(replaces)

    def fill(self, features: Features, rows: Rows, with_factors: bool) -> None:
        """Compute and store the features of the rows that the store lacks, and the Kronecker factors if asked to."""
        store = self.store
        missing = self._missing_ids(rows)
        if store.manifest["complete"] and not len(missing) and not with_factors:
            return
        if len(missing):
            store.mark_incomplete()
        # The rows of the curvature sample come first, so that a pass that is killed later keeps its factors.
        if with_factors and isinstance(features, Gradients):
            self._capture_with_factors(features, rows, torch.from_numpy(missing))
            missing = np.setdiff1d(missing, self._sample["bases"])
        if len(missing):
            self._write(features.stream(rows, missing.tolist()))
        if not store.manifest["complete"]:
            store.finish(non_finite=np.setdiff1d(rows.ids, store.stored_ids()).tolist())

    def _missing_ids(self, rows: Rows) -> np.ndarray:
        """Return the ids that the store has neither features for nor recorded as non-finite."""
        stored = self.store.stored_ids()
        repeated = stored[1:][stored[1:] == stored[:-1]]
        if len(repeated):
            raise InputError(f"{self.store.folder} has row {listing(repeated.tolist())} twice. Delete the folder.")
        non_finite = np.array(self.store.manifest.get("non_finite_rows", []), dtype=np.int64)
        return np.setdiff1d(rows.ids, np.concatenate([stored.numpy(), non_finite]))

    def _capture_with_factors(self, gradients: Gradients, rows: Rows, missing: Tensor) -> None:
        """Sum and save the factors of the sample, and store the gradients of its ``missing`` rows."""
        factors: dict[str, Factors] = {}
        parts = gradients.stream_with_factors(rows, self._sample["bases"].tolist(), factors)
        self._write(part.select_ids(missing) for part in parts)
        tensors: dict[str, Tensor] = {}
        for name, (outputs, inputs) in factors.items():
            tensors |= {f"outputs/{name}": outputs, f"inputs/{name}": inputs}
        self.store.save(FACTORS, tensors)
        self._fresh_factors = factors

    def _write(self, parts: Iterable[RowGradients]) -> None:
        for chunk in join_into_chunks(parts):
            self.store.write(chunk)
            del chunk  # Otherwise this chunk would stay in memory while the next one is built.


def store_identity(features: Features, rows: Rows, provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that a store's manifest must have for the store to hold these features of these rows."""
    identity: dict[str, Any] = {"features": features.name}
    identity |= {name: provenance[name] for name in ("model_fingerprint", "data_fingerprint", "reduction", "dtype")}
    identity["scale_fingerprint"] = scales_and_statistics_fingerprint(features.runner.model)
    identity["data_checksum"] = rows.checksum
    if isinstance(features, Gradients):
        identity["curvature_rows"] = provenance["curvature_rows"]
    identity |= features.identity()
    identity["blocks"] = {name: list(shape) for name, shape in features.shapes.items()}
    return identity


def identity_samples(model: nn.Module, rows: Rows) -> dict[str, str | None]:
    """Return the entries of a manifest that identify the frozen weights and a user's own data set."""
    return {DATA_SAMPLE: rows.content_sample, BASE_SAMPLE: frozen_sample(model)}


def store_mismatch(folder: Path, features: Features, rows: Rows, provenance: Mapping[str, Any]) -> str | None:
    """Check whether the store in ``folder`` holds these features of these rows. All ranks must call this.

    Returns:
        ``None`` if it does, or if there is no store. Otherwise a phrase for the user that completes "The store was
        made with ...", such as "other weights".
    """
    manifest = read_manifest(folder, features.runner.ranks)
    if manifest is None:
        return None
    for name, expected in store_identity(features, rows, provenance).items():
        if manifest.get(name) != expected:
            return _MISMATCH_WORDING.get(name, f"{name} {manifest.get(name)!r}, and this run has {expected!r}")
    if not is_base_of(features.runner.model, manifest.get(BASE_SAMPLE)):
        return "another base model"
    if not is_same_content(manifest.get(DATA_SAMPLE), rows.content_sample):
        return "other training rows"
    return _loss_mismatch(GradientStore(folder, manifest, features.runner.ranks), features, rows)


def _loss_mismatch(store: GradientStore, features: Features, rows: Rows) -> str | None:
    """Compute the losses of a few stored rows again, and describe the first that has changed.

    Fingerprints cover neither a ``loss_fn`` nor a collate function, and older stores do not identify their base model.
    """
    first_shard = next(iter(store.read()), RowGradients.empty({}))
    own = RowGradients(first_shard.rows, first_shard.losses, first_shard.targets, blocks={})
    candidates = own.all_gather(store.ranks)
    stride = max(1, len(candidates) // _CHECKED_ROWS)
    checked = candidates.select(slice(None, None, stride))
    if not len(checked):
        return None
    ids = checked.rows.tolist()
    losses = row_losses(features.runner, rows, ids)
    for row, stored, loss in zip(ids, checked.losses.tolist(), losses.tolist(), strict=True):
        # A row with no target has the loss NaN here, and was stored with the loss 0.
        is_close = abs(np.nan_to_num(loss) - stored) <= _LOSS_TOLERANCE * (abs(stored) + 1)
        if not is_close:
            return (
                f"another base model, precision, loss or data: row {row} had the loss {stored:.3g}, and has {loss:.3g}"
            )
    return None


def open_store(
    folder: Path,
    features: Features,
    rows: Rows,
    provenance: Mapping[str, Any],
    with_factors: bool,
    saved_fit_names: Sequence[str] = (),
) -> StoredSource:
    """Open the store in ``folder``, after creating it or adding the rows that it lacks. All ranks must call this.

    Args:
        folder: The store's folder. Check an existing store with :func:`store_mismatch` first.
        features: The features to store.
        rows: The rows whose features are stored.
        provenance: Entries for a new store's manifest, which include ``model_fingerprint``, ``data_fingerprint``,
            ``reduction``, ``dtype`` and ``curvature_rows``.
        with_factors: Whether the Kronecker factors are needed too.
        saved_fit_names: The names under which estimators save what they fit from the factors. If the store
            already has all of these, the factors are not computed again.
    """
    runner = features.runner
    manifest = read_manifest(folder, runner.ranks)
    if manifest is None:
        manifest = {**provenance, **store_identity(features, rows, provenance), **identity_samples(runner.model, rows)}
    store = GradientStore(folder, manifest, runner.ranks)
    if with_factors:
        is_fitted = bool(saved_fit_names) and all(store.load(name) is not None for name in saved_fit_names)
        with_factors = not is_fitted and store.load(FACTORS) is None
    source = StoredSource(store, curvature_sample(rows.ids, manifest["curvature_rows"]), runner.progress)
    source.fill(features, rows, with_factors)
    return source
