"""Judging the rows' replies. A *stock reply* is one that several different prompts have."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from lightning_lora.audit.duplicates import canonical, first_equal
from lightning_lora.audit.endings import cut_probability
from lightning_lora.audit.findings import Finding
from lightning_lora.audit.mixture import MIN_ROWS
from lightning_lora.audit.replies import (
    MAX_ACCIDENTAL_SHARE,
    PromptGains,
    WordOverlap,
    boilerplate_probability,
    find_stock_replies,
    is_echo,
    mismatch_probability,
)
from lightning_lora.audit.result import RowFinding
from lightning_lora.audit.rows import AuditedRows
from lightning_lora.audit.verdicts import Verdict, blend_suspicions
from lightning_lora.core.text import counted, one_line

_PLACEHOLDERS = {"n/a", "#n/a", "<na>", "nan", "null", "todo", "tbd", "-", "--", "...", "\u2026", ".", "?"}
_MAX_STOCK_SHARE = 0.5
"""If a larger share of the rows has stock replies, the replies are in effect classes."""


class ReplyChecks:
    """The checks of the replies of some rows.

    Args:
        rows: The rows, each with a ``prompt`` and a ``response``.
        prompt_groups: A number for each row, which is equal for rows with similar prompts.
    """

    def __init__(self, rows: AuditedRows, prompt_groups: Sequence[int]) -> None:
        self._prompts = rows.column("prompt")
        self._replies = rows.column("response")
        self._stock = find_stock_replies(prompt_groups, first_equal(map(canonical, self._replies)))
        self._stock_sizes = {index: len(indices) for indices in self._stock for index in indices}
        self._has_fixed_replies = len(self._stock_sizes) > _MAX_STOCK_SHARE * len(rows)

    @cached_property
    def needs_gains(self) -> list[int]:
        """The indices of the rows whose gains :meth:`verdicts` uses. Stock replies fit many prompts, and need none."""
        indices = [index for index in range(len(self._replies)) if index not in self._stock_sizes]
        return indices if len(indices) >= MIN_ROWS else []

    def verdicts(self, gains: Sequence[PromptGains]) -> list[Verdict]:
        """Return each check's verdict, in the order of ``Finding``, given the gains under any number of models."""
        overlap = WordOverlap(self._prompts, self._replies)
        is_placeholder = torch.tensor([canonical(reply) in _PLACEHOLDERS for reply in self._replies])
        is_placeholder &= is_placeholder.float().mean() <= MAX_ACCIDENTAL_SHARE and not self._has_fixed_replies
        return [
            Verdict(is_placeholder.float(), _always(Finding.EMPTY_REPLY, "The reply is only a placeholder.")),
            Verdict(
                is_echo(self._prompts, self._replies).float(),
                _always(Finding.ECHOED_PROMPT, "The reply only repeats the prompt."),
            ),
            self._check_boilerplate(overlap),
            self._check_mismatch(gains, overlap),
            Verdict(
                cut_probability(self._replies),
                _always(Finding.CUT_REPLY, "The reply ends as one that is cut off does, and unlike the others."),
            ),
        ]

    def _check_boilerplate(self, overlap: WordOverlap) -> Verdict:
        def explain(index: int) -> RowFinding:
            reason = f"{counted(self._stock_sizes[index], 'row')} with unrelated prompts have this same reply."
            return RowFinding(Finding.BOILERPLATE, reason)

        if self._has_fixed_replies:
            caveat = (
                "Most rows have one of a few fixed replies, which were not compared with their prompts. To judge them "
                "as classes, audit the file with its column of replies as --data.label_column."
            )
            return Verdict(torch.zeros(len(self._replies)), explain, caveats=[caveat])
        caveats = [
            f"{len(indices):,} rows have the reply {one_line(self._replies[indices[0]], 60)!r}. That is so many that "
            "it is taken to be intended."
            for indices in self._stock
            if len(indices) > MAX_ACCIDENTAL_SHARE * len(self._replies)
        ]
        return Verdict(boilerplate_probability(self._stock, self._replies, overlap), explain, caveats=caveats)

    def _check_mismatch(self, gains: Sequence[PromptGains], overlap: WordOverlap) -> Verdict:
        explain = _always(
            Finding.MISMATCHED_REPLY, "The prompt helps to predict this reply no more than another would."
        )
        measured = (mismatch_probability(each, overlap, self._prompts) for each in gains)
        suspicions: list[Tensor] = [suspicion for suspicion in measured if suspicion is not None]
        if suspicions:
            return Verdict(blend_suspicions(suspicions), explain)
        if gains:
            cause = "the model cannot tell these rows from mismatched ones. Try a larger model"
        else:
            cause = f"that takes a language model and at least {MIN_ROWS} rows with replies of their own"
        caveats = [] if self._has_fixed_replies else [f"No reply was compared with its prompt, because {cause}."]
        return Verdict(torch.zeros(len(self._replies)), explain, caveats=caveats)


def _always(kind: Finding, reason: str) -> Callable[[int], RowFinding]:
    return lambda _: RowFinding(kind, reason)
