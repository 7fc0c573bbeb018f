"""Estimating which replies are cut off, by comparing how they end with how replies end when they are cut on purpose.

Nothing here knows a language. What a natural ending looks like is learnt from the replies themselves.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lora.audit.mixture import fault_probability

_MIN_CHARACTERS = 30
"""A shorter reply is often a name or a phrase, whose ending says nothing."""
_EARLIEST_CUT = 0.25
_DECOYS_PER_REPLY = 3
_MAX_DECOYS = 20_000
_LAST_TOKEN = re.compile(r"(?:\w{1,30}|\S)$")
_TAIL_CHARACTERS = 30
# This matches a full stop, a question mark or an exclamation mark that ends a sentence, also in East Asian scripts.
_SENTENCE_END = re.compile(r"[^\W\d][.?!](?:\s|$)|[\u3002\uff01\uff1f]")
_BRACKETS = {"(": ")", "[": "]", "{": "}"}


def cut_probability(replies: Sequence[str]) -> Tensor:
    """Return the probability that each reply is cut off. It is 0 for a reply that cannot be judged."""
    replies = [reply.strip() for reply in replies]
    # A reply that occurs several times is judged once, so that its copies do not vouch for its ending.
    judged = [reply for reply in dict.fromkeys(replies) if len(reply) >= _MIN_CHARACTERS]
    decoys = _cut_at_random(judged)
    real_endings = Counter(map(_last_token, judged))
    cut_endings = Counter(map(_last_token, decoys))

    def features(text: str, is_decoy: bool) -> list[float]:
        # A text's own ending is left out of the counts.
        token = _last_token(text)
        cut_share = (cut_endings[token] - is_decoy + _DECOYS_PER_REPLY) / len(decoys)
        real_share = (real_endings[token] - (not is_decoy) + 1) / len(judged)
        return [math.log(cut_share / real_share), *_shape_of_ending(text)]

    probabilities = fault_probability(
        torch.tensor([features(reply, is_decoy=False) for reply in judged]),
        torch.tensor([features(decoy, is_decoy=True) for decoy in decoys]),
    )
    by_reply = {} if probabilities is None else dict(zip(judged, probabilities.tolist(), strict=True))
    return torch.tensor([by_reply.get(reply, 0.0) for reply in replies])


def _cut_at_random(replies: Sequence[str]) -> list[str]:
    """Return starts of the replies. Half of them end after a whole word, and the others anywhere."""
    generator = random.Random(0)
    decoys = []
    for number, reply in enumerate(generator.choices(replies, k=min(_DECOYS_PER_REPLY * len(replies), _MAX_DECOYS))):
        start = reply[: generator.randrange(round(_EARLIEST_CUT * len(reply)), len(reply))]
        if number % 2:
            start = start.rsplit(maxsplit=1)[0]
        decoys.append(start.rstrip())
    return decoys


def _last_token(text: str) -> str:
    (token,) = _LAST_TOKEN.findall(text[-_TAIL_CHARACTERS:])
    return token


def _shape_of_ending(text: str) -> list[float]:
    last_line = text.rsplit("\n", 1)[-1]
    ends_in_word = text[-1].isalnum()
    has_open_bracket = any(text.count(opening) > text.count(closing) for opening, closing in _BRACKETS.items())
    return [
        ends_in_word,
        ends_in_word and _last_token(text).islower(),
        ends_in_word and bool(_SENTENCE_END.search(last_line)),  # The line's other sentences have their full stops.
        ends_in_word and bool(_SENTENCE_END.search(text)),
        has_open_bracket or text.count("```") % 2,
    ]
