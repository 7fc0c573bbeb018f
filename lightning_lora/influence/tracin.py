"""TracIn (Pruthi et al., arXiv 2002.08484): the score ``sum_t lr_t <q_t, x_t>`` over snapshots ``t`` of the training.

That sum is a single inner product, if each row's gradients at all snapshots are concatenated and scaled by
``sqrt(lr_t)``. In the Adam-aware form (LESS; Xia et al., arXiv 2402.04333), a training row's gradient is replaced by
the step that Adam would take for it.

A *snapshot* holds the trained weights at one step. ``q_t`` is the gradient of a *query*, an example that the user asks
about, at those weights, and ``x_t`` is the gradient of a training row.

A snapshot's keys are ``<part>/<parameter name>``. The parts are ``weights``, the learning ``rate``, and Adam's
``first`` and ``second`` moments with their ``betas``. A row's *features* are the values by which rows are compared, and
come in *blocks*, here one for each snapshot and parameter.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.rows import Rows
from lightning_lora.devices.transfers import move_together
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import finite_rows
from lightning_lora.gradients.capture import BatchGradients, batch_gradients
from lightning_lora.gradients.collection import Features, Gradients
from lightning_lora.influence.estimator import Estimator, Snapshot

_ADAM_EPSILON = 1e-8
_FEATURES_NAME = "tracin"
_ADAM_FEATURES_NAME = "tracin_adam"


def weighted_by_span(snapshots: Sequence[Snapshot], steps: Sequence[int]) -> list[Snapshot]:
    """Return the snapshots with each learning rate weighted by the number of updates that the snapshot stands for.

    The weight is the number of updates since the previous snapshot, divided by the mean of those numbers. Snapshots
    after the ``steps`` 1 and 10 stand for 1 and 9 updates, and get the weights 0.2 and 1.8.
    """
    weights = [(stop - start) * len(steps) / steps[-1] for start, stop in pairwise([0, *steps])]
    return [
        {key: tensor * weight if key.startswith("rate/") else tensor for key, tensor in snapshot.items()}
        for snapshot, weight in zip(snapshots, weights, strict=True)
    ]


def adam_state(name: str, group: Mapping[str, Any], state: Mapping[str, Any]) -> Snapshot:
    """Return a snapshot's entries for Adam's state of one parameter, or no entries for another optimiser.

    Args:
        name: The parameter's name.
        group: The optimiser's parameter group that has the parameter.
        state: The optimiser's state for the parameter.
    """
    if "betas" not in group or not {"exp_avg", "exp_avg_sq"} <= state.keys():
        return {}
    parts = {"first": state["exp_avg"], "second": state["exp_avg_sq"], "betas": torch.tensor(group["betas"])}
    return {f"{part}/{name}": tensor.detach().to("cpu", copy=True) for part, tensor in parts.items()}


def has_adam_state(snapshot: Snapshot) -> bool:
    """Return whether the snapshot has Adam's moments for any parameter."""
    return any(key.startswith("betas/") for key in snapshot)


def adam_direction(gradients: Tensor, first: Tensor, second: Tensor, betas: Sequence[float]) -> Tensor:
    """Return, for each row, the direction of Adam's step if that row's gradient came next. The moments do not change.

    Args:
        gradients: The rows' gradients, of shape ``(rows, out, in)``.
        first: Adam's running mean of the gradient, of shape ``(out, in)``.
        second: Adam's running mean of the squared gradient, of shape ``(out, in)``.
        betas: The decay rates of the two means.
    """
    next_first = first.lerp(gradients, 1 - betas[0])
    next_second = second.lerp(gradients.square(), 1 - betas[1])
    return next_first / (next_second + _ADAM_EPSILON).sqrt()


def _adam_direction_at(snapshot: Snapshot, name: str, gradients: Tensor) -> Tensor:
    if f"betas/{name}" not in snapshot:  # The parameter has never had a gradient.
        return torch.zeros_like(gradients)
    first = snapshot[f"first/{name}"].to(gradients).reshape(gradients.shape[1:])
    second = snapshot[f"second/{name}"].to(gradients).reshape(gradients.shape[1:])
    return adam_direction(gradients, first, second, snapshot[f"betas/{name}"].tolist())


