"""Each cell of the table in docs/clusters.md, against one process."""

import contextlib
import csv
import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.helpers import runs, tiny
from tests.helpers.processes import on_two_ranks
from tests.helpers.runs import STRATEGIES

PAGE = (Path(__file__).parents[2] / "docs/clusters.md").read_text(encoding="utf-8")
TABLE = {
    name: dict(zip(STRATEGIES, cells.split(" | "), strict=True))
    for name, cells in re.findall(r"^\| ([\w -]+) \| yes \| (.*) \|$", PAGE, re.MULTILINE)
}


@pytest.fixture(scope="module", params=runs.RUNS)
def alone(request, tmp_path_factory):
    """A kind of run, and the working folder in which one process has made it."""
    with contextlib.chdir(folder := runs.prepare(tmp_path_factory.mktemp("alone"))):
        runs.command(*runs.fit_arguments(request.param))
    return request.param, folder


def _fit(name, strategy, folder, is_apart, *options):
    """Where the run keeps no folder in common, each rank works in its own, as on two machines."""
    if is_apart:
        folder = folder / f"host_{os.environ['LOCAL_RANK']}"
    with contextlib.chdir(folder), contextlib.suppress(SystemExit):
        option = f"--trainer.strategy={STRATEGIES.get(strategy, strategy)}"
        with Path("errors.txt").open("w") as errors, contextlib.redirect_stderr(errors):
            runs.command(*runs.fit_arguments(name, option, "--trainer.devices=2", *options, processes=2))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_processes_equal_one_or_are_refused_with_the_way_out(alone, strategy, tmp_path):
    name, expected = alone
    first, _ = (runs.prepare(tmp_path / f"host_{rank}") for rank in range(2))
    if strategy == "Spawned DDP":
        _fit(name, strategy, first, False)
    else:
        on_two_ranks(_fit, name, strategy, tmp_path, True)
    errors = (first / "errors.txt").read_text()
    if TABLE[name][strategy] == "refused":
        assert re.search(r"^error: .*\bddp\b", errors, re.MULTILINE)
        assert not list(first.rglob("*.ckpt"))
    else:
        assert (TABLE[name][strategy], "error:" in errors) == ("yes", False), errors
        runs.assert_same_results(first / runs.FIRST, expected / runs.FIRST)


@pytest.mark.parametrize(
    "strategy", ["FSDP2", *(pytest.param(name, marks=pytest.mark.soak) for name in ("DDP", "Spawned DDP"))]
)
@pytest.mark.parametrize("is_tied", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_two_processes_end_on_the_best_weights_of_one_under_a_chat_template(tmp_path, strategy, is_tied):
    options = [f"--trainer.callbacks{part}" for part in ("+=EarlyStopping", ".monitor=val/loss", ".mode=max")]
    for name in ("alone", "two"):
        base = tiny.save_model(runs.prepare(tmp_path / name) / "base", num_hidden_layers=1, tie_word_embeddings=is_tied)
        tiny.tokenizer(tiny.CHATML).save_pretrained(base)
    with contextlib.chdir(tmp_path / "alone"):
        runs.command(*runs.fit_arguments("Influence", *options))
    run = _fit if strategy == "Spawned DDP" else partial(on_two_ranks, _fit)
    run("Influence", strategy, tmp_path / "two", False, *options)
    runs.assert_same_results(tmp_path / "two" / runs.FIRST, tmp_path / "alone" / runs.FIRST)
    assert json.loads((tmp_path / "two" / runs.FIRST / "adapter/lightning_lora.json").read_text())["best"]["epoch"] == 1


def test_gradients_that_another_run_left_on_a_host_are_not_used(tmp_path):
    first, second = (runs.prepare(tmp_path / f"host_{rank}") for rank in range(2))
    on_two_ranks(_fit, "Influence", "DDP", tmp_path, True, "--seed_everything=1")
    assert list((second / runs.FIRST).glob("gradients/shard_1_*"))
    shutil.rmtree(first / "lightning_logs")
    on_two_ranks(_fit, "Influence", "DDP", tmp_path, True)
    with contextlib.chdir(alone := runs.prepare(tmp_path / "alone")):
        runs.command(*runs.fit_arguments("Influence"))
    runs.assert_same_results(first / runs.FIRST, alone / runs.FIRST)


@pytest.mark.parametrize(
    ("name", "strategy", "options", "rows", "message"),
    [
        ("Fine-tuning", "DDP", [], 12, "data.train differs between rank 0 and rank 1"),
        ("Fine-tuning", STRATEGIES["FSDP2"].replace("false", "true"), [], 13, "Name a shared folder"),
        ("S2L", "FSDP2", ["--active_learning.proxy=null"], 13, "Name a small active_learning.proxy"),
    ],
    ids=["other rows", "a checkpoint in parts", "a proxy that needs sharding"],
)
def test_what_cannot_work_on_two_hosts_is_refused_at_the_start(tmp_path, name, strategy, options, rows, message):
    first, second = (runs.prepare(tmp_path / f"host_{rank}") for rank in range(2))
    tiny.write_jsonl(second / "train.jsonl", tiny.records(rows))
    on_two_ranks(_fit, name, strategy, tmp_path, True, *options)
    assert message in (first / "errors.txt").read_text()
    assert not list(tmp_path.rglob("*.ckpt"))


def test_hosts_with_different_checkpoints_are_refused(tmp_path):
    hosts = [runs.prepare(tmp_path / f"host_{rank}") for rank in range(2)]
    every_epoch = "--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.save_top_k=-1"
    on_two_ranks(_fit, "Fine-tuning", "DDP", tmp_path, True, *every_epoch)
    for host, checkpoint in zip(hosts, sorted(hosts[0].rglob("epoch*.ckpt")), strict=True):
        shutil.copy(checkpoint, host / "last.ckpt")
    on_two_ranks(_fit, "Fine-tuning", "DDP", tmp_path, True, "--ckpt_path=last.ckpt", "--trainer.max_epochs=3")
    assert "Give every machine the same ckpt_path" in (hosts[0] / "errors.txt").read_text()


def test_influence_on_the_result_leads_back_to_the_users_file(alone, monkeypatch):
    name, folder = alone
    monkeypatch.chdir(folder)
    weights = "model_name_or_path" if name == "Pre-training" else "adapter"
    saved = runs.FIRST / ("model" if name == "Pre-training" else "adapter")
    runs.command("influence", f"--config={runs.FIRST}/config.yaml", f"--model.{weights}={saved}")
    with (folder / "lightning_logs/version_1/influence/rows.csv").open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert {line["file"] for line in lines} == {"train.jsonl"}
    if name != "Pre-training":  # Its rows are windows, which have no line.
        records = tiny.records(13)
        assert len(lines) == (8 if name in ("Active learning", "S2L") else 13)
        assert all(line["prompt"] == records[int(line["line"]) - 1]["prompt"] for line in lines)
