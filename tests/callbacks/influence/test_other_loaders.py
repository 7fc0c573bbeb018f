"""Where an external module's rows come from, and that scoring them leaves its training as it was."""

import random

import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.strategies import DDPStrategy
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, SequentialSampler, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.datamodules import RowDataModule
from lightning_lora.datamodules.batching.loaders import loader_rows
from lightning_lora.errors import InputError
from tests.helpers import reference, tiny
from tests.helpers.external import ConvClassifier, loss_fn
from tests.helpers.processes import on_two_ranks

IMAGES = TensorDataset(torch.randn(12, 1, 3, 3, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3)
TRAIN, QUERIES = [0, 2, 3, 5, 6, 7, 8], [9, 10, 11]


class Batches:
    """Has a random state of its own, and leaves a row out of each epoch."""

    def __init__(self, ids):
        self.ids, self.draw = ids, random.Random(0)

    def __len__(self):
        return (len(self.ids) - 1) // 2

    def __iter__(self):
        order = self.draw.sample(self.ids, len(self.ids))
        return (order[2 * index : 2 * index + 2] for index in range(len(self)))


class Hooks:
    def setup(self, stage):
        if stage == "fit":
            self.images = IMAGES

    def train_dataloader(self):
        return DataLoader(self.images, 3, sampler=SubsetRandomSampler(TRAIN))

    def val_dataloader(self):
        return DataLoader(self.images, 2, sampler=QUERIES)

    def test_dataloader(self):
        return DataLoader(IMAGES, 12)


class Data(Hooks, LightningDataModule):
    pass


class WithHooks(Hooks, ConvClassifier):
    def setup(self, stage):
        super().setup(stage)
        self.network = ConvClassifier.new_network()


def scoring(folder, queries=None, **options):
    callback = InfluenceScoring("dot", queries=queries, loss_fn=loss_fn)
    return tiny.trainer(folder, callbacks=[callback], accelerator="cpu", **options)


def check(folder, network):
    def gradients(ids):
        losses = cross_entropy(network.eval()(IMAGES[ids][0]), IMAGES[ids][1], reduction="none")
        rows = [torch.autograd.grad(loss, network.parameters(), retain_graph=True) for loss in losses]
        return {"all": torch.stack([nn.utils.parameters_to_vector(row)[None] for row in rows])}

    expected, _ = reference.scores(gradients(TRAIN), gradients(QUERIES), "dot", "cosine")
    (file,) = folder.glob("version_*/influence/scores.safetensors")
    reference.assert_near(load_file(file)["scores"], expected)


def test_loaders_given_to_fit_are_scored_and_training_does_not_notice(tmp_path):
    ends = []
    for trainer in (scoring(tmp_path), tiny.trainer(tmp_path, accelerator="cpu")):
        trainer.fit_loop.max_epochs, trainer.check_val_every_n_epoch = 2, 5
        module, validation = (
            ConvClassifier(),
            [DataLoader(IMAGES, 2, sampler=ids) for ids in (QUERIES[:1], QUERIES[1:])],
        )
        trainer.fit(module, DataLoader(IMAGES, batch_sampler=Batches(TRAIN)), validation)
        ends.append((module.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    check(tmp_path, module.network)


def test_the_loaders_of_fit_serve_a_later_test(tmp_path):
    module, trainer = ConvClassifier(), scoring(tmp_path)
    trainer.fit(module, DataLoader(IMAGES, 4, sampler=TRAIN), DataLoader(IMAGES, sampler=QUERIES))
    module.network = ConvClassifier.new_network()
    trainer.test(module, DataLoader(IMAGES, 12), verbose=False)
    check(tmp_path, module.network)


def test_a_datamodule_that_was_never_fitted_and_queries_from_a_loader(tmp_path):
    module = ConvClassifier()
    scoring(tmp_path, DataLoader(IMAGES, sampler=QUERIES)).test(module, Data(), verbose=False)
    check(tmp_path, module.network)


def test_a_module_that_is_set_up_for_its_rows_keeps_the_network_that_was_tested(tmp_path):
    module, tested = WithHooks(), []
    module.on_test_start = lambda: tested.append(module.network)
    scoring(tmp_path).test(module, verbose=False)
    assert module.network is tested[0]
    check(tmp_path, module.network)


def fit_on_two_ranks(folder):
    for shards_itself in (False, True):
        module, strategy = ConvClassifier(), DDPStrategy(process_group_backend="gloo")
        module.network[1] = nn.GroupNorm(1, 2)  # Each rank would have running statistics of its own.
        root = folder / str(shards_itself)
        trainer = scoring(root, devices=2, strategy=strategy, use_distributed_sampler=not shards_itself)
        ids = TRAIN[trainer.local_rank :: 2] if shards_itself else TRAIN
        train = DataLoader(IMAGES, 2, sampler=SubsetRandomSampler(ids))
        trainer.fit(module, train, [DataLoader(IMAGES, sampler=ids) for ids in (QUERIES[:1], QUERIES[1:])])
        if trainer.is_global_zero:
            check(root, module.network)


def test_two_ranks_score_each_row_once(tmp_path):
    on_two_ranks(fit_on_two_ranks, tmp_path)


@pytest.mark.parametrize(
    ("sampler", "ids"),
    [(SequentialSampler(range(3)), [0, 1, 2]), (WeightedRandomSampler([0, 1, 1e-9] + [0] * 9, 1), [1, 2])],
)
def test_the_rows_are_those_that_can_be_sampled(sampler, ids):
    assert list(loader_rows(DataLoader(IMAGES, sampler=sampler), "It").ids) == ids


def test_several_training_loaders_are_refused(tmp_path):
    with pytest.raises(InputError, match="2 training loaders"):
        scoring(tmp_path, DataLoader(IMAGES)).fit(ConvClassifier(), {"a": DataLoader(IMAGES), "b": DataLoader(IMAGES)})


def test_a_later_datamodule_wins_over_the_loaders_of_fit(tmp_path):
    module, trainer = ConvClassifier(), scoring(tmp_path)
    trainer.fit(module, DataLoader(IMAGES, 4), DataLoader(IMAGES, 4))
    trainer.test(module, Data(), verbose=False)
    check(tmp_path, module.network)


def test_reloaded_loaders_are_scored_as_training_left_them(tmp_path):
    module, data = ConvClassifier(), Data()
    data.train_dataloader = lambda: DataLoader(IMAGES, 4, sampler=TRAIN[: 4 + 3 * data.trainer.current_epoch])
    scoring(tmp_path, max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(module, data)
    check(tmp_path, module.network)


def test_a_store_is_refused_after_any_label_has_changed(tmp_path):
    def validate(labels):
        data = RowDataModule(TensorDataset(IMAGES.tensors[0], labels), IMAGES)
        callback = InfluenceScoring("dot", loss_fn=loss_fn, store=tmp_path / "store")
        tiny.trainer(tmp_path, callbacks=[callback]).validate(ConvClassifier(), data, verbose=False)

    labels = IMAGES.tensors[1].clone()
    validate(labels)
    validate(labels)
    labels[1] = 0
    with pytest.raises(InputError, match="other training rows"):
        validate(labels)
