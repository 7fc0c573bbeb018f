"""Repeats, conflicts and leaks, against a comparison of all pairs."""

import random

import pytest

from lightning_lora.audit.analysis import Evidence, RowAnalyzer
from lightning_lora.audit.duplicates import first_similar
from lightning_lora.core.rows import RowText
from tests.helpers.generated_rows import kinds, rows_of, sentences


def audit_replies(pairs, **settings):
    fields = [{"prompt": prompt, "response": reply} for prompt, reply in pairs]
    return RowAnalyzer(rows_of("replies", fields, **settings)).analyze(Evidence())


@pytest.mark.parametrize("seed", range(3))
def test_similar_texts_are_those_that_a_comparison_of_all_pairs_finds(seed):
    draw = random.Random(seed)
    texts = sentences(60, seed, words=12)
    for _ in range(90):
        words = draw.choice(texts[:60]).split()
        texts.append(" ".join(words[: draw.choice([6, 11, 12])]))
    draw.shuffle(texts)

    plain = [text.lower().rstrip(".") for text in texts]
    shingles = [{text[start : start + 4] for start in range(len(text) - 3)} for text in plain]
    expected = []
    for index, own in enumerate(shingles):
        earlier = sorted(set(expected))
        similar = [other for other in earlier if len(own & shingles[other]) >= 0.8 * len(own | shingles[other])]
        expected.append(similar[0] if similar else index)
    assert first_similar(texts) == expected


def test_a_long_shared_instruction_does_not_make_texts_similar():
    (instruction,) = sentences(1, seed=1, words=200)
    assert first_similar([f"{instruction} {text}" for text in sentences(12)]) == list(range(12))


def test_repeats_and_conflicts_are_named_and_not_flagged():
    a, b, c, d = sentences(4)
    pairs = [(a, "One"), (b, "Two"), (f" {a.upper()}", "one"), (f"{a} x", "One"), (b, "Other"), (c, "One"), (d, "Four")]
    result = audit_replies(pairs)
    assert kinds(result) == {1: "conflict", 2: "repeat", 3: "repeat", 4: "conflict"}
    assert result.duplicate_of == {1: 4, 2: 0, 3: 0, 4: 1}
    assert result.findings[3].reason == "Line 1 has nearly the same input, and the same answer."
    assert result.redundant == {2}
    assert not result.is_flagged.any()


def test_a_slightly_different_prompt_may_have_another_reply():
    (question,) = sentences(1, words=20)
    assert not audit_replies([(f"{question} 1", "One"), (f"{question} 2", "Two")]).findings


def test_vowel_signs_are_not_punctuation():
    assert first_similar(["वह लड़का गया", "वह लड़की गयी"]) == [0, 1]


def test_both_texts_of_a_pair_have_to_be_similar():
    (premise,) = sentences(1, words=60)
    fields = [{"text": premise, "text_pair": second} for second in ("It rains.", "It is dry.", "It rains!")]
    assert RowAnalyzer(rows_of("unlabeled", fields)).analyze(Evidence()).duplicate_of == {2: 0}


def test_leaks_are_found_in_other_files_and_among_held_out_rows():
    a, b, c, d = sentences(4)
    test = [(b, "Another"), (f"{c} x", "Three"), (f"{c} y", "Another"), ("New", "One")]
    texts = {row: RowText(fields={"prompt": prompt, "response": reply}) for row, (prompt, reply) in enumerate(test)}
    pairs = [(a, "One"), (a, "One"), (b, "Two"), (c, "Three"), (d, "Four"), (d, "Four")]
    result = audit_replies(pairs, held_out={0, 4, 5}, evaluation={"test": texts})
    assert [(leak.split, leak.row, leak.duplicate_of) for leak in result.leaks] == [
        ("validation", 0, 1),
        ("test", 0, 2),
        ("test", 1, 3),
    ]
    assert kinds(result) == dict.fromkeys(range(4), "leak")
    assert result.redundant == {1, 2}


def test_rows_without_text_repeat_nothing():
    assert not RowAnalyzer(rows_of("unlabeled", [{}] * 3)).analyze(Evidence()).findings
