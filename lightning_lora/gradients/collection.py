"""Passes of a model over a set of rows, which give each row's gradient, hidden state or loss.

Influence estimators compare training rows with *queries*, the rows whose loss is to be explained. A row's *features*
are the values that are compared, usually its gradient. They come in *blocks*: named matrices, one for each parameter.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.progress import Progress
from lightning_lora.core.rows import RowLosses, Rows
from lightning_lora.devices.capabilities import CPU
from lightning_lora.devices.out_of_memory import halving_on_out_of_memory
from lightning_lora.devices.transfers import move_together
from lightning_lora.gradients.blocks import Factors, Parameters, block_shapes, has_sharded_parameters
from lightning_lora.gradients.capture import BatchGradients, CapturePlan, batch_gradients, choose_capture_plan
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.factors import FactorSums
from lightning_lora.gradients.outer_products import mirror_lower
from lightning_lora.gradients.projection import Projection, Shape

Reduction = Literal["sum", "mean"]
"""Whether a row's loss is the sum or the mean over its targets."""

Measure = Callable[[Sequence[int], Any], Sequence[Tensor]]
"""A function of some row ids and their batch. It returns tensors whose first axis runs over the batch's rows."""

T = TypeVar("T")

_PROBE_ROWS = 3


class ModelRunner(Protocol):
    """A model together with the way to run it on rows. If the model is sharded, all ranks must make the same calls."""

    model: nn.Module
    ranks: DistributedContext
    progress: Progress

    def plan(
        self, rows: Rows, ids: Sequence[int], one_at_a_time: bool = False, bytes_per_row: int = 0
    ) -> Sequence[list[int]]:
        """Return this rank's batches of the ids. All ranks get the same number of batches, so some may be empty.

        ``bytes_per_row`` is the size of a row's result, which may limit the rows in a batch.
        """

    def load(self, rows: Rows, ids: Sequence[int]) -> Any:
        """Return the batch of these ids, in the form and on the device that the model needs."""

    def losses(self, batch: Any) -> RowLosses:
        """Return each row's loss, summed or averaged over its targets as the user chose."""

    def hidden(self, batch: Any) -> Tensor:
        """Return the last hidden state at the position that predicts the first target, of shape ``(rows, width)``."""

    def token_masks(self, batch: Any) -> Sequence[Tensor]:
        """Return a mask of shape ``(rows, tokens)``, false on padding, for each sequence that the model reads."""


class Features(ABC):
    """The values by which an estimator compares rows, such as their gradients or their hidden states.

    Attributes:
        name: The name of this kind of features, which is recorded with them on disk and names their folder.
        label: What progress bars call the features.
        shapes: The shape of each block of the features.
        one_at_a_time: Whether every row needs a batch of its own.
        depends_on_answer: Whether a row's features change with its answer. A query may come with a correction, the
            answer that it should have had. Subtracting the correction's features needs this to be true.
    """

    name: str
    label = "Gradients"
    shapes: Mapping[str, Shape]
    one_at_a_time = False
    depends_on_answer = True

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner

    @abstractmethod
    def compute(self, batch: Any) -> BatchGradients:
        """Return the features of a batch of training rows."""

    def compute_for_queries(self, batch: Any) -> BatchGradients:
        """Return the features of a batch of queries. By default they are computed like those of training rows."""
        return self.compute(batch)

    def identity(self) -> dict[str, Any]:
        """Return what the features depend on besides the weights and the rows, as entries for a manifest."""
        return {}

    def plan(self, rows: Rows, ids: Sequence[int]) -> Sequence[list[int]]:
        """Return this rank's batches of the ids."""
        values = sum(map(math.prod, self.shapes.values()))
        return self.runner.plan(rows, ids, self.one_at_a_time, bytes_per_row=torch.float32.itemsize * values)

    def batches(
        self,
        rows: Rows,
        ids: Sequence[int],
        description: str,
        compute: Callable[[list[int], Any], BatchGradients],
        device: torch.device = CPU,
    ) -> Iterator[RowGradients]:
        """Yield the finite rows of ``compute(ids, batch)`` for each of this rank's batches, under a progress bar."""
        plan = self.runner.progress(self.plan(rows, ids), description)

        def finite_features(batch_ids: list[int], batch: Any) -> RowGradients:
            return finite_row_gradients(batch_ids, compute(batch_ids, batch), device)

        return map(itemgetter(1), map_batches(self.runner, rows, plan, finite_features))

    def stream(self, rows: Rows, ids: Sequence[int], device: torch.device = CPU) -> Iterator[RowGradients]:
        """Yield the features of this rank's share of these training rows on ``device``, without non-finite rows."""
        return self.batches(rows, ids, f"{self.label} of training rows", lambda _, batch: self.compute(batch), device)

    def query_features(self, rows: Rows) -> RowGradients:
        """Return the features of all the queries on every rank, by ascending id. Non-finite queries are left out."""
        description = f"{self.label} of queries"
        own = self.batches(rows, rows.ids, description, lambda _, batch: self.compute_for_queries(batch))
        return RowGradients.concatenate(list(own)).all_gather(self.runner.ranks)


