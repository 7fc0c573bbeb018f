"""Generation's caches. Each takes a batch's tokens as they come, and gives the logits of the next."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from lightning_lora.cat.blocks import attention
from lightning_lora.cat.compressor import Compressor
from lightning_lora.cat.decoder import ChunkDecoder, Decoder
from lightning_lora.cat.layout import ChunkLayout


class KeyValues:
    """Every layer's rotated keys and values, in place in tensors of ``capacity`` entries."""

    def __init__(self, decoder: Decoder, capacity: int) -> None:
        self._decoder, self._capacity, self.length = decoder, capacity, 0
        self._layers: list[Sequence[Tensor]] = []
        self._attends = [partial(self._attend, layer) for layer in range(len(decoder.blocks))]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self._layers for tensor in layer)

    def feed(self, x: Tensor, positions: Tensor) -> Tensor:
        """Each new entry reads all before it. The logits are those of the last, ``(rows, vocabulary)``."""
        x = self._decoder.through_blocks(x, positions, self._attends)
        self.length += len(positions)
        return self._decoder.logits(x[:, -1])

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer == len(self._layers):
            self._layers.append([part.new_empty(*part.shape[:2], self._capacity, part.shape[3]) for part in (k, v)])
        (keys, values), start, end = self._layers[layer], self.length, self.length + q.shape[2]
        keys[:, :, start:end], values[:, :, start:end] = k, v
        is_masked = start > 0 and end > start + 1
        mask = torch.ones(end - start, end, dtype=torch.bool, device=q.device).tril(start) if is_masked else None
        return attention(q, keys[:, :, :end], values[:, :, :end], mask, is_causal=start == 0)


class Cache(Protocol):
    entries: KeyValues

    def prefill(self, ids: Tensor) -> Tensor:
        """``(rows, tokens)``, with no padding. This comes first."""

    def step(self, ids: Tensor) -> Tensor:
        """``(rows,)``."""


class DenseCache:
    """An entry for each of at most ``tokens`` tokens."""

    def __init__(self, decoder: Decoder, tokens: int) -> None:
        self._decoder, self.entries = decoder, KeyValues(decoder, tokens)

    def prefill(self, ids: Tensor) -> Tensor:
        positions = torch.arange(self.entries.length, self.entries.length + ids.shape[1], device=ids.device)
        return self.entries.feed(self._decoder.token_embedding(ids), positions)

    def step(self, ids: Tensor) -> Tensor:
        return self.prefill(ids[:, None])


class CompressedCache:
    """An entry for each head so far, and then the open block's. A finished chunk gives way to its summary."""

    def __init__(self, compressor: Compressor, decoder: ChunkDecoder, layout: ChunkLayout, tokens: int) -> None:
        self._compressor, self._decoder, self._layout, size = compressor, decoder, layout, layout.chunk_size
        self._projection = compressor.projection_for(size)
        self._positions = torch.arange(layout.stride, device=self._projection.device)
        # The most is reached at the end, or just before the last chunk is finished.
        last = (tokens, max(0, tokens // size * size - 1))
        self.entries = KeyValues(decoder, max(count // size + layout.markers + count % size for count in last))
        self._finished = 0
        self._open: list[Tensor] = []

    def prefill(self, ids: Tensor) -> Tensor:
        """No raw token of a finished chunk is needed."""
        size, heads = self._layout.chunk_size, self._decoder.first_head(len(ids), self._layout.chunk_size)
        whole, rest = ids.tensor_split([ids.shape[1] // size * size], 1)
        if whole.numel():
            heads = torch.cat([heads, self._summaries(whole)], 1)
        return self._open_block(heads, rest)

    def step(self, ids: Tensor) -> Tensor:
        self._open.append(ids)
        if len(self._open) < self._layout.chunk_size:
            position = self._layout.markers + len(self._open) - 1
            return self.entries.feed(self._decoder.token_embedding(ids[:, None]), self._positions[position, None])
        chunk = torch.stack(self._open, 1)
        summary = self._summaries(chunk)
        self.entries.length = self._finished
        return self._open_block(summary, chunk[:, :0])

    def _summaries(self, ids: Tensor) -> Tensor:
        found = self._compressor(ids.unflatten(1, (-1, self._layout.chunk_size)), self._projection, self._finished)
        self._finished += found.shape[1]
        return found

    def _open_block(self, heads: Tensor, ids: Tensor) -> Tensor:
        self._open, x = list(ids.unbind(1)), self._decoder.opened(heads, ids)
        return self.entries.feed(x, (torch.arange(x.shape[1], device=x.device) - heads.shape[1] + 1).clamp(min=0))
