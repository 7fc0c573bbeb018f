"""Which rows each client has, and which process trains it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
import torch

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import counted
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.datamodules.client_files import client_names
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.federated import partition
from lightning_lora.federated.partition import Integers

Kind = Literal["auto", "iid", "dirichlet", "column", "files"]

_CLIENTS, _BETA = 10, 0.5
_SPLITS = ("train", "validation")


@dataclass(frozen=True)
class Clients:
    """Clients go by their index, which is their place in ``names``.

    Attributes:
        sizes: Each one's number of training rows.
        train: The ids of the training rows of those that this process can read.
        validation: The same for their validation rows.
        classes: Where the training rows have any; ``counts`` then has each client's rows of each.
        is_bound: Whether a client's rows are known to one process alone.
    """

    names: list[str]
    sizes: list[int]
    train: Mapping[int, list[int]]
    validation: Mapping[int, list[int]]
    fingerprint: str
    classes: Sequence[str] = ()
    counts: Any = None
    is_bound: bool = False

    def owners(self, indices: Sequence[int], processes: int) -> dict[int, int]:
        """The process of each of these. Where there is a choice, the largest go first, each to the least busy."""
        loads, owners = [0] * processes, {}
        for index in sorted(indices, key=lambda index: -self.sizes[index]):
            owners[index] = index % processes if self.is_bound else loads.index(min(loads))
            loads[owners[index]] += self.sizes[index]
        return {index: owners[index] for index in indices}


@dataclass(frozen=True)
class Partitioning:
    """``given`` may also have each row's client by id: for the training rows, or by split."""

    given: Kind | Sequence[Any] | Mapping[str, Sequence[Any]] = field(repr=False)
    num_clients: int | None
    beta: float | None
    min_client_rows: int

    def __post_init__(self) -> None:
        if isinstance(self.given, str):
            require_choice("federated.partition", self.given, get_args(Kind))
        for name in ("num_clients", "beta", "min_client_rows"):
            require_positive(f"federated.{name}", getattr(self, name))
        if self.beta is not None and self._kind not in ("auto", "dirichlet"):
            raise InputError(f"federated.beta is set, and federated.partition is {self._kind}. Drop one.")

    @property
    def is_by_files(self) -> bool:
        return self._kind == "files"

    def clients(self, data: RowDataModule, ranks: DistributedContext) -> Clients:
        clients = _of_files(data, ranks) if self.is_by_files else self._of_shared_rows(data)
        if self.num_clients not in (None, len(clients.names)):
            raise InputError(
                f"federated.num_clients is {self.num_clients}, and the data has {len(clients.names)}. Unset it."
            )
        for name, size in zip(clients.names, clients.sizes, strict=True):
            if size < self.min_client_rows:
                raise InputError(
                    f"Client {name} has {counted(size, 'usable training row')}, and federated.min_client_rows is "
                    f"{self.min_client_rows}. Give it more, or leave it out."
                )
        return clients

    @property
    def _kind(self) -> str:
        return self.given if isinstance(self.given, str) else "a list"

    def _of_shared_rows(self, data: RowDataModule) -> Clients:
        """The training and the validation rows are shared out together, so that a client's two parts are alike."""
        data.rows("train")
        splits = {split: data.splits[split] for split in _SPLITS if split in data.splits}
        train, kind = splits["train"], self._kind
        if kind == "auto":
            kind = "dirichlet" if self.beta else "column" if train.has_groups and not self.num_clients else "iid"
        ids = np.concatenate([np.asarray(rows.ids) for rows in splits.values()])
        classes, numbers = _classes(list(splits.values()) if kind == "dirichlet" else [train], kind == "dirichlet")
        if kind in ("iid", "dirichlet"):
            names = list(map(str, range(self.num_clients or _CLIENTS)))
            owners = self._drawn(kind, numbers, len(train), len(ids), len(names), data.seed)
        else:
            cells = [self._named(split, rows, row) for split, rows in splits.items() for row in rows.ids]
            names = sorted(
                {cell or "" for cell in cells[: len(train)]}, key=lambda name: (len(name) * name.isdigit(), name)
            )
            indices = {name: index for index, name in enumerate(names)}
            owners = np.array([indices.get(cell or "", -1) for cell in cells], dtype=np.int64)
        own, other = (
            {index: ids[part][owners[part] == index].tolist() for index in range(len(names))}
            for part in (slice(len(train)), slice(len(train), None))
        )
        counts = np.zeros((len(names), len(classes)), dtype=np.int64)
        if numbers is not None:
            np.add.at(counts, (owners[: len(train)], numbers[: len(train)]), 1)
        made_from = fingerprint(train.fingerprint, torch.from_numpy(owners[: len(train)]))
        return Clients(names, list(map(len, own.values())), own, other, made_from, classes, counts)

    def _drawn(self, kind: str, classes: Integers | None, training: int, rows: int, count: int, seed: int) -> Integers:
        if count * self.min_client_rows > training:
            raise InputError(
                f"{counted(training, 'training row')} cannot give each of {count} clients "
                f"{counted(self.min_client_rows, 'row')}. Lower federated.num_clients or federated.min_client_rows."
            )
        if kind == "iid":
            return np.concatenate([partition.iid(part, count, seed) for part in (training, rows - training)])
        if classes is None:
            raise InputError(
                "A Dirichlet split needs a class for every training and validation row. Give both a data.group_column, "
                "or drop federated.beta."
            )
        return partition.dirichlet(classes, training, count, self.beta or _BETA, self.min_client_rows, seed)

    def _named(self, split: str, rows: Rows, row: int) -> str | None:
        if isinstance(self.given, str):
            text = rows.describe(row)
            if text.group is None and split == "train":
                where = f"{text.file}, line {text.line}" if text.line else f"Training row {row}"
                raise InputError(f"{where} has no client. Set data.group_column to a column that names each row's.")
            return text.group
        given = (self.given if isinstance(self.given, Mapping) else {"train": self.given}).get(split)
        if split == "train" if given is None else len(given) != rows.span:
            raise InputError(f"federated.partition has to name a client for each of the {rows.span:,} {split} rows.")
        return None if given is None else str(name.item() if hasattr(name := given[row], "item") else name)