class Gradients(Features):
    """The gradient of each row's loss, at the model's present weights."""

    name = "gradients"

    def __init__(self, runner: ModelRunner, capture_plan: CapturePlan, projection: Projection) -> None:
        super().__init__(runner)
        self.capture_plan = capture_plan
        self.projection = projection
        self.shapes = block_shapes(capture_plan.parameters, projection)
        self.one_at_a_time = capture_plan.obstacle is not None

    def compute(self, batch: Any, factors: FactorSums | None = None) -> BatchGradients:
        """Return the gradients of a batch, and add its tokens to the Kronecker ``factors`` if they are given."""
        return batch_gradients(self.capture_plan, partial(self.runner.losses, batch), self.projection, factors)

    def identity(self) -> dict[str, Any]:
        return {"projection": self.projection.dim}

    def stream_with_factors(
        self, rows: Rows, ids: Sequence[int], factors: dict[str, Factors], device: torch.device = CPU
    ) -> Iterator[RowGradients]:
        """Yield what :meth:`stream` yields, and sum the Kronecker factors of the same rows along the way.

        Once the iterator is exhausted, ``factors`` holds each block's sums over all ranks. It stays empty if some
        block is not a hooked linear layer.
        """
        ranks = self.runner.ranks
        if self.capture_plan.is_hooked:
            for name, shape in self.shapes.items():
                factors[name] = Factors.zeros(shape, ranks.device)
        # These are the sums that a row was added to in a batch which then ran out of memory.
        added_by_row: dict[int, set[tuple[int, int]]] = {}

        def compute(batch_ids: list[int], batch: Any) -> BatchGradients:
            # A batch with no ids only keeps this rank in step with the others, and must not be counted.
            if not batch_ids or not factors:
                return self.compute(batch)
            added = set(added_by_row.get(batch_ids[0], ()))
            added_by_row.update(dict.fromkeys(batch_ids, added))
            return self.compute(batch, FactorSums(factors, self.runner.token_masks(batch), added))

        for part in self.batches(rows, ids, "Gradients of training rows", compute, device):
            for row in part.rows.tolist():
                added_by_row.pop(row, None)
            yield part
        # The factors are reduced one at a time, because together they can be larger than the model.
        for name, pair in factors.items():
            factors[name] = Factors(*(mirror_lower(ranks.all_reduce(factor)) for factor in pair))


class Representations(Features):
    """Each row's last hidden state, scaled to unit length so that inner products are cosines."""

    name = "representations"
    label = "Representations"
    depends_on_answer = False

    def __init__(self, runner: ModelRunner, rows: Rows) -> None:
        super().__init__(runner)
        width = self.compute(probe_batch(runner, rows)).blocks["hidden"].shape[2]
        self.shapes = {"hidden": (1, width)}

    @torch.no_grad()
    def compute(self, batch: Any) -> BatchGradients:
        losses, targets = self.runner.losses(batch)
        hidden = nn.functional.normalize(self.runner.hidden(batch).float())
        finite = losses.isfinite() & hidden.isfinite().all(1)
        return BatchGradients(losses, targets, {"hidden": hidden[:, None]}, finite)


def probe_batch(runner: ModelRunner, rows: Rows) -> Any:
    """Return a cheap batch for trying the model out, which holds the shortest row three times."""
    if rows.lengths is None:
        shortest = rows.ids[0]
    else:
        _, shortest = min(zip(rows.lengths, rows.ids, strict=True))
    return runner.load(rows, [shortest] * _PROBE_ROWS)


def probe_capture_plan(runner: ModelRunner, parameters: Parameters, rows: Rows) -> CapturePlan:
    """Try the model on a small batch of ``rows``, and return the plan for capturing the parameters' gradients."""
    forward = partial(runner.losses, probe_batch(runner, rows))
    return choose_capture_plan(runner.model, parameters, forward, _PROBE_ROWS)


