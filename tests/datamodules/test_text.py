import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError
from tests.helpers import tiny
from tests.helpers.stand_ins import load_data

ROWS = tiny.records(40)


def held_out(**options):
    return list(load_data(ROWS, validation=0.25, **options).rows("validation").ids)


def test_a_fraction_holds_out_rows_that_keep_their_ids():
    data = load_data(ROWS, validation=0.25)
    train, validation = data.rows("train"), data.rows("validation")
    assert (len(validation), sorted([*train.ids, *validation.ids])) == (10, list(range(40)))
    assert [validation.describe(row).fields["prompt"] for row in validation.ids] == [
        ROWS[row]["prompt"] for row in validation.ids
    ]
    assert list(validation.lengths) == validation.batch(validation.ids)["attention_mask"].sum(1).tolist()
    assert len({train.fingerprint, validation.fingerprint, load_data(ROWS).rows("train").fingerprint}) == 3


def test_the_held_out_rows_follow_the_datas_own_seed_alone(monkeypatch):
    usual = held_out()
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert usual == held_out() == held_out(template="alpaca") != held_out(seed=1)


def test_a_checkpoint_brings_back_its_held_out_rows():
    data = load_data(ROWS, validation=0.25)
    data.load_state_dict(load_data(ROWS, validation=0.25, seed=1).state_dict())
    assert list(data.rows("validation").ids) == held_out(seed=1)


@pytest.mark.parametrize(("fraction", "expected"), [(0.001, 1), (0.999, 39)])
def test_neither_part_is_empty(fraction, expected):
    assert len(load_data(ROWS, validation=fraction).rows("validation")) == expected


def test_a_token_budget_replaces_the_batch_size():
    data = load_data(ROWS, validation=0.5, tokens_per_batch=60, batch_size=1)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        batches = list(loader)
        assert len(batches) == len(loader) < 10
        assert max(batch["input_ids"].numel() for batch in batches) <= 60


class Recording(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen.append(batch["rows"].tolist())
        return self.weight + 1

    def predict_step(self, batch):
        return batch["rows"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_a_token_budget_and_a_fraction_resume_in_the_middle_of_an_epoch(tmp_path):
    def data(**options):
        return PromptDataModule(ROWS, 0.25, tokenizer=tiny.tokenizer(), **({"tokens_per_batch": 50} | options))

    whole, resumed = Recording(), Recording()
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    tiny.trainer(tmp_path, max_epochs=2, callbacks=[saving], enable_checkpointing=True).fit(whole, data(seed=7))
    tiny.trainer(tmp_path, max_epochs=2).fit(resumed, data(), ckpt_path=tmp_path / "step=2.ckpt", weights_only=True)
    assert resumed.seen == whole.seen[2:]
    with pytest.raises(InputError, match=r"data\.tokens_per_batch"):
        tiny.trainer(tmp_path).fit(Recording(), data(tokens_per_batch=40), ckpt_path=tmp_path / "step=2.ckpt")


def test_the_trainer_predicts_every_row_once(tmp_path):
    batches = tiny.trainer(tmp_path).predict(Recording(), PromptDataModule(test=ROWS, tokenizer=tiny.tokenizer()))
    assert sorted(row for batch in batches for row in batch) == list(range(40))


def test_queries_are_made_as_the_splits_are(tmp_path):
    data, path = load_data(ROWS, template="alpaca"), tiny.write_jsonl(tmp_path / "queries.jsonl", ROWS)
    assert data.read_queries(path) is data.read_queries(path)
    queries, rows = data.read_queries(path).completed({}), data.rows("train")
    assert (queries.ids, queries.lengths) == (list(rows.ids), list(rows.lengths))
    torch.testing.assert_close(queries.batch(rows.ids), rows.batch(rows.ids))


@pytest.mark.parametrize(
    ("options", "needed", "message"),
    [
        ({"train": ROWS, "validation": 1}, "train", "data.validation is 1; give a file, or a fraction"),
        ({"validation": 0.1}, "validation", "a fraction of data.train, which is not set"),
        ({"train": ROWS}, "predict", "data.predict is not set"),
        ({"train": ROWS, "test": "missing.jsonl"}, "train", "data.test is 'missing.jsonl'"),
        ({"batch_size": 0}, "train", "data.batch_size is 0"),
        ({"tokens_per_batch": 0}, "train", "data.tokens_per_batch is 0"),
        ({"text_unit": "word"}, "train", "data.text_unit is 'word'"),
    ],
)
def test_bad_options_are_refused_without_a_model(options, needed, message):
    with pytest.raises(InputError, match=message):
        PromptDataModule(**options).check_sources(needed)
