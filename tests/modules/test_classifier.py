import json
import random
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy import stats
from sklearn import metrics
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from lightning_lora import LoRAClassifier
from lightning_lora.datamodules import ClassificationDataModule
from lightning_lora.errors import InputError
from tests.helpers import reference, tiny
from tests.helpers.reference import assert_near


@pytest.fixture(scope="module")
def no_pooler(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("no_pooler"), "bert", loader=AutoModelForMaskedLM)


@pytest.mark.parametrize("architecture", [*tiny.ENCODERS, "llama", "gpt2"])
def test_row_losses_equal_each_row_alone(bases, train_file, architecture):
    module, batch = tiny.module_and_batch(tiny.classification_data(train_file), bases[architecture], cls=LoRAClassifier)
    loss, targets = module.row_losses(batch)
    assert_near(loss, [reference.row_loss(module, batch, row).item() for row in range(5)], 1e-5)
    assert targets.tolist() == [1] * 5


@pytest.mark.parametrize("architecture", [*tiny.ENCODERS, "llama"])
def test_row_features(bases, train_file, architecture):
    module, batch = tiny.module_and_batch(tiny.classification_data(train_file), bases[architecture], cls=LoRAClassifier)
    features, logits = module.row_features(batch), module(batch["input_ids"], batch["attention_mask"])
    *_, last = (
        layer
        for layer in module.modules()
        if isinstance(layer, torch.nn.Linear) and layer.weight.requires_grad and layer.out_features == 3
    )
    assert_near(last(features.hidden), logits)
    assert_near(features.confidence, logits.softmax(1).amax(1))


def test_every_new_weight_is_trained_whole_and_reloads_under_another_seed(no_pooler, train_file, tmp_path):
    module = tiny.module(no_pooler, {"target_modules": "all-linear"}, LoRAClassifier)
    tiny.trainer(tmp_path).fit(module, data := tiny.classification_data(train_file))
    new = [name for name in tiny.trained_weights(module) if "pooler" in name or "classifier" in name]
    assert len(new) == 4
    assert not any("lora_" in name for name in new)

    torch.manual_seed(1)
    reloaded, ids = LoRAClassifier(adapter=tmp_path / "version_0/adapter"), data.rows("train").batch([0])["input_ids"]
    reloaded.configure_model()
    assert torch.equal(reloaded.eval()(ids), module.eval()(ids))


def test_an_adapter_that_lost_its_random_pooler_is_refused(no_pooler, tmp_path):
    plain = AutoModelForSequenceClassification.from_pretrained(no_pooler)
    get_peft_model(plain, LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"has bert\.pooler.*are lost"):
        LoRAClassifier(adapter=tmp_path, labels=["a", "b"]).configure_model()


def evaluated(base, rows, folder):
    """The metrics of a test, and the predictions and labels that they are about."""
    torch.manual_seed(0)
    path = tiny.write_jsonl(folder / "rows.jsonl", rows)
    data, module = (
        ClassificationDataModule(path, test=path, batch_size=8),
        LoRAClassifier(base, lora={"target_modules": "all-linear"}, learning_rate=0.01),
    )
    trainer = tiny.trainer(folder, max_epochs=15)
    trainer.fit(module, data)
    trainer.test(module, data, verbose=False)
    found = sorted((one for batch in trainer.predict(module, data) for one in batch), key=lambda one: one["row"])
    logged = json.loads((folder / "version_0/metrics.json").read_text())
    return logged, [row["label"] for row in rows], [one["prediction"] for one in found]


@pytest.mark.parametrize(("classes", "average"), [(["no", "yes"], {"pos_label": "yes"}), ("xyz", {"average": "macro"})])
def test_class_metrics_equal_scikit_learns(bases, tmp_path, classes, average):
    draw = random.Random(0)
    labels = draw.choices(classes, k=41)
    rows = [
        {"sentence1": draw.choice([label, "?"]), "sentence2": "k" * draw.randint(1, 5), "label": label}
        for label in labels
    ]
    logged, *pair = evaluated(bases["bert"], rows, tmp_path)
    assert len(set(pair[1])) > 1
    assert logged["test/accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
    assert logged["test/f1"] == pytest.approx(metrics.f1_score(*pair, **average))
    assert logged["test/matthews"] == pytest.approx(metrics.matthews_corrcoef(*pair))


def test_regression(bases, tmp_path):
    rows = [{"text": row["prompt"], "label": len(row["prompt"]) / 4} for row in tiny.records(21)]
    logged, *pair = evaluated(bases["bert"], rows, tmp_path)
    assert logged["test/loss"] == pytest.approx(metrics.mean_squared_error(*pair), rel=1e-4)
    assert logged["test/pearson"] == pytest.approx(stats.pearsonr(*pair)[0], abs=1e-3)
    assert logged["test/spearman"] == pytest.approx(stats.spearmanr(*pair)[0], abs=1e-2)


def test_a_base_with_a_head(bases, train_file, tmp_path):
    for name, labels in (("other", "xy"), ("reordered", "cab")):
        plain = AutoModelForSequenceClassification.from_pretrained(bases["bert"], id2label=dict(enumerate(labels)))
        plain.save_pretrained(shutil.copytree(bases["bert"], tmp_path / name))
    module, batch = tiny.module_and_batch(tiny.classification_data(train_file), tmp_path / "other", cls=LoRAClassifier)
    assert module(batch["input_ids"]).shape == (5, 3)
    module, _ = tiny.module_and_batch(tiny.classification_data(train_file), tmp_path / "reordered", cls=LoRAClassifier)
    assert module.data_settings.labels == ["c", "a", "b"]


@pytest.mark.parametrize("architecture", ["t5", "bart"])
@pytest.mark.filterwarnings("ignore:.*kept the names of special tokens")
def test_an_encoder_decoder_takes_idle_batches_and_rows_that_name_its_end_token(bases, architecture):
    rows = [{"text": "was <s>5</s>", "label": "a"}] + [{"text": "plain", "label": "b"}] * 4
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token, end = "<|start|>", [("</s>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="$A </s>", special_tokens=end)
    data = ClassificationDataModule(rows, tokenizer=tokenizer)
    module, batch = tiny.module_and_batch(data, bases[architecture], cls=LoRAClassifier)
    assert_near(module.row_losses(batch).loss, [reference.row_loss(module, batch, row).item() for row in range(5)])
    assert module.row_losses(tiny.on_device(data.rows("train").batch([]))).loss.tolist() == [0]


def test_bad_classes(bases, train_file, tmp_path):
    tiny.module_and_batch(tiny.classification_data(train_file), bases["bert"], cls=LoRAClassifier)[0].export(tmp_path)
    for options, message in (
        ({}, "classes are not known"),
        ({"labels": ["a"]}, "two or more"),
        ({"labels": ["a", "b", "a"]}, "each once"),
        ({"labels": ["a", "b"], "regression": True}, "no classes"),
        ({"labels": ["c", "b", "a"], "adapter": tmp_path}, "trained for the classes a, b, c"),
    ):
        with pytest.raises(InputError, match=message):
            LoRAClassifier(bases["bert"], **options).check_options()
