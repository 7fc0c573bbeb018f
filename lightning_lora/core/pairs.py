"""What readers, audits and repairs have to agree on about *pairs*: prompts with a chosen and a rejected reply.

This module does not import torch.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

SWAP = "swap"
"""What stands in the place of a new label for a pair whose replies are to change places."""

_MIN_DEVIATIONS = 3


class LengthBias(NamedTuple):
    """How often one side of some pairs is the longer, of those whose replies differ in length.

    Attributes:
        side: The side that is more often the longer, ``chosen`` or ``rejected``.
        share: The share of the pairs in which it is.
    """

    side: str
    share: float

    def __str__(self) -> str:
        lesson = "longer" if self.side == "chosen" else "shorter"
        return (
            f"The {self.side} reply is the longer in {self.share:.0%} of the pairs that differ in length, so the model "
            f"may learn to give {lesson} replies rather than better ones. If that is not wanted, add pairs that go the "
            "other way, or set model.loss to simpo or ipo, which divide by the length."
        )


def find_length_bias(lengths: Iterable[tuple[int, int]], min_share: float) -> LengthBias | None:
    """Return the side that is the longer in at least ``min_share`` of the pairs, if chance does not explain that.

    Example:
        >>> find_length_bias([(9, 5)] * 18 + [(5, 9)] * 2 + [(5, 5)], min_share=0.9)
        LengthBias(side='chosen', share=0.9)
    """
    is_chosen_longer = [chosen > rejected for chosen, rejected in lengths if chosen != rejected]
    count = len(is_chosen_longer)
    lead = 2 * sum(is_chosen_longer) - count  # Without a bias, its standard deviation is the root of the count.
    if abs(lead) <= _MIN_DEVIATIONS * math.sqrt(count):
        return None
    share = (count + abs(lead)) / (2 * count)
    return LengthBias("chosen" if lead > 0 else "rejected", share) if share >= min_share else None
