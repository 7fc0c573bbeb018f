"""Estimating the disk space and memory that scoring needs, and choosing the most exact storage plan that fits.

A *plan* says how far the gradients are shrunk by random projection, and in which type they are written to the *store*,
their folder on disk. A *block* is the part of a gradient that belongs to one trained matrix.

A *query* is an example that the user asks about. An estimator fits its *curvature*, an approximation of the Hessian, to
a sample of the rows, and *preconditions* a gradient by multiplying it with the inverse.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from lightning_lora.core.text import counted, size
from lightning_lora.errors import InputError
from lightning_lora.gradients.chunks import rows_per_chunk
from lightning_lora.gradients.collection import Gradients
from lightning_lora.gradients.projection import Projection, Shape
from lightning_lora.influence.accumulator import MATRIX_VALUES
from lightning_lora.influence.estimator import Estimator

Storage = Literal["auto", "float32", "bfloat16", "none"]
"""The type in which gradients are stored. With ``none`` they are scored as they are computed, and never stored."""

ProjectionOption = int | Literal["auto", "none"]
"""The most rows and columns that each gradient matrix keeps after random projection."""

CURVATURE_ROWS = 4096
SMALL_STORE_BYTES = 250_000_000
"""A store of up to this size is kept by default, however small the model is."""

_AUTO_PROJECTION_DIMS = (1024, 512, 256, 128, 64, 32, 16)
_BYTES_PER_VALUE = {"float32": 4, "bfloat16": 2, "none": 0}
_MAX_WHOLE_MODEL_VALUES = 2**20
"""The number of values per row to which the gradients of a model without an adapter are projected by default."""
_DISK_FRACTION = 0.5
"""The fraction of the free disk space that a plan may take, unless it is the smallest plan that the options allow."""
_MEMORY_FRACTION = 0.8
"""The fraction of the free memory that a plan may take, unless it is the smallest plan that the options allow."""


class StoragePlan(NamedTuple):
    """How the gradients are projected and stored.

    ``projection_dim`` is the most rows and columns that each block keeps, or ``None`` for no projection.
    """

    projection_dim: int | None
    storage: Storage


class MemoryBudget(NamedTuple):
    """Bytes on disk, in one process's main memory, and on its accelerator. Without one, ``device`` is ``None``."""

    disk: int
    host: int
    device: int | None = None


class Resource(Enum):
    """Something that a plan can run short of. The value is its name in messages."""

    DISK = "disk"
    MEMORY = "memory"
    GPU_MEMORY = "GPU memory"


class _Shortage(NamedTuple):
    resource: Resource
    needed_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class Workload:
    """The size of a job of capturing and scoring gradients.

    Attributes:
        shapes: The shape of each block, before any projection.
        rows: The number of training rows.
        queries: The number of queries.
        estimators: The estimators that will score the rows.
        sample_rows: The number of rows from which the curvature is estimated.
        snapshots: The number of snapshots of the training, for the estimators that use them.
        is_whole_model: Whether the blocks are a model's own layers and not an adapter's. They are then too large to
            score without projection.
        needs_store: Whether the gradients have to be stored.
        activation_bytes: The memory that the model's activations take for the largest batch.
    """

    shapes: Sequence[Shape]
    rows: int
    queries: int
    estimators: Sequence[Estimator]
    sample_rows: int
    snapshots: int = 0
    is_whole_model: bool = False
    needs_store: bool = False
    activation_bytes: int = 0

    def projected_shapes(self, projection_dim: int | None) -> list[Shape]:
        """Return the shape of each block after the projection."""
        return list(map(Projection(projection_dim).shape, self.shapes))

    def values_per_row(self, projection_dim: int | None) -> int:
        """Return the number of values in one row's projected gradient."""
        return sum(outputs * inputs for outputs, inputs in self.projected_shapes(projection_dim))

    @property
    def gradients_per_row(self) -> Mapping[str | None, int]:
        """The number of gradients that are taken of each row, by the name of the features that they make up.

        Plain gradients take one for each row, and TracIn takes one at each snapshot of the weights.
        """
        counts: dict[str | None, int] = {Gradients.name: 1} if self.needs_store else {}
        for estimator in self.estimators:
            if estimator.takes_gradients:
                counts[estimator.features_name] = self.snapshots if estimator.needs_snapshots else 1
        return counts

    def needs(self, plan: StoragePlan) -> MemoryBudget:
        """Estimate the bytes that the job takes under a plan. With no accelerator, ``device`` is main memory too."""
        shapes = self.projected_shapes(plan.projection_dim)
        values = self.values_per_row(plan.projection_dim)
        largest_features = values * max(self.gradients_per_row.values(), default=0)

        disk = _BYTES_PER_VALUE[plan.storage] * self.rows * values * sum(self.gradients_per_row.values())
        if plan.storage != "none":
            disk += sum(estimator.saved_bytes(shapes) for estimator in self.estimators)

        # About three float32 copies of a chunk exist at once, on the device and on the host alike.
        chunk = 3 * 4 * largest_features * min(self.rows, rows_per_chunk(largest_features))
        device = chunk + self.activation_bytes
        host = chunk
        for estimator in self.estimators:
            curvature_on_device, curvature_on_host = estimator.curvature_bytes(shapes, self.sample_rows)
            device += curvature_on_device
            # An accumulator has six float64 values for each row, and a float32 matrix of scores.
            host += curvature_on_host + 6 * 8 * self.rows + 4 * min(self.queries * self.rows, MATRIX_VALUES)

        # The estimators that share the pass over plain gradients each keep their preconditioned queries on the device.
        shared_pass = [estimator for estimator in self.estimators if estimator.features_name == Gradients.name]
        bytes_per_query = values * sum(estimator.bytes_per_query_value for estimator in shared_pass)
        device += self.queries * max(bytes_per_query, 4 * largest_features)
        # The queries' float32 features exist twice while their batches are concatenated.
        host += 2 * 4 * self.queries * largest_features
        return MemoryBudget(disk, host, device)

    def multiplications(self, plan: StoragePlan) -> int:
        """Estimate the number of multiplications that scoring takes, apart from running the model."""
        shapes = self.projected_shapes(plan.projection_dim)
        values = self.values_per_row(plan.projection_dim)
        preconditioned_rows = self.rows + self.sample_rows + 2 * self.queries
        total = 0
        for estimator in self.estimators:
            total += estimator.multiplications(shapes, self.sample_rows) * preconditioned_rows
            total += self.rows * self.queries * values * self.gradients_per_row.get(estimator.features_name, 0)
        return total


