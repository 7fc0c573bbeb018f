"""The passes of the model over the pool that selection strategies ask for.

The *pool* is the set of all training rows. A row's *features* are its hidden state and measures of the model's
uncertainty about it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.rows import RowFeatures
from lightning_lora.core.seeds import derived_seed
from lightning_lora.datamodules.annotation.pool import PoolRows
from lightning_lora.gradients.collection import probe_batch, row_losses, row_values
from lightning_lora.models.modes import evaluating
from lightning_lora.models.uncertainty import mean_by_row
from lightning_lora.selection.acquisition import mutual_information
from lightning_lora.selection.candidates import Feature
from lightning_lora.selection.pool import Ids

PROGRESS_LABEL = "Scoring the pool"


class ModelScorer:
    """Runs the module on rows of the pool. Use it within ``extra_pass``, which leaves the training unchanged.

    The ranks share each pass, in batches that do not depend on the number of ranks. Without labels, a language model
    is scored on its own generated answers.

    Args:
        runner: Runs the module.
        rows: The pool. Its ``unlabeled_view`` hides the labels where it can, and its ``answered`` rows show them.
        dropout_passes: The number of passes from which disagreement is measured.
        seed: Random seed for the dropout of those passes.
    """

    def __init__(self, runner: LightningRunner, rows: PoolRows, dropout_passes: int, seed: int) -> None:
        self.runner = runner
        self.rows = rows
        self._dropout_passes = dropout_passes
        self._seed = seed

    def features(self, ids: Ids, names: Sequence[Feature | Literal["pooled"]]) -> list[Tensor]:
        """Return the named features of these rows. ``pooled`` and a language model's ``hidden`` are token means."""
        runner = self.runner
        fields = ["pooled" if name == "hidden" and runner.is_language_model else name for name in names]

        def measure(_: Sequence[int], batch: Any) -> list[Tensor]:
            features = runner.features(runner.self_answered(batch))
            return [getattr(features, field) for field in fields]

        return row_values(runner, self.rows.unlabeled_view, ids.tolist(), measure, PROGRESS_LABEL)

    def disagreement(self, ids: Ids) -> Tensor:
        """Return how much passes with dropout disagree on each row (the BALD score), averaged over its targets."""
        (scores,) = row_values(self.runner, self.rows.unlabeled_view, ids.tolist(), self._disagreement, PROGRESS_LABEL)
        return scores

    def losses(self, ids: Ids) -> Tensor:
        """Return each row's mean loss on its own label."""
        return row_losses(self.runner, self.rows.answered, ids.tolist(), PROGRESS_LABEL)

    @torch.no_grad()
    def probe_features(self) -> RowFeatures:
        """Return the features of a few rows, to see before training what the model can give."""
        return self.runner.features(self._probe_batch())

    @torch.no_grad()
    def has_dropout(self) -> bool:
        """Return whether two passes in training mode can differ."""
        model = self.runner.model
        # Comparing outputs is not enough: a new adapter adds zero, so its dropout does not change them yet.
        if any(isinstance(layer, nn.Dropout) and layer.p > 0 for layer in model.modules()):
            return True
        batch = self._probe_batch()
        with _with_dropout(model):
            return not torch.equal(self.runner.logits(batch).logits, self.runner.logits(batch).logits)

    def _probe_batch(self) -> Any:
        return self.runner.self_answered(probe_batch(self.runner, self.rows.unlabeled_view))

    def _disagreement(self, ids: Sequence[int], batch: Any) -> list[Tensor]:
        batch = self.runner.self_answered(batch)
        torch.manual_seed(derived_seed(self._seed, *ids))
        masks = []

        def passes() -> Iterator[Tensor]:
            """Yield one pass's logits at a time, since those of a language model are large."""
            for _ in range(self._dropout_passes):
                logits, mask = self.runner.logits(batch)
                masks.append(mask)
                yield logits

        with _with_dropout(self.runner.model):
            scores = mutual_information(passes())
        return [mean_by_row(scores, masks[0])]


@contextmanager
def _with_dropout(model: nn.Module) -> Iterator[None]:
    """Put the model in training mode, except for layers whose running statistics would change."""
    with evaluating(model):
        for layer in model.modules():
            layer.training = not getattr(layer, "track_running_stats", False)
        yield
