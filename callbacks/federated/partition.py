"""Dividing a datamodule's files or rows among the clients. The result is called the *partition*."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.client_files import client_names
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.federated.clients import ClientPartition, PartitionOptions, RowClasses, partition_rows
from lightning_lora.federated.partition import decile_classes


def make_partition(options: PartitionOptions, data: RowDataModule, ranks: DistributedContext) -> ClientPartition:
    """Share the datamodule's rows out among the clients. All ranks must call this."""
    if options.method == "files":
        partition = _partition_by_file(data, ranks)
    else:
        splits = {"train": data.rows("train")}
        if "validation" in data.splits:
            splits["validation"] = data.splits["validation"]
        partition = partition_rows(options, splits, data.seed, _read_classes)
    options.check(partition)
    return partition


def _partition_by_file(data: RowDataModule, ranks: DistributedContext) -> ClientPartition:
    """Make a client of each training file.

    With ``n`` processes, each process reads every ``n``-th file. Of the other files it learns only the number of rows.
    """
    if not isinstance(data, TextDataModule):
        raise InputError("federated.partition is files, and the datamodule reads none. Give each row's client instead.")
    names = client_names(data.client_files()["train"])
    own_clients = range(ranks.rank, len(names), ranks.world_size)
    ids_by_split: dict[str, dict[int, list[int]]] = {"train": {}, "validation": {}}
    for split in data.per_process_splits & data.splits.keys():
        rows: Any = data.splits[split]
        ids = np.asarray(rows.ids)
        for client, span in zip(own_clients, rows.table.part_rows(), strict=True):
            ids_by_split[split][client] = ids[(span.start <= ids) & (ids < span.stop)].tolist()

    own_sizes = {client: len(ids) for client, ids in ids_by_split["train"].items()}
    all_sizes = ranks.all_gather_dict(own_sizes)
    sizes = [all_sizes[client] for client in range(len(names))]
    return ClientPartition(
        names=names,
        sizes=sizes,
        train=ids_by_split["train"],
        validation=ids_by_split["validation"],
        fingerprint=fingerprint(str([names, sizes])),
        is_private=True,
    )


def _read_classes(splits: Sequence[Rows], is_needed: bool) -> RowClasses:
    """Read each row's class: its value in ``data.group_column``, its label, or the decile of a regression label.

    A user's own data set may be slow to load, so it is read only if ``is_needed`` says that the partition depends on
    the classes. Otherwise they serve only for a plot.
    """
    train = splits[0]
    if not is_needed and not isinstance(train, TokenizedRows):
        return RowClasses([], None)
    use_groups = train.has_groups and (is_needed or _row_label(train, train.ids[0], use_groups=False) is None)
    labels: list[Any] = [_row_label(rows, row, use_groups) for rows in splits for row in rows.ids]
    if None in labels:
        return RowClasses([], None)
    if isinstance(labels[0], float):
        labels = [f"decile {decile + 1:>2}" for decile in decile_classes(labels)]
    names, indices = np.unique(np.array(labels, dtype=object), return_inverse=True)
    return RowClasses(names.tolist(), indices)


def _row_label(rows: Rows, row: int, use_groups: bool) -> str | float | None:
    """Return a row's class name or regression target. If the row has several classes, return the first."""
    if not isinstance(rows, TokenizedRows):
        return _label_in_batch(rows.batch([row]))
    if use_groups:
        return rows.describe(row).group
    if not rows.layout.name.endswith("_label"):
        return None
    label = rows.tokens[row].label
    if rows.settings.labels is None:
        return label
    return rows.settings.labels[int(label)] if label >= 0 else "no class"


def _label_in_batch(batch: Any) -> str | float | None:
    """Find the label in a user's batch of one row: the last item of a tuple, or the entry ``labels`` or ``label``."""
    label = None
    if isinstance(batch, Mapping):
        label = batch.get("labels", batch.get("label"))
    elif isinstance(batch, list | tuple):
        label = batch[-1]
    if not isinstance(label, torch.Tensor) or label.numel() != 1:
        return None
    return float(label) if label.is_floating_point() else str(int(label))
