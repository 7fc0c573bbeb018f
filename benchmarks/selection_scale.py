"""Selection at size, on generated numbers. Each line is from a new process, and memory is its peak resident set."""

import argparse
import resource
import time
from collections.abc import Callable

import numpy as np
import torch
from command import apart, table_head, table_row

from lightning_lora.selection import acquisition, select_s2l

ROWS = 10_000
STEPS, CLASSES, WIDTH, QUERY = 12, 77, 384, 200


def s2l(rows: int) -> Callable[[], object]:
    """Losses that fall at rates and to floors of their own, from four sources of unequal sizes."""
    random = np.random.default_rng(0)
    start, rate, floor = random.gamma(2, 1, (3, rows, 1)).astype(np.float32)
    losses = floor + start * np.exp(-rate * np.linspace(0, 2, STEPS, dtype=np.float32))
    losses += 0.05 * random.standard_normal(losses.shape, dtype=np.float32)
    sources = random.choice(4, rows, p=[0.6, 0.25, 0.1, 0.05]).tolist()
    select_s2l(losses[:999], 99)  # scikit-learn is imported.
    return lambda: select_s2l(losses, rows // 10, sources=sources)


def features(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    probabilities = (3 * torch.randn(rows, CLASSES)).softmax(1)
    return probabilities - torch.eye(CLASSES)[probabilities.argmax(1)], torch.randn(rows, WIDTH)


def k_center(rows: int) -> Callable[[], object]:
    hidden = features(rows)[1]
    return lambda: acquisition.k_center(hidden[1000:], hidden[:1000], QUERY, np.random.default_rng(0))


def badge(rows: int) -> Callable[[], object]:
    residuals, hidden = features(rows)
    return lambda: acquisition.badge(residuals, hidden, QUERY, np.random.default_rng(0))


def explicit_badge(rows: int) -> Callable[[], object]:
    """The same loop, with each distance from one product with the formed gradients, which is their fastest way."""
    residuals, hidden = features(rows)

    def work() -> object:
        gradients = (residuals[:, :, None] * hidden[:, None]).flatten(1)
        return acquisition.badge(torch.ones(rows, 1), gradients, QUERY, np.random.default_rng(0))

    return work


def measure(make: Callable[[int], Callable[[], object]], rows: int) -> tuple[float, float]:
    work, began = make(rows), time.perf_counter()
    work()
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    table_head("Work", "Rows", "Seconds", "Time / the line before", "Peak GB")
    for pair in (
        ((s2l, 10 * ROWS), (s2l, 100 * ROWS)),
        ((badge, ROWS), (explicit_badge, ROWS)),
        ((badge, 20 * ROWS),),
        ((k_center, 20 * ROWS),),
    ):
        before = None
        for make, rows in pair:
            seconds, peak = apart(measure, make, rows)
            table_row(make.__name__, f"{rows:,}", seconds, seconds / before if before else "", peak)
            before = seconds


if __name__ == "__main__":
    main()
