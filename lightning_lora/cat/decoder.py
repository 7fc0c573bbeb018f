"""The causal stacks that give logits: the dense model's, and CAT's, which also reads summaries."""

import torch
from torch import Tensor

from lightning_lora.cat.blocks import Shape, Stack


class Decoder(Stack):
    def __init__(self, shape: Shape, vocabulary: int) -> None:
        super().__init__(shape, vocabulary)
        self.head = shape.linear(shape.width, vocabulary)

    def logits(self, x: Tensor) -> Tensor:
        return self.head(self.final_norm(x))


class ChunkDecoder(Decoder):
    """It has a start for each chunk size up to ``largest``, or with ``is_fixed`` one start and no separator."""

    def __init__(self, shape: Shape, vocabulary: int, largest: int, is_fixed: bool) -> None:
        super().__init__(shape, vocabulary)
        self.start = shape.drawn(1 if is_fixed else largest.bit_length(), shape.width)
        self.separator = None if is_fixed else shape.drawn(1, shape.width)

    def first_head(self, rows: int, chunk_size: int) -> Tensor:
        """``(rows, 1, width)``."""
        return self.start[0 if self.separator is None else chunk_size.bit_length() - 1].expand(rows, 1, -1)

    def opened(self, heads: Tensor, tokens: Tensor) -> Tensor:
        """Heads ``(..., heads, width)``, then the separator, then the ids ``(..., tokens)`` as vectors."""
        embedded = self.token_embedding(tokens)
        separators = [] if self.separator is None else [self.separator.expand(*heads.shape[:-2], 1, -1)]
        return torch.cat([heads.to(embedded.dtype), *separators, embedded], -2)
