"""What we store is refused for another base or another data set, and opens for the same one in any form."""

import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file, save_file
from torch.utils.data import default_collate

from lightning_lora import Distiller, LoRACausalLM
from lightning_lora.callbacks import ActiveLearning, FederatedRounds, InfluenceScoring, LossTrajectories
from lightning_lora.datamodules import DistillationDataModule, PromptDataModule, RowDataModule
from lightning_lora.datamodules.batching.dataset_rows import DatasetRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.identity import is_same_base, sample_tensors
from tests.helpers import runs, tiny
from tests.helpers.external import ScheduledClassifier, loss_fn

pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using", "ignore:The dirpath has changed")


def changed(base, folder, change):
    """A copy of the base, each of whose tensors went through `change(name, tensor)`."""
    path = shutil.copytree(base, folder) / "model.safetensors"
    save_file({name: change(name, tensor).clone() for name, tensor in load_file(path).items()}, path)
    return str(folder)


def sibling(base, folder):
    """As if it had been fine-tuned a little, in its attention's queries alone."""
    return changed(
        base, folder, lambda name, w: w * 1.02 if any(f".{q}." in name for q in ("q_proj", "q", "query")) else w
    )


def test_rounding_is_no_difference_and_a_small_change_is():
    weights = torch.randn(200, 9, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 2, 200)[:, None]

    def sample(weights):
        return sample_tensors((str(index), row) for index, row in enumerate(weights))

    forms = [weights.double(), weights.half(), weights.bfloat16(), weights.half().bfloat16(), weights.bfloat16().half()]
    assert all(is_same_base(sample(first), sample(second)) for first in forms for second in forms)
    assert not is_same_base(sample(weights), sample(torch.cat([weights[:-1], weights[-1:] * 1.02])))


def test_another_base_is_refused_and_the_same_one_opens_in_any_form(kind, train_file, tmp_path):
    data, checkpoint, adapter = kind.data(train_file), tmp_path / "last.ckpt", tmp_path / "version_0/adapter"
    (trainer := tiny.trainer(tmp_path)).fit(tiny.module(kind.base, cls=kind.module), data)
    trainer.save_checkpoint(checkpoint)
    other = sibling(kind.base, tmp_path / "other")
    with pytest.raises(InputError, match=r"checkpoint was trained on a base with other weights.*allow_other_base"):
        tiny.trainer(tmp_path, max_epochs=2).fit(tiny.module(other, cls=kind.module), data, ckpt_path=checkpoint)
    with pytest.raises(InputError, match="other weights"):
        kind.module.load_from_checkpoint(checkpoint, model_name_or_path=other)
    with pytest.raises(InputError, match=r"model.adapter is .* other weights.*allow_other_base"):
        kind.module(other, adapter).export(tmp_path / "merged", merge=True)

    rounded = changed(kind.base, tmp_path / "rounded", lambda _, weights: weights.half())
    kind.module.load_from_checkpoint(checkpoint, model_name_or_path=rounded)
    tiny.trainer(tmp_path, precision="bf16-mixed").validate(kind.module(rounded, adapter), data, verbose=False)

    kind.module(other, adapter, allow_other_base=True).export(tmp_path / "moved")
    kind.module(adapter=tmp_path / "moved").configure_model()
    with pytest.raises(InputError, match="other weights"):
        kind.module(kind.base, tmp_path / "moved").configure_model()


@pytest.mark.parametrize("quantization", ["8bit", "4bit"])
def test_quantising_a_base_neither_changes_nor_hides_which_it_is(base, tmp_path, quantization):
    pytest.importorskip("bitsandbytes")
    tiny.built_module(base, quantization=quantization).export(adapter := tmp_path / "adapter")
    LoRACausalLM(adapter=adapter, quantization="none").configure_model()
    with pytest.raises(InputError, match="other weights"):
        LoRACausalLM(sibling(base, tmp_path / "other"), adapter).configure_model()


