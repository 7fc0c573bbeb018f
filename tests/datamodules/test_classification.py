import pytest
import torch
from datasets import ClassLabel, Dataset

from lightning_lora.datamodules import ClassificationDataModule
from lightning_lora.errors import InputError, InputWarning
from tests.helpers import tiny
from tests.helpers.stand_ins import StandIn, encoder_tokenizer, load_data


def labelled(*labels):
    return [{"text": "a", "label": label} for label in labels]


def labels_of(data, split="train"):
    return data.rows(split).batch(data.rows(split).ids)["labels"]


@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        (["yes", "no", " yes "], ["no", "yes"], [1, 0, 1]),
        ([10, 9, -1], ["-1", "9", "10"], [2, 1, 0]),
        ([1.0, 0, "1"], ["0", "1"], [1, 0, 1]),
        ([True, False], ["false", "true"], [1, 0]),
        (["nan", "bread"], ["bread", "nan"], [1, 0]),
    ],
)
def test_classes(labels, classes, indices):
    model = StandIn("classifier")
    found = labels_of(load_data(labelled(*labels), model))
    assert (found.tolist(), found.dtype) == (indices, torch.int64)
    assert (model.data_settings.labels, model.data_settings.regression) == (classes, False)


def test_a_class_label_keeps_its_order():
    model, classes = StandIn("classifier"), ["z", "y", "x"]
    data = load_data(Dataset.from_list(labelled(2, 0)).cast_column("label", ClassLabel(names=classes)), model)
    assert (model.data_settings.labels, labels_of(data).tolist()) == (classes, [2, 0])


def test_classes_come_from_the_whole_file():
    model = StandIn("classifier")
    with pytest.warns(InputWarning, match="beyond data.max_rows"):
        load_data(labelled(*"bbac"), model, max_rows=2, validation=0.5)
    assert model.data_settings.labels == ["a", "b", "c"]


def test_a_trained_models_classes_hold():
    data = load_data(None, StandIn("classifier", labels=["z", "a"]), test=labelled("a"), predict=[{"text": "a"}])
    assert [labels_of(data, split).tolist() for split in ("test", "predict")] == [[1], [-100]]
    assert data.rows("test").batch([])["labels"].tolist() == [-100]


@pytest.mark.parametrize(("labels", "regression"), [([0.5, 2], None), ([1, 2], True)])
def test_regression(labels, regression):
    model = StandIn("classifier")
    data = load_data(labelled(*labels), model, regression=regression, predict=[{"text": "a"}])
    assert (labels_of(data).tolist(), labels_of(data).dtype) == (labels, torch.float32)
    assert labels_of(data, "predict").isnan().all()
    assert (model.data_settings.labels, model.data_settings.regression) == (None, True)
    assert labels_of(load_data(labelled(3, 4), model)).tolist() == [3, 4]


def test_pairs_have_token_types_and_the_longer_text_is_cut():
    model = StandIn("classifier", encoder_tokenizer(model_input_names=["input_ids", "token_type_ids"]))
    records = [{"premise": text, "hypothesis": "h", "label": text} for text in ("a", "a b c d")]
    with pytest.warns(InputWarning, match="cut 1 row to 5 tokens"):
        batch = load_data(records, model, max_length=5).rows("train").batch([0, 1])
    assert batch["input_ids"].tolist() == [[3, 1, 10, 1, 0], [3, 4, 1, 10, 1]]
    assert batch["token_type_ids"].tolist() == [[0, 0, 1, 1, 0], [0, 0, 0, 1, 1]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1, 0], [1] * 5]


def test_a_decoders_pairs_are_kept_apart():
    rows = load_data([{"text": "a", "text_pair": "b", "label": label} for label in "xy"], StandIn("classifier")).rows(
        "train"
    )
    assert "token_type_ids" not in rows.batch([0])
    assert rows.tokenizer.decode(rows.batch([0])["input_ids"][0]) == "a\n\nb"


def test_rows_that_lack_a_text_or_a_label_are_dropped():
    with pytest.warns(InputWarning, match="dropped 1 row with no (label: row 1|text: row 3)"):
        data = load_data([*labelled("a", None, "b"), {"label": "a"}], StandIn("classifier"))
    assert list(data.rows("train").ids) == [0, 2]


def test_an_unknown_class_is_refused_by_line(tmp_path):
    other = tiny.write_jsonl(tmp_path / "other.jsonl", labelled("good", "goof"))
    with pytest.raises(InputError, match=r"other.jsonl, line 2: the label is 'goof'.*Did you mean 'good'"):
        load_data(labelled("good", "bad"), StandIn("classifier"), validation=other)


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (labelled("a", "a"), {}, "fewer than 2 classes"),
        (labelled(1, "high"), {"regression": True}, "row 1: the label is 'high', and regression needs a number"),
        (labelled("a", {"a": "b"}), {}, "row 1: the column 'label' has a dict"),
        (labelled("a", "b"), {"max_length": 1}, "no room for text"),
        (None, {"predict": [{"text": "a"}]}, "classes are not known"),
    ],
)
def test_bad_input(train, options, message):
    with pytest.raises(InputError, match=message):
        load_data(train, StandIn("classifier"), **options)


def test_a_language_model_is_refused():
    with pytest.raises(InputError, match=r"--config seq2seq.*--config classify"):
        ClassificationDataModule(labelled("a", "b")).load_for(StandIn("seq2seq"))


def test_the_index_that_pandas_writes_is_no_label(tmp_path):
    (path := tmp_path / "rows.csv").write_text(",text\n0,a\n1,b\n")
    with pytest.raises(InputError, match=r"Set data\.label_column"):
        load_data(path, StandIn("classifier"))
