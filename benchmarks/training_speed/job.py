"""The command line, the job and the measurement that the libraries in the training benchmark share.

A job is a folder that `prepare.py` wrote. It holds:
- `train.jsonl` and `validation.jsonl`, whose rows have a `prompt` and a `response`;
- `train.tokens.json` and `validation.tokens.json`, with the same rows as `input_ids` and `labels`;
- `adapter/`, an untrained peft adapter.

Each `with_<library>.py` passes `measure` a function that trains a `Job`'s adapter and returns the model. It trains for
one epoch in float32, with AdamW, a cosine schedule and the constants below.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # harness.py is one folder up.

import torch
from harness import make_parser, peak_resident_bytes, read_json
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM

ROWS_PER_UPDATE = 8
MAX_LENGTH = 1024
LEARNING_RATE = 1e-3
WARMUP_FRACTION = 0.05
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Job:
    """A job's `folder`, with the library's own `settings` and an empty, temporary `scratch` folder."""

    folder: Path
    settings: dict[str, Any]
    scratch: Path
    times: list[float] = field(default_factory=list)

    def mark_time(self, *_: Any, **__: Any) -> None:
        """Record the time. Use this as the hook for the start of the training loop, and for its end."""
        self.times.append(time.perf_counter())


def load_tokens(folder: Path, split: str) -> list[dict[str, list[int]]]:
    """Return the `input_ids` and `labels` of each row of a job's `train` or `validation` split."""
    return read_json(folder / f"{split}.tokens.json")


def load_model(adapter: Path) -> PeftModel:
    """Load an adapter on its base model, in float32 and ready to train."""
    name = PeftConfig.from_pretrained(str(adapter)).base_model_name_or_path
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return PeftModel.from_pretrained(base, adapter, is_trainable=True)


def measure(train: Callable[[Job], PeftModel]) -> None:
    """Time `train` on the job that the command line names, and write `adapter/` and `result.json`."""
    parser = make_parser("Time one library on a training job.")
    parser.add_argument("--job", type=Path, required=True, help="the folder that prepare.py wrote")
    parser.add_argument("--settings", type=json.loads, default={}, help="the library's settings, as a JSON object")
    parser.add_argument("--out", type=Path, required=True, help="the folder for adapter/ and result.json")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        job = Job(arguments.job, arguments.settings, Path(scratch))
        model = train(job)
    peak = peak_resident_bytes()
    start, end = job.times
    model.save_pretrained(str(arguments.out / "adapter"), save_embedding_layers=False)
    result = {"rows_per_second": len(load_tokens(job.folder, "train")) / (end - start), "peak_memory_bytes": peak}
    (arguments.out / "result.json").write_text(json.dumps(result) + "\n")