def map_batches(
    runner: ModelRunner, rows: Rows, plan: Iterable[list[int]], work: Callable[[list[int], Any], T]
) -> Iterator[tuple[list[int], T]]:
    """Yield the ids of each batch with ``work(ids, batch)``. A batch that runs out of memory comes in several parts."""
    can_halve = not has_sharded_parameters(runner.model)
    return halving_on_out_of_memory(lambda ids: work(ids, runner.load(rows, ids)), plan, can_halve)


def finite_row_gradients(ids: Sequence[int], gradients: BatchGradients, device: torch.device = CPU) -> RowGradients:
    """Return the finite rows of a batch with their ids, in float32. If ``ids`` is empty, return no rows.

    The blocks stay where they are if ``device`` is an accelerator. All the rest goes to the CPU, in one copy.
    """
    blocks = {name: block.float() for name, block in gradients.blocks.items()}
    per_row = torch.stack([gradients.losses.float(), gradients.targets.float(), gradients.finite.float()])
    for_host: dict[str | None, Tensor] = {None: per_row}  # No block has this name.
    if device.type == "cpu":
        for_host.update(blocks.items())
    on_host = move_together(for_host, CPU)
    losses, targets, is_finite = on_host[None]
    blocks = {name: on_host.get(name, block) for name, block in blocks.items()}
    chunk = RowGradients(torch.tensor(ids, dtype=torch.int64), losses.clone(), targets.long(), blocks)
    (finite_positions,) = torch.where(is_finite[: len(ids)])
    return chunk if len(finite_positions) == len(gradients.finite) else chunk.select(finite_positions)


@torch.no_grad()
def row_values(
    runner: ModelRunner, rows: Rows, ids: Sequence[int], measure: Measure, description: str | None = None
) -> list[Tensor]:
    """Apply ``measure`` to batches of these rows, and return each of its results for all the rows, on every rank.

    The results are in float32, in the order of ``ids``. An id that is not in ``rows`` gets NaN. A progress bar is
    shown if ``description``, its title, is given.
    """
    plan = runner.plan(rows, ids) or [[]]  # With no ids, one empty batch gives the result shapes.
    own_ids = torch.tensor([row for batch_ids in plan for row in batch_ids], dtype=torch.int64)
    columns: list[Tensor] = []
    start = 0
    batches = plan if description is None else runner.progress(plan, description)
    for batch_ids, measured in map_batches(runner, rows, batches, measure):
        results = move_together({index: values.float() for index, values in enumerate(measured)}, CPU).values()
        # The results go into tensors that are made once. Many small ones would fragment the memory.
        columns = columns or [torch.empty(len(own_ids), *values.shape[1:], dtype=torch.float32) for values in results]
        for column, values in zip(columns, results, strict=True):
            # A batch with no ids holds a placeholder row, which the slice drops.
            column[start : start + len(batch_ids)] = values[: len(batch_ids)]
        start += len(batch_ids)
    measured_ids = runner.ranks.concatenate(own_ids)
    wanted = torch.tensor(ids).long()
    return [values_by_id(measured_ids, runner.ranks.concatenate(column), wanted) for column in columns]


def values_by_id(ids: Tensor, values: Tensor, wanted: Tensor) -> Tensor:
    """Look up the value of each ``wanted`` id, where ``values[i]`` belongs to ``ids[i]``. An unknown id gets NaN.

    Example:
        >>> values_by_id(torch.tensor([7, 3]), torch.tensor([0.5, 2.0]), torch.tensor([3, 4, 7])).tolist()
        [2.0, nan, 0.5]
    """
    if not len(ids):
        return values.new_full((len(wanted), *values.shape[1:]), torch.nan)
    order = ids.argsort()
    positions = order[torch.searchsorted(ids[order], wanted).clamp(max=len(ids) - 1)]
    found = values[positions]
    found[ids[positions] != wanted] = torch.nan
    return found


def row_losses(runner: ModelRunner, rows: Rows, ids: Sequence[int], description: str | None = None) -> Tensor:
    """Return the losses of these rows on every rank, in the order of ``ids``. A row with no target gets NaN."""

    def measure(_ids: Sequence[int], batch: Any) -> list[Tensor]:
        loss, targets = runner.losses(batch)
        return [loss.where(targets > 0, torch.nan)]

    return row_values(runner, rows, ids, measure, description)[0]
