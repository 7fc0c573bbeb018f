"""Passes over a set of rows, which turn each row into blocks of numbers: its gradient, or what stands in for that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.progress import Progress
from lightning_lora.core.rows import RowLosses, Rows
from lightning_lora.gradients.blocks import Factors, Parameters, block_shapes
from lightning_lora.gradients.capture import BatchGradients, CapturePlan, batch_gradients, choose_capture_plan
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.outer_products import mirror_lower
from lightning_lora.gradients.projection import Projection, Shape

Reduction = Literal["sum", "mean"]
Measure = Callable[[Sequence[int], Any], Sequence[Tensor]]
"""Some ids and their batch -> tensors with a line for each row."""

_PROBE_ROWS = 3


class ModelRunner(Protocol):
    """A model, and the way to run it on rows. Where it is sharded, all ranks must make the same calls."""

    model: nn.Module
    ranks: DistributedContext
    progress: Progress

    def plan(self, rows: Rows, ids: Sequence[int], one_at_a_time: bool = False) -> Sequence[list[int]]:
        """This rank's batches of those ids. All ranks get as many, so some may be empty."""

    def load(self, rows: Rows, ids: Sequence[int]) -> Any:
        """A batch, as the model takes it."""

    def losses(self, batch: Any) -> RowLosses:
        """Each row's loss, summed or averaged over its targets as the user chose."""

    def hidden(self, batch: Any) -> Tensor:
        """``(rows, width)``: the last hidden state at the position that predicts the first target."""

    def token_masks(self, batch: Any) -> Sequence[Tensor]:
        """For each sequence of a row, which positions are not padding."""


class Features(ABC):
    """What an estimator compares.

    Attributes:
        name: Tells these from other kinds of features.
        noun: What progress bars call them.
        shapes: Of the blocks.
        one_at_a_time: Whether rows cannot share a batch.
        sees_answers: Whether they depend on a row's answer, so that a correction's can be taken off.
    """

    name: str
    noun = "Gradients"
    shapes: Mapping[str, Shape]
    one_at_a_time, sees_answers = False, True

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner

    @abstractmethod
    def of_rows(self, batch: Any) -> BatchGradients:
        """Of a batch of training rows."""

    def of_queries(self, batch: Any) -> BatchGradients:
        return self.of_rows(batch)

    def identity(self) -> dict[str, Any]:
        """What these depend on, besides the model's weights and the rows."""
        return {}

    def batches(self, rows: Rows, ids: Sequence[int], description: str) -> Iterator[tuple[list[int], Any]]:
        for batch in self.runner.progress(self.runner.plan(rows, ids, self.one_at_a_time), description):
            yield batch, self.runner.load(rows, batch)

    def stream(self, rows: Rows, ids: Sequence[int]) -> Iterator[RowGradients]:
        """This rank's share of these training rows, without those that are not finite."""
        for batch_ids, batch in self.batches(rows, ids, f"{self.noun} of training rows"):
            yield finite_part(batch_ids, self.of_rows(batch))

    def query_features(self, rows: Rows) -> RowGradients:
        """The finite ones of all these rows, on every rank, by ascending id."""
        batches = self.batches(rows, rows.ids, f"{self.noun} of queries")
        joined = RowGradients.joined([finite_part(ids, self.of_queries(batch)) for ids, batch in batches])
        return joined.gathered(self.runner.ranks)


class Gradients(Features):
    """The gradient of each row's loss, at the model's present weights."""

    name = "gradients"

    def __init__(self, runner: ModelRunner, method: CapturePlan, projection: Projection) -> None:
        super().__init__(runner)
        self.method, self.projection = method, projection
        self.shapes, self.one_at_a_time = block_shapes(method.parameters, projection), method.obstacle is not None

    def of_rows(self, batch: Any, factors: Mapping[str, Factors] | None = None) -> BatchGradients:
        forward = partial(self.runner.losses, batch)
        return batch_gradients(self.method, forward, self.projection, factors, self.runner.token_masks(batch))

    def identity(self) -> dict[str, Any]:
        return {"projection": self.projection.dim}

    def summing_factors(self, rows: Rows, ids: Sequence[int], factors: dict[str, Factors]) -> Iterator[RowGradients]:
        """:meth:`stream`, by whose end ``factors`` has any sums over tokens that EK-FAC needs, of all ranks."""
        ranks = self.runner.ranks
        zeros = partial(torch.zeros, dtype=torch.float64, device=ranks.device)
        for name, shape in self.shapes.items() if self.method.is_hooked else ():
            factors[name] = Factors(*(zeros(side, side) for side in shape))
        for batch_ids, batch in self.batches(rows, ids, "Gradients of training rows"):
            yield finite_part(batch_ids, self.of_rows(batch, factors if batch_ids else None))
        for name, pair in factors.items():  # One at a time: together they can be larger than the model.
            factors[name] = Factors(*(mirror_lower(ranks.all_reduce(side)) for side in pair))


