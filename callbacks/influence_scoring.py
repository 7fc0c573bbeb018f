"""The callback that scores every training row's influence on the queries."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_lora.callbacks.extra_pass import PeriodicCallback, callbacks_of, extra_pass, load_batch, row_datamodule
from lightning_lora.callbacks.gradient_capture import GradientCapture, LossFunction
from lightning_lora.errors import InputError, InputWarning, require_choice
from lightning_lora.gradients.blocks import block_shapes, values_per_row
from lightning_lora.gradients.collection import Reduction, RowGradients
from lightning_lora.influence.estimators import DAMPING, LISSA_STEPS, LISSA_TOLERANCE, Estimator
from lightning_lora.influence.findings import Findings, ScoredRows, notable_queries
from lightning_lora.influence.report import summarize
from lightning_lora.influence.results import save_findings
from lightning_lora.influence.scoring import Normalization, QueryKind, compute_influence
from lightning_lora.rows import Rows
from lightning_lora.run import announce, memory_shortfall, progress_of, ranks_of, save_metrics


class InfluenceScoring(PeriodicCallback):
    """Scores every training row's influence on the queries, into influence/.

    A positive score means that training on the row lowers the query's loss.

    Args:
        estimator: ekfac, dot, datainf, exact or lissa; or a list of them, which share one capture. The first is
            the run's own, and the others go to influence/<estimator>/.
        normalize: none; train divides scores by the root of the row's self-influence; cosine by the query's too.
        reduction: Whether a row's loss is the sum or the mean over its targets.
        queries: A file of queries, laid out like the data. By default the validation rows.
        query_kind: Whether the queries show right answers (trusted) or answers that the model should not give.
        damping: Added to each block's curvature, as a share of its mean eigenvalue.
        lissa_steps: The most steps that LiSSA takes.
        lissa_tolerance: The relative residual at which LiSSA has converged.
        every_n_epochs: Also score after every n-th epoch, into influence/epoch_<n>/.
        tokens_per_batch: Tokens in a batch, padding included. By default 256 on a CPU and 4,096 elsewhere.
        loss_fn: For a module with no row_losses method: (module, batch) -> a loss per row.
    """

    def __init__(
        self,
        estimator: list[str] | str = "ekfac",
        normalize: Normalization = "cosine",
        reduction: Reduction = "sum",
        queries: str | None = None,
        query_kind: QueryKind = "trusted",
        damping: float = DAMPING,
        lissa_steps: int = LISSA_STEPS,
        lissa_tolerance: float = LISSA_TOLERANCE,
        every_n_epochs: int | None = None,
        tokens_per_batch: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> None:
        super().__init__("influence", every_n_epochs)
        names = [name.strip() for name in estimator.split(",")] if isinstance(estimator, str) else estimator
        self._estimators = [
            Estimator(name, damping, lissa_steps, lissa_tolerance) for name in dict.fromkeys(names or [""])
        ]
        require_choice("influence.normalize", normalize, get_args(Normalization))
        require_choice("influence.query_kind", query_kind, get_args(QueryKind))
        if query_kind == "unwanted" and queries is None:
            raise InputError(
                "influence.query_kind is 'unwanted', and influence.queries is not set. "
                "Give a file of the unwanted answers: validation rows are right ones."
            )
        self.normalize, self.query_kind = normalize, query_kind
        self.queries = None if queries is None else os.fspath(queries)
        self._own_capture = self._capture = GradientCapture(reduction, None, tokens_per_batch, loss_fn)
        self._summary: str | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._capture = self._shared_capture(trainer)
        self._capture.setup(trainer, pl_module, stage)
        self._capture.with_factors = any(estimator.uses_factors for estimator in self._estimators)
        queries, train = self._query_rows(trainer), row_datamodule(trainer).rows("train")
        if trainer.is_global_zero and (doubt := self._doubt(queries, train)):
            warnings.warn(doubt, InputWarning, stacklevel=1)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Not sooner, or progress bars and Lightning's table of metrics would come after it.
        if self._summary is not None:
            announce(self._summary)
        self._summary = None

    def _shared_capture(self, trainer: Trainer) -> GradientCapture:
        own = self._own_capture
        shared = next((other for other in callbacks_of(trainer) if isinstance(other, GradientCapture)), own)
        if shared.reduction != own.reduction:
            raise InputError(
                f"influence.reduction is {own.reduction!r} and gradients.reduction is {shared.reduction!r}. "
                "The two callbacks share one pass; give both the same."
            )
        shared.tokens_per_batch = shared.tokens_per_batch or own.tokens_per_batch
        shared.loss_fn = shared.loss_fn or own.loss_fn
        return shared

    def _query_rows(self, trainer: Trainer) -> Rows | None:
        datamodule = row_datamodule(trainer)
        return datamodule.splits.get("validation") if self.queries is None else datamodule.read_queries(self.queries)

    def _doubt(self, queries: Rows | None, train: Rows) -> str | None:
        if queries is None:
            return (
                "There are no queries, so rows are ranked by self-influence, which misses a consistent fault. "
                "Set data.validation or influence.queries to rows that you trust."
            )
        first_row, first_query = train.describe(train.ids[0]), queries.describe(queries.ids[0])
        if self.query_kind == "trusted" and first_row.file is not None and first_query.file == first_row.file:
            return (
                "The queries come from the training file. They share its faults, and can make a consistent "
                "fault look helpful. Set influence.queries to rows that you trust."
            )
        if first_query.group is None and first_row.group is not None:
            return "The first query has no group. top1, cover and auc count only queries with a data.group_column."
        return None

    def require_room(self, trainer: Trainer, module: LightningModule) -> None:
        self._capture.require_room(trainer, module)
        shapes = block_shapes(module).values()
        rows, queries = len(row_datamodule(trainer).rows("train")), len(self._query_rows(trainer) or ())
        query_values = queries * values_per_row(module)
        for estimator in self._estimators:
            on_device, on_host = estimator.curvature_bytes(shapes, rows)
            # Besides: the queries preconditioned; their gradients; and the scores, raw, reordered and normalised.
            lack = memory_shortfall(
                trainer, on_device + 8 * query_values, on_host + 4 * query_values + 28 * queries * rows
            )
            if lack:
                raise InputError(
                    f"Scoring {rows:,} rows for {queries:,} queries with {estimator.name} takes {lack}. Set "
                    "influence.estimator to dot, give fewer influence.queries, or name fewer model.lora.target_modules."
                )

    def _run(self, trainer: Trainer, module: LightningModule, folder: Path) -> None:
        ranks, query_rows = ranks_of(trainer), self._query_rows(trainer)
        store, totals, _ = self._capture.training_gradients(trainer, module)
        index = store.index()
        order = ranks.concatenate(index.rows).argsort()
        scored_train = _scored(index.gathered(ranks), row_datamodule(trainer).rows("train"), totals.non_finite)
        if query_rows is None:
            queries = replace(index, blocks=next(iter(store))).select(slice(0))
            scored_queries = _scored(queries, None, [])
        else:
            queries, non_finite = self._query_gradients(trainer, module, query_rows)
            scored_queries = _scored(queries, query_rows, non_finite)
        answers = self._answers(trainer, module, query_rows, scored_queries)
        settings = {
            "normalize": self.normalize,
            "query_kind": self.query_kind,
            **self._capture.provenance(trainer, module),
            "query_fingerprint": query_rows and query_rows.fingerprint,
        }

        for estimator in self._estimators:
            influence = compute_influence(store, queries.blocks, estimator, totals.factors, ranks, progress_of(trainer))
            findings = Findings(
                influence.reordered(order),
                scored_train,
                scored_queries,
                answers,
                self.normalize,
                self.query_kind,
                estimator.settings() | settings,
            )
            is_first = estimator is self._estimators[0]
            _log(trainer, findings, "influence" if is_first else f"influence/{estimator.name}")
            if trainer.is_global_zero:
                save_findings(folder if is_first else folder / estimator.name, findings)
                if is_first:
                    self._summary = f"{summarize(findings)}\n\nReport: {folder / 'report.html'}"
        self._own_capture.release()
        save_metrics(trainer)

    def _query_gradients(self, trainer: Trainer, module: LightningModule, rows: Rows) -> tuple[RowGradients, list[int]]:
        """Every query's gradients, on every rank, and the ids of those that were left out."""
        parts: list[RowGradients] = []
        totals = self._capture.capture(trainer, module, rows, "queries", parts.append)
        joined = RowGradients.joined(parts)
        parts.clear()  # Or a third copy would be held.
        return joined.gathered(ranks_of(trainer)), totals.non_finite

    def _answers(self, trainer: Trainer, module: Any, rows: Rows | None, queries: ScoredRows) -> dict[int, str]:
        """What the model itself says to the queries that went worst. Every rank asks, as a sharded model needs."""
        if rows is None or not hasattr(module, "row_answers") or queries.texts[0].answer_field is None:
            return {}
        answers = {}
        with extra_pass(module), trainer.precision_plugin.forward_context():
            for index in progress_of(trainer)(notable_queries(queries.losses, self.query_kind), "Answering queries"):
                (answers[index],) = module.row_answers(load_batch(trainer, rows, [int(queries.ids[index])]))
        return answers


def _scored(gradients: RowGradients, rows: Rows | None, non_finite: list[int]) -> ScoredRows:
    texts = [] if rows is None else [rows.describe(row) for row in gradients.rows.tolist()]
    return ScoredRows(gradients.rows, gradients.losses, gradients.targets, texts, non_finite)


def _log(trainer: Trainer, findings: Findings, prefix: str) -> None:
    # `LightningModule.log` is not allowed once training has ended.
    metrics = {f"{prefix}/{name}": value for name, value in findings.metrics.items()}
    trainer.callback_metrics.update({name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()})
    histograms = {"scores": findings.scores, "harm": findings.harm, "self_influence": findings.influence.self_influence}
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if metrics:
            logger.log_metrics(metrics, trainer.global_step)
        if isinstance(logger, TensorBoardLogger):
            for name, values in histograms.items():
                if values.numel():
                    logger.experiment.add_histogram(f"{prefix}/{name}", values, trainer.global_step, bins=64)
        logger.save()
