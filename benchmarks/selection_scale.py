"""Measure the time and memory of the selection algorithms on large pools of generated numbers.

Each row of the table is measured in a new process, and its memory is that process's peak resident memory.
"""

import time
from collections.abc import Callable

import numpy as np
import torch
from harness import call_in_new_process, make_parser, peak_resident_bytes, print_header, print_row

from lightning_lora.selection import acquisition, select_s2l

BASE_ROWS = 10_000  # Each pool's size is a multiple of this.
TRAJECTORY_LENGTH = 12
CLASSES = 77
WIDTH = 384
QUERY_SIZE = 200
LABELLED_ROWS = 1000

Work = Callable[[], object]
"""A function that runs one selection on inputs that are ready, so that making them is not timed."""


def prepare_s2l(rows: int) -> Work:
    """Prepare to select 10% of noisy loss curves that decay exponentially, from four sources of unequal sizes."""
    generator = np.random.default_rng(0)
    height, rate, floor = generator.gamma(2, 1, (3, rows, 1)).astype(np.float32)
    losses = floor + height * np.exp(-rate * np.linspace(0, 2, TRAJECTORY_LENGTH, dtype=np.float32))
    losses += 0.05 * generator.standard_normal(losses.shape, dtype=np.float32)
    sources = generator.choice(4, rows, p=[0.6, 0.25, 0.1, 0.05]).tolist()
    select_s2l(losses[:999], 99)  # This small call imports scikit-learn before the timing starts.
    return lambda: select_s2l(losses, rows // 10, sources=sources)


def random_features(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a random classifier's logit gradients, `(rows, CLASSES)`, and its hidden states, `(rows, WIDTH)`."""
    torch.manual_seed(0)
    probabilities = (3 * torch.randn(rows, CLASSES)).softmax(1)
    residuals = probabilities - torch.eye(CLASSES)[probabilities.argmax(1)]
    return residuals, torch.randn(rows, WIDTH)


def prepare_k_center(rows: int) -> Work:
    """Prepare to select by k-center, where the first `LABELLED_ROWS` rows are already labelled."""
    hidden = random_features(rows)[1]
    candidates = hidden[LABELLED_ROWS:]
    labelled = hidden[:LABELLED_ROWS]
    return lambda: acquisition.k_center(candidates, labelled, QUERY_SIZE, np.random.default_rng(0))


def prepare_badge(rows: int) -> Work:
    """Prepare to select by BADGE, which keeps each gradient embedding as its two factors."""
    residuals, hidden = random_features(rows)
    return lambda: acquisition.badge(residuals, hidden, QUERY_SIZE, np.random.default_rng(0))


def prepare_explicit_badge(rows: int) -> Work:
    """Prepare to select by BADGE with each gradient embedding multiplied out, as a baseline.

    It runs the same loop, in which one matrix product gives all distances. That is the fastest way for this form too.
    """
    residuals, hidden = random_features(rows)

    def work() -> object:
        embeddings = (residuals[:, :, None] * hidden[:, None]).flatten(1)
        return acquisition.badge(torch.ones(rows, 1), embeddings, QUERY_SIZE, np.random.default_rng(0))

    return work


def measure(prepare: Callable[[int], Work], rows: int) -> tuple[float, float]:
    """Return the seconds that a selection takes, and the process's peak memory in GB."""
    work = prepare(rows)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, peak_resident_bytes() / 1e9


def main() -> None:
    make_parser(__doc__).parse_args()
    # Within a group, each time is compared with the one before it.
    groups = [
        [("s2l", prepare_s2l, 10 * BASE_ROWS), ("s2l", prepare_s2l, 100 * BASE_ROWS)],
        [("badge", prepare_badge, BASE_ROWS), ("explicit_badge", prepare_explicit_badge, BASE_ROWS)],
        [("badge", prepare_badge, 20 * BASE_ROWS)],
        [("k_center", prepare_k_center, 20 * BASE_ROWS)],
    ]
    print_header("Work", "Rows", "Seconds", "Time / the line before", "Peak GB")
    for group in groups:
        previous_seconds = None
        for name, prepare, rows in group:
            seconds, gigabytes = call_in_new_process(measure, prepare, rows)
            ratio = seconds / previous_seconds if previous_seconds else ""
            print_row(name, f"{rows:,}", seconds, ratio, gigabytes)
            previous_seconds = seconds


if __name__ == "__main__":
    main()
