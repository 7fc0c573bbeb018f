"""The passes over a pool that strategies ask for. The ranks share each, in batches that do not depend on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.selection.less import LESSSelector
from lightning_lora.core.seeds import derived_seed
from lightning_lora.datamodules.annotation.pool import PoolRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import probe_batch, row_losses, row_values
from lightning_lora.models.modes import evaluating
from lightning_lora.models.uncertainty import mean_by_row
from lightning_lora.selection.acquisition import mutual_information
from lightning_lora.selection.candidates import Feature
from lightning_lora.selection.pool import Ids
from lightning_lora.selection.strategies import Strategy


class ModelObserver:
    """For use within ``extra_pass``. ``passes`` and ``seed`` are for dropout."""

    def __init__(
        self, runner: LightningRunner, rows: PoolRows, targeting: LESSSelector, passes: int, seed: int
    ) -> None:
        self._runner, self._rows, self._targeting, self._passes, self._seed = runner, rows, targeting, passes, seed

    @torch.no_grad()
    def check(self, strategy: Strategy) -> None:
        """Refuse, before any training, a strategy that this model cannot serve."""
        runner = self._runner
        if strategy.name == "less":
            self._targeting.check(runner, self._rows)
        if not strategy.needs_classes and strategy.name != "k_center":
            return
        batch = runner.self_answered(probe_batch(runner, self._rows.unlabeled_view))
        if runner.features(batch).entropy.isnan().all() and strategy.needs_classes:
            raise InputError(
                f"active_learning.strategy is {strategy.name!r}, and the model has one output, which gives no "
                "uncertainty. Choose k_center."
            )
        if strategy.name == "bald":
            with _with_dropout(runner.model):
                first, second = (runner.logits(batch).logits for _ in range(2))
            # A new adapter's own dropout changes nothing yet.
            has_layers = any(isinstance(layer, nn.Dropout) and layer.p > 0 for layer in runner.model.modules())
            if torch.equal(first, second) and not has_layers:
                raise InputError(
                    "active_learning.strategy is 'bald', and the model has no dropout. Set model.lora.lora_dropout, "
                    "or choose entropy."
                )

    def features(self, ids: Ids, names: Sequence[Feature]) -> list[Tensor]:
        runner = self._runner
        fields = ["pooled" if name == "hidden" and runner.is_language_model else name for name in names]

        def measure(_: Sequence[int], batch: Any) -> list[Tensor]:
            found = runner.features(runner.self_answered(batch))
            return [getattr(found, field) for field in fields]

        return row_values(runner, self._rows.unlabeled_view, ids.tolist(), measure, "Scoring the pool")

    def disagreement(self, ids: Ids) -> Tensor:
        runner = self._runner

        def measure(rows: Sequence[int], batch: Any) -> list[Tensor]:
            batch, masks = runner.self_answered(batch), []
            torch.manual_seed(derived_seed(self._seed, *rows))

            def one_pass(_: int) -> Tensor:
                logits, mask = runner.logits(batch)
                masks.append(mask)
                return logits

            with _with_dropout(runner.model):
                return [mean_by_row(mutual_information(map(one_pass, range(self._passes))), masks[0])]

        return row_values(runner, self._rows.unlabeled_view, ids.tolist(), measure, "Scoring the pool")[0]

    def losses(self, ids: Ids) -> Tensor:
        return row_losses(self._runner, self._rows.answered, ids.tolist(), "Scoring the pool")

    def influence(self, ids: Ids) -> Tensor:
        return self._targeting.scores(self._runner, self._rows, ids)


@contextmanager
def _with_dropout(model: nn.Module) -> Iterator[None]:
    """Training mode, except where that would change running statistics."""
    with evaluating(model):
        for layer in model.modules():
            layer.training = not getattr(layer, "track_running_stats", False)
        yield
