"""Classifiers that give a row several classes, and bases that come with a head of their own."""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics
from transformers import AutoModelForSequenceClassification

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import FederatedRounds, InfluenceScoring
from lightning_lora.cli.predictions import PredictionWriter
from lightning_lora.core.classification_metrics import multi_label_counts, multi_label_metrics
from lightning_lora.datamodules import ClassificationDataModule
from lightning_lora.errors import InputError
from lightning_lora.models.inspection import adapter_off, has_base
from tests.helpers import tiny
from tests.helpers.outputs import read_csv, read_scores
from tests.helpers.reference import assert_near

ROWS = [{"text": f"{text}.", "labels": list(text)} for text in ("a", "b", "c", "ab", "ca", "bc", "abc", "")]


@pytest.mark.parametrize("seed", range(5))
def test_the_metrics_equal_scikit_learns(seed):
    predicted, labels = np.random.default_rng(seed).random((2, 12, 4)) < 0.4
    found = multi_label_metrics(
        multi_label_counts(*(torch.tensor(np.pad(part, ((0, 0), (0, 1)))) for part in (predicted, labels)))
    )
    expected = {f"{kind}_f1": metrics.f1_score(labels, predicted, average=kind) for kind in ("micro", "macro")}
    assert found == pytest.approx(expected | {"accuracy": metrics.accuracy_score(labels, predicted)})


def test_it_learns_predicts_and_exports(bases, tmp_path):
    module = tiny.module(bases["llama"], {"init_lora_weights": True}, LoRAClassifier, learning_rate=0.03)
    tiny.trainer(tmp_path, max_epochs=60).fit(module, ClassificationDataModule(ROWS))
    reloaded = LoRAClassifier(adapter=tmp_path / "version_0/adapter")
    (found,) = tiny.trainer(tmp_path).test(reloaded, ClassificationDataModule(test=ROWS, batch_size=3), verbose=False)
    assert [found[f"test/{name}"] for name in ("accuracy", "micro_f1", "macro_f1")] == [1, 1, 1]

    for name in ("out.jsonl", "out.csv"):
        writer = PredictionWriter(str(tmp_path / name))
        tiny.trainer(tmp_path, callbacks=[writer]).predict(reloaded, ClassificationDataModule(predict=ROWS))
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["prediction"] for line in lines] == [sorted(row["labels"]) for row in ROWS]
    cells = read_csv(tmp_path / "out.csv")[3]
    assert (cells["prediction"], float(cells["probability of c"])) == (
        "a | b",
        pytest.approx(lines[3]["probabilities"]["c"]),
    )

    reloaded.export(tmp_path / "merged", merge=True)
    plain = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert plain.config.problem_type == "multi_label_classification"
    with pytest.raises(InputError, match="trained to give a row any number of classes"):
        LoRAClassifier(adapter=tmp_path / "version_0/adapter", multi_label=False)


def test_losses_and_influence_equal_those_of_transformers_own_loss(bases, tmp_path):
    module, batch = tiny.module_and_batch(data := ClassificationDataModule(ROWS[:5]), bases["bert"], cls=LoRAClassifier)
    losses, gradients = [], []
    for row in range(5):
        loss = module.model(
            **{name: value for name, value in data.rows("train").batch([row]).items() if name != "rows"}
        ).loss
        parts = torch.autograd.grad(loss, [weight for weight in module.parameters() if weight.requires_grad])
        losses.append(loss.item())
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert_near(module.row_losses(batch).loss, losses, 1e-5)

    scoring = InfluenceScoring("dot", "none", queries=[*ROWS[3:5], {"text": "a."}])
    tiny.trainer(tmp_path, callbacks=[scoring]).validate(module, data, verbose=False)
    scores = read_scores(tmp_path / "version_0")
    assert_near(scores[:2], torch.stack(gradients)[3:] @ torch.stack(gradients).T)


def test_uncertainty_is_the_mean_over_the_classes(bases):
    module, batch = tiny.module_and_batch(ClassificationDataModule(ROWS), bases["bert"], cls=LoRAClassifier)
    features = module.row_features(batch)
    chances = module(batch["input_ids"], batch["attention_mask"]).sigmoid()
    assert_near(features.entropy, torch.distributions.Bernoulli(chances).entropy().mean(1))
    assert_near(features.residual, chances - chances.round())


def test_federated_rounds_pool_the_same_metrics(bases, tmp_path):
    module = tiny.module(bases["bert"], cls=LoRAClassifier)
    rounds = FederatedRounds(num_clients=2, rounds=1, aggregator="fedavg", partition="iid")
    trainer = tiny.trainer(tmp_path, callbacks=[rounds])
    trainer.fit(module, data := ClassificationDataModule(ROWS, ROWS))
    pooled = json.loads((tmp_path / "version_0/metrics.json").read_text())
    (central,) = tiny.trainer(tmp_path).validate(module, data, verbose=False)
    assert {name: pooled[name] for name in central} == pytest.approx(central, abs=1e-5)


@pytest.fixture(scope="module")
def sentiment(tmp_path_factory):
    names = {0: "POSITIVE", 1: "NEGATIVE"}
    return tiny.save_model(
        tmp_path_factory.mktemp("head"), "bert", loader=AutoModelForSequenceClassification, id2label=names
    )


@pytest.mark.parametrize("labels", [None, ["negative", "positive"]])
def test_a_bases_head_keeps_the_meaning_of_its_outputs(sentiment, labels):
    data = ClassificationDataModule([{"text": "a", "label": label} for label in ["negative", "positive"] * 3])
    module, batch = tiny.module_and_batch(
        data, sentiment, {"init_lora_weights": True}, cls=LoRAClassifier, labels=labels
    )
    theirs = AutoModelForSequenceClassification.from_pretrained(sentiment).to(tiny.DEVICE)(batch["input_ids"]).logits
    order = [module.data_settings.labels.index(name) for name in ("positive", "negative")]
    assert_near(module(batch["input_ids"])[:, order], theirs)
    with adapter_off(module):
        assert_near(module(batch["input_ids"])[:, order], theirs)


def test_a_saved_adapter_turns_off_to_the_bases_classes(sentiment, tmp_path):
    data = ClassificationDataModule([{"text": "a", "label": label} for label in ["negative", "positive"] * 3])
    module, batch = tiny.module_and_batch(data, sentiment, cls=LoRAClassifier, labels=["negative", "positive"])
    module.export(tmp_path / "adapter")
    again = LoRAClassifier(adapter=str(tmp_path / "adapter"))
    again.configure_model()
    again.eval().to(tiny.DEVICE)
    theirs = AutoModelForSequenceClassification.from_pretrained(sentiment).to(tiny.DEVICE)(batch["input_ids"]).logits
    assert_near(again(batch["input_ids"]), module(batch["input_ids"]))
    assert has_base(again)
    with adapter_off(again):
        assert_near(again(batch["input_ids"]).flip(1), theirs)


@pytest.mark.parametrize("names", [["good", "bad"], ["0", "1"], ["positive", "negative", "neutral"], ["0.5", "2"]])
def test_a_head_for_other_classes_starts_anew(sentiment, tmp_path, names):
    module = tiny.module(sentiment, cls=LoRAClassifier, learning_rate=1e-12)
    tiny.trainer(tmp_path).fit(module, ClassificationDataModule([{"text": "a", "label": name} for name in names]))
    assert module(torch.tensor([[1, 2]])).abs().max() < 1e-9
    assert not has_base(module)
