"""Seeds that depend only on where a draw is made, so that ranks agree and a resumed run repeats it."""

import numpy as np


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])
