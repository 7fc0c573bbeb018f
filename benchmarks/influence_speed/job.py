"""The command line, the job and the measurement that the libraries in the influence benchmark share.

A job is a folder with `train.jsonl` and `test.jsonl` (rows with a `text`) and a peft `adapter/`. A row's ids are its
text's tokens and the end token, and its loss is the sum over all next-token predictions. Only the LoRA matrices are
tracked, in float32 and eval mode, and nothing is normalised. EK-FAC is fitted to the empirical Fisher of all training
rows.

Each `with_<library>.py` passes `measure` a function that returns a `Job`'s scores. They have the shape
`(queries, training rows)`, both in file order, and are positive where training on the row lowers the query's loss.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

sys.path.append(str(Path(__file__).parents[1]))  # harness.py is one folder up.

import torch
from harness import make_parser, peak_resident_bytes, read_jsonl
from peft import PeftConfig, PeftModel
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

ESTIMATORS = ("dot", "ekfac")
DAMPING = 0.1
"""The damping of EK-FAC, as a fraction of each LoRA matrix's mean eigenvalue."""


@dataclass(frozen=True)
class Job:
    """A loaded job. Only the model's LoRA matrices require gradients; `scratch` is an empty, temporary folder."""

    estimator: Literal["dot", "ekfac"]
    folder: Path
    model: PeftModel
    tokenizer: PreTrainedTokenizerBase
    train: list[list[int]]
    queries: list[list[int]]
    scratch: Path


def lora_layers(module: nn.Module) -> list[str]:
    """Return the names, within `module`, of the layers that hold a LoRA matrix."""
    return [name for name, layer in module.named_modules() if "lora_" in name and isinstance(layer, nn.Linear)]


def measure(score: Callable[[Job], Tensor]) -> None:
    """Time `score` on the job that the command line names, and write `scores.safetensors` and `result.json`."""
    arguments = _parse_arguments()
    model, tokenizer = _load_model(arguments.job / "adapter")
    train = _load_ids(arguments.job / "train.jsonl", tokenizer)
    queries = _load_ids(arguments.job / "test.jsonl", tokenizer)
    arguments.out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        job = Job(arguments.estimator, arguments.job, model, tokenizer, train, queries, Path(scratch))
        children_before = peak_resident_bytes(resource.RUSAGE_CHILDREN)
        start = time.perf_counter()
        scores = score(job)
        seconds = time.perf_counter() - start

    peak = peak_resident_bytes()
    # Imports start small programs, and each is charged this process's memory. Only children that `score` starts count.
    children = peak_resident_bytes(resource.RUSAGE_CHILDREN)
    if children > children_before:
        peak += children
    if scores.shape != (len(queries), len(train)):
        raise ValueError(f"expected {len(queries)} x {len(train)} scores, got shape {tuple(scores.shape)}")
    save_file({"scores": scores.float().contiguous()}, arguments.out / "scores.safetensors")
    (arguments.out / "result.json").write_text(json.dumps({"seconds": seconds, "peak_memory_bytes": peak}) + "\n")


def _parse_arguments() -> argparse.Namespace:
    parser = make_parser("Time one library on an influence job.")
    parser.add_argument("--job", type=Path, required=True, help="the folder with train.jsonl, test.jsonl and adapter/")
    parser.add_argument("--estimator", choices=ESTIMATORS, required=True, help="the estimator to time")
    parser.add_argument("--out", type=Path, required=True, help="the folder for scores.safetensors and result.json")
    arguments = parser.parse_args()
    for name in ("train.jsonl", "test.jsonl", "adapter/adapter_config.json"):
        if not (arguments.job / name).is_file():
            parser.error(f"{arguments.job} has no {name}")
    return arguments


def _load_model(adapter: Path) -> tuple[PeftModel, PreTrainedTokenizerBase]:
    name = PeftConfig.from_pretrained(str(adapter)).base_model_name_or_path
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    model = PeftModel.from_pretrained(base, adapter, is_trainable=True)
    return model.eval(), AutoTokenizer.from_pretrained(name)


def _load_ids(path: Path, tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    texts = [row["text"] for row in read_jsonl(path)]
    return [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]
