"""Run the influence job with bergson's in-memory API, because its pipelines would reload the model at every step."""

import torch
from bergson import CollectorComputer, IndexConfig, InMemoryCollector, Scorer
from bergson.config import HessianConfig, InversionConfig
from bergson.data import allocate_batches
from bergson.hessians.hessian_approximations import fit_factored_hessians
from bergson.hessians.preconditioner import FactoredPreconditioner
from bergson.score.score_writer import InMemorySequenceScoreWriter
from datasets import Dataset
from job import DAMPING, Job, lora_layers, measure
from torch import Tensor

# On two cores, 160 to 320 tokens are about equally fast. Larger batches lose time to page faults in their logits.
TOKEN_BUDGET = 160


def tracked(job: Job) -> set[str]:
    """Return the names of the layers whose gradients bergson collects."""
    # bergson's own `detect_peft_modules` makes requests to the model hub, which must not be timed.
    return set(lora_layers(job.model.base_model))


def batch(rows: list[list[int]]) -> tuple[Dataset, list[list[int]]]:
    """Return the rows as a dataset, and bergson's batches of their indices, grouped by length."""
    lengths = [len(row) for row in rows]
    budget = max(TOKEN_BUDGET, *lengths)  # bergson refuses a row that is longer than the budget.
    return Dataset.from_dict({"input_ids": rows, "length": lengths}), allocate_batches(lengths, budget)


def collect(job: Job, rows: list[list[int]], config: IndexConfig, scorer: Scorer | None = None) -> InMemoryCollector:
    """Make one pass over `rows`. With a scorer, their gradients are scored at once rather than kept."""
    data, batches = batch(rows)
    collector = InMemoryCollector(
        model=job.model.base_model, data=data, cfg=config, target_modules=tracked(job), scorer=scorer
    )
    CollectorComputer(job.model, data, collector=collector, batches=batches, cfg=config).run_with_collector_hooks()
    return collector


def fit_ekfac(job: Job, config: IndexConfig) -> FactoredPreconditioner:
    """Fit EK-FAC to the empirical Fisher of all training rows."""
    data, batches = batch(job.train)
    fit_factored_hessians(
        job.model,
        data,
        config,
        HessianConfig(method="kfac", ev_correction=True, use_dataset_labels=True),
        target_modules=tracked(job),
        attention_cfgs={},
        batches=batches,
        path=str(config.partial_run_path),
        do_eigendecomposition=True,
    )
    return FactoredPreconditioner.from_path(
        config.partial_run_path, inversion_cfg=InversionConfig(damping_factor=DAMPING), ev_correction=True
    )


def score(job: Job) -> Tensor:
    """Return the job's scores, of shape `(queries, training rows)`."""
    config = IndexConfig(run_path=str(job.scratch / "run"), projection_dim=0, loss_reduction="sum")
    config.partial_run_path.mkdir()

    queries = collect(job, job.queries, config).gradients
    if job.estimator == "ekfac":
        queries = fit_ekfac(job, config).apply(queries)
    writer = InMemorySequenceScoreWriter(len(job.train), len(job.queries))
    collect(job, job.train, config, Scorer(queries, list(queries), writer, job.model.device, torch.float32))
    return writer.scores.T


if __name__ == "__main__":
    measure(score)
