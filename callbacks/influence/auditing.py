"""The audit that influence scoring makes of the training rows, and from which it takes its flags."""

from collections.abc import Collection
from dataclasses import replace

import torch
from lightning.pytorch import Trainer

from lightning_lora.audit.harm import HarmEvidence
from lightning_lora.audit.result import AuditResult
from lightning_lora.callbacks.audit.auditor import AuditOptions, start_audit
from lightning_lora.callbacks.audit.data_audit import DataAudit
from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.gradients.collection import values_by_id
from lightning_lora.influence.result import Flags, InfluenceResult
from lightning_lora.runtime.callbacks import find_callback

_RULE = "A row is flagged if the audit finds it more likely wrong than right."


def audit_options(trainer: Trainer) -> AuditOptions:
    """Return the options of the Trainer's ``DataAudit``, or the defaults if it has none."""
    callback = find_callback(trainer, DataAudit)
    return AuditOptions() if callback is None else callback.options


class InfluenceAudit:
    """Audits the rows each time that they are scored. All ranks must create it, and make the same calls.

    Args:
        trainer: The Trainer, before any training.
        loss_fn: The loss per row that the influence scores use, if the user gave one.
        measuring_harm: The names of the estimators whose harm is evidence, which a mere similarity's is not.
    """

    def __init__(self, trainer: Trainer, loss_fn: LossFunction | None, measuring_harm: Collection[str]) -> None:
        options = audit_options(trainer)
        self._auditor = start_audit(trainer, replace(options, loss_fn=options.loss_fn or loss_fn))
        self._measuring_harm = measuring_harm
        self._latest: dict[str, AuditResult] = {}

    def add_to(self, result: InfluenceResult, subfolder: str) -> InfluenceResult:
        """Return the result with the audit and its flags. The first result for each ``subfolder`` makes the audit."""
        if subfolder not in self._latest:
            self._auditor = self._auditor.for_current_rows()
            self._latest = {subfolder: self._auditor.audit(is_trained=True, harm=self._harm_evidence(result))}
            self._auditor.save(self._latest[subfolder], subfolder)
        audit = self._latest[subfolder]
        is_flagged = torch.from_numpy(audit.is_flagged)[result.train.ids]
        return replace(result, audit=audit, flags=Flags(is_flagged, _RULE))

    def _harm_evidence(self, result: InfluenceResult) -> HarmEvidence | None:
        """Return the rows' harm, unless it was measured on no queries, or on rows that share the data's faults."""
        queries = result.queries
        if set(queries.roles) != {"trusted"} or result.settings["estimator"] not in self._measuring_harm:
            return None
        ids = torch.tensor(self._auditor.ids)
        return HarmEvidence(
            harm=values_by_id(result.train.ids, result.influence.harm.float(), ids),
            cosine_harm=values_by_id(result.train.ids, result.influence.cosine_harm.float(), ids),
            trusted_answers=[queries.rows.text(index).fields.get("response", "") for index in range(len(queries))],
            model_answers=list(queries.answers.values()),
        )
