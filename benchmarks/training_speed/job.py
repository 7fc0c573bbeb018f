"""What the contenders of the training benchmark share: the command line, the job, and the measurement.

A job is a folder that `prepare.py` wrote: `train.jsonl` and `validation.jsonl` (rows with a `prompt` and a
`response`), the same rows as `input_ids` and `labels` in `train.tokens.json` and `validation.tokens.json`, and an
untrained peft `adapter/`. It asks for one epoch in float32, under the settings below, with AdamW and a cosine schedule.

A contender is a function that does a `Job` and returns the trained model. Its script hands that function to `measure`.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM

ROWS_PER_UPDATE = 8
MAX_LENGTH = 1024
LEARNING_RATE = 1e-3
WARMUP_FRACTION = 0.05
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Job:
    """`settings` are the contender's own, and `scratch` is an empty, temporary folder."""

    folder: Path
    settings: dict[str, Any]
    scratch: Path
    times: list[float] = field(default_factory=list)

    def mark_time(self, *_: Any, **__: Any) -> None:
        """To be called twice, from any hook: when the training loop starts, and when it has ended."""
        self.times.append(time.perf_counter())


def load_tokens(folder: Path, split: str) -> list[dict[str, list[int]]]:
    return json.loads((folder / f"{split}.tokens.json").read_text())


def load_model(adapter: Path) -> PeftModel:
    name = PeftConfig.from_pretrained(str(adapter)).base_model_name_or_path
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return PeftModel.from_pretrained(base, adapter, is_trainable=True)


def measure(contender: Callable[[Job], PeftModel]) -> None:
    """Run `contender` on the job that the command line names, and write `adapter/` and `result.json`."""
    parser = argparse.ArgumentParser(description="Time one library on a training job.")
    parser.add_argument("--job", type=Path, required=True, help="folder that prepare.py wrote")
    parser.add_argument("--settings", type=json.loads, default={}, help="the library's own, as a JSON object")
    parser.add_argument("--out", type=Path, required=True, help="folder for adapter/ and result.json")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        job = Job(arguments.job, arguments.settings, Path(scratch))
        model = contender(job)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    start, end = job.times
    model.save_pretrained(str(arguments.out / "adapter"), save_embedding_layers=False)
    result = {"rows_per_second": len(load_tokens(job.folder, "train")) / (end - start), "peak_memory_bytes": peak}
    (arguments.out / "result.json").write_text(json.dumps(result) + "\n")
