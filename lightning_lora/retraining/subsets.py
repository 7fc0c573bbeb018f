"""Training on random subsets of the rows, which shows how well influence scores predict the losses of queries."""

import torch

from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.core.validation import require_between
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError
from lightning_lora.influence.datamodeling import Retrainings, random_subsets
from lightning_lora.retraining.training import NewRun, QueryLossRecorder, train_module, training_rows

_MIN_SUBSETS = 3
_MAX_SUBSETS = 100_000


def retrain_on_subsets(
    new_run: NewRun,
    datamodule: RowDataModule,
    *,
    subsets: int = 30,
    fraction: float = 0.5,
    seed: int = 0,
    loss_fn: LossFunction | None = None,
) -> Retrainings:
    """Train a model on each of several random subsets of the rows, and measure its loss on every validation row.

    Args:
        new_run: A function that returns a new Trainer and a new, untrained module.
        datamodule: The datamodule with the training rows, and with the queries as its validation rows.
        subsets: The number of subsets, and so of models to train.
        fraction: The fraction of the training rows that each subset has.
        seed: The random seed for drawing the subsets. It is also given to ``seed_everything`` before each training.
        loss_fn: A function (module, batch) that returns one loss per row. It is needed for a module that has no
            ``row_losses`` method and does not wrap a Hugging Face model.

    Returns:
        The subsets and the losses, to pass to ``lightning_lora.influence.linear_datamodeling_score``.
    """
    require_between("subsets", subsets, _MIN_SUBSETS, _MAX_SUBSETS)
    train = training_rows(new_run, datamodule)
    queries = datamodule.rows("validation")
    ids = torch.tensor(train.ids)
    if not 0 < round(fraction * len(train)) < len(train):
        raise InputError(
            f"fraction is {fraction}, which takes none or all of the {len(train):,} training rows. Give a fraction "
            "that takes some rows and leaves some out."
        )
    included = random_subsets(len(train), subsets, fraction, seed)
    recorder = QueryLossRecorder(queries, loss_fn)
    for subset in included:
        train_module(new_run, datamodule, train.subset(ids[subset].tolist()), seed, [recorder])
    return Retrainings(ids, torch.tensor(queries.ids), included, torch.stack(recorder.losses))