class Representations(Features):
    """Each row's last hidden state, at unit length, so that inner products are cosines."""

    name, noun, sees_answers = "representations", "Representations", False

    def __init__(self, runner: ModelRunner, rows: Rows) -> None:
        super().__init__(runner)
        self.shapes = {"hidden": (1, self.of_rows(probe_batch(runner, rows)).blocks["hidden"].shape[2])}

    @torch.no_grad()
    def of_rows(self, batch: Any) -> BatchGradients:
        losses, targets = self.runner.losses(batch)
        hidden = nn.functional.normalize(self.runner.hidden(batch).float())
        return BatchGradients(
            losses, targets, {"hidden": hidden[:, None]}, losses.isfinite() & hidden.isfinite().all(1)
        )


def probe_batch(runner: ModelRunner, rows: Rows) -> Any:
    """The shortest row, a few times."""
    shortest = rows.ids[0] if rows.lengths is None else min(zip(rows.lengths, rows.ids, strict=True))[1]
    return runner.load(rows, [shortest] * _PROBE_ROWS)


def probe_capture_plan(runner: ModelRunner, parameters: Parameters, rows: Rows) -> CapturePlan:
    return choose_capture_plan(runner.model, parameters, partial(runner.losses, probe_batch(runner, rows)), _PROBE_ROWS)


def finite_part(ids: Sequence[int], found: BatchGradients) -> RowGradients:
    """In float32, on the CPU. An idle batch has no ids, and gives no rows."""
    blocks = {name: block.float() for name, block in found.blocks.items()}
    whole = RowGradients(torch.tensor(ids, dtype=torch.int64), found.losses.float(), found.targets, blocks)
    whole, (kept,) = whole.map(Tensor.cpu), torch.where(found.finite[: len(ids)].cpu())
    return whole if len(kept) == len(found.finite) else whole.select(kept)


@torch.no_grad()
def row_values(
    runner: ModelRunner, rows: Rows, ids: Sequence[int], measure: Measure, description: str | None = None
) -> list[Tensor]:
    """What ``measure`` gives for these rows, in their order, on every rank. An id that is no row's gets NaN."""
    plan: Iterable[list[int]] = runner.plan(rows, ids) or [[]]
    parts = [
        [
            torch.tensor(batch).long(),
            *(v[: len(batch)].float().cpu() for v in measure(batch, runner.load(rows, batch))),
        ]
        for batch in (plan if description is None else runner.progress(plan, description))
    ]
    found, *columns = (runner.ranks.concatenate(torch.cat(column)) for column in zip(*parts, strict=True))
    return [values_by_id(found, column, torch.tensor(ids).long()) for column in columns]


def values_by_id(ids: Tensor, values: Tensor, wanted: Tensor) -> Tensor:
    """The ``values`` of the ``wanted`` ids, and NaN for those that are not among ``ids``."""
    if not len(ids):
        return values.new_full((len(wanted), *values.shape[1:]), torch.nan)
    order = ids.argsort()
    positions = order[torch.searchsorted(ids[order], wanted).clamp(max=len(ids) - 1)]
    found = values[positions]
    found[ids[positions] != wanted] = torch.nan
    return found


def row_losses(runner: ModelRunner, rows: Rows, ids: Sequence[int], description: str | None = None) -> Tensor:
    """The losses of these rows, on every rank. A row with no target has none, and gets NaN."""

    def measure(_: Sequence[int], batch: Any) -> list[Tensor]:
        loss, targets = runner.losses(batch)
        return [loss.where(targets > 0, torch.nan)]

    return row_values(runner, rows, ids, measure, description)[0]
