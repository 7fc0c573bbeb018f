"""Telling numbers, classes and sets of classes apart."""

import pytest
import torch
from datasets import ClassLabel, Dataset, List

from lightning_lora.datamodules.preview import preview
from lightning_lora.errors import InputError, InputWarning
from tests.helpers.stand_ins import StandIn, load_data

NAN = float("nan")


def read(labels, column="label", model=None, **options):
    model = model or StandIn("classifier")
    records = labels if isinstance(labels, Dataset) else [{"text": "a", column: label} for label in labels]
    rows = load_data(records, model, **options).rows("train")
    return model.data_settings.labels, rows.batch(rows.ids)["labels"].tolist()


def with_head(*names, **config):
    model = StandIn("classifier")
    model.config.update(
        {"architectures": ["LlamaForSequenceClassification"], "id2label": dict(enumerate(names)), **config}
    )
    return model


@pytest.mark.parametrize("other", ["Café", "cafe\u0301", "café\u200b", "CAFÉ"])
def test_spellings_of_a_class_are_one_class(other):
    with pytest.warns(InputWarning, match="differs only in case, spacing or Unicode form in 1 row"):
        assert read(["café", other, "café", "tea"]) == (["café", "tea"], [0, 0, 0, 1])


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("spam", "\uff53\uff50\uff41\uff4d"),
        ("spam", "Spam."),
        ("not spam", "not_spam"),
        ("follow up", "Follow-up"),
        ("can't", "can\u2019t"),
        ("-1", "\u22121"),
        ("1", "+1"),
        ("0", "FALSE"),
        ("iyi", "\u0130yi"),
        ("\u2764", "\u2764\ufe0f"),
    ],
)
def test_other_ways_to_type_a_class_are_that_class(name, other):
    with pytest.warns(InputWarning, match="differs only in"):
        classes, labels = read([name, other, name, "z"])
    assert [classes[label] for label in labels] == [name, name, name, "z"]


def test_classes_that_the_user_names_stay_apart():
    assert read(["a", "A"], model=StandIn("classifier", labels=["A", "a"])) == (["A", "a"], [1, 0])


def test_the_order_of_a_heads_classes_holds_in_any_case():
    assert read(["negative", "positive"], model=with_head("POSITIVE", "NEGATIVE")) == (["positive", "negative"], [1, 0])


@pytest.mark.parametrize(
    ("labels", "options", "numbers"),
    [
        (["1,5", "2", "3,05"], {}, [1.5, 2, 3.05]),
        (["1,5", "2"], {"column": "score"}, [1.5, 2]),
        (["1,5", "20%", "1,234.5", "\u22123"], {"regression": True}, [1.5, 0.2, 1234.5, -3]),
        (
            ["(2.75)", "2.75-", "1 234,5", "1'234.5", "\uff0d\uff11\uff0e\uff15"],
            {},
            [-2.75, -2.75, 1234.5, 1234.5, -1.5],
        ),
        (["$1.50", "-$2", "($1,234.50)"], {}, [1.5, -2, -1234.5]),
        (["1,50 \u20ac", "1.234,50\u00a0\u20ac"], {}, [1.5, 1234.5]),
        ([f"{share}%" for share in range(12)], {}, [share / 100 for share in range(12)]),
    ],
)
def test_scores_as_spreadsheets_write_them(labels, options, numbers):
    assert read(labels, **options) == (None, pytest.approx(numbers))


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["20%", "50%"], {}),
        (["Food, Drink", "Sport"], {}),
        (["Portland, OR", "Salem, OR"], {"multi_label": False}),
        (["1", "N/A"], {"regression": False}),
        (["1.5", "new", "old"], {}),
        (["[HAM]", "[SPAM]"], {}),
        (["<ham>", "<spam>"], {}),
        (["<NA>", "eng"], {"regression": False}),
        (["(none, other)", "Sci/Tech"], {}),
        (["bad", "good", "very bad", "very good"], {}),
        (["A", "A+", "A-"], {}),
        (["1 star", "2 stars"], {}),
        (["de/en", "en/de"], {"multi_label": False}),
        (list(map(str, range(77))), {}),
    ],
)
def test_labels_that_are_one_class_each(labels, options):
    assert read(labels, **options) == (labels, list(range(len(labels))))


