"""By default, gradients that are out of proportion to the job are not kept, and later queries get the same answers."""

import json

import pytest

from lightning_lora import LoRACausalLM
from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients import read_gradients
from tests.helpers import tiny
from tests.helpers.outputs import read_scores
from tests.helpers.reference import assert_near

TRAIN, QUERIES = tiny.records(6), tiny.records(2, seed=1)


@pytest.fixture(autouse=True)
def _every_store_is_too_large(monkeypatch):
    monkeypatch.setattr("lightning_lora.callbacks.gradients.session.is_worth_keeping", lambda *_: False)


def score(folder, module, *callbacks, train=TRAIN, stage="validate"):
    getattr(tiny.trainer(folder, callbacks=list(callbacks)), stage)(module, PromptDataModule(train, QUERIES))
    return read_scores(max(folder.glob("version_*")))


def tensor_files(folder):
    return {path.stem for path in folder.glob("*/*gradients*/**/*.safetensors")}


@pytest.mark.parametrize("estimator", ["dot", "ekfac", "tracin"])
def test_a_later_query_gets_the_scores_of_the_whole_gradients(base, tmp_path, capsys, estimator):
    store, kept = tmp_path / "version_0/gradients", {"snapshots"} if estimator == "tracin" else set()
    first = score(tmp_path, tiny.module(base, max_new_tokens=1), InfluenceScoring(estimator), stage="fit")
    assert "not kept" in capsys.readouterr().out
    module = LoRACausalLM(adapter=tmp_path / "version_0/adapter", max_new_tokens=1)
    assert_near(score(tmp_path, module, InfluenceScoring(estimator, store=store)), first)
    assert tensor_files(tmp_path) == kept

    assert_near(score(tmp_path, module, InfluenceScoring(estimator, store=store, storage="float32")), first)
    assert f"To delete them: rm -r {store}" in capsys.readouterr().out
    assert sum(map(len, read_gradients(store / "tracin" if kept else store))) == len(TRAIN)


def test_an_emptied_store_refuses_other_rows_and_says_why_it_has_no_gradients(base, tmp_path):
    module, store = tiny.module(base, max_new_tokens=1), tmp_path / "version_0/gradients"
    score(tmp_path, module, InfluenceScoring("dot"))
    with pytest.raises(InputError, match="other training rows"):
        score(tmp_path, module, InfluenceScoring("dot", store=store), train=TRAIN[1:])
    with pytest.raises(InputError, match=r"emptied to save disk.*influence\.storage"):
        read_gradients(store)


def test_gradient_capture_always_keeps_them(base, tmp_path):
    score(tmp_path, tiny.module(base, max_new_tokens=1), GradientCapture(), InfluenceScoring("dot"))
    assert sum(map(len, read_gradients(tmp_path / "version_0"))) == len(TRAIN)


def test_a_store_of_the_same_input_with_other_tokens_is_left_alone_and_not_used(base, tmp_path):
    module, store = tiny.module(base, max_new_tokens=1), tmp_path / "version_0/gradients"
    first = score(tmp_path, module, InfluenceScoring("dot", storage="float32"))
    manifest = json.dumps(json.loads((store / "manifest.json").read_text()) | {"data_fingerprint": "earlier"})
    (store / "manifest.json").write_text(manifest)
    with pytest.warns(InputWarning, match="gradients are computed again"):
        assert_near(score(tmp_path, module, InfluenceScoring("dot", store=store)), first)
    assert (store / "manifest.json").read_text() == manifest
