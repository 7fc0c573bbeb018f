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

    def embed_block(self, prefixes: Tensor, tokens: Tensor) -> Tensor:
        """Concatenate the prefixes, ``(..., count, width)``, the separator, and the embedded ids, ``(..., tokens)``."""
        embedded = self.token_embedding(tokens)
        separators = [] if self.separator is None else [self.separator.expand(*prefixes.shape[:-2], 1, -1)]
        return torch.cat([prefixes.to(embedded.dtype), *separators, embedded], -2)