def test_a_quantised_base_in_pytorchs_own_format_is_known_too(base, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.built_module(base).export(adapter := tmp_path / "adapter")
    for folder in (shutil.copytree(base, tmp_path / "same"), Path(sibling(base, tmp_path / "other"))):
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    LoRACausalLM(tmp_path / "same", adapter, quantization="4bit").configure_model()
    with pytest.raises(InputError, match="other weights"):
        LoRACausalLM(tmp_path / "other", adapter, quantization="4bit").configure_model()


def test_the_command_line_does_not_merge_into_another_base(base, tmp_path, capsys):
    tiny.built_module(base).export(tmp_path / "adapter")
    other = sibling(base, tmp_path / "other")
    export = ["export", "--merge", f"--model.adapter={tmp_path}/adapter", f"--model.model_name_or_path={other}"]
    with pytest.raises(SystemExit, match="2"):
        runs.command(*export, f"--output={tmp_path}/merged")
    assert "set model.allow_other_base to true" in capsys.readouterr().err
    runs.command(*export, f"--output={tmp_path}/merged", "--model.allow_other_base=true")


def test_stores_snapshots_and_rounds_are_refused_for_another_base(base, train_file, validation_file, tmp_path):
    data, other = PromptDataModule(train_file, validation_file), sibling(base, tmp_path / "other")
    callbacks = [InfluenceScoring("dot", store=tmp_path / "store"), ModelCheckpoint(tmp_path / "checkpoints")]
    tiny.trainer(tmp_path, callbacks=callbacks, enable_checkpointing=True).fit(
        tiny.module(base, max_new_tokens=1), data
    )
    moved = LoRACausalLM(other, tmp_path / "version_0/adapter", allow_other_base=True)
    for scoring in (callbacks[0], InfluenceScoring("tracin", checkpoints=tmp_path / "checkpoints")):
        with pytest.raises(InputError, match="another base"):
            tiny.trainer(tmp_path, callbacks=[scoring]).validate(moved, data, verbose=False)

    rounds = FederatedRounds("fedavg", 2, 1, contribution=False)
    tiny.trainer(tmp_path, callbacks=[rounds]).fit(tiny.module(base), PromptDataModule(train_file))
    with pytest.raises(InputError, match="base with other weights"):
        rounds.export(tiny.module(other), tmp_path / "client", client=0)


def test_a_teachers_answers_are_kept_for_that_teacher_alone(base, train_file, tmp_path, monkeypatch):
    sampled, sample = [], Distiller._sample
    monkeypatch.setattr(Distiller, "_sample", lambda *args: sampled.append(1) or sample(*args))

    def samples(teacher, epochs, checkpoint=None):
        sampled.clear()
        module = tiny.module(base, cls=Distiller, teacher=str(teacher), schedule="sequence", max_new_tokens=2)
        trainer = tiny.trainer(tmp_path, max_epochs=epochs)
        trainer.fit(module, DistillationDataModule(train_file, batch_size=32), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return bool(sampled)

    assert samples(shutil.copytree(base, tmp_path / "first/teacher"), 1)
    assert not samples(base, 2, tmp_path / "1.ckpt")
    assert samples(sibling(base, tmp_path / "second/teacher"), 2, tmp_path / "1.ckpt")


def test_a_teachers_adapter_is_refused_on_another_base(base, train_file, tmp_path):
    tiny.built_module(base).export(tmp_path / "adapter")
    options = {"teacher": sibling(base, tmp_path / "other"), "teacher_adapter": str(tmp_path / "adapter")}
    with pytest.raises(InputError, match=r"model.teacher_adapter is .* other weights"):
        tiny.trainer(tmp_path).fit(tiny.module(base, cls=Distiller, **options), DistillationDataModule(train_file))


@pytest.mark.parametrize(
    ("checkpoint", "message"), [("step=1", "middle of an epoch"), ("step=3", "other training rows")]
)
def test_a_users_data_set_is_known_by_its_content(tmp_path, checkpoint, message):
    def fit(seed, *callbacks, **options):
        inputs = torch.randn(9, 4, generator=torch.Generator().manual_seed(seed))
        data = RowDataModule([(row, index % 3) for index, row in enumerate(inputs)], batch_size=3)
        callbacks = [*callbacks, *[LossTrajectories(2, loss_fn=loss_fn)] * (checkpoint == "step=3")]
        trainer = tiny.trainer(tmp_path, max_epochs=2, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(ScheduledClassifier(), data, **options)

    fit(0, ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1))
    fit(0, ckpt_path=tmp_path / f"{checkpoint}.ckpt")
    with pytest.raises(InputError, match=message):
        fit(1, ckpt_path=tmp_path / f"{checkpoint}.ckpt")


def test_a_pool_and_its_trajectories_know_items_of_any_class_by_their_content(tmp_path):
    def fit(value, callback):
        items = [SimpleNamespace(inputs=torch.full((4,), value + index), label=index % 3) for index in range(8)]
        data = RowDataModule(
            items, collate_fn=lambda part: default_collate([tuple(vars(item).values()) for item in part])
        )
        tiny.trainer(tmp_path, callbacks=[callback]).fit(ScheduledClassifier(), data)

    fit(0.0, LossTrajectories(1, loss_fn=loss_fn))
    fit(0.0, ActiveLearning("s2l", 1, 4, trajectories=tmp_path / "version_0"))
    for options in ({"strategy": "s2l", "trajectories": tmp_path / "version_0"}, {"pool": tmp_path / "version_1"}):
        with pytest.raises(InputError, match="from other"):
            fit(1.0, ActiveLearning(rounds=1, initial_size=4, **options))


def test_a_data_sets_sample_reads_few_items_of_any_class_and_none_that_vary():
    @dataclass
    class Item:
        value: int

    class Items:
        def __init__(self, make):
            self.make, self.reads = make, 0

        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            self.reads += 1
            return self.make(index)

    def sample(make):
        found = DatasetRows(items := Items(make), None).content_sample
        assert items.reads <= 128
        return found

    assert sample(Item) == sample(Item) != sample(lambda index: Item(index + 1))
    assert sample(lambda _: torch.rand(2)) == sample(lambda _: torch.rand(2)) is not None
    draws = count()
    assert sample(lambda _: next(draws)) is None
