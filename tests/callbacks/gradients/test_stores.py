"""The ways of keeping gradients, or of not keeping them, give the same scores; and a store is used again."""

import json
import shutil

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError
from lightning_lora.gradients.projection import Projection
from lightning_lora.gradients.sources import curvature_sample
from lightning_lora.gradients.store import GradientStore
from tests.helpers import reference, tiny
from tests.helpers.outputs import read_scores, read_store
from tests.helpers.processes import cpu_options, on_two_ranks
from tests.helpers.reference import assert_near

ESTIMATORS = ("ekfac", "dot", "exact")


def score(folder, files, module=None, trainer=None, **options):
    """Each estimator's scores."""
    base, train, validation = files
    callback = InfluenceScoring(list(ESTIMATORS), tokens_per_batch=40, **options)
    trainer = tiny.trainer(folder, callbacks=[callback], **(trainer or {}))
    trainer.validate(module or tiny.module(base, max_new_tokens=1), PromptDataModule(train, validation), verbose=False)
    return scores_in(folder) if trainer.is_global_zero else None


def scores_in(folder):
    last = max(folder.glob("version_*"))
    return {name: read_scores(last, name.removeprefix("ekfac")) for name in ESTIMATORS}


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr("lightning_lora.gradients.chunks._MAX_BYTES", 4000)


@pytest.fixture(scope="module")
def files(base, train_file, validation_file):
    return base, train_file, validation_file


@pytest.fixture(scope="module")
def whole(files, tmp_path_factory):
    """A store whose curvature is from 8 rows, and the scores from it."""
    folder = tmp_path_factory.mktemp("whole")
    return folder / "version_0/gradients", score(folder, files, curvature_rows=8)


def test_the_curvature_is_that_of_the_sample(files, whole):
    module, rows, queries = tiny.built_module(files[0]), *map(tiny.load_rows, files[1:])
    ids = {part: rows.tolist() for part, rows in curvature_sample(rows.ids, 8).items()}
    assert (len(ids["bases"]), sorted(ids["bases"] + ids["eigenvalues"])) == (4, ids["whole"])
    sample = {part: tiny.on_device(rows.batch(chosen)) for part, chosen in ids.items()}
    factors = reference.token_factors(module, sample["bases"])
    train, asked = (reference.row_gradients(module, tiny.on_device(part.batch(part.ids))) for part in (rows, queries))
    for name in ESTIMATORS:
        fitted_on = reference.row_gradients(module, sample["eigenvalues" if name == "ekfac" else "whole"])
        assert_near(whole[1][name], reference.scores(train, asked, name, "cosine", 0.1, factors, fitted_on)[0], 1e-3)


@pytest.mark.parametrize(("storage", "tolerance"), [("none", 1e-4), ("bfloat16", 0.03)])
def test_other_storage_gives_the_same_scores(files, whole, tmp_path, storage, tolerance):
    assert_near(score(tmp_path, files, curvature_rows=8, storage=storage), whole[1], tolerance)
    shards = [load_file(path) for path in tmp_path.rglob("shard_*")]
    kinds = {tensor.dtype for shard in shards for name, tensor in shard.items() if name.startswith("blocks/")}
    assert kinds == (set() if storage == "none" else {torch.bfloat16})


def test_projected_scores_are_those_of_the_projected_gradients(files, tmp_path):
    module, found = tiny.built_module(files[0]), score(tmp_path, files, projection=4)
    batches = (tiny.on_device(rows.batch(rows.ids)) for rows in map(tiny.load_rows, files[1:]))
    train, queries = (
        {name: Projection(4).matrices(block, name) for name, block in reference.row_gradients(module, batch).items()}
        for batch in batches
    )
    assert_near(found["exact"], reference.scores(train, queries, "exact", "cosine")[0], 1e-3)


def test_a_store_answers_with_no_pass_over_the_training_rows(files, whole, tmp_path, monkeypatch):
    passes = tiny.record_passes(monkeypatch)
    monkeypatch.setattr("torch.linalg.eigh", None)
    monkeypatch.setattr("lightning_lora.influence.fisher.ShiftedLowRank.self_influence", None)
    assert_near(score(tmp_path, files, store=whole[0]), whole[1], 1e-6)
    assert passes == [("Gradients of queries", 5)]


