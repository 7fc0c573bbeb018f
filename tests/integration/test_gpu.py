"""What only a GPU can show. Without one, these are skipped."""

import contextlib
from functools import partial

import pytest
import torch

from tests.helpers import runs
from tests.helpers.processes import on_two_ranks
from tests.helpers.runs import STRATEGIES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")]


def _fit(folder, name, *options, processes=1):
    with contextlib.chdir(folder):
        on_gpus = "--trainer.accelerator=cuda", f"--trainer.devices={processes}"
        runs.command(*runs.fit_arguments(name, *on_gpus, *options, processes=processes))


def _fit_on_two(folder, name, *options):
    _fit(folder, name, *options, processes=2)


def agreement(folder, name, *options, fit=_fit):
    """The cosine between what training adds to the same weights with the options and without. It is 0 for nothing."""
    _fit(runs.prepare(folder), name, "--model.learning_rate=1e-12")
    option, saved = ("model_name_or_path", "model") if name == "Pre-training" else ("adapter", "adapter")
    start = f"--model.{option}={runs.FIRST_RUN / saved}"
    _fit(folder, name, start)
    fit(folder, name, start, *options)
    found = [runs.read_results(folder / f"lightning_logs/version_{run}") for run in range(3)]
    assert all(tensor.isfinite().all() for tensor in found[2].values())
    weights = sorted(found[0].keys() - {"scores", "train_rows", "query_rows"})
    first, usual, other = (torch.cat([run[name].flatten() for name in weights]) for run in found)
    return torch.cosine_similarity(usual - first, other - first, 0)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("name", runs.RUNS)
def test_half_precision_follows_float32(tmp_path, name, precision):
    assert agreement(tmp_path, name, f"--trainer.precision={precision}") > 0.5


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
@pytest.mark.parametrize("name", ["Influence", "Federated rounds", "Distillation"])
def test_a_quantised_base_follows_the_whole_one(tmp_path, name, bits):
    assert agreement(tmp_path, name, f"--model.quantization={bits}", "--trainer.precision=bf16-mixed") > 0.3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two devices.")
@pytest.mark.parametrize(("name", "strategy"), [*((name, "DDP") for name in runs.RUNS), ("Influence", "FSDP2")])
def test_nccl_equals_one_device(tmp_path, name, strategy):
    option = f"--trainer.strategy={STRATEGIES[strategy]}"
    assert agreement(tmp_path, name, option, fit=partial(on_two_ranks, _fit_on_two)) > 0.99
