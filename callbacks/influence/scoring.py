"""The callback that scores every training row's influence on the queries.

A row's *harm* is the sum of its scores over the queries, signed so that a higher value is worse. *Features* are the
numbers by which an estimator compares a row with a query, usually their gradients.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_lora.callbacks.audit.auditor import describe_run
from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.results import trainer_frames
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.callbacks.gradients.base import CapturingCallback, session_callbacks
from lightning_lora.callbacks.gradients.options import CaptureOptions
from lightning_lora.callbacks.gradients.session import CaptureRequirements, CaptureSession
from lightning_lora.callbacks.influence.auditing import InfluenceAudit, audit_options
from lightning_lora.callbacks.influence.queries import ModelAnswers, QueryKind, QuerySource
from lightning_lora.callbacks.influence.tensorboard import log_result
from lightning_lora.callbacks.influence.tracin import SnapshotProvider, save_snapshots
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.errors import warn
from lightning_lora.gradients.collection import Reduction, probe_batch
from lightning_lora.gradients.sources import identity_samples
from lightning_lora.gradients.store import read_manifest
from lightning_lora.influence.accumulator import TOP_K, Normalization, ScoreOptions
from lightning_lora.influence.analyzer import AttributeToTokens, InfluenceAnalyzer, QuerySet
from lightning_lora.influence.budget import ProjectionOption, Storage
from lightning_lora.influence.estimator import (
    DAMPING,
    LISSA_STEPS,
    LISSA_TOLERANCE,
    Estimator,
    EstimatorOptions,
    TextEstimator,
)
from lightning_lora.influence.files import REPORT_FILE
from lightning_lora.influence.registry import default_estimator, make_estimator
from lightning_lora.influence.report import summarize
from lightning_lora.influence.result import Attribution, InfluenceResult
from lightning_lora.influence.tokens import attribute_to_tokens
from lightning_lora.influence.writer import save_result
from lightning_lora.models.inspection import Layers
from lightning_lora.modules import LoRAPreferenceLM
from lightning_lora.results.indexes import save_indexes
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, run_folder, save_metrics
from lightning_lora.training.best_weights import best_in_place

if TYPE_CHECKING:
    from lightning_lora.datamodules.text import DataSource

    QueriesOption: TypeAlias = DataSource | DataLoader[Any]
else:
    QueriesOption = str  # jsonargparse reads this annotation, and a command line can only give a string.


class InfluenceScoring(CapturingCallback):
    """Scores every training row's influence on the queries, and writes the result to the run's influence/ folder.

    A query is an example on which the model is checked, by default a validation row. A positive score means that
    training on the row lowers the query's loss.

    The options fall into five topics. The method is set by estimator, normalize, reduction, loss_fn, layers, damping,
    curvature_rows, lissa_steps and lissa_tolerance. The queries are set by queries and query_kind, or by prompt,
    response and correction. Memory and disk use depend on tokens_per_batch, store, storage and projection. TracIn has
    snapshots and checkpoints. The output depends on every_n_epochs, top_k, flag and audit.

    Args:
        estimator: The influence estimator, or a list of several: ekfac, dot, datainf, exact, lissa, tracin,
            tracin_adam, repsim or lexical. The first one's result goes to influence/, and each other's to
            influence/<estimator>/. auto is dot for a Hugging Face classifier, and ekfac for any other model.
        normalize: How scores are scaled. none leaves them as they are. train divides by the square root of the row's
            self-influence, which is its score for itself. cosine also divides by the square root of the query's.
        reduction: Whether a row's loss is the sum or the mean over its target tokens.
        loss_fn: A function (module, batch) that returns one loss per row. It is needed for a module that has no
            row_losses method and does not wrap a Hugging Face model.
        layers: The parameters whose gradients are scored. trained takes the trainable parameters, and linear takes the
            model's own linear layers. auto takes linear for a Hugging Face model with no adapter, and else trained.
        damping: The value added to the diagonal of each parameter's curvature, as a fraction of its mean eigenvalue.
        curvature_rows: The number of randomly chosen training rows from which the curvature is estimated. The default
            is 4,096.
        lissa_steps: The largest number of iterations that the estimator lissa may take.
        lissa_tolerance: The relative residual at which the estimator lissa has converged.
        queries: A file of queries with the same columns as the training data, or from Python also a DataFrame or a
            DataLoader. The default is the validation rows. A query with no response is scored on the model's own
            answer. A column 'correction' may give the answer that the model should have given.
        query_kind: Whether the queries show right answers (trusted) or answers that the model should not give
            (unwanted).
        prompt: The prompt of a single query, or its text for a classifier, to use instead of a file of queries.
        response: The response or label of the query that prompt gives. The default is the model's own answer.
        correction: The right answer to the query that prompt gives. The scores then show which rows made the model
            prefer the response to the correction.
        tokens_per_batch: The most tokens in a batch of the gradient pass, padding included. The default is 256 on a
            CPU, and on a GPU as many as fit in its memory.
        store: The folder for the gradients, in place of the run's gradients/ folder. Rows whose gradients it already
            holds are not computed again.
        storage: How the training rows' gradients are kept. float32 or bfloat16 stores them, so that later queries are
            quick. none scores them as they are computed, and stores nothing. auto keeps them only if they take no more
            than 250 MB or the size of the model.
        projection: Randomly project each gradient matrix to at most this many rows and columns, to save space. none
            keeps the gradients whole, and auto projects only as much as the free disk space and memory require.
        snapshots: The number of snapshots of the weights that the estimator tracin takes during training, at even
            intervals.
        checkpoints: Checkpoints for the estimator tracin to use instead of taking snapshots: files, folders or glob
            patterns.
        every_n_epochs: Also score the rows after every n-th epoch, into influence/epoch_<n>/. By default they are
            scored only when training ends.
        top_k: The number of highest-scoring and of lowest-scoring rows that are saved for each query, if the whole
            matrix of scores is too large to save.
        flag: The number of rows to flag, starting with the most harmful. By default the audit decides, or if there is
            none, the rows whose harm stands out from the rest are flagged.
        audit: Whether to audit the rows too, as DataAudit does and with its options if the Trainer has one. The audit
            weighs harm with other evidence. None is made if flag is set, or if the queries ask about a behaviour: if
            any is unwanted, has a correction, has no answer, or is given as prompt.
    """

    def __init__(
        self,
        estimator: list[str] | str = "auto",
        normalize: Normalization = "cosine",
        *,
        reduction: Reduction = "sum",
        queries: QueriesOption | None = None,
        query_kind: QueryKind = "trusted",
        damping: float = DAMPING,
        lissa_steps: int = LISSA_STEPS,
        lissa_tolerance: float = LISSA_TOLERANCE,
        every_n_epochs: int | None = None,
        tokens_per_batch: int | None = None,
        loss_fn: LossFunction | None = None,
        prompt: str = "",  # If None were allowed, jsonargparse would read "### Question" as a YAML comment, so as None.
        response: str = "",
        correction: str = "",
        store: str | None = None,
        storage: Storage = "auto",
        projection: ProjectionOption = "auto",
        curvature_rows: int | None = None,
        layers: Layers = "auto",
        snapshots: int = 4,
        checkpoints: list[str] | str | None = None,
        top_k: int = TOP_K,
        flag: int | None = None,
        audit: bool = True,
    ) -> None:
        capture_options = CaptureOptions(
            group="influence",
            scores_queries=True,
            reduction=reduction,
            tokens_per_batch=tokens_per_batch,
            loss_fn=loss_fn,
            store=store and os.fspath(store),
            storage=storage,
            projection=projection,
            curvature_rows=curvature_rows,
            layers=layers,
        )
        super().__init__(capture_options, every_n_epochs)

        names = [name.strip() for name in estimator.split(",")] if isinstance(estimator, str) else estimator
        self._estimator_names = names or [""]  # An empty list is refused like an empty name.
        self._estimator_options = EstimatorOptions(
            damping=damping, lissa_steps=lissa_steps, lissa_tolerance=lissa_tolerance, prefix="influence."
        )
        self._estimators = self._make_estimators(is_classifier=False)  # This is repeated once the model is known.

        require_choice("influence.normalize", normalize, get_args(Normalization))
        require_positive("influence.top_k", top_k)
        require_positive("influence.flag", flag)
        self._score_options = ScoreOptions(normalize=normalize, top_k=top_k)
        self._flag_count = flag
        self._wants_audit = audit and flag is None
        self._audit: InfluenceAudit | None = None

        query_options = {"prompt": prompt, "response": response, "correction": correction}
        single_query = {name: text for name, text in query_options.items() if text}
        self.queries = QuerySource(given=queries, typed=single_query, kind=query_kind)
        needs_snapshots = any(each.needs_snapshots for each in self._estimators)
        self._snapshots = SnapshotProvider(count=snapshots, checkpoints=checkpoints, is_needed=needs_snapshots)
        self._summary: str | None = None

    def roles(self) -> dict[Role, str]:
        roles = super().roles()
        if self._snapshots.is_recording:
            # This phrase becomes the subject of the error if another callback trains in rounds.
            roles[Role.FOLLOWS_ONE_TRAINING] = "tracin, in influence.estimator,"
        return roles

    def makes_audit(self, trainer: Trainer) -> bool:
        """Return whether this callback audits the rows, and takes its flags from that audit."""
        return self._wants_audit and not self.queries.asks_about_behaviour(getattr(trainer, "datamodule", None))

    def capture_requirements(self, runner: LightningRunner) -> CaptureRequirements:
        self._estimators = self._make_estimators(runner.adapter.is_classifier)
        return CaptureRequirements(
            estimators=self._estimators,
            queries=self.queries.count(runner),
            snapshots=self._snapshots.expected_count(runner, self.options.store_folder),
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.queries.read_table(getattr(trainer, "datamodule", None))  # A bad file is refused before the model loads.

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._snapshots.record_step(pl_module, optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._snapshots.take_if_due(trainer)

    @property
    def state_key(self) -> str:
        # The only state is TracIn's snapshots, so all estimators that use them share a key. Otherwise the key names the
        # estimators. Lightning refuses two callbacks with one key, and would do so before our clearer error message.
        name = "snapshots" if self._snapshots.is_needed else ",".join(self._estimator_names)
        return f"InfluenceScoring[{name}]"

    def state_dict(self) -> dict[str, Any]:
        return self._snapshots.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._snapshots.load_state_dict(state_dict)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        # The summary is printed this late so that it comes after the progress bars and Lightning's table of metrics.
        if self._summary is not None:
            print_paragraph(self._summary)
        self._summary = None
        self._audit = None

    def _make_estimators(self, is_classifier: bool) -> list[Estimator]:
        names = (default_estimator(is_classifier) if name == "auto" else name for name in self._estimator_names)
        return [make_estimator(name, self._estimator_options) for name in dict.fromkeys(names)]

    def _prepare(self, trainer: Trainer) -> None:
        """Check before training that the rows can be scored, and move any earlier result out of the way."""
        if trainer.state.fn == TrainerFn.FITTING and trainer.global_step == 0:
            self._snapshots.reset()
        session = self.capture_session(trainer)
        self._estimators = self._make_estimators(session.runner.adapter.is_classifier)
        for estimator in self._estimators:
            estimator.check(session.gradients, session.runner.train)
        if caveat := self.queries.caveat(session.runner):
            warn(caveat)
        back_up_on_rank_zero(trainer, run_folder(trainer) / self.group)
        self._audit = None
        if self.makes_audit(trainer):
            measuring_harm = [estimator.name for estimator in self._estimators if estimator.measures_harm]
            self._audit = InfluenceAudit(trainer, self.options.loss_fn, measuring_harm)

    def _run(self, trainer: Trainer, subfolder: str) -> None:
        """Score the rows into influence/``subfolder``, which is ``epoch_<n>``, or empty for the final weights."""
        session = self.capture_session(trainer)
        runner = session.runner
        folder = run_folder(trainer) / self.group / subfolder
        query_set = self.queries.prepare(runner)
        answers = ModelAnswers(query_set, runner)
        query_caveat = self.queries.caveat(runner)

        if trainer.is_global_zero:
            save_indexes(folder, self.queries.frames(trainer_frames(trainer)))

        summary = ""
        for result in self._score(session, query_set, subfolder):
            result = answers.add_to(result)
            if query_caveat:
                result = replace(result, caveats=[query_caveat, *result.caveats])
            name = result.settings["estimator"]
            is_first = name == self._estimators[0].name
            result = replace(result, run=describe_run(runner, audit_options(trainer)))
            if self._audit is not None:
                result = self._audit.add_to(result, subfolder)
            log_result(trainer, result, self.group if is_first else f"{self.group}/{name}")
            if trainer.is_global_zero:
                save_result(folder if is_first else folder / name, result, _data_metadata(runner))
                if is_first:
                    summary = self._summary = _summarize_with_weights(result)
                    _warn_of_non_finite(result)
        if trainer.is_global_zero:
            closing_lines = filter(None, [session.storage_message(), f"Report: {folder / REPORT_FILE}"])
            self._summary = "\n".join([summary, "", *closing_lines])
        save_metrics(trainer)

    def _score(self, session: CaptureSession, query_set: QuerySet, subfolder: str) -> Iterator[InfluenceResult]:
        """Yield each estimator's result. Estimators that compare the same features share one pass over the rows."""
        runner = session.runner
        trainer = runner.trainer
        analyzer = InfluenceAnalyzer(
            runner.train, query_set, self._score_options, self._flag_count, _make_token_attributor(runner)
        )
        settings = {
            "normalize": self._score_options.normalize,
            "query_kind": self.queries.kind,
            **session.provenance(),
            "query_fingerprint": query_set.rows and query_set.rows.fingerprint,
        }
        if (best := best_in_place(trainer)) is not None:
            settings["weights"] = f"those with {best}"
        # The gradients of an earlier epoch are kept only if a GradientCapture asks for them.
        keep = not subfolder or any(other.is_due(trainer) for other in session_callbacks(trainer) if other is not self)
        get_snapshots = cache(partial(self._snapshots.snapshots, runner, self.options.store_folder))

        for estimators in self._group_by_features(session):
            features = estimators[0].make_features(session.gradients, runner.train, get_snapshots)
            with session.source(features, subfolder, keep) as source:
                if estimators[0].needs_snapshots:
                    save_snapshots(source, get_snapshots())
                results = analyzer.score_features(estimators, features, source, settings | session.settings(features))
                for estimator, result in zip(estimators, results, strict=True):
                    # An estimator that was added only to get the rows' losses has no result to report.
                    if estimator in self._estimators:
                        yield result
        for estimator in self._estimators:
            if isinstance(estimator, TextEstimator):
                yield analyzer.score_texts(estimator, settings)

    def _group_by_features(self, session: CaptureSession) -> list[list[Estimator]]:
        """Return the estimators that run the model, in one list for each pass over the training rows."""
        groups: dict[str, list[Estimator]] = {}
        for estimator in self._estimators:
            if estimator.features_name is not None:
                groups.setdefault(estimator.features_name, []).append(estimator)
        if groups:
            return list(groups.values())
        # A result from texts alone still shows the rows' losses, so the cheapest pass is made just for those. Stored
        # gradients come with their losses, and otherwise comparing representations needs no backward pass.
        has_store = read_manifest(session.folder, session.runner.ranks) is not None
        return [[make_estimator("dot" if has_store else "repsim")]]


