"""Where an estimator's training rows come from: memory, a store, or the model. It cannot tell which."""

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
from lightning_lora.gradients.blocks import Blocks, Factors, row_count, scale_fingerprint
from lightning_lora.gradients.chunks import RowGradients, in_large_chunks, rows_per_chunk
from lightning_lora.gradients.collection import Features, Gradients, row_losses
from lightning_lora.gradients.identity import BASE_SAMPLE, frozen_sample, is_base_of
from lightning_lora.gradients.store import GradientStore, read_manifest

_CHECKED_ROWS = 4
_LOSS_TOLERANCE = 0.05
_MEANINGS = {
    "model_fingerprint": "other weights",
    "scale_fingerprint": "another lora_alpha, or other running statistics",
    "data_fingerprint": "other training rows",
    "data_checksum": "other training rows",
    "snapshots_fingerprint": "other snapshots of the training",
    "blocks": "other layers",
}


Part = Literal["whole", "bases", "eigenvalues"]
Sample = Mapping[Part, Tensor]
"""The ids, ascending, of the rows that define the curvature, and of those that EK-FAC takes each of its parts from."""


def curvature_sample(ids: Sequence[int], size: int) -> Sample:
    """Short of all rows, EK-FAC's parts get a half each.

    In bases that were fitted to them, rows look smaller than other rows do along the last directions, which their own
    eigenvalues would then blow up.
    """
    # The legacy generator's stream is frozen, and stores depend on it.
    whole = np.asarray(ids, dtype=np.int64)[np.random.RandomState(0).permutation(len(ids))[:size]]
    bases, eigenvalues = np.array_split(whole, 2) if 1 < size < len(ids) else (whole, whole)
    parts: Mapping[Part, Any] = {"whole": whole, "bases": bases, "eigenvalues": eigenvalues}
    return {name: torch.from_numpy(np.sort(part)) for name, part in parts.items()}


class GradientSource(ABC):
    """This rank's share of the training rows' features. All ranks must make the same calls."""

    @abstractmethod
    def chunks(self, description: str) -> Iterable[RowGradients]: ...

    @abstractmethod
    def sample(self, part: Part, description: str) -> Iterable[RowGradients]:
        """The rows that define the curvature."""

    @abstractmethod
    def factors(self) -> dict[str, Factors]:
        """EK-FAC's sums over the tokens of all ranks' rows for the bases, for the blocks that have them."""

    def recall(self, name: str) -> dict[str, Tensor] | None:
        return None

    def keep(self, name: str, tensors: Mapping[str, Tensor], replaces: str | None = None) -> None:  # noqa: B027
        """Spare a later query the work, where there is a place to keep it."""


class InMemory(GradientSource):
    """Gradients that are at hand. They all define the curvature, and their ids are their positions."""

    def __init__(self, blocks: Blocks, chunk_rows: int | None = None) -> None:
        rows = torch.arange(row_count(blocks))
        self._whole = RowGradients(rows, torch.zeros(len(rows)), torch.ones_like(rows), blocks)
        self._step = chunk_rows or rows_per_chunk(sum(block.shape[1:].numel() for block in blocks.values()))

    def chunks(self, description: str) -> Iterator[RowGradients]:
        return (self._whole.select(slice(at, at + self._step)) for at in range(0, len(self._whole), self._step))

    def sample(self, part: Part, description: str) -> Iterator[RowGradients]:
        return self.chunks(description)

    def factors(self) -> dict[str, Factors]:
        return {}


class Streamed(GradientSource):
    """Nothing is kept: the model runs over the sample, and then once over all rows."""

    def __init__(self, features: Features, rows: Rows, sample: Sample) -> None:
        self._features, self._rows, self._sample = features, rows, sample

    def chunks(self, description: str) -> Iterator[RowGradients]:
        return in_large_chunks(self._features.stream(self._rows, self._rows.ids))

    def sample(self, part: Part, description: str) -> Iterator[RowGradients]:
        return in_large_chunks(self._features.stream(self._rows, self._sample[part].tolist()))

    def factors(self) -> dict[str, Factors]:
        factors: dict[str, Factors] = {}
        if isinstance(self._features, Gradients) and self._features.method.is_hooked:
            for _ in self._features.summing_factors(self._rows, self._sample["bases"].tolist(), factors):
                pass
        return factors