def test_lists_of_one_label_are_one_class_each():
    assert read([["b"], ["a"]]) == (["a", "b"], [1, 0])


@pytest.mark.parametrize(
    "labels",
    [
        ["bug,ui", "ui,bug", "docs", "[]"],
        ["bug; ui", "ui;bug;", "docs", "[]"],
        ["bug|ui", "ui | bug", "docs", "[]"],
        [["bug", "ui"], ["ui", "bug", "ui"], ["docs"], []],
        [{"bug", "ui"}, ("ui", "bug"), {"docs"}, set()],
        ["['bug', 'ui']", '["ui", "bug"]', "docs", "[]"],
        ["['bug' 'ui']", "['ui'\n 'bug']", "['docs']", "[]"],
        ["('bug', 'ui')", "{'ui', 'bug'}", "('docs',)", "set()"],
        ["[bug, ui]", "{ui,bug}", "[docs]", "{}"],
        ['"bug", "ui"', "'ui','bug'", '"docs"', "[]"],
        ["bug\u3001ui", "ui\u3001bug", "docs", "[]"],
    ],
)
def test_several_labels_in_a_cell(labels):
    assert read(labels) == (["bug", "docs", "ui"], [[1, 0, 1], [1, 0, 1], [0, 1, 0], [0, 0, 0]])


@pytest.mark.parametrize("separator", ["/", " + ", " & ", " and ", " "])
def test_labels_joined_by_what_is_often_part_of_a_name(separator):
    labels = [f"bug{separator}ui", f"ui{separator}bug", "ui"]
    assert read(labels) == (["bug", "ui"], [[1, 1], [1, 1], [0, 1]])
    assert read(labels[:2], multi_label=True) == (["bug", "ui"], [[1, 1], [1, 1]])


def test_a_file_may_mix_its_separators():
    labels = ["bug,ui", "ui;bug", "db, ui;bug", "ui", "bug"]
    assert read(labels) == (["bug", "db", "ui"], [[1, 0, 1], [1, 0, 1], [1, 1, 1], [0, 0, 1], [1, 0, 0]])


@pytest.mark.parametrize(
    "labels",
    [
        ["[0 1 1]", "[1 0 0]"],
        ["[0. 1. 1.]", "[1. 0. 0.]"],
        ["0,1,1", "1,0,0"],
        ["[False, True, True]", "[True, False, False]"],
    ],
)
def test_a_0_or_a_1_for_each_class(labels):
    assert read(labels) == (["0", "1", "2"], [[0, 1, 1], [1, 0, 0]])


def test_a_0_or_a_1_for_each_of_two_classes():
    labels = [[0, 1], [1, 0], [1, 1], [0, 0]]
    assert read(labels) == (["class 0", "class 1"], labels)
    assert read(labels, model=StandIn("classifier", labels=["rude", "spam"])) == (["rude", "spam"], labels)
    assert read([[0, 1], [1], [0]]) == (["0", "1"], [[1, 1], [0, 1], [1, 0]])


def test_a_preview_shows_all_of_a_rows_classes():
    data = load_data([{"text": "a", "label": label} for label in (["ui", "bug"], [])], StandIn("classifier"))
    shown = preview(data)
    assert [example["trained"] for example in shown.as_json()["examples"]] == [["bug", "ui"], []]
    assert all(text in shown.as_text() for text in ("any number of classes", "-> [[bug]] [[ui]]", "-> no class"))


