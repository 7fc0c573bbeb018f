"""Each cell of the table in docs/clusters.md, against one process."""

import contextlib
import json
import os
import re
import shutil
from functools import cache, partial
from pathlib import Path

import pytest

from tests.helpers import ROOT, runs, tiny
from tests.helpers.marks import soak, soak_except
from tests.helpers.outputs import read_csv
from tests.helpers.processes import on_two_ranks, start_fork_server
from tests.helpers.runs import STRATEGIES

PAGE = (ROOT / "docs/clusters.md").read_text(encoding="utf-8")
TABLE = {
    name: dict(zip(STRATEGIES, cells.split(" | "), strict=True))
    for name, cells in re.findall(r"^\| ([\w -]+) \| yes \| (.*) \|$", PAGE, re.MULTILINE)
}
# Other tests show spawned and sharded runs at work, so of those two columns only the refusals run on every change.
CELLS = [
    (name, strategy) if strategy == "DDP" or TABLE[name][strategy] == "refused" else soak(name, strategy)
    for name in runs.RUNS
    for strategy in STRATEGIES
]


@pytest.fixture(scope="module")
def single_process_run(tmp_path_factory):
    """A function from a kind of run to the working folder in which one process has made that run."""

    @cache
    def run(name):
        folder = runs.prepare(tmp_path_factory.mktemp("alone"))
        with contextlib.chdir(folder):
            runs.command(*runs.fit_arguments(name))
        return folder

    return run


def _fit(name, strategy, folder, is_apart, *options):
    """Where the run keeps no folder in common, each rank works in its own, as on two machines."""
    if strategy == "Spawned DDP":
        start_fork_server()
    if is_apart:
        folder = folder / f"host_{os.environ['LOCAL_RANK']}"
    with contextlib.chdir(folder), contextlib.suppress(SystemExit):
        option = f"--trainer.strategy={STRATEGIES.get(strategy, strategy)}"
        with Path("errors.txt").open("w") as errors, contextlib.redirect_stderr(errors):
            runs.command(*runs.fit_arguments(name, option, "--trainer.devices=2", *options, processes=2))


@pytest.mark.parametrize(("name", "strategy"), CELLS)
def test_two_processes_equal_one_or_are_refused_with_an_alternative(single_process_run, name, strategy, tmp_path):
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
        runs.assert_same_results(first / runs.FIRST_RUN, single_process_run(name) / runs.FIRST_RUN)


@pytest.mark.parametrize("strategy", soak_except(STRATEGIES, "FSDP2"))
@pytest.mark.parametrize("is_tied", [False, soak(True)])
def test_two_processes_end_on_the_best_weights_of_one_under_a_chat_template(tmp_path, strategy, is_tied):
    options = [f"--trainer.callbacks{part}" for part in ("+=EarlyStopping", ".monitor=val/loss", ".mode=max")]
    for name in ("alone", "two"):
        base = tiny.save_model(runs.prepare(tmp_path / name) / "base", num_hidden_layers=1, tie_word_embeddings=is_tied)
        tiny.tokenizer(tiny.CHATML).save_pretrained(base)
    with contextlib.chdir(tmp_path / "alone"):
        runs.command(*runs.fit_arguments("Influence", *options))
    run = _fit if strategy == "Spawned DDP" else partial(on_two_ranks, _fit)
    run("Influence", strategy, tmp_path / "two", False, *options)
    runs.assert_same_results(tmp_path / "two" / runs.FIRST_RUN, tmp_path / "alone" / runs.FIRST_RUN)
    assert (
        json.loads((tmp_path / "two" / runs.FIRST_RUN / "adapter/lightning_lora.json").read_text())["best"]["epoch"]
        == 1
    )


def test_gradients_that_another_run_left_on_a_host_are_not_used(single_process_run, tmp_path):
    first, second = (runs.prepare(tmp_path / f"host_{rank}") for rank in range(2))
    on_two_ranks(_fit, "Influence", "DDP", tmp_path, True, "--seed_everything=1")
    assert list((second / runs.FIRST_RUN).glob("gradients/shard_1_*"))
    shutil.rmtree(first / "lightning_logs")
    on_two_ranks(_fit, "Influence", "DDP", tmp_path, True)
    runs.assert_same_results(first / runs.FIRST_RUN, single_process_run("Influence") / runs.FIRST_RUN)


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


@pytest.mark.parametrize("name", runs.RUNS)
def test_influence_on_the_result_leads_back_to_the_users_file(single_process_run, name, monkeypatch):
    folder = single_process_run(name)
    monkeypatch.chdir(folder)
    weights = "model_name_or_path" if name == "Pre-training" else "adapter"
    saved = runs.FIRST_RUN / ("model" if name == "Pre-training" else "adapter")
    runs.command("influence", f"--config={runs.FIRST_RUN}/config.yaml", f"--model.{weights}={saved}")
    lines = read_csv(folder / "lightning_logs/version_1/influence/rows.csv")
    assert {line["file"] for line in lines} == {"train.jsonl"}
    if name != "Pre-training":  # Its rows are windows, which have no line.
        records = tiny.records(13)
        assert len(lines) == (8 if name in ("Active learning", "S2L") else 13)
        assert all(line["prompt"] == records[int(line["line"]) - 1]["prompt"] for line in lines)
