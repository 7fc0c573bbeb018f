"""What an earlier version stored still opens whole.

Each folder `samples/v*` is a run on `samples/inputs`. The folders `samples/supplement_v*` and `samples/audit_v*` have
the other formats.
"""

import contextlib
import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch
from safetensors.torch import load_file

from lightning_lora import (
    CATLanguageModel,
    DenseLanguageModel,
    Distiller,
    LoRACausalLM,
    LoRAClassifier,
    LoRAPreferenceLM,
)
from lightning_lora.callbacks import ActiveLearning, FederatedRounds, GradientCapture, InfluenceScoring
from lightning_lora.cli import main
from lightning_lora.datamodules import DistillationDataModule, PreferenceDataModule, PromptDataModule, TokenDataModule
from lightning_lora.datamodules.io import store
from lightning_lora.errors import InputError
from lightning_lora.gradients import read_gradients
from lightning_lora.selection import read_pool, read_trajectories
from tests.helpers import ROOT, federations, runs, tiny
from tests.helpers.outputs import read_adapter, read_csv, read_store
from tests.helpers.reference import assert_near

SAMPLES = ROOT / "tests/samples"


@pytest.fixture(params=sorted(SAMPLES.glob("v*")), ids=lambda path: path.name)
def sample(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "inputs", tmp_path / "inputs"))
    return Path(shutil.copytree(request.param, "sample"))


@pytest.fixture(params=sorted(SAMPLES.glob("supplement_v*")), ids=lambda path: path.name)
def supplement(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "inputs", tmp_path / "inputs"))
    return Path(shutil.copytree(request.param, "sample"))


@pytest.fixture(params=sorted(SAMPLES.glob("defaults_v*")), ids=lambda path: path.name)
def defaults(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "inputs", tmp_path / "inputs"))
    return Path(shutil.copytree(request.param, "sample"))


def data():
    return PromptDataModule("train.jsonl", "validation.jsonl", batch_size=2)


def test_the_checkpoint_resumes_to_the_stored_adapter(sample):
    module = LoRACausalLM.load_from_checkpoint(sample / "mid_epoch.ckpt", weights_only=True)
    tiny.trainer(".").fit(module, data(), ckpt_path=sample / "mid_epoch.ckpt", weights_only=True)
    assert_near(*(read_adapter(run) for run in ("version_0", sample)))


def test_the_adapter_gives_the_stored_gradients_and_scores(sample):
    trainer = tiny.trainer(".", callbacks=[GradientCapture(), InfluenceScoring()])
    trainer.validate(LoRACausalLM(adapter=sample / "adapter"), data(), verbose=False)
    runs = Path("version_0"), sample
    assert_near(*(read_store(run / "gradients") for run in runs))
    assert_near(*(load_file(run / "influence/scores.safetensors") for run in runs), 1e-3)
    for name in ("gradients/manifest.json", "influence/manifest.json"):
        new, old = (json.loads((run / name).read_text()) for run in runs)
        assert old.keys() <= new.keys()
        assert all(new[key] == old[key] for key in ("model_fingerprint", "data_fingerprint"))
    new, old = ((run / "influence/rows.csv").read_text("utf-8-sig").splitlines()[0].split(",") for run in runs)
    assert set(old) <= set(new)


@pytest.mark.parametrize("schedule", ["distillm", "distillm2"])
def test_distillation_resumes_with_its_samples_on_its_token_files(sample, schedule):
    path, rows = sample / f"{schedule}.ckpt", DistillationDataModule(sample / "tokens", batch_size=2)
    module, trainer = Distiller.load_from_checkpoint(path, weights_only=True), tiny.trainer(".")
    trainer.fit(module, rows, ckpt_path=path, weights_only=True)
    trainer.save_checkpoint("later.ckpt")
    then, now = (torch.load(file)["distillation"]["schedule"] for file in (path, "later.ckpt"))
    then, now = ((state.get("buffers") or [state["samples"]["student"]])[0]["tokens"] for state in (then, now))
    assert now[: len(then)].tolist() == then.tolist() != []
    text = DistillationDataModule("train.jsonl", max_length=32)
    text.load_for(module)
    torch.testing.assert_close(*(own.rows("train").batch(own.rows("train").ids) for own in (rows, text)))


@pytest.mark.parametrize("cls", [CATLanguageModel, DenseLanguageModel])
def test_pretraining_resumes_to_the_stored_model(sample, cls):
    path, stored = sample / cls.__name__ / "mid_epoch.ckpt", cls(sample / cls.__name__)
    module = cls.load_from_checkpoint(path, weights_only=True)
    tiny.trainer(".").fit(module, TokenDataModule("train.jsonl", 0, batch_size=1), ckpt_path=path, weights_only=True)
    stored.configure_model()
    assert_near(tiny.trained_weights(module), tiny.trained_weights(stored))


