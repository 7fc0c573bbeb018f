"""Where the decoder's inputs stand, and which of them each may read.

A block is a head (the start, or the last chunk's summary), a separator, and a chunk's tokens. A slot reads the heads so
far and its own block. After the last whole chunk one more block opens, with whatever tokens are left.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_lora.cat.blocks import attention


@dataclass(frozen=True)
class ChunkLayout:
    """``markers`` is the number of slots before a block's tokens: 2, or 1 in the variant with no separator."""

    chunk_size: int
    markers: int = 2

    @property
    def stride(self) -> int:
        return self.chunk_size + self.markers

    def slots(self, tokens: Tensor) -> Tensor:
        """How many so many tokens take. The last of them predicts the next token."""
        return tokens // self.chunk_size * self.stride + self.markers + tokens % self.chunk_size

    def positions(self, slots: int, device: torch.device) -> Tensor:
        return torch.arange(slots, device=device) % self.stride

    def readout(self, tokens: int, device: torch.device) -> Tensor:
        """For each token, the slot that predicts the one after it."""
        return self.slots(torch.arange(1, tokens + 1, device=device)) - 1

    def mask(self, slots: int, device: torch.device) -> Tensor:
        """``(slots, slots)``: whether a row may read a column."""
        column = torch.arange(slots, device=device)
        row = column[:, None]
        return (column <= row) & ((column % self.stride == 0) | (column // self.stride == row // self.stride))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention under :meth:`mask`, a tile of whole blocks at a time. A tile reads the earlier heads and itself."""
        blocks = max(1, _tile_slots(q.device) // self.stride)
        size, earlier = blocks * self.stride, (q.shape[2] - 1) // self.stride // blocks * blocks
        # Every tile's mask is a corner of this one.
        allowed = pad(self.mask(min(size, q.shape[2]), q.device), (earlier, 0), value=True)
        bias = torch.zeros_like(allowed, dtype=q.dtype).masked_fill_(~allowed, -torch.inf)
        heads, found = [part[:, :, :: self.stride].contiguous() for part in (k, v)], []
        for tile, (queries, *own) in enumerate(zip(*(part.split(size, 2) for part in (q, k, v)), strict=True)):
            before, rows = tile * blocks, queries.shape[2]
            keys, values = (torch.cat([all_[:, :, :before], new], 2) for all_, new in zip(heads, own, strict=True))
            found.append(attention(queries, keys, values, bias[:rows, earlier - before : earlier + rows].contiguous()))
        return torch.cat(found, 2)


def _tile_slots(device: torch.device) -> int:
    """Larger tiles waste scores, and smaller ones leave an accelerator idle."""
    return 128 if device.type == "cpu" else 512