def _make_token_attributor(runner: LightningRunner) -> AttributeToTokens | None:
    """Return the function that splits a row's score by token, or ``None`` if the rows are not tokenised text."""
    batch = probe_batch(runner, runner.train)
    if runner.tokenizer is None or not isinstance(batch, Mapping) or "input_ids" not in batch:
        return None
    adapter = runner.adapter
    decode = partial(runner.tokenizer.decode, clean_up_tokenization_spaces=False)
    # In a Compress and Attend Transformer, a layer's positions are not the row's tokens, so the model maps them back.
    map_to_tokens = getattr(adapter.hf_model, "shares_by_token", None)
    # The token for unknown text is special too, but it stands for the user's own words.
    special_ids = set(runner.tokenizer.all_special_ids) - {runner.tokenizer.unk_token_id}

    def attribute(batch: Any, contributions: Mapping[int, Tensor], score: float) -> Attribution:
        if map_to_tokens is not None:
            contributions = map_to_tokens(contributions, batch["input_ids"].shape[1])
        if isinstance(runner.module, LoRAPreferenceLM):
            contributions = runner.module.contributions_by_position(batch, contributions)
        return attribute_to_tokens(
            batch, contributions, score, decode, adapter.is_encoder_decoder, adapter.generates, special_ids
        )

    return attribute


def _data_metadata(runner: LightningRunner) -> dict[str, Any]:
    """Return the entries by which a result's manifest identifies the training data and the base model."""
    # A user's own datamodule has no `training_source`, and `dict()` then adds nothing.
    source: Mapping[str, Any] = getattr(runner.datamodule, "training_source", dict)()
    return {**source, **identity_samples(runner.model, runner.train)}


def _summarize_with_weights(result: InfluenceResult) -> str:
    summary = summarize(result)
    if "weights" in result.settings:
        summary += f"\n\nThe scored weights are {result.settings['weights']}."
    return summary


def _warn_of_non_finite(result: InfluenceResult) -> None:
    for noun, rows in (("training rows", result.train), ("queries", result.queries.rows)):
        if rows.non_finite:
            warn(f"Some {noun} were left out for a non-finite loss or gradient: row {listing(rows.non_finite)}.")