def _of_files(data: RowDataModule, ranks: DistributedContext) -> Clients:
    if not isinstance(data, TextDataModule):
        raise InputError("federated.partition is files, and the datamodule reads none. Give each row's client instead.")
    names = client_names(data.client_files()["train"])
    own = range(ranks.rank, len(names), ranks.world_size)
    parts: dict[str, dict[int, list[int]]] = {split: {} for split in _SPLITS}
    for split in data.per_process_splits & data.splits.keys():
        rows: Any = data.splits[split]
        ids = np.asarray(rows.ids)
        for index, span in zip(own, rows.table.part_rows(), strict=True):
            parts[split][index] = ids[(span.start <= ids) & (ids < span.stop)].tolist()
    counts = {
        i: n
        for part in ranks.all_gather_object({i: len(ids) for i, ids in parts["train"].items()})
        for i, n in part.items()
    }
    sizes = [counts[index] for index in range(len(names))]
    return Clients(names, sizes, parts["train"], parts["validation"], fingerprint(str([names, sizes])), is_bound=True)


def _label(rows: Rows, row: int, by_group: bool) -> str | float | None:
    """A row's class, or its number. Of several classes it is the first."""
    if isinstance(rows, TokenizedRows):
        if by_group:
            return rows.describe(row).group
        if not rows.layout.name.endswith("_label"):
            return None
        label = rows.tokens[row].label
        if rows.settings.labels is None:
            return label
        return rows.settings.labels[int(label)] if label >= 0 else "no class"
    batch = rows.batch([row])
    found = batch[-1] if isinstance(batch, list | tuple) else None
    found = batch.get("labels", batch.get("label")) if isinstance(batch, Mapping) else found
    if not isinstance(found, torch.Tensor) or found.numel() != 1:
        return None
    return float(found) if found.is_floating_point() else str(int(found))


def _classes(splits: Sequence[Rows], is_needed: bool) -> tuple[list[str], Integers | None]:
    """Their names, and each row's. Foreign rows are loaded for that only if it ``is_needed``."""
    train = splits[0]
    if not is_needed and not isinstance(train, TokenizedRows):
        return [], None
    by_group = train.has_groups and (is_needed or _label(train, train.ids[0], False) is None)
    labels: list[Any] = [_label(rows, row, by_group) for rows in splits for row in rows.ids]
    if None in labels:
        return [], None
    if isinstance(labels[0], float):
        labels = [f"decile {number + 1:>2}" for number in partition.binned(labels)]
    names, numbers = np.unique(np.array(labels, dtype=object), return_inverse=True)
    return names.tolist(), numbers
