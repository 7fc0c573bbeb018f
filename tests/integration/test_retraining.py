"""On a linear regression with some wrong rows, where influence is nearly exact."""

import math
import statistics

import pytest
import torch
from scipy.stats import spearmanr

from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.datamodules import RowDataModule
from lightning_lora.errors import InputError
from lightning_lora.influence import Retrainings, linear_datamodeling_score
from lightning_lora.retraining import RepairCheck, removal_check, repair_check, retrain_on_subsets
from tests.helpers import tiny
from tests.helpers.external import PlainModule, loss_fn
from tests.helpers.outputs import read_scores

WRONG = [3, 11, 19, 27]


class Regression(PlainModule):
    """A line through rows of two inputs, a target and an id. ``seen`` has the ids that it was trained on."""

    learning_rate = 0.25

    def __init__(self):
        super().__init__(seed=None)
        self.line = torch.nn.Linear(2, 1)
        self.seen = set()

    def losses(self, batch):
        return (self.line(batch[:, :2])[:, 0] - batch[:, 2]).square()

    def training_step(self, batch):
        self.seen |= set(batch[:, 3].int().tolist())
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("loss", self.losses(batch).mean())


@pytest.fixture
def data():
    inputs = torch.randn(50, 2, generator=torch.Generator().manual_seed(0))
    rows = torch.cat([inputs, inputs.sum(1, keepdim=True), torch.arange(50)[:, None]], 1)
    rows[WRONG, 2] += 5
    return RowDataModule(rows[:40], rows[40:], batch_size=40)


@pytest.fixture
def new_run(tmp_path):
    def make(**options):
        make.modules.append(Regression())
        return tiny.trainer(tmp_path, max_epochs=12, check_val_every_n_epoch=12, **options), make.modules[-1]

    make.modules = []
    return make


def test_the_score_is_the_mean_rank_correlation():
    generator = torch.Generator().manual_seed(0)
    included, losses, scores = (torch.rand(shape, generator=generator) for shape in ((9, 6), (9, 3), (3, 6)))
    retrainings = Retrainings(torch.arange(6), torch.arange(3), included < 0.5, losses.round(decimals=1))
    sums = [[float(query[subset].sum()) for subset in retrainings.included] for query in scores]
    expected = sum(spearmanr(sums[query], -retrainings.losses[:, query]).statistic for query in range(3)) / 3
    assert linear_datamodeling_score(scores, retrainings) == pytest.approx(expected)
    assert linear_datamodeling_score(0 * scores, retrainings) == 0
    with pytest.raises(InputError, match=r"shape \(6, 3\)"):
        linear_datamodeling_score(scores.T, retrainings)


def test_influence_predicts_what_retraining_does(new_run, data, tmp_path):
    retrainings = retrain_on_subsets(new_run, data, subsets=12, loss_fn=loss_fn)
    assert [module.seen for module in new_run.modules] == [
        set(row.nonzero()[:, 0].tolist()) for row in retrainings.included
    ]
    assert retrainings.included.sum(1).tolist() == [20] * 12
    trainer, module = new_run(callbacks=[InfluenceScoring("dot", "none", loss_fn=loss_fn)])
    trainer.fit(module, data)
    assert module.seen == set(range(40))
    assert linear_datamodeling_score(read_scores(tmp_path / "version_0"), retrainings) > 0.6


def test_the_check_trains_without_the_flagged_rows_and_without_as_many_others(new_run, data):
    results = removal_check(new_run, data, WRONG)
    everything, unflagged, others = (set(range(40)) - module.seen for module in new_run.modules)
    assert (everything, unflagged, len(others)) == (set(), set(WRONG), 4)
    assert results["without_flagged"]["loss"] < 0.01 * min(
        results["all_rows"]["loss"], results["without_random"]["loss"]
    )
    with pytest.raises(InputError, match="Row 45 is flagged, and is not a training row"):
        removal_check(new_run, data, [45])


def test_each_seed_has_its_own_control_and_the_repair_is_judged_by_their_spread(new_run, data):
    check = repair_check(new_run, data, WRONG, seeds=2, seed=5)
    left_out = [set(range(40)) - module.seen for module in new_run.modules]
    assert (check.seeds, data.seed) == ([5, 6], 0)
    assert (left_out[0::3], left_out[1::3]) == ([set(), set()], [set(WRONG)] * 2)
    assert left_out[2] != left_out[5]
    losses = check.values["loss"]["control"]
    assert check.mean("loss", "control") == pytest.approx(statistics.mean(losses))
    assert check.spread("loss", "control") == pytest.approx(statistics.stdev(losses))
    assert check.verdict("loss", "min") == "helped"


@pytest.mark.parametrize(
    ("all_rows", "repaired", "control", "verdict"),
    [
        ([1, 2, 3], [4, 5, 6], [0, 1, 2], "helped"),
        ([1, 2, 3], [4, 5, 6], [3, 4, 5], "like_control"),
        ([1, 2, 3], [3, 4, 5], [0, 0, 0], "within_spread"),
        ([1, 1, 1], [1, 1, 1], [1, 1, 1], "within_spread"),
        ([1, 2, 3], [9, 9, math.nan], [1, 2, 3], "within_spread"),
        ([4, 5, 6], [1, 2, 3], [0, 0, 0], "hurt"),
        ([1], [9], [1], "one_seed"),
    ],
)
def test_the_verdict(all_rows, repaired, control, verdict):
    arms = {"all_rows": all_rows, "repaired": repaired, "control": control}
    negated = {arm: [-value for value in values] for arm, values in arms.items()}
    check = RepairCheck(list(range(len(control))), {"gain": arms, "loss": negated})
    assert (check.verdict("gain", "max"), check.verdict("loss", "min")) == (verdict, verdict)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "0 of the 40 rows are flagged"),
        ({"dropped": range(40)}, "40 of the 40 rows are flagged"),
        ({"dropped": [3], "labels": {3: "a"}}, "Row 3 is to be both dropped and relabelled"),
        ({"labels": {3: "a"}}, "Only the rows of a ClassificationDataModule"),
        ({"dropped": [3], "seeds": 0}, "seeds is 0"),
        ({"dropped": [3], "unwanted": "answers.csv"}, "RowDataModule cannot read files"),
    ],
)
def test_a_repair_that_cannot_be_checked_is_refused_before_training(new_run, data, changes, message):
    with pytest.raises(InputError, match=message):
        repair_check(new_run, data, **changes)
    assert not new_run.modules
