"""The callback that scores every training row's influence on the queries."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.callbacks.common.runner import LightningRunner, LossFunction
from lightning_lora.callbacks.gradients.options import CaptureOptions
from lightning_lora.callbacks.gradients.session import (
    CaptureRequirements,
    CaptureSession,
    CapturingCallback,
    default_estimator,
    sharing,
)
from lightning_lora.callbacks.influence.queries import QueryKind, QuerySource, with_answers
from lightning_lora.callbacks.influence.tensorboard import log_findings
from lightning_lora.callbacks.influence.tracin import Snapshots
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.collection import Features, Reduction, Representations, probe_batch
from lightning_lora.gradients.sources import identity_samples
from lightning_lora.gradients.store import read_manifest
from lightning_lora.influence.accumulator import TOP_K, Normalization, ScoreOptions
from lightning_lora.influence.analyzer import Explain, InfluenceAnalyzer, QuerySet
from lightning_lora.influence.budget import Side, Storage
from lightning_lora.influence.estimators import DAMPING, LISSA_STEPS, LISSA_TOLERANCE, TRACIN, Estimator
from lightning_lora.influence.report import summarize
from lightning_lora.influence.result import Attribution, InfluenceResult
from lightning_lora.influence.tokens import attribution
from lightning_lora.influence.tracin import TracInFeatures
from lightning_lora.influence.writer import save_findings
from lightning_lora.models.inspection import Layers, tuned_model
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.run_folder import back_up_on_rank_zero, run_folder, save_metrics
from lightning_lora.training.best_weights import best_in_place

if TYPE_CHECKING:
    from lightning_lora.datamodules.text import DataSource

    QueriesOption: TypeAlias = DataSource | DataLoader[Any]
else:
    QueriesOption = str  # What a command line can give.


class InfluenceScoring(CapturingCallback):
    """Scores every training row's influence on the queries, into influence/.

    A positive score means that training on the row lowers the query's loss.

    Args:
        estimator: ekfac, dot, datainf, exact, lissa, tracin, tracin_adam, repsim or lexical; or a list of them. The
            first is the run's own, and the others go to influence/<estimator>/. auto is dot for a LoRAClassifier, and
            ekfac for any other module.
        normalize: none; train divides scores by the root of the row's self-influence; cosine by the query's too.
        reduction: Whether a row's loss is the sum or the mean over its targets.
        queries: A file of queries, laid out like the data; from Python, also a DataLoader. By default the validation
            rows. One with no response is about the model's own answer, and a column 'correction' may mend it.
        query_kind: Whether the queries show right answers (trusted) or answers that the model should not give.
        damping: Added to each block's curvature, as a share of its mean eigenvalue.
        lissa_steps: The most steps that LiSSA takes.
        lissa_tolerance: The relative residual at which LiSSA has converged.
        every_n_epochs: Also score after every n-th epoch, into influence/epoch_<n>/.
        tokens_per_batch: Tokens in a batch, padding included. By default 256 on a CPU and 4,096 elsewhere.
        loss_fn: For a module with no row_losses method: (module, batch) -> a loss per row.
        prompt: One typed query, in place of a file: its prompt, or a classifier's text.
        response: Its response or label. By default the model's own.
        correction: What that answer should have been.
        store: A folder to use in place of gradients/. What it already holds is not captured again.
        storage: float32 or bfloat16 keeps the gradients for quick later queries, and none scores the rows as they
            pass. auto keeps them only if they take no more than 250 MB or the size of the model.
        projection: The length to which a matrix's long sides are projected at random; none; or auto, which
            projects as little as there is room for.
        curvature_rows: How many rows, drawn at random, define the curvature. By default 4,096.
        layers: trained takes the trainable parameters, and linear the model's own linear layers. auto takes those
            for a Hugging Face model with no adapter.
        snapshots: How many snapshots tracin takes while training, at even intervals.
        checkpoints: Checkpoints for tracin to use instead: files, folders or globs.
        top_k: How many of each query's best and worst rows are kept, where the whole matrix is too large.
        flag: How many rows to flag, by harm. By default a rule decides.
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
        prompt: str = "",  # If None were allowed, jsonargparse would read "### Question" as that.
        response: str = "",
        correction: str = "",
        store: str | None = None,
        storage: Storage = "auto",
        projection: Side = "auto",
        curvature_rows: int | None = None,
        layers: Layers = "auto",
        snapshots: int = 4,
        checkpoints: list[str] | str | None = None,
        top_k: int = TOP_K,
        flag: int | None = None,
    ) -> None:
        kept = store and os.fspath(store), storage, projection, curvature_rows, layers
        super().__init__(CaptureOptions("influence", reduction, tokens_per_batch, loss_fn, *kept), every_n_epochs)
        names = [name.strip() for name in estimator.split(",")] if isinstance(estimator, str) else estimator
        self._names, self._settings = names or [""], (damping, lissa_steps, lissa_tolerance)
        self._choose_estimators(None)
        require_choice("influence.normalize", normalize, get_args(Normalization))
        require_positive("influence.top_k", top_k)
        require_positive("influence.flag", flag)
        typed = {"prompt": prompt, "response": response, "correction": correction}
        self.queries = QuerySource(queries, {name: text for name, text in typed.items() if text}, query_kind)
        self._keeping, self._flag = ScoreOptions(normalize, top_k), flag
        self._snapshots = Snapshots(snapshots, checkpoints, is_wanted=not set(names).isdisjoint(TRACIN))
        self._summary: str | None = None

    def roles(self) -> dict[Role, str]:
        roles = super().roles()
        if self._snapshots.is_recording:
            roles[Role.FOLLOWS_ONE_TRAINING] = "tracin, in influence.estimator,"
        return roles

    def demand(self, runner: LightningRunner) -> CaptureRequirements:
        return CaptureRequirements(
            self._estimators, self.queries.count(runner), self._snapshots.expected(runner, self.options.store)
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._choose_estimators(pl_module)
        self.queries.read_table(getattr(trainer, "datamodule", None))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._snapshots.note_step(pl_module, optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._snapshots.take_if_due(trainer)

    @property
    def state_key(self) -> str:
        # Only snapshots are saved, for either tracin. Equal keys would draw Lightning's error in place of ours.
        return f"InfluenceScoring[{'snapshots' if set(self._names) & set(TRACIN) else ','.join(self._names)}]"

    def state_dict(self) -> dict[str, Any]:
        return self._snapshots.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._snapshots.load_state_dict(state_dict)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        # Not sooner, or progress bars and Lightning's table of metrics would come after it.
        if self._summary is not None:
            print_paragraph(self._summary)
        self._summary = None

    def _choose_estimators(self, module: LightningModule | None) -> None:
        names = (default_estimator(module) if name == "auto" else name for name in self._names)
        self._estimators = [Estimator(name, *self._settings) for name in dict.fromkeys(names)]

    def _prepare(self, trainer: Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING and trainer.global_step == 0:
            self._snapshots.forget()
        capturing, names = self._capturing(trainer), {estimator.name for estimator in self._estimators}
        runner, scored = capturing.runner, capturing.gradients.method.parameters.values()
        if not names.isdisjoint(TRACIN) and not any(parameter.requires_grad for parameter in scored):
            raise InputError(
                "influence.estimator has tracin, and none of the scored layers is trained, so they have no learning "
                "rate. Set influence.layers to trained, with an adapter that is not frozen."
            )
        if "lexical" in names and not runner.train.describe(runner.train.ids[0]).fields:
            raise InputError("influence.estimator has lexical, and the rows have no text. Choose another.")
        if "repsim" in names:
            Representations(runner, runner.train)
        self.queries.warn(runner)
        back_up_on_rank_zero(trainer, run_folder(trainer) / self.group)

    def _run(self, trainer: Trainer, subfolder: str) -> None:
        capturing, folder = self._capturing(trainer), run_folder(trainer) / self.group / subfolder
        runner, first = capturing.runner, self._estimators[0].name
        asked, answers, doubt = self.queries.ask(runner), dict[int, str](), self.queries.doubt(runner)
        for findings in self._findings(capturing, asked, subfolder):
            findings = with_answers(findings, asked, runner, answers)
            findings = replace(findings, doubts=[*filter(None, [doubt]), *findings.doubts])
            name = findings.settings["estimator"]
            log_findings(trainer, findings, self.group if name == first else f"{self.group}/{name}")
            if trainer.is_global_zero:
                notes: Mapping[str, Any] = getattr(runner.datamodule, "training_source", dict)()
                save_findings(
                    folder if name == first else folder / name,
                    findings,
                    {**notes, **identity_samples(runner.model, runner.train)},
                )
                if name == first:
                    self._summary = summarize(findings)
                    if "weights" in findings.settings:
                        self._summary += f"\n\nThe scored weights are {findings.settings['weights']}."
                    _warn_of_non_finite(findings)
        if trainer.is_global_zero:
            last_lines = filter(None, [capturing.outcome(), f"Report: {folder / 'report.html'}"])
            self._summary = "\n".join([f"{self._summary}\n", *last_lines])
        save_metrics(trainer)

    def _findings(self, capturing: CaptureSession, asked: QuerySet, subfolder: str) -> Iterator[InfluenceResult]:
        runner = capturing.runner
        study = InfluenceAnalyzer(runner.train, asked, self._keeping, self._flag, _explainer(runner))
        settings = {"normalize": self._keeping.normalize, "query_kind": self.queries.kind, **capturing.provenance()}
        settings["query_fingerprint"] = asked.rows and asked.rows.fingerprint
        if (best := best_in_place(runner.trainer)) is not None:
            settings["weights"] = f"those with {best}"
        # Earlier epochs' gradients are kept only for a GradientCapture that asks for them.
        keep = not subfolder or any(
            other.is_due(runner.trainer) for other in sharing(runner.trainer) if other is not self
        )
        # lexical alone still needs the rows' losses. Stored gradients have them; else repsim's is the cheapest pass.
        cheapest = Estimator("dot" if read_manifest(capturing.folder, runner.ranks) else "repsim")
        passing = [estimator for estimator in self._estimators if estimator.features] or [cheapest]
        for kind in dict.fromkeys(estimator.features for estimator in passing):
            features, chosen = self._features(kind, capturing), [found for found in passing if found.features == kind]
            with capturing.source(features, subfolder, keep) as source:
                if isinstance(features, TracInFeatures):
                    self._snapshots.keep_in(source, features.snapshots)
                findings = study.findings(chosen, features, source, settings | capturing.settings(features))
                yield from (found for wanted, found in zip(chosen, findings, strict=True) if wanted in self._estimators)
        if any(estimator.features is None for estimator in self._estimators):
            yield study.lexical_findings(settings)

    def _features(self, kind: str | None, capturing: CaptureSession) -> Features:
        runner = capturing.runner
        if kind in TRACIN:
            snapshots = self._snapshots.at_hand(runner, self.options.store)
            return TracInFeatures(capturing.gradients, snapshots, with_adam=kind == "tracin_adam")
        return capturing.gradients if kind == "gradients" else Representations(runner, runner.train)


def _explainer(runner: LightningRunner) -> Explain | None:
    batch = probe_batch(runner, runner.train)
    if runner.tokenizer is None or not isinstance(batch, Mapping) or "input_ids" not in batch:
        return None
    decode = partial(runner.tokenizer.decode, clean_up_tokenization_spaces=False)
    by_token = getattr(tuned_model(runner.model), "shares_by_token", lambda shares, _: shares)  # A CAT has slots.

    def explain(batch: Any, shares: Mapping[int, Tensor], score: float) -> Attribution:
        shares = by_token(shares, batch["input_ids"].shape[1])
        return attribution(batch, shares, score, decode, runner.has_encoder, runner.generates)

    return explain


def _warn_of_non_finite(findings: InfluenceResult) -> None:
    for noun, rows in (("training rows", findings.train), ("queries", findings.queries.rows)):
        if rows.non_finite:
            message = f"Left out of the {noun}, for a non-finite loss or gradient: row {listing(rows.non_finite)}."
            warnings.warn(message, InputWarning, stacklevel=1)
