"""What a pass keeps in memory, how that is estimated, and what happens when it runs out."""

import contextlib
import io
import weakref
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.devices.activations import activation_bytes_per_token
from lightning_lora.devices.out_of_memory import halving_on_out_of_memory
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import Factors, block_shapes, trainable_parameters
from lightning_lora.gradients.capture import batch_gradients, choose_capture_plan
from lightning_lora.gradients.factors import FactorSums
from lightning_lora.gradients.projection import NO_PROJECTION
from tests.helpers import runs, tiny
from tests.helpers.second_device import on_second_device

_CUDA_MESSAGE = (
    "CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of 23.64 GiB of which 1.20 GiB is "
    "free. If reserved but unallocated memory is large try setting PYTORCH_ALLOC_CONF=expandable_segments:True."
)
_ALL_LINEAR = {"target_modules": "all-linear"}


class PeakMemory(TorchDispatchMode):
    """Measures the most bytes that the tensors made within the context hold at one time, whoever keeps them."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._live = {}

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        given = {id(each.untyped_storage()) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor) and id(storage := result.untyped_storage()) not in given:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self._live.values()))
        return results


def _deep_module(folder, architecture="llama", lora=_ALL_LINEAR, **options):
    base = tiny.save_model(folder, architecture, num_hidden_layers=12, hidden_size=32, intermediate_size=96)
    module = tiny.module(base, lora, **options)
    module.configure_model()
    ids = torch.randint(200, (2, 128))
    labels = ids.masked_fill(torch.arange(128) < 120, -100)
    return module, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def _training_peak(module, batch):
    with PeakMemory() as memory:
        module.train().row_losses(batch).loss.sum().backward()
    return memory.peak


@pytest.mark.parametrize("with_factors", [False, True])
def test_with_checkpointing_a_gradient_pass_takes_the_memory_of_a_training_step(tmp_path, with_factors):
    module, batch = _deep_module(tmp_path, activation_checkpointing=True)
    training = _training_peak(module, batch)
    forward = partial(module.eval().row_losses, batch)
    parameters = trainable_parameters(module)
    plan = choose_capture_plan(module, parameters, forward, 2)
    factors = {name: Factors.zeros(shape, "cpu") for name, shape in block_shapes(parameters).items()}
    with PeakMemory() as memory:
        batch_gradients(plan, forward, NO_PROJECTION, FactorSums(factors) if with_factors else None)
    assert memory.peak <= 1.2 * training < 0.4 * _training_peak(*_deep_module(tmp_path))


@pytest.mark.parametrize("lora", [_ALL_LINEAR, {"use_dora": True}], ids=["batched", "one row at a time"])
def test_checkpointing_in_a_pass_leaves_dropout_off_and_the_gradients_as_they_are(tmp_path, lora):
    results = []
    for is_on in (False, True):
        module, batch = _deep_module(tmp_path, "opt", lora, activation_checkpointing=is_on)  # OPT's layers drop out.
        plan = choose_capture_plan(module.eval(), trainable_parameters(module), partial(module.row_losses, batch), 2)
        first_row = {name: tensor[:1] for name, tensor in batch.items()}
        results.append(batch_gradients(plan, partial(module.row_losses, first_row)).blocks)
        assert not any(layer.training for layer in module.modules())
    assert_close(*results)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_estimate_of_the_activations_is_within_a_factor_of_two(tmp_path, is_checkpointed):
    module, batch = _deep_module(tmp_path, activation_checkpointing=is_checkpointed)
    estimate = activation_bytes_per_token(module) * batch["input_ids"].numel()
    assert 0.5 < estimate / _training_peak(module, batch) < 2


def _rows_per_batch(backend, folder, base, free_bytes, bytes_per_row):
    backend.module.mem_get_info = lambda device: (free_bytes, free_bytes)
    trainer = tiny.trainer(folder, limit_val_batches=1)
    rows = [{"prompt": "k" * 30, "response": "a" * 31}] * 600
    trainer.validate(tiny.module(base), PromptDataModule(rows, rows), verbose=False)
    runner = LightningRunner(trainer)
    return len(runner.plan(runner.train, runner.train.ids, bytes_per_row=bytes_per_row)[0])


def test_the_batches_of_a_pass_follow_the_devices_memory(tmp_path, base):
    cases = [(10**7, 0), (4 * 10**7, 0), (4 * 10**7, 10**6)]
    small, large, with_gradients = (on_second_device(_rows_per_batch, tmp_path, base, *case) for case in cases)
    assert 4 * small <= large <= 4 * small + 3
    assert with_gradients == 2


def _train_without_room(backend, folder, base):
    backend.module.mem_get_info = lambda device: (200_000, 200_000)
    trainer = tiny.trainer(folder, callbacks=[InfluenceScoring("dot")])
    rows = [{"prompt": "k" * 60, "response": "a" * 60}] * 2
    with pytest.raises(InputError, match=r"GPU memory.*activations take.*activation_checkpointing"):
        trainer.fit(tiny.module(base), PromptDataModule(rows, rows))
    return trainer.global_step


def test_activations_that_will_not_fit_are_refused_before_training(tmp_path, base):
    assert on_second_device(_train_without_room, tmp_path, base) == 0


def test_halving_covers_every_row_once_and_keeps_the_smaller_size():
    tried = []

    def work(ids):
        tried.append(len(ids))
        if len(ids) > 2:
            raise torch.OutOfMemoryError
        return sum(ids)

    results = list(halving_on_out_of_memory(work, [[0, 1, 2, 3, 4], [], [5, 6, 7, 8, 9]]))
    assert results == [([0, 1], 1), ([2], 2), ([3, 4], 7), ([], 0), ([5, 6], 11), ([7], 7), ([8, 9], 17)]
    assert tried[:3] == [5, 3, 2]
    with pytest.raises(torch.OutOfMemoryError, match="activation_checkpointing"):
        list(halving_on_out_of_memory(work, [[0, 1, 2]], can_halve=False))


def _limit_rows(module, most, in_backward):
    """Have the module run out of memory in its last layer above ``2 * most`` rows, and in its first above ``most``."""

    def fail(limit, tensor):
        if len(tensor) > limit:
            raise torch.OutOfMemoryError(_CUDA_MESSAGE)

    def hook(limit, _layer, _args, output):
        if not in_backward:
            fail(limit, output)
        elif output.requires_grad:
            output.register_hook(partial(fail, limit))

    module.configure_model()
    first, last = module.model.get_base_model().model.layers
    first.self_attn.v_proj.register_forward_hook(partial(hook, most))
    last.input_layernorm.register_forward_hook(partial(hook, 2 * most))


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("storage", ["none", "float32"])
def test_scores_are_the_same_after_running_out_of_memory(tmp_path, base, train_file, storage, in_backward):
    scores = []
    for most in (100, 3):
        module = tiny.module(base, max_new_tokens=1)
        _limit_rows(module, most, in_backward)
        trainer = tiny.trainer(tmp_path / str(most), callbacks=[InfluenceScoring(storage=storage)])
        trainer.validate(module, PromptDataModule(train_file, tiny.records(3, seed=1)), verbose=False)
        (file,) = (tmp_path / str(most)).rglob("scores.safetensors")
        scores.append(load_file(file))
    assert_close(*scores, atol=1e-4, rtol=1e-3)


def test_running_out_of_memory_in_training_gives_one_message_with_the_options(tmp_path, monkeypatch):
    def fail(*_arguments):
        raise torch.OutOfMemoryError(_CUDA_MESSAGE)

    monkeypatch.setattr("lightning_lora.LoRACausalLM._training_losses", fail)
    monkeypatch.chdir(runs.prepare(tmp_path))
    with contextlib.redirect_stderr(io.StringIO()) as output, pytest.raises(SystemExit, match="1"):
        runs.command(*runs.fit_arguments("Fine-tuning"))
    message = output.getvalue().partition("error: ")[2]
    assert message.startswith("The accelerator has run out of memory. Tried to allocate 2.50 GiB. GPU 0")
    assert message.count("To need less memory") == 1
    assert "data.batch_size" in message
    assert "PYTORCH_ALLOC_CONF" not in message
