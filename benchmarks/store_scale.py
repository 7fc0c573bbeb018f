"""The gradient store at size.

`synthetic`: a store of random rows of 4,096 values (one block of 64 x 64, in bfloat16) is scored with `ekfac` for 100
queries, in a new process for each size. Private memory leaves out the mapped files, which the system can take back.

`ask`: the time of one typed query against a store of real rows, beside that of capturing them. `--data` has at least
10,000 rows, such as `train.csv` of Banking77 (Casanueva et al., github.com/PolyAI-LDN/task-specific-datasets).
"""

import argparse
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
from command import apart, table_head, table_row

from lightning_lora.gradients.chunks import RowGradients, rows_per_chunk
from lightning_lora.gradients.sources import StoredSource, curvature_sample
from lightning_lora.gradients.store import GradientStore
from lightning_lora.influence.accumulator import ScoreAccumulator, ScoreOptions
from lightning_lora.influence.budget import CURVATURE_ROWS
from lightning_lora.influence.registry import make_estimator
from lightning_lora.influence.scoring import Scorer, stream_scores

SHAPE, QUERIES = (64, 64), 100
MANIFEST = {"id": "benchmark", "dtype": "bfloat16", "blocks": {"block": SHAPE}}
ASKED_ROWS = 10_000


def write_store(folder: Path, rows: int) -> None:
    store, generator = GradientStore(folder, MANIFEST), torch.Generator().manual_seed(0)
    for ids in torch.arange(rows).split(rows_per_chunk(SHAPE[0] * SHAPE[1])):
        block = torch.rand(len(ids), *SHAPE, generator=generator) - 0.5
        store.write(RowGradients(ids, torch.ones(len(ids)), torch.ones_like(ids), {"block": block}))
    store.finish([])


def private_bytes() -> int:
    (kilobytes,) = re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def score_store(folder: Path, rows: int) -> tuple[float, int]:
    """Seconds, and peak private bytes. The queries are rows of the last shard, which have to be found."""
    peaks, is_done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not is_done.wait(0.005):
            peaks[0] = max(peaks[0], private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    began, store = time.perf_counter(), GradientStore(folder, MANIFEST)
    queries = store.read()[-1].select(slice(QUERIES))
    source = StoredSource(store, curvature_sample(range(rows), CURVATURE_ROWS))
    accumulator = ScoreAccumulator(torch.arange(rows), -torch.ones(QUERIES), ScoreOptions())
    stream_scores(source, [Scorer(make_estimator("ekfac"), source, queries.blocks)], [accumulator])
    best, seconds = accumulator.influence().highest.indices[:, 0], time.perf_counter() - began
    is_done.set()
    if not torch.equal(best, queries.rows):
        raise RuntimeError("A query's best row is not itself.")
    return seconds, peaks[0]


def synthetic(scratch: Path, sizes: list[int]) -> None:
    table_head("Rows", "Seconds", "Time / the first", "Private GB")
    times = []
    for rows in sizes:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_store(Path(folder), rows)
            seconds, peak = apart(score_store, Path(folder), rows)
        times.append(seconds)
        table_row(f"{rows:,}", seconds, seconds / times[0], peak / 1e9)


def ask(scratch: Path, data: str, model: str, prompt: str) -> None:
    # Not at the top, where it would count towards the memory of `synthetic`.
    from lightning.pytorch import Trainer

    from lightning_lora import LoRACausalLM
    from lightning_lora.callbacks import GradientCapture, InfluenceScoring
    from lightning_lora.datamodules import PromptDataModule

    module = LoRACausalLM(model, lora={"init_lora_weights": False}, max_new_tokens=16)
    rows = PromptDataModule(data, prompt_column="text", response_column="category", max_rows=ASKED_ROWS)
    rows.load_for(module)
    module.configure_model()

    def timed(callback: Any) -> float:
        trainer = Trainer(callbacks=[callback], default_root_dir=scratch, enable_progress_bar=False)
        began = time.perf_counter()
        trainer.validate(module, rows, verbose=False)
        return time.perf_counter() - began

    store = str(scratch / "store")
    capturing = timed(GradientCapture(store=store))
    asking = [timed(InfluenceScoring(prompt=f"{prompt} {number}", store=store)) for number in range(4)]
    table_head("Work", "Seconds", "Share of capturing")
    names = ("Capturing", "The first query, which fits the curvature", *["A new query"] * 3)
    for name, seconds in zip(names, [capturing, *asking], strict=True):
        table_row(name, seconds, f"{seconds / capturing:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("synthetic", "ask"))
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--data", help="for ask: a file with the columns text and category")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    arguments = parser.parse_args()
    if arguments.task == "ask" and arguments.data is None:
        parser.error("ask needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.task == "synthetic":
            synthetic(Path(scratch), arguments.rows)
        else:
            ask(Path(scratch), arguments.data, arguments.model, "Where is my new card? It has been days:")


if __name__ == "__main__":
    main()
