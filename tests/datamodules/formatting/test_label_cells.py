import json
from itertools import combinations

import pytest

from lightning_lora.datamodules.formatting.label_cells import LabelColumn, LabelReader
from lightning_lora.datamodules.io import read_table
from tests.helpers import tiny

CLASSES = ["bug", "docs", "ui", "Zoë"]
CONVENTIONS = {
    "list": list,
    "JSON": json.dumps,
    "Python": repr,
    "NumPy": lambda names: repr(names).replace(",", ""),
    "bars": "|".join,
    "commas": ", ".join,
    "semicolons": " ; ".join,
    "and": " and ".join,
    "braces": lambda names: "{" + ",".join(names) + "}",
    "tags": lambda names: "".join(f"<{name}>" for name in names),
    "indicator": lambda names: [int(name in names) for name in CLASSES],
    "booleans": lambda names: [name in names for name in CLASSES],
    "floats as text": lambda names: str([float(name in names) for name in CLASSES]),
    "bare indicator": lambda names: " ".join(str(int(name in names)) for name in CLASSES),
    "dict": lambda names: json.dumps({name: int(name in names) for name in CLASSES}),
}


def column(cells, classes=(), multi_label=False):
    table = read_table([{"text": "a", "label": cell} for cell in cells], "data.train")
    return LabelColumn(table, "label", LabelReader(classes, multi_label))


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_new_sets_of_classes_are_written_in_the_files_convention(convention):
    write = CONVENTIONS[convention]
    labels = column(map(write, [["bug"], ["bug", "ui"], ["docs", "Zoë"], ["ui"]]), CLASSES, multi_label=True)
    for size in range(1, 5):
        for names in map(list, combinations(CLASSES, size)):
            assert json.dumps(labels.cell(0, json.dumps(names, ensure_ascii=False))) == json.dumps(write(names))


def test_a_row_with_no_class_is_not_left_blank_and_numbered_classes_stay_numbers():
    assert column(["bug|ui", "ui"], CLASSES, multi_label=True).cell(0, "[]") == "[]"
    assert column([[3], [5, 7]], ["3", "5", "7"], multi_label=True).cell(0, '["3", "7"]') == [3, 7]


@pytest.mark.parametrize(
    ("cells", "classes", "label", "expected"),
    [
        (["spam", "SPAM", "SPAM", "ham"], ["spam", "ham"], "spam", "SPAM"),
        ([False, True], ["false", "true"], "true", True),
        ([["a"], ["b"]], ["a", "b"], "b", ["b"]),
        (["0.0", "1.0", None, {"no": "label"}], ["0", "1"], "1", "1.0"),
        (["a", "b"], ["a", "b", "c"], "c", "c"),
        (["1.50", "2.25"], [], "1.5", "1.50"),
        (["1.5", "2"], [], "-3.25", "-3.25"),
        (["2", "1,5"], [], "3.125", "3,1250"),
        (["20%", "35%"], [], "0.255", "25.5%"),
        (["$1,200.50", "$3.10"], [], "7.5", "$7.5"),
        (["1e-3", "2e-3"], [], "0.5", "0.5"),
    ],
)
def test_a_class_or_a_score_is_spelled_as_in_the_other_rows(cells, classes, label, expected):
    assert column(cells, classes).cell(0, label) == expected


def test_each_file_keeps_its_own_spelling(tmp_path):
    files = [
        tiny.write_jsonl(tmp_path / f"{number}.jsonl", [{"text": "a", "label": label} for label in labels])
        for number, labels in enumerate([["yes", "no"], ["NO", "YES", "YES"], ["no"]])
    ]
    labels = LabelColumn(read_table(files, "data.train"), "label", LabelReader(["no", "yes"], False))
    assert [labels.cell(row, "yes") for row in (1, 2, 5)] == ["yes", "YES", "YES"]
