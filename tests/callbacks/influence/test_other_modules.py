"""The callbacks on a module and data that know nothing of this package."""

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.callbacks.common.module_adapters import adapt_module
from lightning_lora.core.rows import RowLosses
from lightning_lora.datamodules import RowDataModule
from lightning_lora.errors import InputError
from tests.helpers import reference, tiny
from tests.helpers.external import MLPClassifier, loss_fn
from tests.helpers.outputs import read_scores, read_store


class Data(LightningDataModule):
    def setup(self, stage):
        generator = torch.Generator().manual_seed(0)
        self.train, self.validation = (
            TensorDataset(torch.randn(rows, 4, generator=generator), torch.arange(rows) % 3) for rows in (11, 3)
        )

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation, batch_size=2)


@pytest.mark.parametrize("bias", [False, True])
def test_scores_equal_a_loop(tmp_path, bias):
    module, data = MLPClassifier(bias), Data()
    wrapped = RowDataModule.wrap(data)
    trainer = tiny.trainer(tmp_path, callbacks=[InfluenceScoring("exact", loss_fn=loss_fn)])
    trainer.fit(module, wrapped)
    assert trainer.global_step == 3

    def gradients(dataset):
        rows = [
            torch.autograd.grad(loss, module.parameters(), retain_graph=True)
            for loss in loss_fn(module.eval(), dataset.tensors)
        ]
        return {
            index: torch.stack(block).reshape(len(rows), 1, -1) for index, block in enumerate(zip(*rows, strict=True))
        }

    expected, _ = reference.scores(gradients(data.train), gradients(data.validation), "exact", "cosine")
    reference.assert_near(read_scores(tmp_path / "version_0"), expected.nan_to_num())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (lambda: RowDataModule.wrap(Data()), {}, "MLPClassifier has no row_losses method"),
        (lambda: RowDataModule.wrap(Data()), {"loss_fn": lambda *args: loss_fn(*args).mean()}, "one loss per row"),
    ],
)
def test_what_is_missing_is_named(tmp_path, data, options, message):
    with pytest.raises(InputError, match=message):
        tiny.trainer(tmp_path, callbacks=[InfluenceScoring(**options)]).fit(MLPClassifier(), data())


def scaled(self, batch, dataloader_idx):
    return batch[0] / 255, batch[1]


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
@pytest.mark.parametrize("owner", [MLPClassifier, Data])
def test_batch_transfer_hooks_apply_to_capture(tmp_path, monkeypatch, hook, owner):
    monkeypatch.setattr(owner, hook, scaled, raising=False)
    module, data = MLPClassifier(), Data()
    tiny.trainer(tmp_path, callbacks=[GradientCapture(loss_fn=loss_fn)]).fit(module, RowDataModule.wrap(data))
    expected = loss_fn(module.eval(), scaled(None, data.train.tensors, 0))
    reference.assert_near(read_store(tmp_path / "version_0/gradients")["losses"], expected)


def test_a_loader_that_takes_only_some_rows_is_not_wrapped(monkeypatch):
    monkeypatch.setattr(Data, "val_dataloader", lambda self: DataLoader(self.train, sampler=SubsetRandomSampler([0])))
    with pytest.raises(InputError, match=r"Data.val_dataloader .* takes every row once"):
        RowDataModule.wrap(Data())


class WithSomeMethods(MLPClassifier):
    def row_losses(self, batch):
        return RowLosses(2 * loss_fn(self, batch), torch.full_like(batch[1], 2))

    def row_answers(self, batch):
        return ["yes"] * len(batch[1])


def test_a_module_with_only_some_of_our_methods_has_those_used_and_the_others_derived():
    module = WithSomeMethods().eval()
    batch = (torch.randn(5, 4), torch.arange(5) % 3)
    adapter = adapt_module(module, reduction="mean")
    reference.assert_near(adapter.losses(batch).loss, loss_fn(module, batch))
    assert adapter.answers(batch, max_new_tokens=1) == [("yes", False)] * 5
    reference.assert_near(adapter.hidden(batch), module.network[:-1](batch[0]))
    assert adapter.self_answered(batch) is batch
