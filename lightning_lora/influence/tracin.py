"""TracIn (Pruthi et al., arXiv 2002.08484): ``sum_t lr_t <q_t, x_t>`` over snapshots ``t`` of the training.

That is one inner product, of each row's gradients at all snapshots laid end to end and scaled by ``sqrt(lr_t)``. In
the Adam-aware form (LESS; Xia et al., arXiv 2402.04333), a training row's gradient gives way to Adam's step for it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import finite_rows
from lightning_lora.gradients.capture import BatchGradients, batch_gradients
from lightning_lora.gradients.collection import Features, Gradients

_EPSILON = 1e-8

Snapshot = dict[str, Tensor]
"""Flat, so that safetensors and ``weights_only`` take it. Each key is one of these parts, a slash, and a parameter:

``weights``; ``rate``, the mean learning rate since the snapshot before; and from Adam, ``first`` and ``second``, its
moments, and ``betas``.
"""


def weighted_by_span(snapshots: Sequence[Snapshot], steps: Sequence[int]) -> list[Snapshot]:
    """Scale each rate by the updates since the snapshot before, over their mean. ``steps`` count from the start."""
    shares = [(stop - start) * len(steps) / steps[-1] for start, stop in pairwise([0, *steps])]
    return [
        {key: part * share if key.startswith("rate/") else part for key, part in snapshot.items()}
        for snapshot, share in zip(snapshots, shares, strict=True)
    ]


def optimizer_parts(name: str, group: Mapping[str, Any], state: Mapping[str, Any]) -> Snapshot:
    """What Adam knows of one parameter, from its group and its state. Nothing, for another optimiser."""
    if "betas" not in group or not {"exp_avg", "exp_avg_sq"} <= state.keys():
        return {}
    parts = {"first": state["exp_avg"], "second": state["exp_avg_sq"], "betas": torch.tensor(group["betas"])}
    return {f"{part}/{name}": tensor.detach().to("cpu", copy=True) for part, tensor in parts.items()}


def adam_direction(gradients: Tensor, first: Tensor, second: Tensor, betas: Sequence[float]) -> Tensor:
    """The step that Adam would take if each of ``gradients`` came next. The moments stay as they are."""
    return first.lerp(gradients, 1 - betas[0]) / (second.lerp(gradients.square(), 1 - betas[1]) + _EPSILON).sqrt()


def _adam_step(snapshot: Snapshot, name: str, gradients: Tensor) -> Tensor:
    if f"betas/{name}" not in snapshot:  # It has never had a gradient.
        return torch.zeros_like(gradients)
    moments = (snapshot[f"{part}/{name}"].to(gradients).reshape(gradients.shape[1:]) for part in ("first", "second"))
    return adam_direction(gradients, next(moments), next(moments), snapshot[f"betas/{name}"].tolist())


class TracInFeatures(Features):
    """A row's gradients at every snapshot. Its loss is that at the present weights, which are put back."""

    def __init__(self, gradients: Gradients, snapshots: Sequence[Snapshot], with_adam: bool) -> None:
        super().__init__(gradients.runner)
        self.name, self.one_at_a_time = "tracin_adam" if with_adam else "tracin", gradients.one_at_a_time
        self.shapes = {f"{t}/{name}": shape for t in range(len(snapshots)) for name, shape in gradients.shapes.items()}
        self.snapshots, self._gradients, self._with_adam = snapshots, gradients, with_adam
        if with_adam and not all(any(key.startswith("betas/") for key in snapshot) for snapshot in snapshots):
            raise InputError(
                "influence.estimator is 'tracin_adam', and a snapshot has no Adam moments. Train with Adam or AdamW, "
                "and save checkpoints with their optimiser; or use tracin."
            )
        self._fingerprint = fingerprint(*(snapshot[key] for snapshot in snapshots for key in sorted(snapshot)))

    def identity(self) -> dict[str, Any]:
        return self._gradients.identity() | {"snapshots_fingerprint": self._fingerprint}

    def of_rows(self, batch: Any) -> BatchGradients:
        return self._at_snapshots(batch, self._with_adam)

    def of_queries(self, batch: Any) -> BatchGradients:
        return self._at_snapshots(batch, with_adam=False)

    def _at_snapshots(self, batch: Any, with_adam: bool) -> BatchGradients:
        forward = partial(self.runner.losses, batch)
        method, projection = self._gradients.method, self._gradients.projection
        blocks = {}
        for t, snapshot in enumerate(self.snapshots):
            with _weights_of(snapshot, self.runner.model):
                change = partial(_adam_step, snapshot) if with_adam else None
                found = batch_gradients(method, forward, projection, change=change)
            for name, block in found.blocks.items():
                blocks[f"{t}/{name}"] = block * math.sqrt(snapshot.get(f"rate/{name}", 0))
        with torch.no_grad():
            losses, targets = forward()
        return BatchGradients(losses, targets, blocks, losses.isfinite() & finite_rows(blocks))


@contextmanager
def _weights_of(snapshot: Snapshot, model: nn.Module) -> Iterator[None]:
    present = {
        p: (p.data, snapshot[key]) for name, p in model.named_parameters() if (key := f"weights/{name}") in snapshot
    }
    try:
        for parameter, (data, then) in present.items():
            parameter.data = then.to(data)
        yield
    finally:
        for parameter, (data, _) in present.items():
            parameter.data = data
