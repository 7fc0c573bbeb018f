import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, RichProgressBar, TQDMProgressBar
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.influence import Cover, Top1
from lightning_lora.influence.registry import gradient_estimators
from tests.helpers import reference, tiny
from tests.helpers.outputs import read_csv, read_metrics, read_store
from tests.helpers.reference import assert_near


def column(folder, name, kind=float):
    return [kind(row[name]) for row in read_csv(folder / "rows.csv")]


def scores_in(folder):
    return load_file(folder / "scores.safetensors")["scores"]


def whole_batch(file):
    rows = tiny.load_rows(file)
    return tiny.on_device(rows.batch(rows.ids))


@pytest.fixture(scope="module")
def run(base, train_file, validation_file, tmp_path_factory):
    """A fit with every estimator, and the gradients of its final weights by a loop."""
    folder, module = tmp_path_factory.mktemp("run"), tiny.module(base)
    callbacks = [InfluenceScoring(gradient_estimators(), tokens_per_batch=50), GradientCapture()]
    trainer = tiny.trainer(folder, callbacks=callbacks, logger=True, log_every_n_steps=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_lora.gradients.chunks._MAX_BYTES", 8000)
        trainer.fit(module, PromptDataModule(train_file, validation_file, group_column="kind"))
    module.to(tiny.DEVICE).eval()
    train, queries = whole_batch(train_file), whole_batch(validation_file)
    return SimpleNamespace(
        folder=folder / "lightning_logs" / "version_0",
        train=reference.row_gradients(module, train),
        queries=reference.row_gradients(module, queries),
        factors=reference.token_factors(module, train),
        losses=module.row_losses(train).loss,
    )


@pytest.mark.parametrize("estimator", gradient_estimators())
def test_the_files_equal_a_loop_and_dense_matrices(run, estimator):
    folder = run.folder / "influence" / ("" if estimator == "ekfac" else estimator)
    raw, self_influence = reference.scores(run.train, run.queries, estimator, factors=run.factors)
    cosine, _ = reference.scores(run.train, run.queries, estimator, "cosine", factors=run.factors)
    saved = load_file(folder / "scores.safetensors")
    assert_near(saved["scores"], cosine, 1e-3)
    assert saved["train_rows"].tolist() == column(folder, "row", int) == list(range(21))
    assert saved["query_rows"].tolist() == list(range(5))
    assert_near(column(folder, "harm"), -raw.sum(0), 1e-3)
    assert_near(column(folder, "self_influence"), self_influence, 1e-3)
    assert_near(column(folder, "loss"), run.losses)
    assert column(folder, "prompt", str) == [record["prompt"] for record in tiny.records(21)]
    assert json.loads((folder / "manifest.json").read_text())["estimator"] == estimator


def test_the_saved_gradients(run):
    assert len(list((run.folder / "gradients").glob("shard_*"))) > 2
    saved = read_store(run.folder / "gradients")
    assert_near({name: saved[f"blocks/{name}"] for name in run.train}, run.train)
    assert not list(run.folder.glob(".*"))
    manifests = [
        json.loads((run.folder / name).read_text())
        for name in ("gradients/manifest.json", "influence/manifest.json", "adapter/lightning_lora.json")
    ]
    assert len({(manifest["model_fingerprint"], manifest["data_fingerprint"]) for manifest in manifests}) == 1


def test_metrics_and_tensorboard(run):
    metrics = read_metrics(run.folder)
    groups = [torch.tensor([ord(row["kind"]) for row in rows]) for rows in (tiny.records(5, 1), tiny.records(21))]
    assert metrics["influence/top1"] == pytest.approx(float(Top1()(scores_in(run.folder / "influence"), *groups)))
    assert metrics["influence/dot/cover"] == pytest.approx(
        float(Cover()(scores_in(run.folder / "influence/dot"), *groups))
    )
    assert metrics["influence/lissa/residual"] < 1e-6
    tags = EventAccumulator(str(run.folder)).Reload().Tags()
    assert {"train/loss", "train/learning_rate", "val/loss", "influence/auc"} <= set(tags["scalars"]) & set(metrics)
    assert {"influence/lexical/cover"} <= set(tags["scalars"]) & set(metrics)
    assert "influence/group_map" in tags["images"]
    assert "influence/top_rows/text_summary" in tags["tensors"]
    assert {"influence/scores", "influence/harm", "influence/dot/self_influence"} <= set(tags["histograms"])


def test_the_callbacks_leave_training_bit_for_bit_the_same(bases, train_file, validation_file, tmp_path):
    def outcome(callbacks):
        draws = []

        def draw(trainer, module):
            draws.append(
                (random.random(), np.random.rand(), torch.rand(1).item(), [m.training for m in module.modules()])
            )

        module = tiny.module(bases["gpt2"], {"lora_dropout": 0.2})
        module.configure_model()
        module.model.get_input_embeddings().eval()
        callbacks = [*callbacks, LambdaCallback(on_train_epoch_start=draw, on_fit_end=draw)]
        tiny.trainer(tmp_path, max_epochs=3, callbacks=callbacks).fit(
            module, PromptDataModule(train_file, validation_file)
        )
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in module.modules())
        return tiny.trained_weights(module), draws

    plain, scored = outcome([]), outcome([GradientCapture(every_n_epochs=1), InfluenceScoring(every_n_epochs=1)])
    assert_near(scored[0], plain[0], 0)
    assert scored[1] == plain[1]
    folder = tmp_path / "version_1" / "influence"
    assert sorted(path.name for path in folder.glob("epoch_*")) == ["epoch_1", "epoch_2"]
    assert not torch.equal(scores_in(folder / "epoch_2"), scores_in(folder))