def test_an_improved_cat_and_the_default_aggregator_resume_to_their_stored_ends(defaults):
    path, stored = defaults / "cat/mid_epoch.ckpt", CATLanguageModel(defaults / "cat")
    module = CATLanguageModel.load_from_checkpoint(path, weights_only=True)
    tiny.trainer("cat").fit(module, TokenDataModule("train.jsonl", 0, batch_size=1), ckpt_path=path, weights_only=True)
    stored.configure_model()
    assert_near(tiny.trained_weights(module), tiny.trained_weights(stored))
    assert stored.config.variant == "improved"

    trainer = tiny.trainer(".", callbacks=[FederatedRounds(num_clients=2, rounds=2)])
    trainer.fit(tiny.module("base", {"r": 2}), PromptDataModule("train.jsonl"), ckpt_path=defaults / "round.ckpt")
    assert_near(read_adapter(Path("version_0")), load_file(defaults / "adapter_model.safetensors"), 1e-3)


def test_the_store_answers_queries(sample):
    trainer = tiny.trainer(".", callbacks=[InfluenceScoring(store=sample / "gradients")])
    trainer.validate(LoRACausalLM(adapter=sample / "adapter"), data(), verbose=False)
    assert_near(*(load_file(Path(run, "influence/scores.safetensors")) for run in ("version_0", sample)), 1e-3)


def test_the_results_filter_their_data_after_the_readers_have_changed(sample, monkeypatch):
    monkeypatch.setattr(store, "VERSION", store.VERSION + 1)
    main(["filter", str(sample), "--count", "1", "--output", "kept.jsonl"])
    kept, given = (Path(name).read_text().splitlines() for name in ("kept.jsonl", "train.jsonl"))
    assert len(set(given) - set(kept)) == len(given) - len(kept) == 1


def test_the_pool_resumes_and_its_trajectories_select_again(sample):
    def fit(checkpoint=None, **options):
        learning = ActiveLearning("s2l", 2, 2, 1, 1, **options)
        tiny.trainer(".", callbacks=[learning]).fit(tiny.module("base", {"r": 2}), data(), ckpt_path=checkpoint)

    fit(sample / "selection/round.ckpt")
    fit(pool=sample, trajectories=sample)
    for run in ("version_0", "version_1"):
        first, second = read_pool(run).rounds
        assert (first.tolist(), len(second)) == (np.load(sample / "selection/labeled_idx.npy").tolist(), 1)
        assert read_trajectories(run).losses.equal(load_file(sample / "selection/trajectories.safetensors")["losses"])


def test_federated_rounds_export_and_go_on(sample):
    checkpoint, module = sample / "federated/round.ckpt", tiny.module("base", {"r": 2})
    FederatedRounds.from_checkpoint(torch.load(checkpoint, weights_only=True)).export(module, "cluster", cluster=1)
    assert_near(*(load_file(Path(f, "adapter_model.safetensors")) for f in ("cluster", sample / "federated/cluster_1")))
    rounds = FederatedRounds("fedhft", 3, 2, clusters=2, warmup_rounds=0, keep_ratios=0.5)
    tiny.trainer(".", callbacks=[rounds]).fit(module, PromptDataModule("train.jsonl"), ckpt_path=checkpoint)
    old, new = (Path(run, "federated/rounds.csv").read_text("utf-8-sig").splitlines() for run in (sample, "version_0"))
    assert (new[:2], len(new)) == (old, 3)


def test_each_runs_config_starts_it_again(sample):
    configs = sorted(sample.resolve().glob("configs/*.yaml"))
    with contextlib.chdir(runs.prepare(Path("runs"))):
        for config in configs:
            runs.command("fit", f"--config={config}")
        assert len(list(Path("lightning_logs").glob("*/metrics.json"))) == len(configs) > 0


def test_a_classifiers_adapter_and_model_bring_their_classes(sample):
    logits = []
    for module in (LoRAClassifier(adapter=sample / "classifier_adapter"), LoRAClassifier(sample / "classifier_model")):
        module.configure_model()
        logits.append(module.eval()(torch.tensor([[5, 6, 7]])))
        assert (module.data_settings.labels, module.data_settings.layout) == (["a", "b", "c"], "text_label")
    assert_near(*logits)


def test_the_step_gradients_are_those_of_the_same_training_today(supplement):
    trainer = tiny.trainer(".", accelerator="cpu", callbacks=[GradientCapture(during_training=True)])
    trainer.fit(tiny.module("base", {"r": 2}), data())
    (new,), (old,) = (read_gradients(run / "step_gradients") for run in (Path("version_0"), supplement))
    assert sorted(old.rows.tolist()) == list(range(5))
    assert old.columns.keys() == {"steps", "learning_rates"}
    torch.testing.assert_close((old.rows, old.targets, old.columns), (new.rows, new.targets, new.columns))
    assert_near({"losses": old.losses, **old.blocks}, {"losses": new.losses, **new.blocks})


