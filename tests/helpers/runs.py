"""Every kind of run, as the arguments of a tiny `fit`, and what they leave."""

import csv
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml
from matplotlib.image import imread
from safetensors.torch import load_file
from torch.testing import assert_close

from lightning_lora.cli import main
from tests.helpers import tiny

_BASE = "--model.model_name_or_path=base --data.validation=validation.jsonl --data.train=train.jsonl"
_FINETUNE = f"--config=finetune {_BASE} --model.lora.init_lora_weights=false"
_ROUNDS = "--active_learning.rounds=2 --active_learning.initial_size=4 --active_learning.query_size=4"
_ROUNDS += " --active_learning.epochs_per_round=1"
RUNS = {
    "Fine-tuning": f"{_FINETUNE} --trainer.max_epochs=2",
    "Influence": f"{_FINETUNE} --trainer.max_epochs=2 --config=influence --influence.tokens_per_batch=40",
    "Active learning": f"{_FINETUNE} --config=active-learning {_ROUNDS}",
    "S2L": f"{_FINETUNE} --config=s2l {_ROUNDS} --active_learning.proxy_epochs=1 --active_learning.snapshots=2 "
    "--active_learning.proxy=teacher",
    "Federated rounds": f"{_FINETUNE} --config=federated --federated.num_clients=3 --federated.rounds=2",
    "Distillation": f"--config=distill {_BASE} --model.teacher=teacher --model.schedule=distillm2 "
    "--model.max_new_tokens=3 --trainer.max_epochs=2",
    "Pre-training": "--config=cat --data.train=train.jsonl --model.context=16 --model.layers=1 --model.width=16 "
    "--model.mlp_width=16 --model.chunk_sizes=[2,4] --trainer.max_steps=6 --trainer.val_check_interval=2 "
    "--trainer.callbacks.every_n_train_steps=2",
}
_SHARDS = {"data_parallel_size": 2, "tensor_parallel_size": 1, "save_distributed_checkpoint": False}
STRATEGIES = {
    "DDP": "ddp",
    "Spawned DDP": json.dumps({"class_path": "DDPStrategy", "init_args": {"start_method": "forkserver"}}),
    "FSDP2": json.dumps({"class_path": "ModelParallelStrategy", "init_args": _SHARDS}),
}
FIRST_RUN = Path("lightning_logs/version_0")
"""The folder of the first run in a working folder."""


def prepare(folder):
    """Write the models and the data that the runs read into their working folder, and return that folder."""
    folder.mkdir(exist_ok=True)
    tiny.save_model(folder / "base", num_hidden_layers=1)
    tiny.save_model(folder / "teacher", "gpt_neox", num_hidden_layers=1)
    tiny.write_jsonl(folder / "train.jsonl", tiny.records(13))
    tiny.write_jsonl(folder / "validation.jsonl", tiny.records(5, seed=1))
    return folder


def command(*arguments):
    """Run ``lightning-lora`` with these arguments in this process."""
    with mock.patch.object(sys, "argv", ["lightning-lora"]):
        main(list(map(str, arguments)))


def fit_arguments(name, *options, processes=1):
    """Return the arguments of the ``fit`` that ``RUNS`` names, followed by ``options``.

    An update has four rows, however many processes share it. A federated client trains in one process alone.
    """
    rows = 4 if name == "Federated rounds" else 4 // processes
    usual = [
        f"--data.batch_size={rows}",
        "--trainer.accelerator=cpu",
        "--trainer.enable_progress_bar=false",
        "--trainer.default_root_dir=.",  # The path is relative, so that hosts can have folders of their own.
    ]
    return ["fit", *RUNS[name].split(), *usual, *options]


def read_results(folder):
    """Return the tensors of a run's weights and of any influence scores, by name."""
    files = [*folder.glob("adapter/*.safetensors"), *folder.glob("model/*.safetensors")]
    assert len(files) == 1
    files += folder.glob("influence/scores.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same_results(folder, expected):
    """Assert that two runs agree far more closely than the 0.002 by which the shortest run moves a weight."""
    assert_close(read_results(folder), read_results(expected), atol=5e-5, rtol=1e-3)


def _is_whole_text(path):
    return path.read_text(encoding="utf-8").endswith(("\n", "</html>"))


def _is_whole_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        has_byte_order_mark = file.read(1) == "\ufeff"
        widths = {len(line) for line in csv.reader(file)}
    return has_byte_order_mark and len(widths) == 1 and _is_whole_text(path)


_READERS = {
    ".json": lambda path: json.loads(path.read_bytes()),
    ".safetensors": load_file,
    ".ckpt": lambda path: torch.load(path, weights_only=True),
    ".npy": np.load,
    ".png": imread,
    ".yaml": lambda path: yaml.safe_load(path.read_bytes()),
    ".csv": _is_whole_table,
    ".md": _is_whole_text,
    ".html": _is_whole_text,
}


def assert_no_partial_files(folder):
    """Assert that each file under the folder reads to its end, except hidden files and the logger's, which grow."""
    for path in folder.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not is_hidden and not path.name.startswith(("events.", "hparams.")):
            assert _READERS[path.suffix](path) is not False, path
