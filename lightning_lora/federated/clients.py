"""Which rows each client has, and which process trains it.

A *client* is a party with training rows of its own, and the *partition* is the division of the rows among the clients.
A row's *owner* is the index of its client.

The method ``iid`` shares the rows out at random. ``dirichlet`` shares out each class in random proportions, and a lower
``beta`` gives each client fewer classes. With ``column`` each row names its client, and with ``files`` each file is
one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np
import torch

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import Rows
from lightning_lora.core.text import counted
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.errors import InputError
from lightning_lora.federated.partition import Integers, dirichlet, iid

PartitionMethod = Literal["auto", "iid", "dirichlet", "column", "files"]
ClientsByRow = Sequence[Any] | Mapping[str, Sequence[Any]]
"""The name of each training row's client, indexed by row id; or such a list for ``train`` and for ``validation``."""

_DEFAULT_CLIENTS = 10
_DEFAULT_BETA = 0.5
_NO_CLIENT = -1


@dataclass(frozen=True)
class ClientPartition:
    """The rows of each client. A client's index is its position in ``names``.

    Attributes:
        names: Each client's name.
        sizes: Each client's number of training rows.
        train: The ids of each client's training rows, for the clients whose rows this process can read.
        validation: The ids of each client's validation rows, for the same clients.
        fingerprint: A digest that changes when the training rows or their clients do.
        classes: The names of the training rows' classes, if they have any.
        class_counts: The number of training rows for each client and class, with shape ``(clients, classes)``.
        is_private: Whether each client's rows can be read by one process only.
    """

    names: list[str]
    sizes: list[int]
    train: Mapping[int, list[int]]
    validation: Mapping[int, list[int]]
    fingerprint: str
    classes: Sequence[str] = ()
    class_counts: Any = None
    is_private: bool = False

    def assign_processes(self, clients: Sequence[int], processes: int) -> dict[int, int]:
        """Return the rank of the process that trains each of these clients.

        If the partition ``is_private``, each client goes to the process that reads its file. Otherwise the clients are
        taken from the largest to the smallest, and each goes to the process that has the fewest rows so far.
        """
        loads = [0] * processes
        ranks = {}
        for client in sorted(clients, key=lambda client: -self.sizes[client]):
            rank = client % processes if self.is_private else loads.index(min(loads))
            ranks[client] = rank
            loads[rank] += self.sizes[client]
        return {client: ranks[client] for client in clients}


@dataclass(frozen=True, kw_only=True)
class PartitionOptions:
    """The options of ``FederatedRounds`` that decide which rows each client gets."""

    partition: PartitionMethod | ClientsByRow = field(repr=False)
    num_clients: int | None
    beta: float | None
    min_client_rows: int

    def __post_init__(self) -> None:
        if isinstance(self.partition, str):
            require_choice("federated.partition", self.partition, get_args(PartitionMethod))
        require_positive("federated.num_clients", self.num_clients)
        require_positive("federated.beta", self.beta)
        require_positive("federated.min_client_rows", self.min_client_rows)
        if self.beta is not None and self.method not in ("auto", "dirichlet"):
            raise InputError(f"federated.beta is set, and federated.partition is {self.method or 'a list'}. Drop one.")

    @property
    def method(self) -> PartitionMethod | None:
        """The method that the user chose, or ``None`` if the user named each row's client."""
        return cast(PartitionMethod, self.partition) if isinstance(self.partition, str) else None

    def check(self, partition: ClientPartition) -> None:
        """Raise ``InputError`` if a partition has another number of clients, or a client with too few rows."""
        if self.num_clients not in (None, len(partition.names)):
            raise InputError(
                f"federated.num_clients is {self.num_clients}, and the data has {len(partition.names)}. Unset it."
            )
        for name, size in zip(partition.names, partition.sizes, strict=True):
            if size < self.min_client_rows:
                raise InputError(
                    f"Client {name} has {counted(size, 'usable training row')}, and federated.min_client_rows is "
                    f"{self.min_client_rows}. Give it more, or leave it out."
                )


class RowClasses(NamedTuple):
    """The names of the classes, and each row's class as an index into them.

    ``indices`` is ``None`` if the rows have no classes.
    """

    names: list[str]
    indices: Integers | None


ClassReader = Callable[[Sequence[Rows], bool], RowClasses]
"""Reads the classes of the rows of some splits. The flag says whether the partition needs them, or only its plot."""


