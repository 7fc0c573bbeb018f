"""DataAudit on this package's modules and on a user's own, alone and as a part of influence scoring."""

import json
import random
from functools import partial

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_lora import LoRAClassifier
from lightning_lora.audit.analysis import RowAnalyzer
from lightning_lora.callbacks import DataAudit, InfluenceScoring
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule
from lightning_lora.errors import InputError, InputWarning
from tests.helpers import tiny
from tests.helpers.external import HuggingFaceModule, MLPClassifier, loss_fn
from tests.helpers.generated_rows import WRONG_ROWS, labelled_records, sentences
from tests.helpers.outputs import read_csv, read_metrics
from tests.helpers.processes import cpu_options, on_two_ranks


def flagged(folder, table="audit"):
    return [int(line["row"]) for line in read_csv(folder / "version_0" / table / "rows.csv") if line["flagged"] == "1"]


def suspicion(folder):
    return torch.tensor([float(line["suspicion"]) for line in read_csv(folder / "version_0/audit/rows.csv")])


def manifest(folder):
    return json.loads((folder / "version_0/audit/manifest.json").read_text())


def fit_classifier(base, folder, callbacks, *splits, batch_size=16, ckpt_path=None, model=None, **options):
    data = ClassificationDataModule(labelled_records(), *splits, batch_size=batch_size)
    trainer = tiny.trainer(folder, callbacks=callbacks, **options)
    trainer.fit(tiny.module(base, cls=LoRAClassifier, **model or {}), data, ckpt_path=ckpt_path)
    return trainer


def reply_records(count=24):
    pairs = zip(sentences(count, words=3), sentences(count, seed=1, words=7), strict=True)
    return [{"prompt": prompt, "response": reply} for prompt, reply in pairs]


@pytest.fixture
def evidence(monkeypatch):
    """A list that gets the evidence of each audit."""
    seen = []
    analyze = RowAnalyzer.analyze
    monkeypatch.setattr(RowAnalyzer, "analyze", lambda self, given: seen.append(given) or analyze(self, given))
    return seen


def test_a_fit_finds_the_wrong_labels_and_trains_as_it_would_without_the_audit(bases, tmp_path):
    audited = fit_classifier(bases["bert"], tmp_path, [DataAudit()], 0.2)
    assert flagged(tmp_path) == WRONG_ROWS  # Some of these are held out for validation.
    assert manifest(tmp_path)["evidence"][:2] == [
        f"the embeddings of the {name} model" for name in ("frozen", "trained")
    ]
    assert read_metrics(tmp_path / "version_0")["audit/flagged"] == len(WRONG_ROWS)
    plain = fit_classifier(bases["bert"], tmp_path / "plain", [], 0.2)
    assert_close(*(tiny.trained_weights(trainer.lightning_module) for trainer in (audited, plain)), atol=0, rtol=0)


@pytest.mark.parametrize("model", [{"lora": {}}, {"lora": None, "train_all_weights": True}])
def test_the_frozen_embeddings_are_those_of_the_base_alone(bases, tmp_path, evidence, model):
    data = ClassificationDataModule(labelled_records())
    tiny.trainer(tmp_path, callbacks=[DataAudit()]).fit(LoRAClassifier(bases["bert"], **model), data)
    base = transformers.AutoModel.from_pretrained(bases["bert"])
    tokens = (data.rows("train").batch([row])["input_ids"] for row in range(3))
    expected = torch.nn.functional.normalize(torch.cat([base(ids).last_hidden_state.mean(1) for ids in tokens]))
    frozen, trained = evidence[0].embeddings.values()
    assert_close(frozen[:3], expected)
    assert not torch.allclose(frozen, trained)


def _audit_on_two_ranks(base, folder):
    fit_classifier(base, folder, [DataAudit(tokens_per_batch=70)], batch_size=8, max_epochs=2, **cpu_options(2))


