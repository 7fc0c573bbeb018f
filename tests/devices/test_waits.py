"""How often the host waits for an accelerator, and how much crosses between them."""

import threading
from itertools import pairwise

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from transformers import T5Model

from lightning_lora import CATLanguageModel, Distiller, LoRAPreferenceLM
from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.datamodules import (
    DistillationDataModule,
    PreferenceDataModule,
    PromptDataModule,
    RowDataModule,
    TokenDataModule,
)
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.devices.transfers import move_together, on_host, send
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.gradients import collection
from tests.helpers import tiny
from tests.helpers.second_device import on_second_device


def _module_and_data(name, bases, file):
    if name == "distillation":
        module = tiny.module(bases["llama"], cls=Distiller, teacher=bases["gpt_neox"])
        return module, DistillationDataModule(file, batch_size=2)
    if name == "preference":
        return tiny.module(bases["llama"], cls=LoRAPreferenceLM), PreferenceDataModule(tiny.pairs(21), batch_size=2)
    if name == "cat":
        module = CATLanguageModel(context=16, layers=1, width=16, mlp_width=16, chunk_sizes=[2, 4])
        return module, TokenDataModule(file, batch_size=2)
    kind = tiny.KINDS[name]
    return tiny.module(bases[kind.base], cls=kind.module), kind.data(file, batch_size=2)


def _waits_by_update(backend, folder, name, bases, file, precision):
    marks = {}
    marking = LambdaCallback(
        on_train_batch_start=lambda trainer, *_: marks.setdefault(trainer.global_step, len(backend.waits))
    )
    options = {"max_steps": 4, "accumulate_grad_batches": 2, "gradient_clip_val": 1, "log_every_n_steps": 1}
    options |= {"logger": True, "enable_progress_bar": True, "precision": precision, "callbacks": [marking]}
    module, data = _module_and_data(name, bases, file)
    tiny.trainer(folder, **options).fit(module, data)
    return [backend.waits[start:end] for start, end in pairwise(marks.values())][1:]


@pytest.mark.parametrize(
    ("name", "precision", "allowed"),
    [
        *((name, "bf16-mixed", 1) for name in [*tiny.KINDS, "preference", "distillation", "cat"]),
        ("causal", "16-mixed", 2),  # The second is the gradient scaler's own.
    ],
)
def test_an_update_of_several_batches_waits_once(tmp_path, bases, train_file, name, precision, allowed):
    if name == "seq2seq" and not T5Model._supports_sdpa:
        pytest.skip("In this version of transformers, T5's attention copies a constant from the host for each mask.")
    folders = {architecture: bases[architecture] for architecture in ("llama", "gpt_neox", "t5", "bert")}
    updates = on_second_device(_waits_by_update, tmp_path, name, folders, train_file, precision)
    assert [len(waits) for waits in updates] == [allowed, allowed], updates


def _scoring_traffic(backend, folder, base, rows, options):
    """Return the waits and the bytes copied while the rows are scored, and the number of batches of gradients."""
    batches = []
    usual = collection.batch_gradients
    collection.batch_gradients = lambda *arguments: batches.append(1) or usual(*arguments)
    data = PromptDataModule(tiny.records(rows), tiny.records(2, seed=1))
    module = tiny.module(base, {"r": 32, "target_modules": "all-linear"}, max_new_tokens=1)
    scoring = InfluenceScoring(tokens_per_batch=40, audit=False, **options)
    tiny.trainer(folder, callbacks=[scoring]).validate(module, data, verbose=False)
    values = sum(weight.numel() for weight in tiny.trained_weights(module).values())
    return len(backend.waits), sum(backend.copies), len(batches), values


@pytest.mark.parametrize(
    "options", [{"storage": "none"}, {"storage": "none", "estimator": "dot"}, {"storage": "float32"}], ids=str
)
def test_a_further_batch_of_scoring_waits_once_and_its_gradients_stay_on_the_device(tmp_path, base, options):
    few, many = (on_second_device(_scoring_traffic, tmp_path / str(rows), base, rows, options) for rows in (12, 36))
    waits, copied, batches, _ = (after - before for before, after in zip(few, many, strict=True))
    assert 0 < waits <= batches
    bytes_per_row = 4 * many[-1]
    assert (copied < bytes_per_row) == (options["storage"] == "none")


def _client_copies(backend, base):
    view = LoRAView(tiny.built_module(base).to(backend.DEVICE))
    backend.copies.clear()
    arrays = {name: tensor + 1 for name, tensor in view.read().items()}
    view.write(arrays, view.scales)
    copies = len(backend.copies)
    torch.testing.assert_close(view.read(), arrays)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in view.read().values())
    return copies


def test_a_clients_adapter_crosses_in_one_copy_each_way(base):
    assert on_second_device(_client_copies, base) == 2


def _preparing_threads(backend, folder, base, file):
    threads = {"ours": set(), "theirs": set()}
    pinned = []
    usual = TokenizedRows.batch
    TokenizedRows.batch = lambda *arguments: threads["ours"].add(threading.current_thread()) or usual(*arguments)
    module = tiny.module(base)
    module.on_before_batch_transfer = lambda batch, _: pinned.append(batch["input_ids"].is_pinned()) or batch
    tiny.trainer(folder).fit(module, PromptDataModule(file))

    def collate(_items):
        threads["theirs"].add(threading.current_thread())
        return dict.fromkeys(("input_ids", "labels"), torch.ones(1, 4).long())

    tiny.trainer(folder).fit(module, RowDataModule(range(4), collate_fn=collate))
    return all(pinned), {owner: used == {threading.main_thread()} for owner, used in threads.items()}


def test_batches_are_pinned_and_only_our_own_are_made_in_another_thread(tmp_path, base, train_file):
    assert on_second_device(_preparing_threads, tmp_path, base, train_file) == (True, {"ours": False, "theirs": True})


def _check_transfers(backend):
    original = torch.arange(4)
    sent = send(original, backend.DEVICE)
    assert on_host(sent).tolist() == [0, 1, 2, 3]
    assert not backend.waits
    sent[0] = 7
    assert on_host(sent).tolist() == [7, 1, 2, 3]
    sent = send(original, backend.DEVICE)
    original[1] = 9
    assert on_host(sent).tolist() == [0, 1, 2, 3]

    tensors = {"a": torch.rand(2, 3).T, "b": torch.arange(3), "empty": torch.empty(0, 2), "scalar": torch.rand(())}
    moved = move_together(tensors, backend.DEVICE)
    assert {tensor.device for tensor in moved.values()} == {backend.DEVICE}
    torch.testing.assert_close(move_together(moved, torch.device("cpu")), tensors)


def test_transfers_keep_the_values_and_a_changed_tensor_is_read_again():
    on_second_device(_check_transfers)