def partition_rows(
    options: PartitionOptions, splits: Mapping[str, Rows], seed: int, read_classes: ClassReader
) -> ClientPartition:
    """Share out rows that every process can read.

    ``splits`` has ``train`` and then perhaps ``validation``. They are shared out together, so that each client's
    validation rows resemble its training rows.
    """
    train = splits["train"]
    method = _resolve_auto(options, train)
    is_dirichlet = method == "dirichlet"
    classes = read_classes(list(splits.values()) if is_dirichlet else [train], is_dirichlet)
    ids = np.concatenate([np.asarray(rows.ids) for rows in splits.values()])
    if method in ("iid", "dirichlet"):
        names = [str(index) for index in range(options.num_clients or _DEFAULT_CLIENTS)]
        _require_enough_rows(len(train), len(names), options.min_client_rows)
        if is_dirichlet:
            owners = _dirichlet_owners(options, classes, len(train), len(names), seed)
        else:
            owners = np.concatenate([iid(len(rows), len(names), seed) for rows in splits.values()])
    else:
        names, owners = _named_owners(options, splits)

    train_ids, validation_ids = np.split(ids, [len(train)])
    train_owners, validation_owners = np.split(owners, [len(train)])
    clients = range(len(names))
    class_counts = np.zeros((len(names), len(classes.names)), dtype=np.int64)
    if classes.indices is not None:
        np.add.at(class_counts, (train_owners, classes.indices[: len(train)]), 1)
    return ClientPartition(
        names=names,
        sizes=np.bincount(train_owners, minlength=len(names)).tolist(),
        train={client: train_ids[train_owners == client].tolist() for client in clients},
        validation={client: validation_ids[validation_owners == client].tolist() for client in clients},
        fingerprint=fingerprint(train.fingerprint, torch.from_numpy(train_owners)),
        classes=classes.names,
        class_counts=class_counts,
    )


def _resolve_auto(options: PartitionOptions, train: Rows) -> PartitionMethod | None:
    if options.method != "auto":
        return options.method
    if options.beta:
        return "dirichlet"
    return "column" if train.has_groups and not options.num_clients else "iid"


def _require_enough_rows(training_rows: int, clients: int, min_rows: int) -> None:
    if clients * min_rows > training_rows:
        raise InputError(
            f"{counted(training_rows, 'training row')} cannot give each of {clients} clients "
            f"{counted(min_rows, 'row')}. Lower federated.num_clients or federated.min_client_rows."
        )


def _dirichlet_owners(
    options: PartitionOptions, classes: RowClasses, training_rows: int, clients: int, seed: int
) -> Integers:
    if classes.indices is None:
        raise InputError(
            "A Dirichlet split needs a class for every training and validation row. Give both a data.group_column, "
            "or drop federated.beta."
        )
    beta = options.beta or _DEFAULT_BETA
    return dirichlet(classes.indices, training_rows, clients, beta, options.min_client_rows, seed)


def _named_owners(options: PartitionOptions, splits: Mapping[str, Rows]) -> tuple[list[str], Integers]:
    """Return the clients that the rows name, and the index of each row's client.

    If a validation row names a client that has no training rows, that row belongs to no client.
    """
    row_names = {}
    for split, rows in splits.items():
        if isinstance(options.partition, str):
            row_names[split] = _names_in_column(split, rows)
        else:
            row_names[split] = _names_in_list(split, rows, options.partition)
    # Numbers are sorted by length first, so that client 10 comes after client 9.
    names = sorted(set(row_names["train"]), key=lambda name: (len(name) if name.isdigit() else 0, name))
    indices = {name: index for index, name in enumerate(names)}
    owners = [indices.get(name, _NO_CLIENT) for split in splits for name in row_names[split]]
    return names, np.array(owners, dtype=np.int64)


def _names_in_column(split: str, rows: Rows) -> list[str]:
    names = []
    for row in rows.ids:
        text = rows.describe(row)
        if text.group is None and split == "train":
            place = f"{text.file}, line {text.line}" if text.line else f"Training row {row}"
            raise InputError(f"{place} has no client. Set data.group_column to the column that names a row's client.")
        names.append(text.group or "")
    return names


def _names_in_list(split: str, rows: Rows, clients: ClientsByRow) -> list[str]:
    by_split = clients if isinstance(clients, Mapping) else {"train": clients}
    given = by_split.get(split)
    if given is None and split != "train":
        return [""] * len(rows)
    if given is None or len(given) != rows.span:  # `span` also counts the rows that were dropped.
        raise InputError(f"federated.partition has to name a client for each of the {rows.span:,} {split} rows.")
    values = (given[row] for row in rows.ids)
    return [str(value.item() if hasattr(value, "item") else value) for value in values]
