"""Reading and writing the files of a run, without the package's own readers and writers."""

import csv
import json
from pathlib import Path

import torch
from safetensors.torch import load_file


def read_csv(path):
    """Return the rows of a CSV file as dicts of strings."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_metrics(run):
    """Return the contents of ``metrics.json`` in a run's folder."""
    return json.loads(Path(run, "metrics.json").read_text())


def read_adapter(run):
    """Return the weights of the adapter in a run's folder, by name."""
    return load_file(Path(run, "adapter/adapter_model.safetensors"))


def read_scores(run, subfolder=""):
    """Return the ``(queries, rows)`` influence scores in a run's folder.

    ``subfolder`` names an epoch, or an estimator other than the first.
    """
    return load_file(Path(run, "influence", subfolder, "scores.safetensors"))["scores"]


def read_store(folder):
    """Return the tensors of all the shards of a gradient store, by name and in ascending order of row."""
    manifest = json.loads((folder / "manifest.json").read_text())
    shards = [load_file(folder / shard["file"]) for shard in manifest["shards"]]
    joined = {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}
    order = joined["rows"].argsort()
    return {name: tensor[order] for name, tensor in joined.items()}


def write_published_losses(folder, step, losses):
    """Save one checkpoint's losses in the layout of S2L's published code."""
    checkpoint = folder / f"checkpoint-{step}"
    checkpoint.mkdir(exist_ok=True)
    torch.save(losses, checkpoint / "losses.pt")