@pytest.mark.parametrize(("shards", "left"), [(1, [4, 17]), (5, None)], ids=["within the sample", "after it"])
def test_a_killed_capture_goes_on_from_its_shards(files, whole, tmp_path, monkeypatch, shards, left):
    store, write = tmp_path / "store", GradientStore.write

    def write_until_killed(self, chunk):
        if len(list(store.glob("shard_*"))) == shards:
            raise MemoryError
        write(self, chunk)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):  # noqa: PT012
        patch.setattr(GradientStore, "write", write_until_killed)
        score(tmp_path, files, store=store, curvature_rows=8)
    assert not json.loads((store / "manifest.json").read_text())["complete"]
    held, passes = sum(len(load_file(path)["rows"]) for path in store.glob("shard_*")), tiny.record_passes(monkeypatch)
    assert_near(score(tmp_path, files, store=store), whole[1])
    assert [rows for _, rows in passes] == [*(left or [21 - held]), 5]
    assert read_store(store)["rows"].tolist() == list(range(21))


def on_ranks(folder, files, options):
    for name, chosen in options.items():
        score(folder / name, files, trainer=cpu_options(2), curvature_rows=8, **chosen)


def test_two_ranks_stream_and_finish_and_read_a_store_as_one_does(files, whole, tmp_path):
    score(tmp_path, files, store=(store := tmp_path / "store"), curvature_rows=8)
    for lost in ("shard_0_0", "shard_0_4"):
        (store / f"{lost}.safetensors").unlink()
    on_two_ranks(on_ranks, tmp_path, files, {"streamed": {"storage": "none"}, "finished": {"store": store}})
    assert list(store.glob("shard_1_*"))
    for found in (
        scores_in(tmp_path / "streamed"),
        scores_in(tmp_path / "finished"),
        score(tmp_path, files, store=store),
    ):
        assert_near(found, whole[1])


def test_gradient_capture_alone_leaves_all_that_scoring_needs(files, whole, tmp_path, monkeypatch):
    capture = GradientCapture(store=tmp_path / "store", curvature_rows=8)
    tiny.trainer(tmp_path, callbacks=[capture]).validate(
        tiny.module(files[0]), PromptDataModule(files[1]), verbose=False
    )
    passes = tiny.record_passes(monkeypatch)
    assert_near(score(tmp_path, files, store=tmp_path / "store"), whole[1])
    assert passes == [("Gradients of queries", 5)]


def test_a_store_of_anything_else_is_refused_and_left_as_it_is(files, whole, tmp_path):
    base, train, validation = files
    store = shutil.copytree(whole[0], tmp_path / "store")
    other_adapter, other_base = tiny.built_module(base), tiny.built_module(base)
    next(p for p in other_adapter.parameters() if p.requires_grad).data[0, 0] += 1e-4
    other_base.model.get_output_embeddings().weight.data *= 3
    other_scale = tiny.built_module(base, {"lora_alpha": 17})
    other_rows = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.records(21)[::-1])
    for message, arguments in {
        "made with other weights": {"module": other_adapter},
        "made with another base model.* had the loss": {"module": other_base},
        "made with another lora_alpha": {"module": other_scale},
        "made with other training rows": {"files": (base, other_rows, validation)},
        "projection is 4, and the store .* was made with 'none'": {"projection": 4},
        "holds something else": {"store": tmp_path},
        "has the format lightning_lora.influence": {"store": whole[0].parent / "influence"},
    }.items():
        with pytest.raises(InputError, match=message):
            score(tmp_path, **{"files": files, "store": store} | arguments)
    with pytest.raises(InputError, match="other weights than training will end on"):
        tiny.trainer(tmp_path, callbacks=[GradientCapture(store=store)]).fit(tiny.module(base), PromptDataModule(train))
    assert {p.name: p.read_bytes() for p in store.iterdir()} == {p.name: p.read_bytes() for p in whole[0].iterdir()}

    shard = store / "shard_0_0.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"shard_0_0.safetensors is damaged.* Delete it"):
        score(tmp_path, files, store=store)


def test_a_runs_own_store_is_made_again_for_other_settings(files, whole, tmp_path):
    for options in ({"curvature_rows": 4, "storage": "bfloat16"}, {"curvature_rows": 8}):
        found = score(tmp_path, files, trainer={"logger": CSVLogger(tmp_path, "", 0)}, **options)
    assert_near(found, whole[1], 1e-6)


def test_a_store_takes_the_options_that_made_it_and_gives_lexical_its_losses(files, tmp_path, monkeypatch):
    options = {"store": tmp_path / "store", "curvature_rows": 100, "projection": 500}
    first, passes = score(tmp_path, files, **options), tiny.record_passes(monkeypatch)
    assert_near(score(tmp_path, files, **options), first, 1e-6)
    trainer = tiny.trainer(tmp_path, callbacks=[InfluenceScoring("lexical", **options)])
    trainer.validate(tiny.module(files[0], max_new_tokens=1), PromptDataModule(*files[1:]), verbose=False)
    assert [rows for _, rows in passes] == [5, 5]