def test_tracins_stores_answer_queries_with_no_pass_over_the_rows(supplement, monkeypatch):
    run, passes = supplement / "tracin", tiny.record_passes(monkeypatch)
    trainer = tiny.trainer(".", callbacks=[InfluenceScoring(["tracin", "tracin_adam"], store=run / "gradients")])
    trainer.validate(LoRACausalLM(adapter=run / "adapter"), data(), verbose=False)
    assert not [description for description, _ in passes if "training rows" in description]
    for name in ("influence/scores.safetensors", "influence/tracin_adam/scores.safetensors"):
        assert_near(load_file(Path("version_0", name)), load_file(run / name), 1e-3)


def test_a_checkpoint_with_an_added_token_keeps_its_trained_layers_through_further_training(supplement):
    shutil.copytree(supplement / "added_token", ".", dirs_exist_ok=True)
    module, rows = LoRACausalLM.load_from_checkpoint("last.ckpt"), PromptDataModule("train.jsonl", "validation.jsonl")
    (metrics,) = tiny.trainer(".").validate(module, rows, verbose=False)
    assert metrics["val/loss"] == pytest.approx(json.loads(Path("metrics.json").read_text())["val/loss"], abs=1e-4)
    (trainer := tiny.trainer(".", max_epochs=2)).fit(module, rows, ckpt_path="last.ckpt")
    trainer.save_checkpoint("later.ckpt")
    assert_near(*map(tiny.trained_weights, (LoRACausalLM.load_from_checkpoint("later.ckpt"), module)), 0)


def test_the_labels_that_people_gave_are_trained_on_again(supplement):
    stored = supplement / "annotated/selection"
    trainer = tiny.trainer(".", callbacks=[ActiveLearning("random", 1, 2, 2, 1, pool=stored)])
    trainer.fit(tiny.module("base", {"r": 2}), PromptDataModule(supplement / "annotated/pool.jsonl"))
    for name in ("labels.jsonl", "labeled.json"):
        assert Path("version_0/selection", name).read_text() == (stored / name).read_text()
    assert trainer.global_step == 1


def test_an_annotated_pool_resumes_with_the_rows_that_it_asked_for(supplement):
    stored = supplement / "annotated/selection"
    header, *asked = (stored / "to_label_2.csv").read_text("utf-8-sig").splitlines()
    Path("filled.csv").write_text("\n".join([header, *(f"{line}a" for line in asked)]))
    trainer = tiny.trainer(".", callbacks=[ActiveLearning("random", 2, 2, 2, 1, labels="filled.csv")])
    pool = PromptDataModule(supplement / "annotated/pool.jsonl")
    trainer.fit(tiny.module("base", {"r": 2}), pool, ckpt_path=stored / "round.ckpt")
    old, new = (set((run / "labels.jsonl").read_text().splitlines()) for run in (stored, Path("version_0/selection")))
    assert old < new
    assert len(new) == len(old) + len(asked)


def test_a_run_on_a_workbook_is_filtered_and_retrained_and_keeps_its_earlier_check(supplement):
    shutil.copy(supplement / "workbook/train.xlsx", ".")
    run = supplement / "workbook/run"
    stored = (run / "retraining/check.json").read_text()
    runs.command("filter", run, "--output=kept.xlsx")
    prompts = [cell.value for cell in openpyxl.load_workbook("kept.xlsx").active["A"]]
    assert prompts[:5] == ["prompt", "k?", "l?", "m?", "o?"]
    assert "p?" not in prompts

    runs.command("retrain", run, "--seeds=1")
    assert (run / "retraining/check_earlier_1.json").read_text() == stored
    new, old = json.loads((run / "retraining/check.json").read_text()), json.loads(stored)
    for name, arm in (("all_rows", "all_rows"), ("without_flagged", "repaired"), ("without_random", "control")):
        assert old[name].keys() <= new["metrics"].keys()
        assert new["metrics"]["test/loss"][arm]["mean"] == pytest.approx(old[name]["test/loss"], rel=0.01)


@pytest.mark.parametrize("folder", sorted(SAMPLES.glob("audit_v*")), ids=lambda path: path.name)
def test_an_audit_and_its_review_repair_their_data_and_inform_the_next_audit(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "sample"))
    shutil.copytree(SAMPLES / "inputs/base", "base")
    runs.command("repair", "run", "--output=repaired.jsonl", "--review=review.json")
    changes = [(line["row"], line["new_label"], line["decided_by"]) for line in read_csv("repaired.changes.csv")]
    assert changes == [("5", "a", "review"), ("6", "", "review"), ("21", "a", "audit")]

    runs.command("audit", "--config=run/config.yaml", "--audit.trusted=review.json")
    assert [line["suspicion"] for line in read_csv(runs.FIRST_RUN / "audit/rows.csv")[4:7]] == ["0", "1", "1"]
    runs.command("retrain", "run", "--seeds=2")
    new, old = (json.loads(Path(f"run/retraining/check{end}.json").read_text()) for end in ("", "_earlier_1"))
    assert new["metrics"]["test/loss"]["repaired"]["values"] == pytest.approx(
        old["metrics"]["test/loss"]["repaired"]["values"], rel=0.01
    )