def test_other_forms_of_several_labels():
    assert read([[0, 1, 1], [1, 0, 0]]) == (["0", "1", "2"], [[0, 1, 1], [1, 0, 0]])
    assert read(["3,7,12", "7", "12,3"]) == (["3", "7", "12"], [[1, 1, 1], [0, 1, 0], [1, 0, 1]])
    assert read(["a, b|c", "c", "a, b"]) == (["a, b", "c"], [[1, 1], [0, 1], [1, 0]])
    assert read(["x,y"], model=StandIn("classifier", labels=["y", "z", "x"])) == (["y", "z", "x"], [[1, 0, 1]])
    typed = Dataset.from_dict({"text": ["a", "b"], "labels": [[2, 0], []]})
    typed = typed.cast_column("labels", List(ClassLabel(names=["z", "y", "x"])))
    assert read(typed) == (["z", "y", "x"], [[1, 0, 1], [0, 0, 0]])


def test_a_multi_label_head_stays_one():
    model = with_head("b", "a", problem_type="multi_label_classification")
    assert read(["a", "b"], model=model) == (["b", "a"], [[0, 1], [1, 0]])


def test_rows_without_labels_have_no_target():
    data = load_data([{"text": "a", "label": ["x", "y"]}], StandIn("classifier"), predict=[{"text": "a"}])
    for batch in (data.rows("predict").batch([0]), data.rows("train").batch([])):
        torch.testing.assert_close(batch["labels"], torch.tensor([[NAN, NAN]]), equal_nan=True)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["1.5", "2", "N/A"], {}, "row 2: the label is 'N/A', and regression needs a number"),
        (["1.5", "2", "3", "two"], {}, "row 3: the label is 'two', and regression needs a number"),
        (["1", "2", "#N/A"], {}, "row 2: the label is '#N/A', and the others are numbers"),
        (["1,5", "2,5"], {}, "may be a number or two classes"),
        (["1,234"], {"regression": True}, "the label is '1,234', and regression needs a number"),
        (range(0, 100, 7), {"column": "score"}, "15 different ones. Set data.regression"),
        (range(1000, 9000, 250), {}, "32 different ones. Set data.regression"),
        ([f"{weight} kg" for weight in range(30)], {}, "look like amounts"),
        (["4.5 stars", "1 star"], {}, "look like amounts"),
        (["4.5/5", "3/5"], {}, "look like amounts"),
        (["$1.50", "\u20ac2.50"], {}, "in several currencies"),
        (["2,50 \u20ac", "1.000 \u20ac"], {}, "row 1: the label is '1.000 \u20ac', and regression needs a number"),
        (["1.5", "1.5", "1.5", "good", "bad"], {}, "row 3: the label is 'good', and regression needs a number"),
        (["1", "2", "not rated"], {}, "row 2: the label is 'not rated', and the others are numbers"),
        (["20%", "50%", "N/A"], {}, "row 2: the label is 'N/A', and the others are numbers"),
        ([[0.1, 0.9], [0.7, 0.3]], {}, "look like several scores or probabilities"),
        (["de/en", "en/de"], {}, "one class or several. Set data.multi_label"),
        (["Yes, surely", "Yes, maybe", "No"], {}, "one class or several. Set data.multi_label"),
        ([["a", "b"], ["a"]], {"multi_label": False}, "row 0: .* takes one class for each row"),
        (["a"], {"multi_label": True, "regression": True}, "Drop one"),
    ],
)
def test_unclear_labels_are_refused(labels, options, message):
    with pytest.raises(InputError, match=message):
        read(labels, **options)


@pytest.mark.parametrize(
    "labels",
    [
        ["<bug><ui>", "<ui>"],
        ["{'bug': 1, 'ui': True}", "{'bug': 0, 'ui': 1}"],
        ['{"bug": true, "ui": 1.0}', '{"bug": false, "ui": true}'],
    ],
)
def test_tags_and_marked_keys_are_several_classes(labels):
    assert read(labels) == (["bug", "ui"], [[1, 1], [0, 1]])


@pytest.mark.parametrize("gap", ["<NA>", "#N/A"])
def test_a_written_gap_among_named_classes_is_refused(gap):
    with pytest.raises(InputError, match="which programs write for a missing value"):
        read(["ham", gap, "spam"])
