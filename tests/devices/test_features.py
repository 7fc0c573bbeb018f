"""Each feature's shortest run on a second device, beside the same run on the CPU."""

import contextlib
import csv
import json

import pytest
import torch
import yaml
from jsonargparse import Namespace
from torch.testing import assert_close

from lightning_lora.cli import defaults
from lightning_lora.devices import capabilities
from tests.helpers import runs, tiny
from tests.helpers.marks import soak
from tests.helpers.second_device import on_second_device

_SCORED = "Influence"
_KINDS = {
    "classify": "--model.model_name_or_path=bert --data.text_column=prompt --data.label_column=kind",
    "seq2seq": "--model.model_name_or_path=t5",
}


def _command(_backend, folder, *arguments):
    with contextlib.chdir(folder):
        runs.command(*arguments)


def _on_both(folder, *arguments):
    """Run a command in float32 on the CPU and on the device, and return the two runs' folders."""
    _command(None, folder, *arguments, "--trainer.accelerator=cpu")
    on_second_device(_command, folder, *arguments, "--trainer.accelerator=auto", "--trainer.precision=32-true")
    return folder / "lightning_logs/version_0", folder / "lightning_logs/version_1"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, "") for name in runs.RUNS),
        (_SCORED, "--influence.storage=none --influence.projection=4 --model.activation_checkpointing=true"),
        (_SCORED, "--influence.estimator=[dot,datainf,tracin_adam,repsim] --influence.storage=none"),
        ("Fine-tuning", "--gradients.during_training=true --trainer.accumulate_grad_batches=2"),
        soak("Active learning", "--active_learning.strategy=badge"),
        soak("Federated rounds", "--federated.aggregator=flora"),
        soak("Distillation", "--model.schedule=dataset"),
    ],
)
def test_a_run_on_the_device_equals_that_on_the_cpu(tmp_path, name, options):
    # Sampled answers would differ, because the device has a generator of its own.
    greedy = ["--model.sampling.temperature=0"] if name == "Distillation" and not options else []
    arguments = runs.fit_arguments(name, *options.split(), *greedy)
    on_cpu, on_device = _on_both(runs.prepare(tmp_path), *arguments)
    runs.assert_same_results(on_device, on_cpu)


@pytest.mark.parametrize("preset", _KINDS)
def test_other_kinds_of_model_train_and_score_as_on_the_cpu(tmp_path, preset):
    runs.prepare(tmp_path)
    tiny.save_model(tmp_path / "bert", "bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    tiny.save_model(tmp_path / "t5", "t5", dropout_rate=0)
    files = "--data.train=train.jsonl", "--data.validation=validation.jsonl"
    arguments = "fit", f"--config={preset}", "--config=influence", *_KINDS[preset].split(), *files
    on_cpu, on_device = _on_both(tmp_path, *arguments, "--trainer.max_epochs=1")
    runs.assert_same_results(on_device, on_cpu)


def test_the_audit_gives_the_suspicions_of_the_cpu(tmp_path):
    tiny.write_jsonl(runs.prepare(tmp_path) / "many.jsonl", tiny.records(60))
    folders = _on_both(tmp_path, "audit", "--model.model_name_or_path=base", "--data.train=many.jsonl")
    suspicions = []
    for folder in folders:
        with (folder / "audit/rows.csv").open(encoding="utf-8-sig") as file:
            suspicions.append(torch.tensor([float(line["suspicion"]) for line in csv.DictReader(file)]))
    assert_close(*suspicions, atol=1e-3, rtol=0)


def _fit_then_use(_backend, folder):
    with contextlib.chdir(folder):
        runs.command(*runs.fit_arguments(_SCORED, "--trainer.accelerator=auto"))
        adapter = f"--model.adapter={runs.FIRST_RUN / 'adapter'}"
        runs.command("ask", runs.FIRST_RUN, "--prompt=klm?")
        runs.command("generate", adapter, "--prompt=klm?", "--model.max_new_tokens=2")
        runs.command("predict", adapter, "--data.predict=validation.jsonl", "--model.max_new_tokens=2")
        runs.command("export", adapter, "--merge", "--output=merged")


def test_bfloat16_is_the_default_and_is_recorded_but_a_merge_keeps_float32(tmp_path):
    on_second_device(_fit_then_use, runs.prepare(tmp_path))
    run = tmp_path / runs.FIRST_RUN
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["precision"] == "bf16-mixed"
    assert json.loads((run / "adapter/lightning_lora.json").read_text())["dtype"] == "bfloat16"
    assert json.loads((tmp_path / "merged/config.json").read_text())["dtype"] == "float32"
    assert all(tensor.dtype == torch.float32 for name, tensor in runs.read_results(run).items() if "lora" in name)


def _fit_without_bfloat16(backend, folder):
    backend.module.is_bf16_supported = lambda including_emulation=True: including_emulation
    _command(backend, folder, *runs.fit_arguments("Fine-tuning", "--trainer.accelerator=auto"))


def test_a_device_that_only_emulates_bfloat16_stays_in_float32(tmp_path):
    on_second_device(_fit_without_bfloat16, runs.prepare(tmp_path))
    assert json.loads((tmp_path / runs.FIRST_RUN / "adapter/lightning_lora.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize(
    ("devices", "strategy", "expected"),
    [
        ("auto", "auto", None),
        (2, "ddp", "bf16-mixed"),
        ([2], "auto", None),
        ("1,", "auto", "bf16-mixed"),
        (1, "ddp_fork", None),
    ],
)
def test_the_default_precision_follows_the_gpus_that_are_chosen(monkeypatch, devices, strategy, expected):
    monkeypatch.setattr(defaults, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(defaults, "has_fast_bfloat16", capabilities.has_fast_bfloat16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(9, 0), (8, 6), (7, 5)][device.index])
    assert defaults._default_precision(Namespace(accelerator="auto", devices=devices, strategy=strategy)) == expected


def test_a_question_to_a_run_in_float32_is_scored_in_float32(tmp_path):
    _command(None, runs.prepare(tmp_path), *runs.fit_arguments(_SCORED))
    on_second_device(_command, tmp_path, "ask", runs.FIRST_RUN, "--prompt=klm?", "--trainer.accelerator=auto")
    config = yaml.safe_load((tmp_path / "lightning_logs/version_1/config.yaml").read_text())
    assert config["trainer"]["precision"] == "32-true"


def _refusals(backend):
    on_device = torch.ones(2, device=backend.DEVICE)
    attempts = [
        lambda: on_device + torch.ones(2),
        lambda: on_device.numpy(),
        lambda: torch.ones(2)[on_device.long()],
        lambda: on_device.normal_(generator=torch.Generator()),
    ]
    for attempt in attempts:
        with pytest.raises((RuntimeError, TypeError)):
            attempt()
    backend.waits.clear()
    on_device.sum().item()
    on_device.nonzero()
    torch.ones(2).to(backend.DEVICE, non_blocking=True)
    torch.ones(2).pin_memory().to(backend.DEVICE, non_blocking=True)
    return [wait.rpartition(") ")[2] for wait in backend.waits]


def test_the_device_refuses_what_cuda_does_and_counts_its_waits():
    assert on_second_device(_refusals) == ["item", "nonzero", "from pageable memory"]
