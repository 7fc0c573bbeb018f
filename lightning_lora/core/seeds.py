"""Seeds that depend only on where a draw is made, so that all ranks agree and a resumed run repeats the draw."""

import numpy as np


def derived_seed(*parts: int) -> int:
    """Mix integers, such as a run's seed, an epoch and a rank, into one 32-bit seed.

    Example:
        >>> derived_seed(0, 1) == derived_seed(0, 1) != derived_seed(1, 0)
        True
    """
    return int(np.random.SeedSequence(parts).generate_state(1)[0])
