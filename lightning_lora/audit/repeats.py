"""Finding the rows that repeat each other, that disagree with each other, or that leak into the evaluation rows."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from lightning_lora.audit.duplicates import first_equal, first_similar
from lightning_lora.audit.findings import Finding
from lightning_lora.audit.result import Leak, RowFinding
from lightning_lora.audit.rows import AuditedRows, input_key, input_texts, pair_replies, reply_key


class Repeats(NamedTuple):
    """How the audited rows repeat each other. ``AuditResult`` describes the last three fields.

    Attributes:
        similar_inputs: For each row by index, a number that is equal for rows with the same or similar inputs.
        findings: The finding of each row, by id, that leaks, conflicts or repeats.
    """

    similar_inputs: list[int]
    findings: dict[int, RowFinding]
    duplicate_of: dict[int, int]
    redundant: set[int]
    leaks: list[Leak]


def find_repeats(rows: AuditedRows) -> Repeats:
    """Compare the inputs of the audited rows with each other, and with those of the validation and test rows."""
    evaluation = [(split, row, text) for split, texts in rows.evaluation.items() for row, text in texts.items()]
    texts = [*(rows.texts[row] for row in rows.ids), *(text for _, _, text in evaluation)]
    # Each text of a pair has to be similar, and a row with no text is like no other.
    by_field = [first_similar(field) for field in zip_longest(*map(input_texts, texts), fillvalue="")]
    same = first_equal(key if any(key) else index for index, key in enumerate(map(input_key, texts)))
    similar = first_equal(
        tuple(field[index] for field in by_field) if any(input_texts(text)) else index
        for index, text in enumerate(texts)
    )
    repeats = Repeats(similar[: len(rows)], findings={}, duplicate_of={}, redundant=set(), leaks=[])

    members = defaultdict(list)
    for index, row in enumerate(rows.ids):
        if row not in rows.held_out:
            members[similar[index]].append(index)
    for indices in members.values():
        for comparable in _comparable_rows(rows, indices, same):
            _compare_answers(rows, comparable, same, repeats)

    def leaking_rows(position: int) -> Iterator[int]:
        """Yield the indices of the training rows that give away the evaluation row at this position in ``texts``."""
        reply = reply_key(texts[position])
        for index in members.get(similar[position], ()):
            # Prompts often share a long passage and ask different things about it.
            if same[index] == same[position] or rows.task not in ("replies", "pairs") or reply == rows.answer(index):
                yield index

    held_out = [(rows.indices[row], "validation", row) for row in sorted(rows.held_out)]
    separate = [(len(rows) + number, split, row) for number, (split, row, _) in enumerate(evaluation)]
    for position, split, row in (*held_out, *separate):
        leaking = list(leaking_rows(position))
        if not leaking:
            continue
        first = rows.ids[leaking[0]]
        repeats.leaks.append(Leak(split, row, texts[position], first))
        for index in leaking:
            is_same = same[index] == same[position]
            reason = f"The {split} row {row} has {_how_alike(is_same)} input."
            repeats.findings[rows.ids[index]] = RowFinding(Finding.LEAK, reason)
            if is_same:
                repeats.redundant.add(rows.ids[index])
        if position < len(rows):
            reason = f"This row is held out for validation, and {rows.place(first)} is trained on and is like it."
            repeats.findings[row] = RowFinding(Finding.LEAK, reason)
            repeats.duplicate_of[row] = first
    return repeats


def _comparable_rows(rows: AuditedRows, indices: list[int], same: list[int]) -> list[list[int]]:
    """Return the sets of two or more rows, among some with similar inputs, whose answers are to be compared."""
    if len(indices) < 2:
        return []
    if rows.task == "pairs":  # A prompt may have many pairs. Only the same two replies can repeat or conflict.
        by_replies = defaultdict(list)
        for index in indices:
            by_replies[frozenset(pair_replies(rows.texts[rows.ids[index]]))].append(index)
        return [part for part in by_replies.values() if len(part) > 1]
    if rows.task != "replies":
        return [indices]
    # A slightly different prompt, as with another number in it, rightly has another reply. So only the same prompts can
    # conflict. Their sets come last, since a conflict replaces the finding of a repeat.
    by_reply = defaultdict(list)
    by_prompt = defaultdict(list)
    for index in indices:
        by_reply[rows.answer(index)].append(index)
        by_prompt[same[index]].append(index)
    return [part for part in (*by_reply.values(), *by_prompt.values()) if len(part) > 1]


def _compare_answers(rows: AuditedRows, indices: list[int], same: list[int], repeats: Repeats) -> None:
    """Add to ``repeats`` what is to be said about some training rows whose inputs are all similar."""
    answers = {index: rows.answer(index) for index in indices}
    first = indices[0]
    first_dissenting = next((index for index in indices if answers[index] != answers[first]), None)
    first_copies: dict[tuple[int, str], int] = {}
    for index in indices:
        row = rows.ids[index]
        first_copy = first_copies.setdefault((same[index], answers[index]), index)
        if first_copy != index:
            repeats.redundant.add(row)

        if first_dissenting is not None:
            kind = Finding.CONFLICT
            other = first_dissenting if answers[index] == answers[first] else first
        elif index != first:
            kind = Finding.REPEAT
            other = first if first_copy == index else first_copy
        else:
            continue
        reason = f"{rows.place(rows.ids[other]).capitalize()} has {_how_alike(same[index] == same[other])} input"
        if answers[index]:
            reason += ", and a different answer" if kind == Finding.CONFLICT else ", and the same answer"
        repeats.findings[row] = RowFinding(kind, f"{reason}.")
        repeats.duplicate_of[row] = rows.ids[other]


def _how_alike(is_same: bool) -> str:
    return "the same" if is_same else "nearly the same"
