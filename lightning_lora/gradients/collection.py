"""Passes over a set of rows, which turn each row into blocks of numbers: its gradient, or what stands in for that."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from lightning_lora.gradients.blocks import Factors, Parameters, block_shapes
from lightning_lora.gradients.capture import BatchGradients, Method, batch_gradients, choose_method
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.projection import Projection, Shape
from lightning_lora.progress import Progress
from lightning_lora.ranks import Ranks
from lightning_lora.rows import RowLosses, Rows

Reduction = Literal["sum", "mean"]

_PROBE_ROWS = 3


class Harness(Protocol):
    """A model, and the way to run it on rows. Where it is sharded, all ranks must make the same calls."""

    model: nn.Module
    ranks: Ranks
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
        shapes: Of the blocks.
        one_at_a_time: Whether rows cannot share a batch.
        sees_answers: Whether they depend on a row's answer, so that a correction's can be taken off.
    """

    name: str
    shapes: Mapping[str, Shape]
    one_at_a_time, sees_answers = False, True

    def __init__(self, harness: Harness) -> None:
        self.harness = harness

    @abstractmethod
    def of_rows(self, batch: Any) -> BatchGradients:
        """Of a batch of training rows."""

    def of_queries(self, batch: Any) -> BatchGradients:
        return self.of_rows(batch)

    def identity(self) -> dict[str, Any]:
        """What these depend on, besides the model's weights and the rows."""
        return {}

    def batches(self, rows: Rows, ids: Sequence[int], description: str) -> Iterator[tuple[list[int], Any]]:
        for batch in self.harness.progress(self.harness.plan(rows, ids, self.one_at_a_time), description):
            yield batch, self.harness.load(rows, batch)

    def stream(self, rows: Rows, ids: Sequence[int]) -> Iterator[RowGradients]:
        """This rank's share of these training rows, without those that are not finite."""
        for batch_ids, batch in self.batches(rows, ids, f"{self.name.capitalize()} of training rows"):
            yield finite_part(batch_ids, self.of_rows(batch))

    def queries(self, rows: Rows) -> RowGradients:
        """The finite ones of all these rows, on every rank, by ascending id."""
        batches = self.batches(rows, rows.ids, f"{self.name.capitalize()} of queries")
        joined = RowGradients.joined([finite_part(ids, self.of_queries(batch)) for ids, batch in batches])
        return joined.gathered(self.harness.ranks)


class Gradients(Features):
    """The gradient of each row's loss, at the model's present weights."""

    name = "gradients"

    def __init__(self, harness: Harness, method: Method, projection: Projection) -> None:
        super().__init__(harness)
        self.method, self.projection = method, projection
        self.shapes, self.one_at_a_time = block_shapes(method.parameters, projection), method.obstacle is not None

    def of_rows(self, batch: Any, factors: Mapping[str, Factors] | None = None) -> BatchGradients:
        forward = partial(self.harness.losses, batch)
        return batch_gradients(self.method, forward, self.projection, factors, self.harness.token_masks(batch))

    def identity(self) -> dict[str, Any]:
        return {"projection": self.projection.side}

    def summing_factors(self, rows: Rows, ids: Sequence[int], factors: dict[str, Factors]) -> Iterator[RowGradients]:
        """:meth:`stream`, by whose end ``factors`` has any sums over tokens that EK-FAC needs, of all ranks."""
        ranks = self.harness.ranks
        zeros = partial(torch.zeros, dtype=torch.float64, device=ranks.device)
        for name, shape in self.shapes.items() if self.method.is_hooked else ():
            factors[name] = Factors(*(zeros(side, side) for side in shape))
        for batch_ids, batch in self.batches(rows, ids, "Gradients of training rows"):
            yield finite_part(batch_ids, self.of_rows(batch, factors if batch_ids else None))
        for name, pair in factors.items():  # One at a time: together they can be larger than the model.
            factors[name] = Factors(*(ranks.sum(side) for side in pair))


class Representations(Features):
    """Each row's last hidden state, at unit length, so that inner products are cosines."""

    name, sees_answers = "representations", False

    def __init__(self, harness: Harness, rows: Rows) -> None:
        super().__init__(harness)
        self.shapes = {"hidden": (1, self.of_rows(probe_batch(harness, rows)).blocks["hidden"].shape[2])}

    @torch.no_grad()
    def of_rows(self, batch: Any) -> BatchGradients:
        losses, targets = self.harness.losses(batch)
        hidden = nn.functional.normalize(self.harness.hidden(batch).float())
        return BatchGradients(
            losses, targets, {"hidden": hidden[:, None]}, losses.isfinite() & hidden.isfinite().all(1)
        )


def probe_batch(harness: Harness, rows: Rows) -> Any:
    """The shortest row, a few times."""
    shortest = rows.ids[0] if rows.lengths is None else min(zip(rows.lengths, rows.ids, strict=True))[1]
    return harness.load(rows, [shortest] * _PROBE_ROWS)


def probe_method(harness: Harness, parameters: Parameters, rows: Rows) -> Method:
    return choose_method(harness.model, parameters, partial(harness.losses, probe_batch(harness, rows)), _PROBE_ROWS)


def finite_part(ids: Sequence[int], found: BatchGradients) -> RowGradients:
    """In float32, on the CPU. An idle batch has no ids, and gives no rows."""
    blocks = {name: block.float() for name, block in found.blocks.items()}
    whole = RowGradients(torch.tensor(ids, dtype=torch.int64), found.losses.float(), found.targets, blocks)
    whole, (kept,) = whole.map(Tensor.cpu), torch.where(found.finite[: len(ids)].cpu())
    return whole if len(kept) == len(found.finite) else whole.select(kept)


@torch.no_grad()
def row_losses(harness: Harness, rows: Rows, ids: Sequence[int], description: str | None = None) -> Tensor:
    """The losses of these rows, by ascending id, on every rank."""
    plan: Iterable[list[int]] = harness.plan(rows, ids)
    parts = [
        (torch.tensor(batch, dtype=torch.int64), harness.losses(harness.load(rows, batch)).loss[: len(batch)].cpu())
        for batch in (plan if description is None else harness.progress(plan, description))
    ]
    found, losses = (harness.ranks.concatenate(torch.cat(column)) for column in zip(*parts, strict=True))
    return losses[found.argsort()].float()
