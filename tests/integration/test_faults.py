"""Runs that are killed, stopped or starved leave whole files, and go on to the result of an unbroken run."""

import contextlib
import errno
import itertools
import json
import os
import random
import re
import resource
import shlex
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.distributed import DistBackendError
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

from lightning_lora.callbacks import ActiveLearning, FederatedRounds, InfluenceScoring
from lightning_lora.cli.lightning_messages import plain_lightning_errors
from lightning_lora.datamodules import PromptDataModule
from tests.helpers import runs, tiny
from tests.helpers.marks import soak, soak_except
from tests.helpers.processes import exit_code, exit_codes_on_two_ranks, start_process

IN_EVERY_RUN = [("Influence", 0), ("Federated rounds", 0)]
KILLS = [(name, seed) if (name, seed) in IN_EVERY_RUN else soak(name, seed) for name in runs.RUNS for seed in range(20)]


def _run(folder, arguments, moment=None, signal_number=signal.SIGKILL, most_bytes=None):
    """A moment comes after each update, and before each rename or removal under the run's folder, and when a file
    there has been opened and is still empty.
    """
    moments = 0

    def count(*_, opened=None):
        nonlocal moments
        if (moments := moments + 1) == moment and os.environ.get("LOCAL_RANK") != "0":
            if opened:
                Path(opened).write_bytes(b"")
            os.kill(os.getpid(), signal_number)

    def listen(event, args):
        is_change = event in ("os.rename", "os.remove") or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and "lightning_logs" in str(args[0]) and "events.out" not in str(args[0]):
            count(opened=args[0] if event == "open" else None)

    os.chdir(folder)
    sys.stderr = Path(f"errors{os.environ.get('LOCAL_RANK', '')}.txt").open("w", buffering=1)  # noqa: SIM115
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(listen)
    register_optimizer_step_post_hook(count)
    if most_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    runs.command(*arguments)
    Path("moments.txt").write_text(str(moments))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A kind of run -> its results, and its numbers of updates and of moments."""

    class Runs(dict):
        def __missing__(self, name):
            folder = runs.prepare(tmp_path_factory.mktemp("unbroken"))
            assert exit_code(start_process(_run, folder, runs.fit_arguments(name))) == 0
            steps = max(torch.load(path)["global_step"] for path in (folder / runs.FIRST_RUN).glob("*/*.ckpt"))
            self[name] = runs.read_results(folder / runs.FIRST_RUN), steps, int((folder / "moments.txt").read_text())
            return self[name]

    return Runs()


def assert_goes_on(folder, name, expected, steps):
    """As docs/clusters.md says to: from the newest checkpoint, or from the start if there is none."""
    runs.assert_no_partial_files(folder / "lightning_logs")
    with contextlib.chdir(folder):
        has_rounds = name in ("Active learning", "S2L", "Federated rounds")
        checkpoints = [*runs.FIRST_RUN.glob("[sf]*/round.ckpt" if has_rounds else "checkpoints/[!.]*.ckpt")]
        arguments = runs.fit_arguments(name)
        if checkpoints:
            newest = max(checkpoints, key=lambda path: torch.load(path)["global_step"])
            arguments = ["fit", f"--config={runs.FIRST_RUN}/config.yaml", f"--ckpt_path={newest}"]
        if checkpoints and torch.load(newest)["global_step"] == steps:
            if name == "Influence":
                runs.command("influence", *arguments[1:], "--trainer.default_root_dir=again")
            output = "again" / runs.FIRST_RUN / ("model" if name == "Pre-training" else "adapter")
            runs.command("export", *arguments[1:], f"--output={output}")
        else:
            runs.command(*arguments, "--trainer.default_root_dir=again")
    assert_close(runs.read_results(folder / "again" / runs.FIRST_RUN), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("name", "seed"), KILLS)
def test_a_kill(unbroken, tmp_path, name, seed):
    *expected, moments = unbroken[name]
    moment = random.Random(seed).randint(1, moments)
    assert exit_code(start_process(_run, runs.prepare(tmp_path), runs.fit_arguments(name), moment)) == -signal.SIGKILL
    assert_goes_on(tmp_path, name, *expected)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ({"signal_number": signal.SIGTERM}, 143, "error: The run was told to stop"),
        ({"signal_number": signal.SIGINT}, 1, ""),
        ({"moment": None, "most_bytes": 12_000}, 2, "Make room"),
    ],
    ids=["SIGTERM", "Ctrl-C", "full disk"],
)
@pytest.mark.parametrize("name", soak_except(runs.RUNS, "Influence"))
def test_a_stop_or_a_full_disk(unbroken, tmp_path, name, options, code, message):
    *expected, moments = unbroken[name]
    run = partial(_run, **{"moment": moments // 2} | options)
    assert exit_code(start_process(run, runs.prepare(tmp_path), runs.fit_arguments(name))) == code
    errors = (tmp_path / "errors.txt").read_text()
    assert message in errors
    assert "Traceback" not in errors
    assert_goes_on(tmp_path, name, *expected)


def _with_full_event_file(folder):
    write = RecordWriter.write

    def write_until_full(self, data):
        if b"loss" in data:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(self, data)

    RecordWriter.write = write_until_full
    _run(folder, runs.fit_arguments("Fine-tuning"))


def test_a_full_disk_under_tensorboard_gives_one_message(tmp_path):
    assert exit_code(start_process(_with_full_event_file, runs.prepare(tmp_path))) == 2
    errors = (tmp_path / "errors.txt").read_text()
    assert errors.count("No space left on device") == errors.count("Make room") == 1
    assert "Traceback" not in errors


def advice_in(errors):
    return shlex.split(re.search(r"^  lightning-lora (.*)", errors, re.MULTILINE)[1])


def follow_advice(folder, errors):
    """Run the command that a stopped run has named."""
    with contextlib.chdir(folder):
        runs.command(*advice_in(errors))
    return runs.read_results(folder / runs.FIRST_RUN.with_name("version_1"))


def _stopped_in_an_update(folder, arguments, update, rank="0"):
    updates = itertools.count(1)

    def stop(*_):
        if next(updates) == update and os.environ.get("LOCAL_RANK", "0") == rank:
            os.kill(os.getpid(), signal.SIGTERM)

    register_optimizer_step_post_hook(stop)
    _run(folder, arguments)


@pytest.mark.parametrize("update", [1, 5])
@pytest.mark.parametrize("name", soak_except(runs.RUNS, "Federated rounds"))
def test_the_advice_after_sigterm_is_true(unbroken, tmp_path, name, update):
    update = 2 if update > 1 and name in ("Active learning", "S2L") else update
    assert (
        exit_code(start_process(_stopped_in_an_update, runs.prepare(tmp_path), runs.fit_arguments(name), update)) == 143
    )
    errors = (tmp_path / "errors.txt").read_text()
    if (name, update) in (("Federated rounds", 1), ("S2L", 1), ("S2L", 2)):
        assert "--ckpt_path" not in errors
    else:
        assert_close(follow_advice(tmp_path, errors), unbroken[name][0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("strategy", "rank"), [("DDP", "1"), soak("FSDP2", "0")])
def test_sigterm_to_one_rank_stops_both_with_a_checkpoint(unbroken, tmp_path, strategy, rank):
    option = f"--trainer.strategy={runs.STRATEGIES[strategy]}"
    arguments = runs.fit_arguments("Influence", option, "--trainer.devices=2", processes=2)
    assert exit_codes_on_two_ranks(_stopped_in_an_update, runs.prepare(tmp_path), arguments, 2, rank) == [143, 143]
    advice = advice_in((tmp_path / "errors0.txt").read_text())
    assert advice[-1].endswith("stopped-step=2.ckpt")
    assert exit_codes_on_two_ranks(_run, tmp_path, advice) == [0, 0]
    assert_close(
        runs.read_results(tmp_path / "lightning_logs/version_1"), unbroken["Influence"][0], atol=5e-5, rtol=1e-3
    )


def _stopped_while_scoring(folder, arguments):
    score = InfluenceScoring._run

    def score_after_signal(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        score(*arguments)

    InfluenceScoring._run = score_after_signal
    _run(folder, arguments)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Influence", ""),
        ("Influence", "--influence.estimator=tracin"),
        ("Influence", "--influence.every_n_epochs=1"),
        ("Active learning", "--config=influence"),
    ],
)
def test_the_advice_after_sigterm_in_scoring_gives_the_scores(tmp_path, name, options):
    arguments = runs.fit_arguments(name, "--model.max_new_tokens=1", *options.split())
    assert exit_code(start_process(_stopped_while_scoring, runs.prepare(tmp_path), arguments)) == 143
    assert not list(tmp_path.rglob("scores.safetensors"))
    errors = (tmp_path / "errors.txt").read_text()
    has_training_ended = "every_n_epochs" not in options
    assert ("Training had ended" in errors) == has_training_ended
    assert bool(re.search(r"Training had ended.*lightning-lora influence", errors, re.DOTALL)) == has_training_ended
    runs.assert_no_partial_files(tmp_path / "lightning_logs")
    assert (tmp_path / runs.FIRST_RUN / "metrics.json").exists() == has_training_ended
    with contextlib.chdir(tmp_path):
        runs.command(*advice_in(errors))
        runs.command(*arguments)
        assert_close(*(load_file(f"lightning_logs/version_{run}/influence/scores.safetensors") for run in (1, 2)))


def test_a_run_that_was_stopped_in_scoring_goes_on_from_its_checkpoint(unbroken, tmp_path):
    assert (
        exit_code(start_process(_stopped_while_scoring, runs.prepare(tmp_path), runs.fit_arguments("Influence"))) == 143
    )
    assert_goes_on(tmp_path, "Influence", *unbroken["Influence"][:2])


@pytest.mark.soak
def test_a_read_only_folder_is_named(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("This machine allows no mount namespaces.")
    script = 'mkdir lightning_logs && mount -t tmpfs -o ro none lightning_logs && "$0" -m lightning_lora "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, sys.executable, *runs.fit_arguments("Fine-tuning")]
    done = subprocess.run(command, cwd=runs.prepare(tmp_path), capture_output=True, text=True, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert re.search(r"^error: .*lightning_logs", done.stderr, re.MULTILINE)


def test_a_failure_of_nccl_is_shown_with_its_cause(capsys):
    error = DistBackendError("NCCL error in: utils.cpp:94, invalid usage\nLast error:\nDuplicate GPU detected")
    with pytest.raises(SystemExit, match="1"), plain_lightning_errors():
        raise error
    message = capsys.readouterr().err
    assert "Duplicate GPU detected" in message
    assert "died" not in message


def test_when_a_rank_dies_the_other_stops_with_a_message(tmp_path):
    arguments = runs.fit_arguments("Fine-tuning", "--config=ddp", "--trainer.devices=2", processes=2)
    assert exit_codes_on_two_ranks(_run, runs.prepare(tmp_path), arguments, 6) == [1, -signal.SIGKILL]
    assert "error: Another process has died" in (tmp_path / "errors0.txt").read_text()
    runs.assert_no_partial_files(tmp_path / "lightning_logs")


@pytest.mark.parametrize(
    ("option", "message"),
    [("--model.learning_rate=1e30", "is not finite in update 2"), ("--trainer.default_root_dir=/proc/runs", "/proc")],
    ids=["a loss that is not finite", "a folder that cannot be written"],
)
def test_what_cannot_go_on_stops_with_a_message_and_saves_no_weights(tmp_path, monkeypatch, capsys, option, message):
    monkeypatch.chdir(runs.prepare(tmp_path))
    with pytest.raises(SystemExit, match="2"):
        runs.command(*runs.fit_arguments("Fine-tuning", option))
    assert message in capsys.readouterr().err
    assert not [*tmp_path.glob("lightning_logs/*/adapter"), *tmp_path.rglob("*.ckpt")]


@pytest.mark.parametrize("is_named", [False, True])
def test_two_runs_that_start_together_never_share_a_folder(tmp_path, is_named):
    logger = {"class_path": "TensorBoardLogger", "init_args": {"save_dir": ".", "version": 0}}
    arguments = runs.fit_arguments("Fine-tuning", *[f"--trainer.logger={json.dumps(logger)}"] * is_named)
    runs.prepare(tmp_path)
    processes = [start_process(_run, tmp_path, arguments) for _ in range(2)]
    assert sorted(map(exit_code, processes)) == [0, 2 if is_named else 0]
    assert len(list(tmp_path.glob("lightning_logs/*/adapter"))) == (1 if is_named else 2)


@pytest.mark.soak
@pytest.mark.parametrize(
    "rounds", [FederatedRounds("fedhft", 3, 150), ActiveLearning("entropy", 150, 2, 1, 1)], ids=["federated", "active"]
)
def test_many_rounds_do_not_grow_in_memory_or_open_files(base, validation_file, tmp_path, rounds):
    seen, process = [], psutil.Process()
    watch = LambdaCallback(on_train_epoch_start=lambda *_: seen.append((process.memory_info().rss, process.num_fds())))
    data = PromptDataModule(tiny.records(160), validation_file, batch_size=80)
    tiny.trainer(tmp_path, max_epochs=None, callbacks=[rounds, watch]).fit(tiny.module(base), data)
    (early, files), (late, later_files) = (map(min, zip(*part, strict=True)) for part in (seen[50:75], seen[125:]))
    assert later_files <= files
    assert late < 1.03 * early
