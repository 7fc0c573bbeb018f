"""Where a module that is used from Python keeps its weights, and in which type."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from lightning_lora import Distiller
from lightning_lora.datamodules import DistillationDataModule, PromptDataModule
from lightning_lora.training import sharding
from tests.helpers import tiny
from tests.helpers.processes import cpu_options, on_two_ranks
from tests.helpers.second_device import on_second_device

_CASES = {
    "untouched": (lambda module, device, fit: None, "standin", torch.bfloat16),
    "moved": (lambda module, device, fit: module.to(device), "standin", torch.float32),
    "moved and cast": (lambda module, device, fit: module.to(device, torch.float16), "standin", torch.float16),
    "cast": (lambda module, device, fit: module.float(), "standin", torch.float32),
    "kept on the CPU": (lambda module, device, fit: module.cpu().bfloat16(), "cpu", torch.bfloat16),
    "cast once built": (
        lambda module, device, fit: module.configure_model() or module.half(),
        "standin",
        torch.float16,
    ),
    "fit after generating": (
        lambda module, device, fit: module.generate(["k"]) and fit("auto"),
        "standin",
        torch.float32,
    ),
    "after fit": (lambda module, device, fit: fit("auto"), "standin", torch.float32),
    "after fit on the CPU": (lambda module, device, fit: fit("cpu"), "cpu", torch.float32),
    "moved after fit": (lambda module, device, fit: fit("auto") or module.to("cpu"), "cpu", torch.float32),
}


def _place_of_generation(backend, folder, base, case):
    module = tiny.module(base, max_new_tokens=2)

    def fit(accelerator):
        tiny.trainer(folder, accelerator=accelerator, max_steps=1).fit(module, PromptDataModule(tiny.records(2)))

    _CASES[case][0](module, backend.DEVICE, fit)
    module.generate(["klm?"])
    (device_type,) = {tensor.device.type for tensor in (*module.parameters(), *module.buffers())} | {module.device.type}
    assert {weight.dtype for weight in tiny.trained_weights(module).values()} == {torch.float32}
    return device_type, module.model.get_input_embeddings().weight.dtype


@pytest.mark.parametrize("case", _CASES)
def test_a_module_generates_where_it_was_put_or_else_on_the_accelerator(tmp_path, base, case):
    assert on_second_device(_place_of_generation, tmp_path, base, case) == _CASES[case][1:]


def _generate_then_merge(_backend, folder, base):
    module = tiny.module(base, max_new_tokens=2)
    module.generate(["klm?"])
    before = tiny.trained_weights(module)
    module.export(folder, merge=True)
    torch.testing.assert_close(tiny.trained_weights(module), before, atol=0, rtol=0)


def test_generating_first_does_not_round_a_merged_model(tmp_path, base):
    on_second_device(_generate_then_merge, tmp_path, base)
    merged, original = (load_file(f"{folder}/model.safetensors")["lm_head.weight"] for folder in (tmp_path, base))
    torch.testing.assert_close(merged, original, atol=0, rtol=0)


def _devices_of_forward_passes(_backend, folder, base, teacher, file):
    devices = set()

    def note(layer, args):
        if isinstance(layer, torch.nn.Linear):
            devices.add(args[0].device.type)

    torch.nn.modules.module.register_module_forward_pre_hook(note)
    module = tiny.module(base, cls=Distiller, teacher=teacher)
    tiny.trainer(folder, max_steps=1).fit(module, DistillationDataModule(file))
    return devices


def test_a_teacher_never_runs_on_the_cpu(tmp_path, bases, train_file):
    assert on_second_device(_devices_of_forward_passes, tmp_path, bases["llama"], bases["gpt2"], train_file) == {
        "standin"
    }


def _mapped_ranges(path):
    with Path("/proc/self/maps").open() as file:
        spans = [line.split()[0].split("-") for line in file if line.rstrip().endswith(path)]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _check_share_held_while_sharding(folder, base, file):
    module = tiny.module(base)
    shares = []
    fully_shard = sharding.fully_shard

    def measuring(unit, **options):
        mapped = _mapped_ranges("model.safetensors")
        weights = [weight for weight in module.parameters() if not weight.requires_grad]
        local = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in weights]
        copied = [weight for weight in local if not any(weight.data_ptr() in span for span in mapped)]
        shares.append(sum(map(torch.numel, copied)) / sum(map(torch.numel, weights)))
        fully_shard(unit, **options)

    sharding.fully_shard = measuring
    trainer = tiny.trainer(folder, max_steps=1, **cpu_options(2, "fsdp2"))
    trainer.fit(module, PromptDataModule(file))
    assert shares[0] < 0.2
    assert max(shares) < 0.7
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists a process's mappings.")
def test_under_fsdp2_no_rank_ever_has_a_copy_of_the_whole_base(tmp_path, train_file):
    base = tiny.save_model(
        tmp_path / "base", dtype=torch.bfloat16, num_hidden_layers=12, hidden_size=32, intermediate_size=96
    )
    on_two_ranks(_check_share_held_while_sharding, tmp_path, base, train_file)
