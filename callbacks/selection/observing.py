"""The passes over a pool that strategies ask for. The ranks share each, in batches that do not depend on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.callbacks.harness import TrainerHarness
from lightning_lora.callbacks.selection.targeting import Targeting
from lightning_lora.datamodules.pool import PoolRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import probe_batch, row_losses, row_values
from lightning_lora.modules.row_loss import evaluating
from lightning_lora.modules.uncertainty import mean_by_row
from lightning_lora.seeds import derived_seed
from lightning_lora.selection.acquisition import mutual_information
from lightning_lora.selection.candidates import Feature
from lightning_lora.selection.pool import Ids
from lightning_lora.selection.strategies import Strategy


class ModelObserver:
    """For use within ``extra_pass``. ``passes`` and ``seed`` are for dropout."""

    def __init__(self, harness: TrainerHarness, rows: PoolRows, targeting: Targeting, passes: int, seed: int) -> None:
        self._harness, self._rows, self._targeting, self._passes, self._seed = harness, rows, targeting, passes, seed

    @torch.no_grad()
    def check(self, strategy: Strategy) -> None:
        """Refuse, before any training, a strategy that this model cannot serve."""
        harness = self._harness
        if strategy.name == "less":
            self._targeting.check(harness, self._rows)
        if not strategy.needs_classes and strategy.name != "k_center":
            return
        batch = harness.self_answered(probe_batch(harness, self._rows.blind))
        if harness.features(batch).entropy.isnan().all() and strategy.needs_classes:
            raise InputError(
                f"active_learning.strategy is {strategy.name!r}, and the model has one output, which gives no "
                "uncertainty. Choose k_center."
            )
        if strategy.name == "bald":
            with _with_dropout(harness.model):
                first, second = (harness.logits(batch).logits for _ in range(2))
            # A new adapter's own dropout changes nothing yet.
            has_layers = any(isinstance(layer, nn.Dropout) and layer.p > 0 for layer in harness.model.modules())
            if torch.equal(first, second) and not has_layers:
                raise InputError(
                    "active_learning.strategy is 'bald', and the model has no dropout. Set model.lora.lora_dropout, "
                    "or choose entropy."
                )

    def features(self, ids: Ids, names: Sequence[Feature]) -> list[Tensor]:
        harness = self._harness
        fields = ["pooled" if name == "hidden" and harness.is_language_model else name for name in names]

        def measure(_: Sequence[int], batch: Any) -> list[Tensor]:
            found = harness.features(harness.self_answered(batch))
            return [getattr(found, field) for field in fields]

        return row_values(harness, self._rows.blind, ids.tolist(), measure, "Scoring the pool")

    def disagreement(self, ids: Ids) -> Tensor:
        harness = self._harness

        def measure(rows: Sequence[int], batch: Any) -> list[Tensor]:
            batch, masks = harness.self_answered(batch), []
            torch.manual_seed(derived_seed(self._seed, *rows))

            def one_pass(_: int) -> Tensor:
                logits, mask = harness.logits(batch)
                masks.append(mask)
                return logits

            with _with_dropout(harness.model):
                return [mean_by_row(mutual_information(map(one_pass, range(self._passes))), masks[0])]

        return row_values(harness, self._rows.blind, ids.tolist(), measure, "Scoring the pool")[0]

    def losses(self, ids: Ids) -> Tensor:
        return row_losses(self._harness, self._rows.answered, ids.tolist(), "Scoring the pool")

    def influence(self, ids: Ids) -> Tensor:
        return self._targeting.scores(self._harness, self._rows, ids)


@contextmanager
def _with_dropout(model: nn.Module) -> Iterator[None]:
    """Training mode, except where that would change running statistics."""
    with evaluating(model):
        for layer in model.modules():
            layer.training = not getattr(layer, "track_running_stats", False)
        yield