@pytest.mark.parametrize("order", [1, -1])
def test_one_pass_serves_both_callbacks_and_every_estimator(
    base, train_file, validation_file, tmp_path, monkeypatch, order
):
    passes = tiny.record_passes(monkeypatch)
    trainer = tiny.trainer(tmp_path, callbacks=[GradientCapture(), InfluenceScoring("dot,ekfac,datainf")][::order])
    trainer.fit(tiny.module(base), PromptDataModule(train_file, validation_file))
    assert passes == [("Gradients of training rows", 21), ("Gradients of queries", 5)]


def test_under_validate_and_test_and_nothing_is_overwritten(base, train_file, validation_file, tmp_path):
    module, data = tiny.module(base), PromptDataModule(train_file, validation_file, validation_file)
    trainer = tiny.trainer(tmp_path, callbacks=[InfluenceScoring()], num_sanity_val_steps=2)
    trainer.fit(module, data)
    trainer.validate(module, data, verbose=False)
    trainer.test(module, data, verbose=False)
    first, *later = (scores_in(folder) for folder in (tmp_path / "version_0").glob("influence*"))
    assert len(later) == 2
    assert all(torch.equal(scores, first) for scores in later)


def test_unwanted_queries_from_a_file_with_the_mean_loss(base, train_file, validation_file, tmp_path):
    module = tiny.built_module(base)
    gradients = []
    for batch in (whole_batch(train_file), whole_batch(validation_file)):
        targets = (batch["labels"] != -100).sum(1).cpu()[:, None, None]
        gradients.append({name: block / targets for name, block in reference.row_gradients(module, batch).items()})
    callback = InfluenceScoring("dot", "none", reduction="mean", queries=validation_file, query_kind="unwanted")
    tiny.trainer(tmp_path, callbacks=[callback]).validate(module, PromptDataModule(train_file), verbose=False)
    expected, _ = reference.scores(*gradients, "dot")
    assert_near(scores_in(tmp_path / "version_0/influence"), expected)
    assert_near(column(tmp_path / "version_0/influence", "harm"), expected.sum(0))


@pytest.mark.parametrize("estimator", ["ekfac", "lissa"])
def test_without_queries_harm_is_self_influence(base, train_file, tmp_path, capsys, estimator):
    with pytest.warns(InputWarning, match="ranked by self-influence"):
        tiny.trainer(tmp_path, callbacks=[InfluenceScoring(estimator, audit=False)]).fit(
            tiny.module(base), PromptDataModule(train_file)
        )
    folder = tmp_path / "version_0/influence"
    assert column(folder, "harm") == column(folder, "self_influence")
    assert min(column(folder, "harm")) > 0
    assert "harm is self-influence" in capsys.readouterr().out


def test_queries_from_the_training_file_get_a_warning(base, train_file, tmp_path):
    with pytest.warns(InputWarning, match="come from the training file"):
        tiny.trainer(tmp_path, callbacks=[InfluenceScoring()]).fit(
            tiny.module(base), PromptDataModule(train_file, train_file)
        )


def test_scores_lead_back_to_their_lines_after_drops(base, validation_file, tmp_path):
    records = tiny.records(6)
    records[1]["response"] = ""
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", records)
    with pytest.warns(InputWarning, match="dropped 1 row"):
        tiny.trainer(tmp_path, callbacks=[InfluenceScoring()]).fit(
            tiny.module(base), PromptDataModule(file, validation_file)
        )
    folder = tmp_path / "version_0/influence"
    assert column(folder, "row", int) == [0, 2, 3, 4, 5]
    assert [records[line - 1]["prompt"] for line in column(folder, "line", int)] == column(folder, "prompt", str)


