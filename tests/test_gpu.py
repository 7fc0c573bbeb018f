"""What only a GPU can show. Without one, these are skipped."""

import contextlib
import json

import pytest
import torch
from torch.testing import assert_close

from tests import runs
from tests.processes import on_two_ranks
from tests.runs import STRATEGIES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")]


def _fit(folder, name, *options, processes=1):
    with contextlib.chdir(folder):
        on_gpus = "--trainer.accelerator=cuda", f"--trainer.devices={processes}"
        runs.command(*runs.fit_arguments(name, *on_gpus, *options, processes=processes))


def losses(folder):
    metrics = (json.loads(path.read_text()) for path in sorted(folder.glob("lightning_logs/*/metrics.json")))
    return [found["val/loss"] for found in metrics]


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("name", runs.RUNS)
def test_half_precision_follows_float32(tmp_path, name, precision):
    _fit(runs.prepare(tmp_path), name)
    _fit(tmp_path, name, f"--trainer.precision={precision}")
    full, half = losses(tmp_path)
    assert half == pytest.approx(full, rel=0.05)
    assert all(tensor.isfinite().all() for tensor in runs.results(tmp_path / "lightning_logs/version_1").values())


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
@pytest.mark.parametrize("name", ["Influence", "Federated rounds", "Distillation"])
def test_a_quantised_base_follows_the_whole_one(tmp_path, name, bits):
    _fit(runs.prepare(tmp_path), name)
    _fit(tmp_path, name, f"--model.quantization={bits}", "--trainer.precision=bf16-mixed")
    whole, quantised = losses(tmp_path)
    assert quantised == pytest.approx(whole, rel=0.1)


def _fit_on_two(folder, name, strategy):
    _fit(folder, name, f"--trainer.strategy={STRATEGIES[strategy]}", processes=2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two devices.")
@pytest.mark.parametrize(("name", "strategy"), [*((name, "DDP") for name in runs.RUNS), ("Influence", "FSDP2")])
def test_nccl_equals_one_device(tmp_path, name, strategy):
    _fit(runs.prepare(tmp_path), name)
    on_two_ranks(_fit_on_two, tmp_path, name, strategy)
    assert_close(*(runs.results(folder) for folder in tmp_path.glob("lightning_logs/*")), atol=5e-3, rtol=0)
