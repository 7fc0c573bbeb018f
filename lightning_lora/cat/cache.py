"""Key-value caches for generation. Each takes a batch's tokens as they come, and returns the next token's logits.

An *entry* is the keys and values of one position.

A CAT (Compress and Attend Transformer) turns each finished *chunk* of tokens into one *summary* vector. Its decoder
reads *blocks*: a *prefix* (a start vector, or the previous chunk's summary), a separator, and a chunk's tokens. The
prefix and the separator are the block's *markers*. The *dense* model is an ordinary transformer.
"""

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
        self._decoder = decoder
        self._capacity = capacity
        self.length = 0
        self._layers: list[Sequence[Tensor]] = []
        self._attends = [partial(self._attend, layer) for layer in range(len(decoder.blocks))]

    @property
    def nbytes(self) -> int:
        """The memory that the keys and values take, in bytes."""
        return sum(tensor.nbytes for layer in self._layers for tensor in layer)

    def feed(self, x: Tensor, positions: Tensor) -> Tensor:
        """Append ``x``, ``(rows, entries, width)``, and return the logits of its last entry, ``(rows, vocabulary)``."""
        x = self._decoder.apply_blocks(x, positions, self._attends)
        self.length += len(positions)
        return self._decoder.logits(x[:, -1])

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer == len(self._layers):  # A layer's tensors are allocated when it first runs.
            self._layers.append([part.new_empty(*part.shape[:2], self._capacity, part.shape[3]) for part in (k, v)])
        keys, values = self._layers[layer]
        start = self.length
        end = start + q.shape[2]
        keys[:, :, start:end] = k
        values[:, :, start:end] = v
        # The first entries use plain causal attention, and a single later entry reads everything. Only several later
        # entries need a mask, which is causal with an offset.
        is_masked = start > 0 and end > start + 1
        mask = torch.ones(end - start, end, dtype=torch.bool, device=q.device).tril(start) if is_masked else None
        return attention(q, keys[:, :, :end], values[:, :, :end], mask, is_causal=start == 0)


class Cache(Protocol):
    """The state of a model while it generates."""

    entries: KeyValues

    def prefill(self, ids: Tensor) -> Tensor:
        """Read the prompts, ``(rows, tokens)`` with no padding, and return the next token's logits. Call this first."""

    def step(self, ids: Tensor) -> Tensor:
        """Read one more token for each row, ``(rows,)``, and return the next token's logits."""


class DenseCache:
    """The dense model's cache, with an entry for each of at most ``tokens`` tokens."""

    def __init__(self, decoder: Decoder, tokens: int) -> None:
        self._decoder = decoder
        self.entries = KeyValues(decoder, tokens)

    def prefill(self, ids: Tensor) -> Tensor:
        positions = torch.arange(self.entries.length, self.entries.length + ids.shape[1], device=ids.device)
        return self.entries.feed(self._decoder.token_embedding(ids), positions)

    def step(self, ids: Tensor) -> Tensor:
        return self.prefill(ids[:, None])


class CompressedCache:
    """A CAT's cache, for at most ``tokens`` tokens.

    It has an entry for each prefix so far, followed by those of the *open* block, whose chunk is not yet finished. Once
    a chunk is finished, its summary replaces its tokens.
    """

    def __init__(
        self, compressor: Compressor, decoder: ChunkDecoder, layout: ChunkLayout, tokens: int, is_improved: bool
    ) -> None:
        self._compressor = compressor
        self._decoder = decoder
        self._layout = layout
        self._is_improved = is_improved
        size = layout.chunk_size
        self._projection = compressor.projection_for(size, is_improved)
        # The cache is fullest at the end, or just before the last chunk is finished.
        fullest_at = (tokens, max(0, tokens // size * size - 1))
        # After `count` tokens, it holds a prefix for each finished block, and the open block's markers and tokens.
        capacity = max(count // size + layout.markers + count % size for count in fullest_at)
        self.entries = KeyValues(decoder, capacity)
        self._finished_chunks = 0
        self._open_tokens: list[Tensor] = []

    def prefill(self, ids: Tensor) -> Tensor:
        """Read the prompts. The decoder gets the summaries of whole chunks, and only the remaining tokens."""
        size = self._layout.chunk_size
        prefixes = self._decoder.first_prefix(len(ids), size)
        whole, rest = ids.tensor_split([ids.shape[1] // size * size], 1)
        if whole.numel():
            prefixes = torch.cat([prefixes, self._compress(whole)], 1)
        return self._open_block(prefixes, whole[:, -1:], rest)

    def step(self, ids: Tensor) -> Tensor:
        self._open_tokens.append(ids)
        if len(self._open_tokens) < self._layout.chunk_size:
            position = self._finished_chunks * self._layout.advance + self._layout.markers + len(self._open_tokens) - 1
            positions = torch.arange(position, position + 1, device=ids.device)
            return self.entries.feed(self._decoder.token_embedding(ids[:, None]), positions)
        chunk = torch.stack(self._open_tokens, 1)
        summary = self._compress(chunk)
        self.entries.length = self._finished_chunks  # Keep the prefixes so far, and drop the rest of the block.
        no_tokens = chunk[:, :0]
        return self._open_block(summary, chunk[:, -1:], no_tokens)

    def _compress(self, ids: Tensor) -> Tensor:
        summaries = self._compressor(
            ids.unflatten(1, (-1, self._layout.chunk_size)), self._projection, self._finished_chunks
        )
        self._finished_chunks += summaries.shape[1]
        return summaries

    def _open_block(self, prefixes: Tensor, previous_ids: Tensor, ids: Tensor) -> Tensor:
        """Feed the prefixes and the first tokens of the last prefix's block, and return the next token's logits.

        ``previous_ids`` has one column with the token before that block, or no column if it is the first block.
        """
        self._open_tokens = list(ids.unbind(1))
        embed = self._decoder.token_embedding
        previous = embed(previous_ids).sum(1, keepdim=True) if self._is_improved else None  # No column gives zeros.
        x = self._decoder.join_block(prefixes, embed(ids), previous)
        # The distance from the last prefix counts blocks before that prefix, and slots of its block after it.
        distances = torch.arange(x.shape[1], device=x.device) - prefixes.shape[1] + 1
        blocks = self._finished_chunks + distances.clamp(max=0)
        return self.entries.feed(x, blocks * self._layout.advance + distances.clamp(min=0))
