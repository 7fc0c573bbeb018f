"""Weighing all the evidence about some rows, into one suspicion, one finding and one repair for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_lora.audit.calibration import calibrated_suspicion, choose_for_review, is_informative
from lightning_lora.audit.duplicates import first_equal
from lightning_lora.audit.findings import Finding
from lightning_lora.audit.harm import HarmEvidence, check_harm
from lightning_lora.audit.label_checks import check_classes, check_label_sets, check_scores
from lightning_lora.audit.pair_checks import check_pairs
from lightning_lora.audit.repeats import find_repeats
from lightning_lora.audit.replies import PromptGains
from lightning_lora.audit.reply_checks import ReplyChecks
from lightning_lora.audit.result import FLAGGING_THRESHOLD, AuditResult, RowFinding, Suggestion, Task
from lightning_lora.audit.review import Decision
from lightning_lora.audit.rows import AuditedRows, pair_replies
from lightning_lora.audit.verdicts import Verdict, caveats_on_checked_rows
from lightning_lora.core.pairs import LengthBias, find_length_bias
from lightning_lora.core.text import counted

_BIASED_SHARE = 0.65
_NO_ANSWERS = "The rows have no labels or replies that the audit can read, so it cannot judge their answers."


@dataclass(frozen=True)
class Evidence:
    """What was measured of the audited rows, and what a person has said about them.

    Attributes:
        embeddings: For a task with labels, the rows' embeddings under each model, such as ``the frozen model``. Those
            of the ``outside_labels`` follow those of the audited rows. For pairs, these are the differences between
            the embeddings of the two replies, under one model.
        gains: For replies, how much the prompts help each model to predict them.
        harm: The rows' influence on trusted queries, if that was scored.
        decisions: What a person has decided about some audited rows, by id.
        outside_labels: The classes of trusted rows that are not among the audited ones.
        caveats: Sentences about anything that could not be measured or used.
    """

    embeddings: Mapping[str, Tensor] = field(default_factory=dict)
    gains: Mapping[str, PromptGains] = field(default_factory=dict)
    harm: HarmEvidence | None = None
    decisions: Mapping[int, Decision] = field(default_factory=dict)
    outside_labels: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    caveats: Sequence[str] = ()

    def phrases(self) -> list[str]:
        """Return the names of the kinds of evidence, for the user."""
        phrases = [f"the embeddings of {model}" for model in self.embeddings]
        phrases += [f"how well {model} predicts each reply from its prompt" for model in self.gains]
        if self.harm is not None:
            phrases.append("each row's influence on the trusted queries")
        if trusted := len(self.decisions) + len(self.outside_labels):
            phrases.append(counted(trusted, "trusted row"))
        return [*phrases, "a comparison of the rows' texts"]


class RowAnalyzer:
    """The audit of one set of rows. What follows from their texts alone is worked out once."""

    def __init__(self, rows: AuditedRows) -> None:
        self.rows = rows
        self._repeats = find_repeats(rows)

    @cached_property
    def reply_checks(self) -> ReplyChecks:
        """The checks of the rows' replies, which also say which rows a model has to measure."""
        return ReplyChecks(self.rows, self._repeats.similar_inputs)

    def analyze(self, evidence: Evidence) -> AuditResult:
        """Return the audit's result."""
        rows = self.rows
        decisions = {rows.indices[row]: decision for row, decision in evidence.decisions.items()}
        verdicts = self._verdicts(evidence, decisions)
        by_check = torch.stack([torch.zeros(len(rows)), *(verdict.suspicion for verdict in verdicts)])[1:]
        suspicion = by_check.amax(0) if verdicts else torch.zeros(len(rows))
        caveats = [*evidence.caveats, *(caveat for verdict in verdicts for caveat in verdict.caveats)]
        if decisions:
            checked = torch.tensor(list(decisions))
            is_wrong = torch.tensor([decision.action != "keep" for decision in decisions.values()])
            if rows.task != "classes":  # The check of classes has already learnt more than this from the decisions.
                is_used = is_informative(suspicion[checked], is_wrong)
                suspicion = calibrated_suspicion(suspicion, checked[is_used], is_wrong[is_used])
                caveats += caveats_on_checked_rows(is_used)
            suspicion[checked] = is_wrong.float()

        findings, by_id = _rows_outside_audit(rows)
        by_id[list(rows.ids)] = suspicion.numpy()
        findings |= self._repeats.findings
        to_review = choose_for_review(suspicion).tolist()
        flagged = (suspicion > FLAGGING_THRESHOLD).nonzero().flatten().tolist()
        suggestions = {}
        for index in dict.fromkeys((*flagged, *to_review)):
            if index in decisions:
                finding, suggestion = _explain_decision(decisions[index], rows.task)
            else:
                # The first check that flags the row names its fault, and otherwise the one that came closest.
                verdict = verdicts[int(by_check[:, index].clamp(max=FLAGGING_THRESHOLD).argmax())]
                finding = verdict.explain(index)
                suggestion = verdict.suggest(index)
            if suspicion[index] > FLAGGING_THRESHOLD:
                findings[rows.ids[index]] = finding
            if suggestion is not None:
                suggestions[rows.ids[index]] = suggestion

        return AuditResult(
            task=rows.task,
            suspicion=by_id,
            describe=rows.texts.__getitem__,
            fingerprint=rows.fingerprint,
            findings=findings,
            suggestions=suggestions,
            duplicate_of=self._repeats.duplicate_of,
            redundant=self._repeats.redundant,
            classes=rows.classes,
            confusions=[confusion for verdict in verdicts for confusion in verdict.confusions],
            length_bias=self._length_bias(),
            leaks=self._repeats.leaks,
            held_out=rows.held_out,
            trusted=set(evidence.decisions),
            to_review=[rows.ids[index] for index in to_review],
            evidence=evidence.phrases(),
            uses_harm=evidence.harm is not None,
            caveats=[_NO_ANSWERS, *caveats] if rows.task == "unlabeled" else caveats,
        )

    def _verdicts(self, evidence: Evidence, decisions: Mapping[int, Decision]) -> list[Verdict]:
        """Return the verdict of each check that applies to the rows, in the order of ``Finding``."""
        verdicts = []
        if self.rows.task == "replies":
            verdicts = self.reply_checks.verdicts(list(evidence.gains.values()))
        elif evidence.embeddings:
            verdicts = [self._check_labels(evidence, decisions)]
        if evidence.harm is not None and not evidence.embeddings:
            verdicts.append(check_harm(self.rows, evidence.harm))
        return verdicts

    def _length_bias(self) -> LengthBias | None:
        if self.rows.task != "pairs":
            return None
        replies = (pair_replies(self.rows.texts[row]) for row in self.rows.ids)
        return find_length_bias(((len(chosen), len(rejected)) for chosen, rejected in replies), _BIASED_SHARE)

    def _check_labels(self, evidence: Evidence, decisions: Mapping[int, Decision]) -> Verdict:
        rows = self.rows
        embeddings = list(evidence.embeddings.values())
        # Rows that differ slightly may rightly have different labels, so only those with the same label are grouped.
        labels = map(rows.answer, range(len(rows))) if rows.task == "pairs" else map(str, rows.labels.tolist())
        groups = torch.tensor(first_equal(zip(self._repeats.similar_inputs, labels, strict=True)))
        harm = torch.zeros(len(rows)) if evidence.harm is None else evidence.harm.label_log_odds()
        if rows.task == "pairs":
            return check_pairs([pair_replies(rows.texts[row]) for row in rows.ids], embeddings[0], groups, harm)
        if rows.task != "classes":
            verdict = (check_scores if rows.task == "scores" else check_label_sets)(rows, embeddings, groups)
            return verdict._replace(suspicion=(verdict.suspicion.logit() + harm).sigmoid())
        # A row may be dropped for any reason, so that says nothing about its class.
        true_classes = {
            index: int(rows.labels[index]) if label is None else rows.classes.index(label)
            for index, (action, label) in decisions.items()
            if action != "drop"
        }
        return check_classes(rows, embeddings, groups, true_classes, evidence.outside_labels, harm)


