"""One audit of a Trainer's rows, from reading them to writing the result. ``DataAudit`` and influence share this."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_lora.audit.analysis import Evidence, RowAnalyzer
from lightning_lora.audit.files import FOLDER
from lightning_lora.audit.harm import HarmEvidence
from lightning_lora.audit.replies import PromptGains
from lightning_lora.audit.result import AuditedRun, AuditResult
from lightning_lora.audit.review import Decision, is_review, read_review
from lightning_lora.audit.rows import AuditedRows
from lightning_lora.audit.trusted import OPTION, match_checked_rows, reviewed_rows
from lightning_lora.audit.writer import save_audit
from lightning_lora.callbacks.audit.embeddings import embed, embed_reply_differences
from lightning_lora.callbacks.audit.reading import make_reader, rows_to_audit
from lightning_lora.callbacks.audit.replies import GainMeter
from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.results import trainer_frames
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import counted
from lightning_lora.datamodules.formatting.pairs import PairColumns
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.models.inspection import adapter_off, has_adapter
from lightning_lora.results.indexes import save_indexes
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.run_folder import CommandLineRun, back_up_on_rank_zero, run_folder, saved_config

_FROZEN = "the frozen model"
_TRAINED = "the trained model"
_TOKENS_PER_BATCH_ON_CPU = 1024
"""A pass without gradients needs little memory, so its batches are larger than those of the other passes."""


@dataclass(frozen=True)
class AuditOptions:
    """The options of an audit, which ``DataAudit`` documents. ``trusted`` has one item for each source of rows."""

    trusted: Sequence[Any] = ()
    tokens_per_batch: int | None = None
    loss_fn: LossFunction | None = None

    def make_runner(self, trainer: Trainer) -> LightningRunner:
        """Return a runner for the audit's passes."""
        default_tokens = _TOKENS_PER_BATCH_ON_CPU if trainer.strategy.root_device.type == "cpu" else None
        return LightningRunner(trainer, self.loss_fn, tokens_per_batch=self.tokens_per_batch or default_tokens)

    def check_trusted_files(self, data: TextDataModule) -> None:
        """Raise ``InputError`` if a file of trusted rows cannot be read, or is a review of other data."""
        for given in self.trusted:
            if (path := _review_path(given)) is not None:
                train = data.splits["train"]
                read_review(path, OPTION, train.input_fingerprint, train.span)
            else:
                data.read_queries(given, OPTION).require_answers()


@dataclass
class _TrustedRows:
    """What the option ``trusted`` says.

    Attributes:
        decisions: The decisions about audited rows, by id.
        outside: Each source of checked rows, with the ids of those that are not among the audited rows.
        outside_labels: The labels of those rows, for each source.
        unused: The number of checked rows that the audit has no use for.
    """

    decisions: dict[int, Decision] = field(default_factory=dict)
    outside: list[tuple[Rows, Sequence[int]]] = field(default_factory=list)
    outside_labels: list[Tensor] = field(default_factory=list)
    unused: int = 0