def test_a_non_finite_row_is_named_and_left_out(base, train_file, validation_file, tmp_path):
    def loss_fn(module, batch):
        return module.row_losses(batch).loss / (batch["rows"] != 20)

    for name, callback, rows in (
        ("spoilt", InfluenceScoring(loss_fn=loss_fn), None),
        ("clean", InfluenceScoring(), 20),
    ):
        with pytest.warns(InputWarning, match="row 20|line 21"):
            tiny.trainer(tmp_path / name, callbacks=[callback]).validate(
                tiny.module(base), PromptDataModule(train_file, validation_file, max_rows=rows), verbose=False
            )
    spoilt, clean = (tmp_path / name / "version_0/influence" for name in ("spoilt", "clean"))
    assert_near(scores_in(spoilt), scores_in(clean), 1e-3)
    assert json.loads((spoilt / "manifest.json").read_text())["non_finite_rows"] == [20]


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_other_precisions_agree(base, train_file, validation_file, tmp_path, precision):
    tiny.trainer(tmp_path).fit(tiny.module(base), PromptDataModule(train_file))
    for setting in ("32-true", precision):
        module = tiny.module(base, adapter=tmp_path / "version_0/adapter")
        trainer = tiny.trainer(tmp_path, callbacks=[InfluenceScoring("dot")], precision=setting)
        trainer.validate(module, PromptDataModule(train_file, validation_file), verbose=False)
    assert_near(scores_in(tmp_path / "version_2/influence"), scores_in(tmp_path / "version_1/influence"), 0.1)


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_long_passes_show_a_bar(base, train_file, validation_file, tmp_path, capsys, bar):
    bar = bar(console_kwargs={"force_terminal": True, "width": 150}) if bar is RichProgressBar else bar()
    trainer = tiny.trainer(tmp_path, callbacks=[InfluenceScoring(), bar], enable_progress_bar=True)
    trainer.fit(tiny.module(base), PromptDataModule(train_file, validation_file))
    shown = "".join(capsys.readouterr())
    assert all(name in shown for name in ("Gradients of training rows", "Fitting eigenbases", "Scoring with ekfac"))


@pytest.mark.parametrize(
    ("gauge", "message"),
    [
        (
            "psutil.virtual_memory",
            r"21 rows, of 336 values each for 5 queries, take about .* of memory.* fewer influence.queries",
        ),
        ("shutil.disk_usage", r"21 rows, of 336 values each .* of disk.*default_root_dir"),
    ],
)
def test_too_little_room_is_refused_before_training(
    base, train_file, validation_file, tmp_path, monkeypatch, gauge, message
):
    monkeypatch.setattr(gauge, lambda *path: SimpleNamespace(available=1000, free=1000))
    trainer = tiny.trainer(tmp_path, callbacks=[InfluenceScoring(), GradientCapture()])
    with pytest.raises(InputError, match=message):
        trainer.fit(tiny.module(base), PromptDataModule(train_file, validation_file))
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda: [InfluenceScoring(["dot", "tracein"])], "influence.estimator is 'tracein'"),
        (lambda: [InfluenceScoring(query_kind="unwanted")], "influence.queries is not set"),
        (lambda: [InfluenceScoring(queries="absent.jsonl")], "influence.queries is 'absent.jsonl'"),
        (lambda: [InfluenceScoring(every_n_epochs=0)], "influence.every_n_epochs is 0"),
        (lambda: [InfluenceScoring(), InfluenceScoring("dot")], "two InfluenceScoring callbacks"),
        (lambda: [InfluenceScoring(reduction="mean"), GradientCapture()], "give both the same"),
    ],
)
def test_bad_settings(base, train_file, validation_file, tmp_path, callbacks, message):
    with pytest.raises(InputError, match=message):
        tiny.trainer(tmp_path, callbacks=callbacks()).fit(
            tiny.module(base), PromptDataModule(train_file, validation_file)
        )


def test_scores_lead_back_to_the_right_file_and_line(base, validation_file, tmp_path):
    rows = tiny.records(8)
    files = [tiny.write_jsonl(tmp_path / "a.jsonl", rows[:3]), tiny.write_jsonl(tmp_path / "b.jsonl", [{}, *rows[3:]])]
    trainer = tiny.trainer(tmp_path, callbacks=[InfluenceScoring()])
    with pytest.warns(InputWarning, match="dropped 1 row"):
        trainer.fit(tiny.module(base, max_new_tokens=2), PromptDataModule(files, validation_file))
    folder = tmp_path / "version_0/influence"
    assert column(folder, "row", int) == [0, 1, 2, 4, 5, 6, 7, 8]
    assert column(folder, "file", str) == [files[0]] * 3 + [files[1]] * 5
    assert column(folder, "line", int) == [1, 2, 3, 2, 3, 4, 5, 6]
    assert column(folder, "prompt", str) == [row["prompt"] for row in rows]
    assert f"{files[1]}:" in (folder / "report.html").read_text()
