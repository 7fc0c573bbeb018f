"""Passes that one process makes on its own: a client's metrics, and each update's worth to the trusted rows."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_lora.callbacks.common.periodic import extra_pass
from lightning_lora.callbacks.common.runner import LightningRunner, LossFunction
from lightning_lora.core.rows import Rows
from lightning_lora.federated.arrays import Arrays, correction_of, whole_names
from lightning_lora.federated.lora_state import LoRAView, add_branch
from lightning_lora.federated.lowrank import LowRank, stacked
from lightning_lora.federated.measures import Sums, added, multi_label_sums, prediction_sums, sums_of
from lightning_lora.modules.classifier import LoRAClassifier

_TRUSTED_ROWS, _CLIENTS_AT_ONCE = 256, 16


class ClientEvaluator:
    """Of the weights that the module has at the moment. Nothing here is a collective."""

    def __init__(self, trainer: Trainer, loss_fn: LossFunction | None) -> None:
        self.runner = LightningRunner(trainer, loss_fn, on_this_rank_only=True)
        self._has_own_loss = loss_fn is not None

    def sums(self, rows: Rows, ids: Sequence[int]) -> Sums:
        runner = self.runner
        with extra_pass(runner.module), torch.no_grad():
            return added(self._of_batch(runner.load(rows, batch)) for batch in runner.plan(rows, ids))

    def gains(self, view: LoRAView, rows: Rows, updates: Sequence[Arrays], seed: int) -> list[float]:
        """To first order, by how much each update alone would lower the mean loss of a sample of ``rows``.

        The gradient of a whole layer is never formed. Each update is attached with a factor of 0, whose derivative is
        the product that is wanted.
        """
        ids, found = np.random.default_rng(seed).permutation(rows.ids)[:_TRUSTED_ROWS].tolist(), []
        for start in range(0, len(updates), _CLIENTS_AT_ONCE):
            with extra_pass(self.runner.module):
                found += self._gains(view, rows, ids, updates[start : start + _CLIENTS_AT_ONCE])
        return found

    def _gains(self, view: LoRAView, rows: Rows, ids: Sequence[int], updates: Sequence[Arrays]) -> list[float]:
        runner, device = self.runner, self.runner.module.device
        whole = {name: view.tensors[name] for name in whole_names(view.tensors) if view.tensors[name].requires_grad}
        inputs = [factors := torch.zeros(len(updates), device=device, requires_grad=True), *whole.values()]
        totals, targets = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs], 0
        with ExitStack() as hooks:
            for name, layer in view.layers.items():
                terms = [correction_of(update, name) for update in updates]
                owners = torch.block_diag(*(torch.ones(term.rank, 1) for term in terms)).to(device)
                branch = LowRank(*(side.to(view.tensors[f"{name}/A"]) for side in stacked(terms)))
                hooks.enter_context(layer.register_forward_hook(partial(_add_scaled, branch, owners, factors)))
            for batch in runner.plan(rows, ids):
                loss, counts = runner.losses(runner.load(rows, batch))
                targets += int(counts.sum())
                for total, part in zip(totals, torch.autograd.grad(loss.sum(), inputs, allow_unused=True), strict=True):
                    total += 0 if part is None else part
        slopes, *gradients = (total.cpu().double() / max(targets, 1) for total in totals)
        for name, gradient in zip(whole, gradients, strict=True):
            slopes += torch.stack([(update[name] * gradient).sum() for update in updates])
        return (-slopes).tolist()

    def _of_batch(self, batch: Any) -> Sums:
        labels = batch.get("labels") if isinstance(batch, Mapping) and not self._has_own_loss else None
        if isinstance(labels, Tensor) and labels.ndim == 1 and not self.runner.generates:
            is_labelled = labels.isfinite() if labels.is_floating_point() else labels >= 0
            return prediction_sums(self.runner.logits(batch).logits[is_labelled], labels[is_labelled])
        module = self.runner.module
        if isinstance(labels, Tensor) and isinstance(module, LoRAClassifier):  # Each row has several labels.
            logits, is_labelled = self.runner.logits(batch).logits[:, 1].view_as(labels), labels[:, 0].isfinite()
            return multi_label_sums(logits[is_labelled], labels[is_labelled])
        return sums_of(*self.runner.losses(batch))


def _add_scaled(
    branch: LowRank, owners: Tensor, factors: Tensor, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    scales = (owners * factors).sum(1).to(branch.left.dtype)
    return add_branch(LowRank(branch.left * scales, branch.right), layer, args, output)
