"""Turning what a person has checked into decisions about the audited rows.

A *trusted* row comes from a review, which names it by id, or from a file of checked rows with their right answers. Such
a row is looked up among the audited rows by its input.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from lightning_lora.audit.review import Decision, read_review
from lightning_lora.audit.rows import AuditedRows, input_key, pair_replies
from lightning_lora.core.class_names import class_key
from lightning_lora.core.pairs import SWAP
from lightning_lora.core.rows import RowText
from lightning_lora.core.text import listing
from lightning_lora.errors import InputError

OPTION = "audit.trusted"


def match_checked_rows(rows: AuditedRows, checked: AuditedRows) -> tuple[dict[int, Decision], list[int]]:
    """Return decisions by id about the rows whose inputs were checked, and the indices of the other checked rows."""
    by_input = defaultdict(list)
    for index, row in enumerate(rows.ids):
        by_input[input_key(rows.texts[row])].append(index)
    checked_by_input = defaultdict(list)
    unmatched = []
    for index, row in enumerate(checked.ids):
        key = input_key(checked.texts[row])
        if any(key) and key in by_input:
            checked_by_input[key].append(index)
        else:
            unmatched.append(index)

    decisions: dict[int, Decision] = {}
    for key, indices in checked_by_input.items():
        if rows.task == "pairs":
            for index in indices:
                found = _decide_pairs(rows, by_input[key], checked.texts[checked.ids[index]])
                decisions |= found
                unmatched += [] if found else [index]
            continue
        answers = [checked.answer(index) for index in indices]
        correction = Decision("relabel", answers[-1]) if len(rows.labels) else Decision("drop")
        if rows.task == "scores":  # The audit's own form of a score is rounded.
            correction = Decision("relabel", checked.texts[checked.ids[indices[-1]]].fields["label"])
        for index in by_input[key]:
            decisions[rows.ids[index]] = Decision("keep") if rows.answer(index) in answers else correction
    return decisions, unmatched


def _decide_pairs(rows: AuditedRows, indices: list[int], checked: RowText) -> dict[int, Decision]:
    """Return decisions about those of some pairs that have the checked pair's replies, in either order."""
    if not checked.is_pair:
        raise InputError(
            f"{OPTION} has rows with one reply, and the data has pairs. Give pairs that are the right way round."
        )
    chosen, rejected = pair_replies(checked)
    decision_for = {(chosen, rejected): Decision("keep"), (rejected, chosen): Decision("relabel", SWAP)}
    replies = {rows.ids[index]: pair_replies(rows.texts[rows.ids[index]]) for index in indices}
    return {row: decision_for[pair] for row, pair in replies.items() if pair in decision_for}


def reviewed_rows(rows: AuditedRows, path: Path) -> dict[int, Decision]:
    """Return a review's decisions about the audited rows by id, with each label spelled as the audit spells it."""
    decisions = {}
    for row, decision in read_review(path, OPTION, rows.fingerprint, len(rows.texts)).items():
        if row not in rows.indices:
            continue
        if decision.label is not None:
            try:
                label = _spell_label(rows, decision.label)
            except (ValueError, TypeError, KeyError) as error:
                expected = f"of the classes {listing(map(repr, rows.classes))}" if rows.classes else "of this data"
                raise InputError(
                    f"{path} gives row {row} the label {decision.label!r}, which is not a label {expected}. Change "
                    "that decision in the report, and save the review again."
                ) from error
            rounded = rows.label_text(torch.tensor(float(label))) if rows.task == "scores" else label
            decision = Decision("keep") if rounded == rows.answer(rows.indices[row]) else Decision("relabel", label)
        decisions[row] = decision
    return decisions


def _spell_label(rows: AuditedRows, label: str) -> str:
    if rows.task == "pairs":
        return _class_named([SWAP], label)
    if rows.task == "scores":
        return repr(float(label)).removesuffix(".0")
    if rows.task != "multi_label":
        return _class_named(rows.classes, label)
    names = {_class_named(rows.classes, name) for name in json.loads(label)}
    return json.dumps([name for name in rows.classes if name in names], ensure_ascii=False)


def _class_named(classes: Sequence[str], name: str) -> str:
    return name if name in classes else {class_key(each): each for each in classes}[class_key(name)]
