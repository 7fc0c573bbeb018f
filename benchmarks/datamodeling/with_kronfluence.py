"""Compute the trained classifier's EK-FAC scores with kronfluence's `Analyzer`."""

from collections.abc import Iterator
from pathlib import Path

import torch
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from kronfluence.utils.dataset import DataLoaderKwargs
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lightning_lora.datamodules import RowDataModule

BATCH_SIZE = 32
DAMPINGS = {"its default damping, 1e-8": 1e-8, "0.1 x the mean eigenvalue": None}

Batch = dict[str, Tensor]


class ClassificationTask(Task):
    """The summed cross-entropy, as both the training loss and the measurement."""

    def __init__(self, tracked: list[str]) -> None:
        self.tracked = tracked

    def compute_train_loss(self, batch: Batch, model: nn.Module, sample: bool = False) -> Tensor:
        logits = model(**{name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids")}).logits
        labels = torch.multinomial(logits.detach().softmax(1), 1).squeeze(1) if sample else batch["labels"]
        return cross_entropy(logits, labels, reduction="sum")

    def compute_measurement(self, batch: Batch, model: nn.Module) -> Tensor:
        return self.compute_train_loss(batch, model)

    def get_influence_tracked_modules(self) -> list[str]:
        return self.tracked

    def get_attention_mask(self, batch: Batch) -> Tensor:
        return batch["attention_mask"]


def scores(model: nn.Module, data: RowDataModule, scratch: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield the name of each of four settings, and its scores of shape `(queries, training rows)`.

    The settings are the sampled Fisher, which is kronfluence's default, and the empirical one, each with both dampings.
    """
    tracked = [
        name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and layer.weight.requires_grad
    ]
    task = ClassificationTask(tracked)
    analyzer = Analyzer("job", prepare_model(model, task), task, cpu=True, disable_tqdm=True, output_dir=str(scratch))
    train, queries = ([(rows, row) for row in rows.ids] for rows in map(data.rows, ("train", "validation")))
    analyzer.set_dataloader_kwargs(
        DataLoaderKwargs(collate_fn=lambda items: items[0][0].batch([row for _, row in items]))
    )
    for fisher in ("sampled", "empirical"):
        arguments = FactorArguments(strategy="ekfac", use_empirical_fisher=fisher == "empirical")
        analyzer.fit_all_factors(fisher, train, per_device_batch_size=BATCH_SIZE, factor_args=arguments)
        for number, (name, damping) in enumerate(DAMPINGS.items()):
            analyzer.compute_pairwise_scores(
                f"{fisher}_{number}",
                fisher,
                query_dataset=queries,
                train_dataset=train,
                per_device_query_batch_size=BATCH_SIZE,
                per_device_train_batch_size=BATCH_SIZE,
                score_args=ScoreArguments(damping_factor=damping, query_gradient_accumulation_steps=len(queries)),
            )
            yield f"{fisher} Fisher, {name}", analyzer.load_pairwise_scores(f"{fisher}_{number}")["all_modules"]
