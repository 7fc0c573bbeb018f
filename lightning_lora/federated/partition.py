"""Random assignments of rows to clients, and of clients to resource levels and rounds.

Each function depends only on its arguments, so that all processes agree and a resumed run draws the same again.

A *resource level* is a group of clients that send the same fraction of their update to the server.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lightning_lora.errors import InputError

Integers = NDArray[np.int64]

_MAX_DRAWS = 100
# Each function draws from a random stream of its own.
_IID, _DIRICHLET, _LEVELS, _PARTICIPANTS = range(4)


def iid(rows: int, clients: int, seed: int) -> Integers:
    """Assign each row to a random client, such that the clients' sizes differ by at most one.

    Example:
        >>> np.bincount(iid(rows=10, clients=3, seed=0)).tolist()
        [4, 3, 3]
    """
    return np.random.default_rng([seed, _IID]).permutation(rows) % clients


def dirichlet(classes: Integers, training_rows: int, clients: int, beta: float, min_rows: int, seed: int) -> Integers:
    """Assign each row to a client, sharing out each class in proportions that are drawn from Dirichlet(``beta``).

    Args:
        classes: Each row's class. The training rows come first, and the validation rows after them.
        training_rows: The number of training rows.
        clients: The number of clients.
        beta: The concentration. Lower values give each client fewer classes.
        min_rows: The fewest training rows that a client may get. The split is drawn again until all have as many.
        seed: Random seed.
    """
    random = np.random.default_rng([seed, _DIRICHLET])
    for _ in range(_MAX_DRAWS):
        owners = _draw_dirichlet(classes, clients, beta, random)
        if owners is not None and np.bincount(owners[:training_rows], minlength=clients).min() >= min_rows:
            return owners
    raise InputError(
        f"In {_MAX_DRAWS} draws with federated.beta {beta}, one of the {clients} clients always had fewer training "
        f"rows than federated.min_client_rows, {min_rows}. Raise beta, or lower federated.num_clients."
    )


def _draw_dirichlet(classes: Integers, clients: int, beta: float, random: np.random.Generator) -> Integers | None:
    """Draw each row's client once.

    A client that has reached the mean size gets no rows of further classes. If no other client has a share of a class,
    the draw fails and the result is ``None``.
    """
    owners = np.empty_like(classes)
    client_sizes = np.zeros(clients, dtype=np.int64)
    for class_ in np.unique(classes):
        rows = np.flatnonzero(classes == class_)
        has_room = client_sizes < len(classes) / clients
        shares = random.dirichlet(np.full(clients, beta)) * has_room
        if not shares.sum() > 0:  # Unlike `<= 0`, this is also true for NaN.
            return None
        cumulative = shares.cumsum()
        ends = (cumulative / cumulative[-1] * len(rows)).astype(np.int64)
        counts = np.diff(ends, prepend=0)
        owners[random.permutation(rows)] = np.repeat(np.arange(clients), counts)
        client_sizes += counts
    return owners


def decile_classes(values: Sequence[float]) -> Integers:
    """Return the decile of each value, from 0 to 9, so that regression targets can be split like classes."""
    return np.searchsorted(np.quantile(values, np.arange(1, 10) / 10), values)


def assign_levels(clients: int, shares: Sequence[float], seed: int) -> Integers:
    """Assign each client to a random level. The levels' sizes follow ``shares``, rounded by largest remainder."""
    exact_sizes = clients * np.asarray(shares) / sum(shares)
    sizes = np.floor(exact_sizes).astype(np.int64)
    by_remainder = np.argsort(sizes - exact_sizes, kind="stable")  # The largest remainder comes first.
    sizes[by_remainder[: clients - sizes.sum()]] += 1
    levels = np.repeat(np.arange(len(sizes)), sizes)
    return np.random.default_rng([seed, _LEVELS]).permutation(levels)


def participant_count(clients: int, rate: float) -> int:
    """Return the number of clients that is drawn in each round."""
    return max(1, math.floor(round(rate * clients, 9)))  # Rounding keeps 0.29 * 100 from counting as less than 29.


def sample_participants(clients: int, rate: float, seed: int, round_: int) -> list[int]:
    """Sample the clients that take part in a round, and return their indices in ascending order."""
    order = np.random.default_rng([seed, _PARTICIPANTS, round_]).permutation(clients)
    return sorted(order[: participant_count(clients, rate)].tolist())
