"""Measure the cost of scoring against a large store of gradients.

`synthetic`: score a store of random gradients with `ekfac` for 100 queries, in a new process for each number of rows.
A gradient is one block of 64 x 64 values in bfloat16. Private memory is the peak of the process's anonymous memory,
which leaves out the mapped files that the system can reclaim.

`ask`: capture the gradients of real rows, and then time single queries against them. `--data` has at least 10,000
rows, such as `train.csv` of Banking77 (Casanueva et al., github.com/PolyAI-LDN/task-specific-datasets).
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import call_in_new_process, make_parser, print_header, print_row, watch_peak_memory

from lightning_lora.gradients.chunks import RowGradients, rows_per_chunk
from lightning_lora.gradients.sources import StoredSource, curvature_sample
from lightning_lora.gradients.store import GradientStore
from lightning_lora.influence.accumulator import ScoreAccumulator, ScoreOptions
from lightning_lora.influence.budget import CURVATURE_ROWS
from lightning_lora.influence.registry import make_estimator
from lightning_lora.influence.scoring import Scorer, stream_scores

# The `synthetic` task.
BLOCK_SHAPE = (64, 64)
MANIFEST = {"id": "benchmark", "dtype": "bfloat16", "blocks": {"block": BLOCK_SHAPE}}
QUERIES = 100

# The `ask` task.
CAPTURED_ROWS = 10_000
PROMPT = "Where is my new card? It has been days:"


def write_random_store(folder: Path, rows: int) -> None:
    """Write a store whose gradients are uniform between -0.5 and 0.5."""
    store = GradientStore(folder, MANIFEST)
    generator = torch.Generator().manual_seed(0)
    for ids in torch.arange(rows).split(rows_per_chunk(BLOCK_SHAPE[0] * BLOCK_SHAPE[1])):
        block = torch.rand(len(ids), *BLOCK_SHAPE, generator=generator) - 0.5
        store.write(RowGradients(ids, torch.ones(len(ids)), torch.ones_like(ids), {"block": block}))
    store.finish([])


def score_store(folder: Path, rows: int) -> tuple[float, int]:
    """Score a store, and return the seconds and the peak bytes of anonymous memory.

    The queries are rows of the store's last shard. As a check, each must be its own highest-scoring row.
    """
    with watch_peak_memory("RssAnon") as peaks:
        start = time.perf_counter()
        store = GradientStore(folder, MANIFEST)
        queries = store.read()[-1].select(slice(QUERIES))
        source = StoredSource(store, curvature_sample(range(rows), CURVATURE_ROWS))
        accumulator = ScoreAccumulator(torch.arange(rows), -torch.ones(QUERIES), ScoreOptions())
        stream_scores(source, [Scorer(make_estimator("ekfac"), source, queries.blocks)], [accumulator])
        best_rows = accumulator.influence().highest.indices[:, 0]
        seconds = time.perf_counter() - start
    if not torch.equal(best_rows, queries.rows):
        raise RuntimeError("The scores are wrong: a query's highest-scoring row is not the query itself.")
    return seconds, peaks["RssAnon"]


def measure_random_stores(arguments: argparse.Namespace, scratch: Path) -> None:
    """Print the time and the memory of scoring a random store of each size."""
    print_header("Rows", "Seconds", "Time / the first", "Private GB")
    times = []
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_random_store(Path(folder), rows)
            seconds, peak_bytes = call_in_new_process(score_store, Path(folder), rows)
        times.append(seconds)
        print_row(f"{rows:,}", seconds, seconds / times[0], peak_bytes / 1e9)


def measure_new_queries(arguments: argparse.Namespace, scratch: Path) -> None:
    """Print the time of capturing real rows, and of each of four queries against the stored gradients."""
    # At the top of the file, these imports would count towards the memory of `synthetic`.
    from lightning.pytorch import Trainer

    from lightning_lora import LoRACausalLM
    from lightning_lora.callbacks import GradientCapture, InfluenceScoring
    from lightning_lora.datamodules import PromptDataModule

    module = LoRACausalLM(arguments.model, lora={"init_lora_weights": False}, max_new_tokens=16)
    data = PromptDataModule(arguments.data, prompt_column="text", response_column="category", max_rows=CAPTURED_ROWS)
    data.load_for(module)
    module.configure_model()

    def time_callback(callback: Any) -> float:
        trainer = Trainer(callbacks=[callback], default_root_dir=scratch, enable_progress_bar=False)
        start = time.perf_counter()
        trainer.validate(module, data, verbose=False)
        return time.perf_counter() - start

    store = str(scratch / "store")
    capture_seconds = time_callback(GradientCapture(store=store))
    timings = [("Capturing", capture_seconds)]
    for number in range(4):
        work = "The first query, which fits the curvature" if number == 0 else "A new query"
        timings.append((work, time_callback(InfluenceScoring(prompt=f"{PROMPT} {number}", store=store))))

    print_header("Work", "Seconds", "Share of capturing")
    for work, seconds in timings:
        print_row(work, seconds, f"{seconds / capture_seconds:.1%}")


def main() -> None:
    tasks = {"synthetic": measure_random_stores, "ask": measure_new_queries}
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[100_000, 1_000_000], help="the sizes of the stores of `synthetic`"
    )
    parser.add_argument("--data", help="a file with the columns text and category, which `ask` needs")
    parser.add_argument("--model", default="EleutherAI/pythia-70m", help="the model for `ask`")
    arguments = parser.parse_args()
    if arguments.task == "ask" and arguments.data is None:
        parser.error("ask needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        tasks[arguments.task](arguments, Path(scratch))


if __name__ == "__main__":
    main()