@pytest.mark.parametrize(
    ("file", "opening"),
    [
        ("adapter/lightning_lora.json", lambda folder: LoRACausalLM(adapter=folder)),
        ("CATLanguageModel/lightning_lora.json", CATLanguageModel),
        ("gradients/manifest.json", lambda folder: list(read_gradients(folder))),
        ("selection/manifest.json", read_pool),
        ("tokens/tokens.json", lambda folder: DistillationDataModule(folder).load_for(tiny.module("base"))),
    ],
)
def test_a_newer_folder_is_refused(sample, file, opening):
    path = sample / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        opening(path.parent)


def test_newer_federated_rounds_are_refused(sample):
    checkpoint = torch.load(sample / "federated/round.ckpt", weights_only=True)
    checkpoint["callbacks"]["FederatedRounds"]["version"] = 99
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        FederatedRounds.from_checkpoint(checkpoint)


def test_newer_results_pools_and_schedules_are_refused(sample, capsys):
    def newer(file, *keys):
        checkpoint = torch.load(sample / file, weights_only=True)
        reduce(getitem, keys, checkpoint)["version"] = 99
        torch.save(checkpoint, "newer.ckpt")
        return "newer.ckpt"

    student = Distiller.load_from_checkpoint(path := newer("distillm.ckpt", "distillation"), weights_only=True)
    with pytest.raises(InputError, match=r"schedule has format version 99"):
        tiny.trainer(".").fit(student, DistillationDataModule(sample / "tokens", batch_size=2), ckpt_path=path)
    trainer = tiny.trainer(".", callbacks=[ActiveLearning("s2l", 2, 2, 1, 1)])
    with pytest.raises(InputError, match=r"pool has format version 99"):
        trainer.fit(
            tiny.module("base", {"r": 2}),
            data(),
            ckpt_path=newer("selection/round.ckpt", "callbacks", "ActiveLearning"),
        )
    path = sample / "influence/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(SystemExit, match="2"):
        main(["filter", str(sample), "--output", "kept.jsonl"])
    assert "format version 99" in capsys.readouterr().err


@pytest.mark.usefixtures("command_line", "quick_plots")
@pytest.mark.parametrize("stored", sorted(SAMPLES.glob("sites_v*")), ids=lambda path: path.name)
def test_a_stored_federation_finishes_its_rounds_within_its_budget(stored):
    for folder in (SAMPLES / "inputs", stored):
        shutil.copytree(folder, ".", dirs_exist_ok=True)
    federations.LocalGrid().coordinate()
    rounds = read_csv(federations.FIRST_RUN.with_name("version_1") / "federated/rounds.csv")
    assert [line["federated/sites"] for line in rounds] == ["3", "3"]
    for site in federations.SITES:
        ledger = json.loads(Path(f"federation/sites/{site}/privacy.json").read_text())
        assert [entry["steps"] for entry in ledger["ledgers"][site]["history"]] == [2]


@pytest.mark.usefixtures("command_line")
@pytest.mark.parametrize("stored", sorted(SAMPLES.glob("preference_v*")), ids=lambda path: path.name)
def test_stored_preference_tuning_keeps_its_reference_and_its_audit(stored):
    for folder in (SAMPLES / "inputs", stored):
        shutil.copytree(folder, ".", dirs_exist_ok=True)
    saved = json.loads(Path("run/metrics.json").read_text())
    expected = pytest.approx({name: value for name, value in saved.items() if name.startswith("val/")}, abs=1e-3)

    def pairs():
        return PreferenceDataModule("pairs.jsonl", 0.1, batch_size=16)

    assert tiny.trainer(".").validate(LoRAPreferenceLM(adapter="run/adapter"), pairs())[0] == expected
    trainer = tiny.trainer(".")
    trainer.fit(LoRAPreferenceLM.load_from_checkpoint("mid_epoch.ckpt"), pairs(), ckpt_path="mid_epoch.ckpt")
    assert {name: float(value) for name, value in trainer.callback_metrics.items() if "val/" in name} == expected
    main(["repair", "run", "--output", "repaired.jsonl"])
    assert list(map(json.loads, Path("repaired.jsonl").read_text().splitlines())) == tiny.graded_pairs(40)
