import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_lora.core.answer_metrics import exact_match, rouge_l

# From DistiLLM's evaluation code, over rouge-score 0.1.2. It gives the last an exact match, which is wrong.
PUBLISHED = [
    ("The cat sat on the mat.", ["the cat sat on the mat"], 100.0, 100.0),
    ("a b c d", ["a c e"], 57.1429, 0.0),
    ("running dogs jumped", ["the dog runs and jumps"], 50.0, 0.0),
    ("blue", ["red", "Blue!"], 100.0, 100.0),
    ("", ["anything"], 0.0, 0.0),
    ("it's 3.5 km", ["its 35 km"], 25.0, 0.0),
]


@pytest.mark.parametrize(("answer", "references", "rouge", "exact"), PUBLISHED)
def test_the_published_values(answer, references, rouge, exact):
    assert rouge_l(answer, references) == pytest.approx(rouge, abs=1e-4)
    assert exact_match(answer, references) == exact


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("今天天气很好。", "今天天气很好。", 100),
        ("今天下雨", "今天天晴", 50),
        ("मुझे किताबें पसंद हैं।", "मुझे किताबें पसंद हैं।", 100),
        ("मुझे चाय", "मुझे पानी", 50),
        ("GPU很快", "gpu 很 快", 100),
        ("snake_case", "snake case", 100),
    ],
)
def test_every_script_counts(answer, reference, expected):
    assert rouge_l(answer, [reference]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *[("-1.5", "15"), ("-1.5", "1.5"), ("1/2", "12"), ("A+", "A-"), ("C++", "C#"), (".5", "5"), ("5!", "5")],
        *[("50%", "50"), ("$5", "5"), ("1,2", "12"), ("1,5", "15"), ("10:30", "1030"), ("(5)", "5"), ("x>1", "x<1")],
        *[("a != b", "a = b"), ("f'", "f"), ("+", "-"), ("?", "!"), (":)", ":("), ("x²", "x2"), ("?", "")],
        *[("n!", "n"), ("(n-1)!", "(n-1)"), ("[1,200]", "[1200]"), ("0.333...", "0.333"), ("a+?", "a+")],
    ],
)
def test_signs_and_other_punctuation_with_a_meaning_count(answer, reference):
    assert (exact_match(answer, [reference]), exact_match(answer, [answer])) == (0, 100)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *[("-1.5.", "\u22121.5"), ("1,000", "1000"), ("Yes, it is.", "yes it  is"), ('"Paris."', "paris")],
        *[("**B**.", "(b)"), ("cafe\u0301", "CAFÉ"), ("it\u2019s", "it's"), ("很好。", "很好"), ("A+.", "a+")],
        *[("5 €.", "5 €"), ("20°.", "20°"), ("$x$.", "$x$"), ("Paris .", "Paris"), ("مرحبا؟", "مرحبا")],
    ],
)
def test_what_does_not_change_an_answer_does_not_count(answer, reference):
    assert exact_match(answer, [reference]) == 100


def longest_common(first, second):
    if not first or not second:
        return 0
    if first[0] == second[0]:
        return 1 + longest_common(first[1:], second[1:])
    return max(longest_common(first[1:], second), longest_common(first, second[1:]))


@given(*[st.lists(st.sampled_from("abc"), min_size=1, max_size=6)] * 2)
def test_rouge_l_is_the_f_measure_of_the_longest_common_subsequence(first, second):
    expected = 200 * longest_common(first, second) / (len(first) + len(second))
    assert rouge_l(" ".join(first), [" ".join(second)]) == pytest.approx(expected, abs=1e-4)
