"""The decoders of the Compress and Attend Transformer (CAT) and of its baseline, an ordinary *dense* transformer.

A CAT's decoder reads a sequence of *blocks*. Each is a *prefix*, a learnt *separator*, and one chunk of tokens. The
prefix is the previous chunk's summary, or a learnt *start vector* in the first block. :mod:`lightning_lora.cat.layout`
has an example.
"""

import torch
from torch import Tensor

from lightning_lora.cat.blocks import Stack, StackShape


class Decoder(Stack):
    """A stack of transformer layers with an output head."""

    def __init__(self, shape: StackShape, vocabulary: int) -> None:
        super().__init__(shape, vocabulary)
        self.head = shape.linear(shape.width, vocabulary)

    def logits(self, x: Tensor) -> Tensor:
        """Return the logits for the output of the last layer."""
        return self.head(self.final_norm(x))


class ChunkDecoder(Decoder):
    """A CAT's decoder, with a learnt separator, and a learnt start vector for each chunk size up to ``largest``.

    With ``is_fixed`` it has one start vector and no separator.
    """

    def __init__(self, shape: StackShape, vocabulary: int, largest: int, is_fixed: bool) -> None:
        super().__init__(shape, vocabulary)
        self.start = shape.random_parameter(1 if is_fixed else largest.bit_length(), shape.width)
        self.separator = None if is_fixed else shape.random_parameter(1, shape.width)

    def first_prefix(self, rows: int, chunk_size: int) -> Tensor:
        """Return the start vector, which is the prefix of the first block, as ``(rows, 1, width)``."""
        index = 0 if self.separator is None else chunk_size.bit_length() - 1  # The chunk size 2**i has the vector i.
        return self.start[index].expand(rows, 1, -1)

    def join_block(self, prefixes: Tensor, embedded: Tensor, previous: Tensor | None = None) -> Tensor:
        """Concatenate the prefixes, the separator and the tokens of a block.

        Args:
            prefixes: The prefixes, ``(..., count, width)``, of which the last is the block's own.
            embedded: The embeddings of the block's tokens, ``(..., tokens, width)``.
            previous: The embedding of the token before the block, ``(..., 1, width)``, or zeros in the first block. If
                it is given, as in the improved variant, then it and the block's prefix are added to the separator.
        """
        prefixes = prefixes.to(embedded.dtype)
        if self.separator is None:
            return torch.cat([prefixes, embedded], -2)
        separator = self.separator.expand(*prefixes.shape[:-2], 1, -1)
        if previous is not None:
            separator = separator + prefixes[..., -1:, :] + previous
        return torch.cat([prefixes, separator, embedded], -2)
