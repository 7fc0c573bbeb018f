"""Run the influence job with kronfluence's `Analyzer`."""

import math

import torch
from job import Job, lora_layers, measure
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from kronfluence.utils.dataset import DataLoaderKwargs
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

# On two cores, 4 to 16 rows are about equally fast. Larger batches lose time to page faults in their logits.
BATCH_SIZE = 8
IGNORED = -100

Batch = tuple[Tensor, Tensor]


class NextTokenTask(Task):
    """The summed next-token loss, as both the training loss and the measurement."""

    def __init__(self, tracked: list[str]) -> None:
        self.tracked = tracked

    def compute_train_loss(self, batch: Batch, model: nn.Module, sample: bool = False) -> Tensor:
        if sample:
            raise NotImplementedError("the job uses the empirical Fisher")
        inputs, targets = batch
        # Padding is on the right, where causal attention hides it without a mask.
        logits = model(input_ids=inputs).logits
        return cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum")

    def compute_measurement(self, batch: Batch, model: nn.Module) -> Tensor:
        return self.compute_train_loss(batch, model)

    def get_influence_tracked_modules(self) -> list[str]:
        return self.tracked

    def get_attention_mask(self, batch: Batch) -> Tensor:
        return batch[1] != IGNORED


def collate(rows: list[Tensor]) -> Batch:
    """Return the padded inputs and next-token targets of a batch."""
    # Shifting here spares the model each row's last token, and the loss a copy of the logits.
    inputs = pad_sequence([row[:-1] for row in rows], batch_first=True)
    targets = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)
    return inputs, targets


def sort_by_length(rows: list[list[int]]) -> tuple[list[Tensor], Tensor]:
    """Return the rows longest first, so that batches need little padding, and the indices that undo the sort."""
    order = torch.tensor([len(row) for row in rows]).argsort(descending=True, stable=True)
    return [torch.tensor(rows[index]) for index in order.tolist()], order.argsort()


def score(job: Job) -> Tensor:
    """Return the job's scores, of shape `(queries, training rows)`."""
    train, train_positions = sort_by_length(job.train)
    queries, query_positions = sort_by_length(job.queries)
    task = NextTokenTask(lora_layers(job.model))
    model = prepare_model(job.model, task)
    analyzer = Analyzer("job", model, task, cpu=True, disable_tqdm=True, output_dir=str(job.scratch))
    analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=collate))

    # The identity strategy makes no pass over the data here.
    strategy = {"dot": "identity", "ekfac": "ekfac"}[job.estimator]
    analyzer.fit_all_factors(
        "factors",
        train,
        per_device_batch_size=BATCH_SIZE,
        factor_args=FactorArguments(strategy=strategy, use_empirical_fisher=True),
    )
    analyzer.compute_pairwise_scores(
        "scores",
        "factors",
        query_dataset=queries,
        train_dataset=train,
        per_device_query_batch_size=BATCH_SIZE,
        per_device_train_batch_size=BATCH_SIZE,
        score_args=ScoreArguments(
            damping_factor=None,  # Selects 0.1 x the mean eigenvalue; a number would be absolute.
            # Holding every query's gradient makes one pass over the training rows enough.
            query_gradient_accumulation_steps=math.ceil(len(queries) / BATCH_SIZE),
        ),
    )
    return analyzer.load_pairwise_scores("scores")["all_modules"][query_positions][:, train_positions]


if __name__ == "__main__":
    measure(score)
