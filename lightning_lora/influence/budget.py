"""What capturing and scoring will take, and the most exact way of doing it that fits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lightning_lora.core.text import counted, size
from lightning_lora.errors import InputError
from lightning_lora.gradients.chunks import rows_per_chunk
from lightning_lora.gradients.projection import Projection, Shape
from lightning_lora.influence.accumulator import MATRIX_VALUES
from lightning_lora.influence.estimators import TRACIN, Estimator

Storage = Literal["auto", "float32", "bfloat16", "none"]
Side = int | Literal["auto", "none"]

CURVATURE_ROWS = 4096
SMALL_STORE_BYTES = 250_000_000
"""A store of up to this size is kept by default, however small the model is."""

_SIDES = (1024, 512, 256, 128, 64, 32, 16)
_BYTES = {"float32": 4, "bfloat16": 2, "none": 0}
_WHOLE_MODEL_VALUES = 2**20
_SHARE_OF_DISK, _SHARE_OF_MEMORY = 0.5, 0.8
"""How much of what is free a choice that the user did not make may take."""


class StoragePlan(NamedTuple):
    """The length that long sides are projected to, if they are, and how the gradients are stored."""

    side: int | None
    storage: Storage


class MemoryBudget(NamedTuple):
    """Bytes: on disk, in a process's memory, and on its accelerator. ``device`` is ``None`` where there is none."""

    disk: int
    host: int
    device: int | None = None


@dataclass(frozen=True)
class Workload:
    """The job's size.

    Attributes:
        shapes: The blocks', before any projection.
        sample: How many rows define the curvature.
        snapshots: How many TracIn has.
        is_whole_model: Whether the blocks are a model's own layers, which are too large to score as they are.
        needs_store: Whether the gradients have to be kept.
    """

    shapes: Sequence[Shape]
    rows: int
    queries: int
    estimators: Sequence[Estimator]
    sample: int
    snapshots: int = 0
    is_whole_model: bool = False
    needs_store: bool = False

    def projected(self, side: int | None) -> list[Shape]:
        return list(map(Projection(side).shape, self.shapes))

    def values(self, side: int | None) -> int:
        return sum(outputs * inputs for outputs, inputs in self.projected(side))

    @property
    def passes(self) -> Mapping[str, int]:
        """Each kind of features that takes gradients -> how many it takes of each row."""
        kinds = {estimator.features for estimator in self.estimators} | ({"gradients"} if self.needs_store else set())
        return {kind: self.snapshots if kind in TRACIN else 1 for kind in ("gradients", *TRACIN) if kind in kinds}

    def needs(self, way: StoragePlan) -> MemoryBudget:
        shapes, values = self.projected(way.side), self.values(way.side)
        widest = values * max(self.passes.values(), default=0)
        curvature = [estimator.curvature_bytes(shapes, self.sample) for estimator in self.estimators]
        on_device, on_host = (sum(part[place] for part in curvature) for place in (0, 1))
        disk = _BYTES[way.storage] * self.rows * values * sum(self.passes.values())
        if way.storage != "none" and any(estimator.name == "ekfac" for estimator in self.estimators):
            disk += Estimator("ekfac").curvature_bytes(shapes, self.sample)[0]
        chunk = 12 * widest * min(self.rows, rows_per_chunk(widest))
        tallies = 48 * self.rows + 4 * min(self.queries * self.rows, MATRIX_VALUES)
        # The preconditioned queries of estimators that share a pass; and their gradients, twice while they are joined.
        sharing = sum(estimator.direction_bytes for estimator in self.estimators if estimator.features == "gradients")
        on_device += chunk + self.queries * max(sharing * values, 4 * widest)
        return MemoryBudget(
            disk, on_host + chunk + 8 * self.queries * widest + tallies * len(self.estimators), on_device
        )

    def multiplications(self, way: StoragePlan) -> int:
        """About how many the scoring takes, besides running the model."""
        shapes, values = self.projected(way.side), self.values(way.side)
        return sum(
            estimator.multiplications(shapes, self.sample) * (self.rows + self.sample + 2 * self.queries)
            + self.rows * self.queries * values * self.passes.get(estimator.features or "", 0)
            for estimator in self.estimators
        )


def choose_way(work: Workload, side: Side, storage: Storage, free: MemoryBudget, group: str) -> StoragePlan:
    """Whole gradients come before projected ones; and for each, float32 before bfloat16 before no store at all.

    Args:
        work: The job.
        side: The option ``projection``.
        storage: The option of that name.
        free: What there is room for.
        group: Whose options a refusal names.
    """
    ways = list(_ways(work, side, storage))
    for way in ways:
        if not _lacks(work.needs(way), free, _SHARE_OF_DISK, _SHARE_OF_MEMORY):
            return way
    if (lack := _lacks(work.needs(ways[-1]), free, 1, 1)) is None:
        return ways[-1]
    fixes = [] if side == "auto" else [f"set {group}.projection to auto or lower it"]
    if "disk" in lack:
        fixes += [] if storage == "auto" else [f"set {group}.storage to auto"]
        fixes += ["move trainer.default_root_dir", "lower data.max_rows"]
    elif group == "influence":
        fixes += ["give fewer influence.queries", "lower influence.curvature_rows", "set influence.estimator to dot"]
    fix = ", ".join([*fixes, "or name fewer model.lora.target_modules"])
    asked = f" for {work.queries:,} queries" if work.queries else ""
    raise InputError(
        f"The gradients of {counted(work.rows, 'row')}, of {work.values(ways[-1].side):,} values each{asked}, take "
        f"{lack}. {fix[0].upper()}{fix[1:]}."
    )


def is_worth_keeping(work: Workload, way: StoragePlan, model_bytes: int) -> bool:
    """Say whether a store that nobody asked for is in proportion to the job: small, or no larger than the model."""
    return way.storage != "none" and work.needs(way).disk <= max(SMALL_STORE_BYTES, model_bytes)


def _ways(work: Workload, side: Side, storage: Storage) -> Iterator[StoragePlan]:
    longest = max(max(shape) for shape in work.shapes)
    sides: list[int | None] = [side if isinstance(side, int) and side < longest else None]
    if side == "auto":
        sides += [length for length in _SIDES if length < longest]
        if work.is_whole_model:
            sides = [length for length in sides if work.values(length) <= _WHOLE_MODEL_VALUES] or sides[-1:]
    kinds: Sequence[Storage] = ("float32", "bfloat16") if work.needs_store else ("float32", "bfloat16", "none")
    return (StoragePlan(length, kind) for length in sides for kind in (kinds if storage == "auto" else [storage]))


def _lacks(needs: MemoryBudget, free: MemoryBudget, share_of_disk: float, share_of_memory: float) -> str | None:
    on_device = needs.device or 0
    places = {
        "disk": (needs.disk, free.disk, share_of_disk),
        "memory": (needs.host + on_device * (free.device is None), free.host, share_of_memory),
        "GPU memory": (on_device * (free.device is not None), free.device or 0, share_of_memory),
    }
    lacks = (
        f"about {size(needed)} of {place}, and {size(there)} is free"
        for place, (needed, there, share) in places.items()
        if needed > there * share
    )
    return next(lacks, None)


def duration(seconds: float) -> str:
    unit, length = ("hour", 3600) if seconds > 7200 else ("minute", 60) if seconds > 120 else ("second", 1)
    return counted(max(1, round(seconds / length)), unit)