class Stored(GradientSource):
    def __init__(self, store: GradientStore, sample: Sample, progress: Progress = silent) -> None:
        self.store, self._sample, self._progress = store, sample, progress
        self._factors: dict[str, Factors] | None = None

    def chunks(self, description: str) -> Iterable[RowGradients]:
        return self._progress(self.store.read(), description)

    def sample(self, part: Part, description: str) -> Iterable[RowGradients]:
        return self._progress(self.store.read(self._sample[part]), description)

    def factors(self) -> dict[str, Factors]:
        factors, self._factors = self._factors, None  # They can be larger than the model.
        if factors is None:
            kept = self.store.recall("factors") or {}
            names = (key.removeprefix("outputs/") for key in kept if key.startswith("outputs/"))
            factors = {name: Factors(kept[f"outputs/{name}"], kept[f"inputs/{name}"]) for name in names}
        return factors

    def recall(self, name: str) -> dict[str, Tensor] | None:
        return self.store.recall(name)

    def keep(self, name: str, tensors: Mapping[str, Tensor], replaces: str | None = None) -> None:
        self.store.keep(name, tensors)
        if replaces is not None:
            self.store.discard(replaces)

    def fill(self, features: Features, rows: Rows, with_factors: bool) -> None:
        """Capture whatever the store lacks. The sample comes first, so that its factors are soon safe."""
        store, held = self.store, self.store.held()
        if len(twice := held[1:][held[1:] == held[:-1]]):
            raise InputError(f"{store.folder} has row {listing(twice.tolist())} twice. Delete the folder.")
        known = np.concatenate([held.numpy(), np.array(store.manifest.get("non_finite_rows", []), dtype=np.int64)])
        missing = np.setdiff1d(rows.ids, known)
        with_factors = with_factors and not any(store.recall(name) is not None for name in ("ekfac", "factors"))
        if store.manifest["complete"] and not len(missing) and not with_factors:
            return
        if len(missing):
            store.begin()
        if with_factors and isinstance(features, Gradients):
            self._factors, wanted = {}, torch.from_numpy(missing)
            parts = features.summing_factors(rows, self._sample["bases"].tolist(), self._factors)
            self._write(part.among(wanted) for part in parts)
            sides = {
                f"{side}/{name}": sums for name, pair in self._factors.items() for side, sums in pair._asdict().items()
            }
            store.keep("factors", sides)
            missing = np.setdiff1d(missing, self._sample["bases"])
        if len(missing):
            self._write(features.stream(rows, missing.tolist()))
        if not store.manifest["complete"]:
            store.finish(np.setdiff1d(rows.ids, store.held()).tolist())

    def _write(self, parts: Iterable[RowGradients]) -> None:
        for chunk in in_large_chunks(parts):
            self.store.write(chunk)
            del chunk  # It would stay in memory while the next one is gathered.


def identity_of(features: Features, rows: Rows, provenance: Mapping[str, Any]) -> dict[str, Any]:
    """What a store has to agree on to be used."""
    blocks = {name: list(shape) for name, shape in features.shapes.items()}
    shared = {name: provenance[name] for name in ("model_fingerprint", "data_fingerprint", "reduction", "dtype")}
    shared |= {"scale_fingerprint": scale_fingerprint(features.runner.model), "data_checksum": rows.checksum}
    if isinstance(features, Gradients):
        shared["curvature_rows"] = provenance["curvature_rows"]
    return {"features": features.name, **shared, **features.identity(), "blocks": blocks}


def identity_samples(model: nn.Module, rows: Rows) -> dict[str, str | None]:
    """Return the entries of a manifest that identify the frozen weights and a user's own data set."""
    return {DATA_SAMPLE: rows.content_sample, BASE_SAMPLE: frozen_sample(model)}


def store_mismatch(folder: Path, features: Features, rows: Rows, provenance: Mapping[str, Any]) -> str | None:
    """Why the store in ``folder``, if there is one, is not of these features and rows."""
    ranks = features.runner.ranks
    if (manifest := read_manifest(folder, ranks)) is None:
        return None
    for name, ours in identity_of(features, rows, provenance).items():
        if manifest.get(name) != ours:
            return _MEANINGS.get(name, f"{name} {manifest.get(name)!r}, and this run has {ours!r}")
    if not is_base_of(features.runner.model, manifest.get(BASE_SAMPLE)):
        return "another base model"
    if not is_same_content(manifest.get(DATA_SAMPLE), rows.content_sample):
        return "other training rows"
    # Fingerprints cover neither a loss_fn nor a collate function, and older stores do not identify their base.
    first = next(iter(GradientStore(folder, manifest, ranks).read()), RowGradients.empty({}))
    some = RowGradients(first.rows, first.losses, first.targets, {}).gathered(ranks)
    some = some.select(slice(None, None, max(1, len(some) // _CHECKED_ROWS)))
    now = row_losses(features.runner, rows, some.rows.tolist()) if len(some) else some.losses
    for row, then, loss in zip(some.rows.tolist(), some.losses.tolist(), now.tolist(), strict=True):
        if not abs(np.nan_to_num(loss) - then) <= _LOSS_TOLERANCE * (abs(then) + 1):
            return f"another base model, precision, loss or data: row {row} had the loss {then:.3g}, and has {loss:.3g}"
    return None


def open_store(
    folder: Path, features: Features, rows: Rows, provenance: Mapping[str, Any], with_factors: bool
) -> Stored:
    """Make, finish or just open the store in ``folder``, which must be free of any :func:`store_mismatch`.

    ``provenance`` also has its ``dtype`` and its number of ``curvature_rows``.
    """
    runner = features.runner
    if (manifest := read_manifest(folder, runner.ranks)) is None:
        manifest = {**provenance, **identity_of(features, rows, provenance), **identity_samples(runner.model, rows)}
    sample = curvature_sample(rows.ids, manifest["curvature_rows"])
    source = Stored(GradientStore(folder, manifest, runner.ranks), sample, runner.progress)
    source.fill(features, rows, with_factors)
    return source