def _rows_outside_audit(rows: AuditedRows) -> tuple[dict[int, RowFinding], NDArray[np.float64]]:
    """Return the findings of the source's rows that are not trained on, and a suspicion for every id."""
    findings = {}
    suspicion = np.full(len(rows.texts), np.nan)
    for row, text in enumerate(rows.texts):
        if row in rows.indices:
            continue
        blank = [name for name, value in text.fields.items() if not value.strip()]
        if blank == ["response"] and not rows.may_lack_answers:
            findings[row] = RowFinding(Finding.EMPTY_REPLY, "The row has no reply.")
            suspicion[row] = 1
        elif text.is_pair and not blank and len(set(pair_replies(text))) == 1:
            findings[row] = RowFinding(
                Finding.IDENTICAL_REPLIES, "The two replies are the same, so the pair teaches nothing."
            )
            suspicion[row] = 1
        else:
            cause = f"it has no {blank[0].replace('_', ' ')}" if blank else "the run does not train on it"
            if blank[:1] in (["chosen"], ["rejected"]):
                cause += " reply"
            findings[row] = RowFinding(Finding.SKIPPED, f"The row was not audited, because {cause}.")
    return findings, suspicion


def _explain_decision(decision: Decision, task: Task) -> tuple[RowFinding, Suggestion | None]:
    if decision.label is None:
        return RowFinding(Finding.CHECKED_WRONG, "The row was checked, and is wrong."), None
    finding = RowFinding(Finding.WRONG_LABEL, "The row was checked, and has another label.")
    if task == "pairs":
        finding = RowFinding(Finding.REVERSED_PAIR, "The pair was checked, and is the wrong way round.")
    return finding, Suggestion(decision.label, is_sure=True)