class TracInFeatures(Features):
    """A row's gradients at every snapshot, each scaled by the square root of its learning rate.

    The blocks are named ``<snapshot number>/<parameter name>``. A row's loss is that at the present weights.

    Args:
        gradients: The gradients to take at each snapshot's weights.
        snapshots: The snapshots of the training, in order.
        with_adam: Whether a training row's gradient is replaced by Adam's step for it. A query's never is. Every
            snapshot then has to have Adam's moments.
    """

    def __init__(self, gradients: Gradients, snapshots: Sequence[Snapshot], with_adam: bool) -> None:
        super().__init__(gradients.runner)
        self.name = _ADAM_FEATURES_NAME if with_adam else _FEATURES_NAME
        self.one_at_a_time = gradients.one_at_a_time
        self.shapes = {
            f"{number}/{name}": shape for number in range(len(snapshots)) for name, shape in gradients.shapes.items()
        }
        self.snapshots = snapshots
        self._gradients = gradients
        self._with_adam = with_adam
        self._fingerprint = fingerprint(*(snapshot[key] for snapshot in snapshots for key in sorted(snapshot)))

    def identity(self) -> dict[str, Any]:
        return self._gradients.identity() | {"snapshots_fingerprint": self._fingerprint}

    def compute(self, batch: Any) -> BatchGradients:
        return self._compute_at_snapshots(batch, self._with_adam)

    def compute_for_queries(self, batch: Any) -> BatchGradients:
        return self._compute_at_snapshots(batch, with_adam=False)

    def _compute_at_snapshots(self, batch: Any, with_adam: bool) -> BatchGradients:
        forward = partial(self.runner.losses, batch)
        plan = self._gradients.capture_plan
        blocks = {}
        device = next(iter(plan.parameters.values())).device
        parts = ("weights/", "first/", "second/") if with_adam else ("weights/",)
        for number, saved in enumerate(self.snapshots):
            snapshot = saved | move_together({key: saved[key] for key in saved if key.startswith(parts)}, device)
            transform = partial(_adam_direction_at, snapshot) if with_adam else None
            with _using_weights(snapshot, self.runner.model):
                gradients = batch_gradients(plan, forward, self._gradients.projection, transform=transform)
            for name, block in gradients.blocks.items():
                blocks[f"{number}/{name}"] = block * math.sqrt(snapshot.get(f"rate/{name}", 0))
        with torch.no_grad():
            losses, targets = forward()
        return BatchGradients(losses, targets, blocks, losses.isfinite() & finite_rows(blocks))


@contextmanager
def _using_weights(snapshot: Snapshot, model: nn.Module) -> Iterator[None]:
    """Give the model the snapshot's weights while the context is open."""
    with ExitStack() as changes:
        for name, parameter in model.named_parameters():
            if f"weights/{name}" in snapshot:
                set_temporarily(changes, parameter, "data", snapshot[f"weights/{name}"].to(parameter.data))
        yield


class TracIn(Estimator):
    """TracIn with the plain gradients of the training rows, which assumes that the optimiser was SGD."""

    features_name = _FEATURES_NAME
    needs_snapshots = True

    def check(self, gradients: Gradients, rows: Rows) -> None:
        if not any(parameter.requires_grad for parameter in gradients.capture_plan.parameters.values()):
            prefix = self.options.prefix
            raise InputError(
                f"{prefix}estimator has {self.name}, and none of the scored layers is trained, so they have no "
                f"learning rate. Set {prefix}layers to trained, with an adapter that is not frozen."
            )

    def make_features(self, gradients: Gradients, rows: Rows, snapshots: Callable[[], Sequence[Snapshot]]) -> Features:
        return TracInFeatures(gradients, snapshots(), with_adam=False)


class AdamTracIn(TracIn):
    """TracIn with Adam's step in place of each training row's gradient."""

    features_name = _ADAM_FEATURES_NAME

    def make_features(self, gradients: Gradients, rows: Rows, snapshots: Callable[[], Sequence[Snapshot]]) -> Features:
        available = snapshots()
        if not all(map(has_adam_state, available)):
            raise InputError(
                f"{self.options.prefix}estimator is {self.name!r}, and a snapshot has no Adam moments. Train with Adam "
                "or AdamW, and save checkpoints with their optimiser; or use tracin."
            )
        return TracInFeatures(gradients, available, with_adam=True)
