"""The order of a CAT decoder's inputs, and which of them each may attend to.

CAT stands for Compress and Attend Transformer.

The tokens are cut into *chunks*, and the compressor gives each whole chunk a *summary* vector. The decoder's sequence
is made of *blocks*, which are not to be confused with a transformer's layers. A block is a *prefix* (a learnt start
vector, or the previous chunk's summary), a learnt *separator*, and a chunk's tokens. The prefix and the separator are
the block's *markers*. Each vector takes one *slot*, and attends to the prefixes so far and to its own block. After the
last whole chunk one more block opens, with whatever tokens are left. With chunks of 2, five tokens become::

    start sep t0 t1 | summary(t0 t1) sep t2 t3 | summary(t2 t3) sep t4

Their rotary positions are ``0 1 2 3 | 1 2 3 4 | 2 3 4``. In the published variant they are
``0 1 2 3 | 0 1 2 3 | 0 1 2``, so that the decoder can tell the newest summary from the others only by its content.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_lora.cat.blocks import attention


@dataclass(frozen=True)
class ChunkLayout:
    """The arrangement of the decoder's slots at one chunk size.

    Attributes:
        chunk_size: The number of tokens in a chunk.
        markers: The number of slots before a block's tokens: 2, or 1 in the variant with no separator.
        advance: How much further on each block's rotary positions start than the previous block's.
    """

    chunk_size: int
    markers: int = 2
    advance: int = 0

    @property
    def stride(self) -> int:
        """The number of slots in a whole block."""
        return self.chunk_size + self.markers

    def slots(self, tokens: Tensor) -> Tensor:
        """Return the number of slots that this number of tokens takes. The last slot predicts the next token."""
        return tokens // self.chunk_size * self.stride + self.markers + tokens % self.chunk_size

    def positions(self, slots: int, device: torch.device) -> Tensor:
        """Return each slot's rotary position."""
        slot = torch.arange(slots, device=device)
        return slot // self.stride * self.advance + slot % self.stride

    def readout(self, tokens: int, device: torch.device) -> Tensor:
        """Return, for each token, the slot that predicts the token after it."""
        return self.slots(torch.arange(1, tokens + 1, device=device)) - 1

    def mask(self, slots: int, device: torch.device) -> Tensor:
        """Return the attention mask, ``(slots, slots)``, which is true where a row may attend to a column."""
        column = torch.arange(slots, device=device)
        row = column[:, None]
        is_prefix = column % self.stride == 0
        is_same_block = column // self.stride == row // self.stride
        return (column <= row) & (is_prefix | is_same_block)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Apply attention under :meth:`mask`, in tiles of whole blocks. A tile reads earlier prefixes and itself."""
        blocks_per_tile = max(1, _tile_slots(q.device) // self.stride)
        size = blocks_per_tile * self.stride
        last_tile = (q.shape[2] - 1) // size
        earlier = last_tile * blocks_per_tile  # The number of prefixes before the last tile.
        # This is the mask of a whole tile after all those prefixes. Every tile's mask is a slice of it.
        allowed = pad(self.mask(min(size, q.shape[2]), q.device), (earlier, 0), value=True)
        bias = torch.zeros_like(allowed, dtype=q.dtype).masked_fill_(~allowed, -torch.inf)
        prefix_keys = k[:, :, :: self.stride].contiguous()
        prefix_values = v[:, :, :: self.stride].contiguous()
        tiles = zip(q.split(size, 2), k.split(size, 2), v.split(size, 2), strict=True)
        outputs = []
        for index, (queries, tile_keys, tile_values) in enumerate(tiles):
            before = index * blocks_per_tile  # The number of prefixes before this tile.
            rows = queries.shape[2]
            keys = torch.cat([prefix_keys[:, :, :before], tile_keys], 2)
            values = torch.cat([prefix_values[:, :, :before], tile_values], 2)
            tile_bias = bias[:rows, earlier - before : earlier + rows].contiguous()
            outputs.append(attention(queries, keys, values, tile_bias))
        return torch.cat(outputs, 2)


def _tile_slots(device: torch.device) -> int:
    """Return the slots per tile. Larger tiles compute masked scores, and smaller ones leave an accelerator idle."""
    return 128 if device.type == "cpu" else 512