def test_the_result_does_not_depend_on_batches_ranks_or_resuming(tmp_path):
    base = tiny.save_model(tmp_path / "base", "bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    options = cpu_options(1) | {"max_epochs": 2}
    fit_classifier(base, tmp_path / "whole", [DataAudit()], **options)
    on_two_ranks(_audit_on_two_ranks, base, tmp_path / "ranks")
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit_classifier(base, tmp_path / "first", [saver], enable_checkpointing=True, **options)
    fit_classifier(base, tmp_path / "resumed", [DataAudit()], ckpt_path=tmp_path / "epoch=0.ckpt", **options)
    for name in ("ranks", "resumed"):
        assert_close(suspicion(tmp_path / name), suspicion(tmp_path / "whole"), atol=0.02, rtol=0)
        assert flagged(tmp_path / name) == WRONG_ROWS


def reference_loss(model, prompt, reply):
    """Return the summed loss of the first 32 tokens of a reply."""
    reply = reply[:32]
    if model.config.is_encoder_decoder:
        return model(torch.tensor([prompt]), labels=torch.tensor([reply])).loss * len(reply)
    return model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss * len(reply)


@pytest.mark.parametrize("name", ["causal", "seq2seq"])
def test_the_gains_equal_a_loop_over_the_base_model(bases, tmp_path, evidence, name):
    kind = tiny.KINDS[name]
    options = {"train_on_prompts": True} if name == "causal" else {}
    data = PromptDataModule(reply_records(), template="Q: {prompt} A:{response}", **options)
    tiny.trainer(tmp_path, callbacks=[DataAudit()]).fit(tiny.module(bases[kind.base], cls=kind.module), data)

    model = kind.auto_class.from_pretrained(bases[kind.base])
    rows = [data.rows("train").tokens[row] for row in range(24)]
    prompts = [row.ids[: row.prompt_length or None] for row in rows]
    replies = [list(row.second) or row.ids[row.prompt_length :] for row in rows]
    # Every prompt ends in a full stop, so that counts as a part of the template.
    empty = prompts[0][:3] + prompts[0][3 + len(reply_records()[0]["prompt"]) - 1 :]

    def gain(prompt, reply):
        return reference_loss(model, empty, replies[reply]) - reference_loss(model, prompts[prompt], replies[reply])

    gains = evidence[0].gains["the frozen model"]
    assert_close(gains.own, torch.stack([gain(row, row) for row in range(24)]), atol=1e-3, rtol=0)
    expected = torch.stack(list(map(gain, gains.decoy_prompts[:5], gains.decoy_replies[:5])))
    assert_close(gains.decoys[:5], expected, atol=1e-3, rtol=0)
    assert (gains.decoy_prompts != gains.decoy_replies).all()


def points_loader(wrong_rows):
    labels = torch.arange(150) % 3
    inputs = 4 * torch.eye(4)[labels] + 0.3 * torch.randn(150, 4, generator=torch.Generator().manual_seed(0))
    labels[wrong_rows] = (labels[wrong_rows] + 1) % 3
    return DataLoader(TensorDataset(inputs, labels), batch_size=10)


def _audit_own_module(folder, devices):
    audit = DataAudit(points_loader([]), loss_fn=loss_fn)
    tiny.trainer(folder, callbacks=[audit], **cpu_options(devices)).fit(MLPClassifier(), points_loader(WRONG_ROWS))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_users_own_module_and_loader_of_tensors_are_audited(tmp_path, devices):
    if devices == 1:
        _audit_own_module(tmp_path, devices)
    else:
        on_two_ranks(_audit_own_module, tmp_path, devices)
    lines = read_csv(tmp_path / "version_0/audit/rows.csv")
    assert flagged(tmp_path) == WRONG_ROWS
    assert [lines[row]["suggested_label"] for row in WRONG_ROWS] == [str(row % 3) for row in WRONG_ROWS]
    assert "150 trusted rows" in manifest(tmp_path)["evidence"]


class AnyBatchClassifier(MLPClassifier):
    def losses(self, batch):
        inputs, labels, *_ = batch.values() if isinstance(batch, dict) else batch
        return super().losses((inputs, labels.clamp(min=0)))


@pytest.mark.parametrize(
    ("make_item", "expected"),
    [
        (lambda row, x, y: (x, y, row / 7), WRONG_ROWS),
        (lambda row, x, y: (x, y, "folder/image.png"), WRONG_ROWS),
        (lambda row, x, y: {"x": x, "label": y, "source": "web"}, WRONG_ROWS),
        (lambda row, x, y: (x, 2 * y - 1), WRONG_ROWS),
        (lambda row, x, y: (x, y, row), []),
    ],
    ids=["weight", "path", "source", "negative class", "index"],
)
def test_the_labels_of_a_users_batches_are_audited_only_where_it_is_clear_which_they_are(tmp_path, make_item, expected):
    items = [make_item(row, *item) for row, item in enumerate(points_loader(WRONG_ROWS).dataset)]
    module = AnyBatchClassifier()
    module.network[-1] = torch.nn.Linear(6, 4)
    trainer = tiny.trainer(tmp_path, callbacks=[DataAudit(loss_fn=loss_fn)])
    trainer.fit(module, DataLoader(items, 10), DataLoader(items[:5], 5))
    assert flagged(tmp_path) == expected
    assert manifest(tmp_path)["findings"] == ({"wrong_label": len(expected)} if expected else {})


class Stream(IterableDataset):
    def __iter__(self):
        return iter(points_loader([]).dataset)


def test_influence_still_scores_what_the_audit_cannot_read(tmp_path):
    module = MLPClassifier()
    module.network = torch.nn.Sequential(torch.nn.Unflatten(1, (4, 1)), torch.nn.Conv1d(4, 3, 1), torch.nn.Flatten())
    scoring = InfluenceScoring("dot", queries=points_loader([]), loss_fn=loss_fn, layers="trained")
    tiny.trainer(tmp_path, callbacks=[scoring]).fit(module, points_loader([]), DataLoader(Stream(), 50))
    assert len(read_csv(tmp_path / "version_0/influence/rows.csv")) == 150
    assert "cannot judge their answers" in manifest(tmp_path)["caveats"][0]


def test_rows_that_differ_only_in_what_the_report_does_not_show_are_not_redundant(base, tmp_path):
    def chat(*texts, system="Be brief.", **more):
        turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
        return {"messages": turns, "system": system, **more}

    rows = [
        chat("Hi", "Hello"),
        chat("Hi", "Hello", system="Be kind."),
        chat("Hi", "Hello", tools=[{"name": "f"}]),
        chat("Hi", "Hello", "a" * 99, "One"),
        chat("Hi", "Hello", "a" * 99, "Two"),
        chat("Hi", "Hello"),
    ]
    data = PromptDataModule(rows, tokenizer=tiny.tokenizer(tiny.CHATML), max_length=80)
    with pytest.warns(InputWarning):
        tiny.trainer(tmp_path, callbacks=[DataAudit([rows[1]])]).fit(tiny.module(base), data)
    assert manifest(tmp_path)["redundant_rows"] == [5]
    assert "1 trusted row" in manifest(tmp_path)["evidence"]


def test_a_trusted_score_keeps_all_its_digits(bases, tmp_path):
    records = [row | {"label": 0.5 + number} for number, row in enumerate(labelled_records(4))]
    trainer = tiny.trainer(tmp_path, callbacks=[DataAudit([records[0] | {"label": 1234567.89}, records[1]])])
    trainer.fit(tiny.module(bases["bert"], cls=LoRAClassifier), ClassificationDataModule(records))
    assert manifest(tmp_path)["flagged_rows"] == {"0": "1234567.89"}


def test_a_users_own_hugging_face_classifier_is_audited(bases, tmp_path):
    words = transformers.AutoTokenizer.from_pretrained(bases["bert"], padding_side="left")
    rows = [words(row["text"]) | {"labels": "abc".index(row["label"])} for row in labelled_records()]
    build = transformers.AutoModelForSequenceClassification.from_pretrained
    module = HuggingFaceModule(partial(build, bases["bert"], id2label=dict(enumerate("abc"))))
    loader = DataLoader(rows, 16, collate_fn=transformers.DataCollatorWithPadding(words))
    tiny.trainer(tmp_path, callbacks=[DataAudit()]).fit(module, loader)
    assert flagged(tmp_path) == WRONG_ROWS
    line = read_csv(tmp_path / "version_0/audit/rows.csv")[WRONG_ROWS[0]]
    assert (line["text"], line["label"]) == tuple(labelled_records()[WRONG_ROWS[0]].values())


def test_the_replies_of_a_users_own_language_model_are_read_from_its_labels(base, tmp_path, evidence):
    words = tiny.tokenizer()
    records = reply_records()
    records[3]["response"] = records[3]["prompt"]
    rows = []
    for record in records:
        prompt, reply = (words(text)["input_ids"] for text in record.values())
        rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    module = HuggingFaceModule(partial(transformers.AutoModelForCausalLM.from_pretrained, base))
    loader = DataLoader(rows, 8, collate_fn=transformers.DataCollatorForSeq2Seq(words))
    tiny.trainer(tmp_path, callbacks=[DataAudit()]).fit(module, loader)
    line = read_csv(tmp_path / "version_0/audit/rows.csv")[3]
    assert (line["finding"], line["response"]) == ("echoed_prompt", records[3]["response"])
    assert all(gains.own.isfinite().all() for gains in evidence[0].gains.values())
    assert len(evidence[0].gains) == 2


@pytest.mark.parametrize("task", ["pairs", "scores", "multi_label"])
def test_every_kind_of_label_is_audited(bases, tmp_path, task):
    records = labelled_records()
    draw = random.Random(0)
    for record in records:
        if task == "pairs":
            record["text_pair"] = "".join(draw.choices("xyz", k=4))
        elif task == "scores":
            record["label"] = 0.5 + 2 * "abc".index(record["label"])
        else:
            record["label"] = {"a": ["x"], "b": ["y"], "c": ["x", "y"]}[record["label"]]
    trainer = tiny.trainer(tmp_path, callbacks=[DataAudit()])
    trainer.fit(tiny.module(bases["bert"], cls=LoRAClassifier), ClassificationDataModule(records))
    assert sorted(suspicion(tmp_path).topk(len(WRONG_ROWS)).indices.tolist()) == WRONG_ROWS


def test_influence_takes_its_flags_from_the_audit_with_its_options(bases, tmp_path, evidence):
    trusted = [labelled_records()[0] | {"label": "b"}]  # Only this says that the first row is wrong.
    callbacks = [DataAudit(trusted), InfluenceScoring("dot,lexical")]
    fit_classifier(bases["bert"], tmp_path, callbacks, labelled_records(12, seed=1, wrong_rows=[]))
    assert flagged(tmp_path) == [0, *WRONG_ROWS]
    assert flagged(tmp_path, "influence") == flagged(tmp_path, "influence/lexical") == [0, *WRONG_ROWS]
    (only,) = evidence
    harm = [float(line["harm"]) for line in read_csv(tmp_path / "version_0/influence/rows.csv")]
    assert_close(only.harm.harm, torch.tensor(harm))


def test_a_split_of_the_training_file_is_not_trusted(bases, tmp_path, evidence, capsys):
    with pytest.warns(InputWarning, match="come from the training file"):
        fit_classifier(bases["bert"], tmp_path, [InfluenceScoring()], 0.2)
    assert flagged(tmp_path) == WRONG_ROWS
    assert evidence[0].harm is None
    assert {line["kind"] for line in read_csv(tmp_path / "version_0/influence/queries.csv")} == {"held_out"}
    assert "trusted answer" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [{"flag": 3}, {"audit": False}, {"prompt": "abc"}, {"queries": labelled_records(2), "query_kind": "unwanted"}],
)
def test_influence_makes_no_audit_for_a_count_or_a_behaviour(bases, tmp_path, options):
    fit_classifier(bases["bert"], tmp_path, [InfluenceScoring(**options)], labelled_records(12, seed=1))
    assert {"influence"} == {"audit", "influence"} & {path.name for path in (tmp_path / "version_0").iterdir()}


def test_a_bad_trusted_row_is_refused_before_training(bases, tmp_path):
    trainer = tiny.trainer(tmp_path, callbacks=[DataAudit([{"text": "abc", "label": "d"}])])
    with pytest.raises(InputError, match=r"audit\.trusted.*'d', which is not among the classes"):
        trainer.fit(tiny.module(bases["bert"], cls=LoRAClassifier), ClassificationDataModule(labelled_records()))
    assert trainer.global_step == 0
