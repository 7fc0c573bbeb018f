"""Rows into clients, and clients into levels and rounds. Each is a pure function of its arguments."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lightning_lora.errors import InputError

Integers = NDArray[np.int64]

_DRAWS, _BINS = 100, 10
# Each use has a stream of its own.
_IID, _DIRICHLET, _LEVELS, _PARTICIPANTS = range(4)


def iid(rows: int, clients: int, seed: int) -> Integers:
    """Each row's client. Their sizes differ by at most one."""
    return np.random.default_rng([seed, _IID]).permutation(rows) % clients


def dirichlet(classes: Integers, training: int, clients: int, beta: float, fewest: int, seed: int) -> Integers:
    """Each row's client, with each class shared out by a draw from Dirichlet(beta).

    The first ``training`` rows are for training, and each client gets at least ``fewest`` of those.
    """
    random = np.random.default_rng([seed, _DIRICHLET])
    members = [np.flatnonzero(classes == found) for found in np.unique(classes)]
    for _ in range(_DRAWS):
        owners, held = np.empty_like(classes), np.zeros(clients, dtype=np.int64)
        for rows in members:
            shares = random.dirichlet(np.full(clients, beta)) * (held < len(classes) / clients)
            if not shares.sum() > 0:
                break
            cuts = (shares.cumsum() / shares.cumsum()[-1] * len(rows)).astype(np.int64)
            owners[random.permutation(rows)] = np.repeat(np.arange(clients), sizes := np.diff(cuts, prepend=0))
            held += sizes
        else:
            if np.bincount(owners[:training], minlength=clients).min() >= fewest:
                return owners
    raise InputError(
        f"In {_DRAWS} draws with federated.beta {beta}, one of the {clients} clients always had fewer training rows "
        f"than federated.min_client_rows, {fewest}. Raise beta, or lower federated.num_clients."
    )


def binned(values: Sequence[float]) -> Integers:
    """A class for each number, by deciles."""
    return np.searchsorted(np.quantile(values, np.arange(1, _BINS) / _BINS), values)


def dealt_levels(clients: int, shares: Sequence[float], seed: int) -> Integers:
    """Each client's level. Their sizes are rounded by largest remainder."""
    exact = clients * np.asarray(shares) / sum(shares)
    sizes = np.floor(exact).astype(np.int64)
    sizes[np.argsort(sizes - exact, kind="stable")[: clients - sizes.sum()]] += 1
    return np.random.default_rng([seed, _LEVELS]).permutation(np.repeat(np.arange(len(sizes)), sizes))


def participants(clients: int, rate: float, seed: int, round_: int) -> list[int]:
    """Ascending."""
    count = max(1, math.floor(round(rate * clients, 9)))
    return sorted(np.random.default_rng([seed, _PARTICIPANTS, round_]).permutation(clients)[:count].tolist())