def choose_storage_plan(
    work: Workload,
    projection: ProjectionOption,
    storage: Storage,
    free: MemoryBudget,
    advise: Callable[[Resource], str],
) -> StoragePlan:
    """Return the most exact plan that fits.

    Less projection is preferred to more. For each projection, float32 is preferred to bfloat16, and bfloat16 to
    storing nothing.

    Args:
        work: The size of the job.
        projection: The projection that the user asked for.
        storage: The storage that the user asked for.
        free: The disk space and the memory that are free.
        advise: Returns a sentence that tells the user which options to change if a resource is short.

    Raises:
        InputError: If even the smallest plan that the options allow does not fit.
    """
    plans = list(_candidate_plans(work, projection, storage))
    for plan in plans:
        if _find_shortage(work.needs(plan), free, _DISK_FRACTION, _MEMORY_FRACTION) is None:
            return plan
    smallest = plans[-1]
    shortage = _find_shortage(work.needs(smallest), free, disk_fraction=1, memory_fraction=1)
    if shortage is None:
        return smallest
    for_queries = f" for {work.queries:,} queries" if work.queries else ""
    activations = ""
    if work.activation_bytes and shortage.resource is (Resource.MEMORY if free.device is None else Resource.GPU_MEMORY):
        activations = (
            f" The model's activations take {size(work.activation_bytes)} of that. To reduce those, set "
            "model.activation_checkpointing to true or lower data.max_length."
        )
    raise InputError(
        f"The gradients of {counted(work.rows, 'row')}, of {work.values_per_row(smallest.projection_dim):,} values "
        f"each{for_queries}, take about {size(shortage.needed_bytes)} of {shortage.resource.value}, and "
        f"{size(shortage.free_bytes)} is free. {advise(shortage.resource)}{activations}"
    )


def is_worth_keeping(work: Workload, plan: StoragePlan, model_bytes: int) -> bool:
    """Return whether a store that the user did not ask for is small enough to keep: 250 MB, or the model's size."""
    return plan.storage != "none" and work.needs(plan).disk <= max(SMALL_STORE_BYTES, model_bytes)


def _candidate_plans(work: Workload, projection: ProjectionOption, storage: Storage) -> Iterator[StoragePlan]:
    """Yield the plans that the options allow, the most exact first."""
    longest = max(max(shape) for shape in work.shapes)
    # `None` is no projection, which is also what a size that would shrink no block comes to.
    dims: list[int | None] = [projection if isinstance(projection, int) and projection < longest else None]
    if projection == "auto":
        dims += [dim for dim in _AUTO_PROJECTION_DIMS if dim < longest]
        if work.is_whole_model:
            dims = [dim for dim in dims if work.values_per_row(dim) <= _MAX_WHOLE_MODEL_VALUES] or dims[-1:]

    storages: list[Storage] = [storage]
    if storage == "auto":
        storages = ["float32", "bfloat16"] if work.needs_store else ["float32", "bfloat16", "none"]
    for dim in dims:
        for candidate in storages:
            yield StoragePlan(dim, candidate)


def _find_shortage(
    needs: MemoryBudget, free: MemoryBudget, disk_fraction: float, memory_fraction: float
) -> _Shortage | None:
    """Return the first resource of which a plan needs more than the given fraction of what is free."""
    if needs.disk > free.disk * disk_fraction:
        return _Shortage(Resource.DISK, needs.disk, free.disk)
    on_device = needs.device or 0
    on_host = needs.host + on_device if free.device is None else needs.host
    if on_host > free.host * memory_fraction:
        return _Shortage(Resource.MEMORY, on_host, free.host)
    if free.device is not None and on_device > free.device * memory_fraction:
        return _Shortage(Resource.GPU_MEMORY, on_device, free.device)
    return None