class Auditor:
    """The audit of a Trainer's current training rows. All ranks must create it, and make the same calls.

    Creating it reads the rows and the trusted rows, so it raises ``InputError`` for bad input before any training.
    """

    def __init__(self, trainer: Trainer, options: AuditOptions) -> None:
        self._trainer = trainer
        self._options = options
        self._runner = options.make_runner(trainer)
        self._source = rows_to_audit(self._runner)
        self._reader = make_reader(self._runner, self._source)
        self._analyzer = RowAnalyzer(self._reader.read_training_rows(self._source))
        self._trusted = self._read_trusted(self._analyzer.rows)
        self._embeddings: dict[str, Tensor] = {}
        self._gains: dict[str, PromptGains] = {}
        self._caveats: list[str] = []
        if self._trusted.unused:
            self._caveats.append(
                f"The audit could not use {counted(self._trusted.unused, 'trusted row')} that no training row "
                "matches. Check rows of the training data itself."
            )

    @property
    def ids(self) -> Sequence[int]:
        """The ids of the audited rows, ascending."""
        return self._analyzer.rows.ids

    def for_current_rows(self) -> "Auditor":
        """Return this auditor, or a new one if the training rows have changed, as they do in active learning."""
        current = self._options.make_runner(self._trainer).train
        return self if current.fingerprint == self._runner.train.fingerprint else Auditor(self._trainer, self._options)

    def measure_before_training(self) -> None:
        """Measure the rows now if training is about to change the weights for good, as it does without an adapter."""
        if not has_adapter(self._runner.module):
            self._measure(_FROZEN)

    def audit(self, is_trained: bool, harm: HarmEvidence | None = None) -> AuditResult:
        """Return the result for the module's current weights, on every rank.

        Args:
            is_trained: Whether those weights were trained on these rows.
            harm: The influence of the rows :attr:`ids` on trusted queries, if that was scored.
        """
        module = self._runner.module
        is_frozen_known = _FROZEN in self._embeddings or _FROZEN in self._gains
        if not is_frozen_known and (has_adapter(module) or not is_trained):
            with adapter_off(module) if has_adapter(module) else nullcontext():
                self._measure(_FROZEN)
        if is_trained:
            self._measure(_TRAINED)
        evidence = Evidence(self._embeddings, self._gains, harm, self._trusted.decisions, caveats=self._caveats)
        if self._trusted.outside_labels:
            evidence = replace(evidence, outside_labels=torch.cat(self._trusted.outside_labels))
        return self._analyzer.analyze(evidence)

    def save(self, result: AuditResult, subfolder: str = "") -> None:
        """Write the result into the run's ``audit/`` folder or a subfolder of it, and log its counts."""
        trainer = self._trainer
        folder = run_folder(trainer) / FOLDER / subfolder
        metrics = {"audit/flagged": float(result.is_flagged.sum()), "audit/leaks": float(len(result.leaks))}
        # `LightningModule.log` is not allowed once training has ended.
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        if trainer.is_global_zero:
            save_indexes(folder, trainer_frames(trainer))
            save_audit(folder, result, self.describe_run())
            for logger in trainer.loggers:
                logger.log_metrics(metrics, trainer.global_step)
                logger.save()

    def describe_run(self) -> AuditedRun:
        """Return what the reports need to know of the run. Any rank may call this alone."""
        return describe_run(self._runner, self._options)

    def _measure(self, model: str) -> None:
        """Measure the rows with the module as it is now, and keep that under the name ``model``."""
        rows = self._analyzer.rows
        if rows.task == "replies":
            measured = self._analyzer.reply_checks.needs_gains
            # A user's own loss may need more of a batch than its tokens.
            if measured and self._runner.is_language_model and self._options.loss_fn is None:
                meter = GainMeter(self._runner, self._source, rows.ids, measured)
                self._gains[model] = meter.measure(f"Auditing replies with {model}")
        elif rows.task == "pairs":
            if not self._embeddings:  # A trained model has learnt the reversed pairs too, so it only stands in.
                description = f"Embedding replies with {model}"
                self._embeddings[model] = embed_reply_differences(self._runner, self._source, rows.ids, description)
        elif rows.task != "unlabeled":
            parts = [(self._source, rows.ids), *self._trusted.outside]
            self._embeddings[model] = embed(self._runner, parts, f"Embedding rows with {model}")

    def _read_trusted(self, rows: AuditedRows) -> _TrustedRows:
        """Read each source of trusted rows. Where two disagree about a row, the later one wins."""
        trusted = _TrustedRows()
        for given in self._options.trusted:
            if (path := _review_path(given)) is not None:
                trusted.decisions |= reviewed_rows(rows, path)
                continue
            source = self._runner.answered_rows(given, OPTION)
            checked = self._reader.read(source)
            if len(checked) < len(source):
                raise InputError(f"{OPTION} has rows with no label, or one that no training row has. Remove them.")
            decisions, unmatched = match_checked_rows(rows, checked)
            trusted.decisions |= decisions
            if rows.task != "classes":
                trusted.unused += len(unmatched)
            elif unmatched:
                trusted.outside.append((source, [checked.ids[index] for index in unmatched]))
                trusted.outside_labels.append(checked.labels[unmatched])
        return trusted


def start_audit(trainer: Trainer, options: AuditOptions) -> Auditor:
    """Read the rows, move any earlier audit out of the way, and measure what training would destroy."""
    auditor = Auditor(trainer, options)
    back_up_on_rank_zero(trainer, run_folder(trainer) / FOLDER)
    if trainer.state.fn == TrainerFn.FITTING:
        auditor.measure_before_training()
    return auditor


def describe_run(runner: LightningRunner, options: AuditOptions) -> AuditedRun:
    """Return what the reports need to know of a run in order to name the next commands."""
    data = runner.datamodule
    train = runner.train
    layout = train.layout if isinstance(train, TokenizedRows) else None
    config = saved_config(runner.trainer)
    record = find_callback(runner.trainer, CommandLineRun)
    return AuditedRun(
        folder=_shortest_name(run_folder(runner.trainer)),
        config=None if config is None else _shortest_name(config),
        source=data.training_source()["source"] if isinstance(data, TextDataModule) else None,
        label_column=None if layout is None else layout.columns.get("label"),
        swapped_columns=layout.swapped_columns if isinstance(layout, PairColumns) else (),
        trusted=[os.fspath(given) for given in options.trusted if isinstance(given, str | os.PathLike)],
        has_evaluation_rows=isinstance(data, RowDataModule) and bool(data.splits.keys() & {"validation", "test"}),
        can_retrain=record is not None and runner.trainer.is_global_zero and record.can_retrain(runner.trainer),
    )


def _review_path(given: Any) -> Path | None:
    """Return the path of a source of trusted rows if it is a review, or is missing and is named as reviews are."""
    if not isinstance(given, str | os.PathLike):
        return None
    path = Path(given).expanduser()
    return path if is_review(path) or (path.match("review-*.json") and not path.exists()) else None


def _shortest_name(path: Path) -> str:
    """Return a path relative to the working folder if it is inside that, as the user would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
