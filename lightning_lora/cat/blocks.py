"""The transformer block of the Compress and Attend Transformer and of its baseline. It has no biases or dropout."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers.modeling_layers import GradientCheckpointingLayer

_EPSILON = 1e-5
_ROPE_BASE = 10_000

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps queries, keys and values, each ``(rows, heads, tokens, head size)``, to the attention's output."""


class StackShape(NamedTuple):
    """The sizes of a stack of blocks. Its methods make layers whose initialisation suits those sizes."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    qk_norm: bool

    def random_parameter(self, *size: int, is_output: bool = False) -> nn.Parameter:
        """Return normally distributed weights. As in GPT-NeoX, outputs to the residual stream start smaller."""
        deviation = 1 / (self.layers * math.sqrt(self.width)) if is_output else math.sqrt(2 / (5 * self.width))
        return nn.Parameter(deviation * torch.randn(size))

    def linear(self, inputs: int, outputs: int, is_output: bool = False) -> nn.Linear:
        """Return an initialised linear layer without a bias."""
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        layer.weight = self.random_parameter(outputs, inputs, is_output=is_output)
        return layer

    def embedding(self, count: int) -> nn.Embedding:
        """Return an initialised table of ``count`` embeddings."""
        return nn.Embedding.from_pretrained(self.random_parameter(count, self.width), freeze=False)


def default_mlp_width(width: int) -> int:
    """Return 8/3 of the width, rounded up to a multiple of 256.

    >>> default_mlp_width(128)
    512
    """
    return 256 * math.ceil(8 * width // 3 / 256)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    """Apply scaled dot-product attention. Keys and values may have fewer heads than the queries."""
    return scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1])


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Apply attention in which each token reads itself and the tokens before it."""
    return attention(q, k, v, is_causal=True)


class Norm(nn.Module):
    """RMSNorm, in float32 at least."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        return rms_norm(x.to(dtype), self.weight.shape, self.weight.to(dtype), _EPSILON).to(x.dtype)


class Block(GradientCheckpointingLayer):
    """A pre-norm block with rotary attention and a SwiGLU MLP, over inputs of shape ``(rows, ..., tokens, width)``.

    Only attention merges the leading axes. Linear layers keep the rows as their first axis, for gradient capture.
    """

    def __init__(self, shape: StackShape) -> None:
        super().__init__()
        width = shape.width
        head_size = shape.width // shape.heads
        self.heads = [shape.heads, shape.kv_heads, shape.kv_heads]  # For the queries, the keys and the values.
        self.attn_norm = Norm(width)
        self.mlp_norm = Norm(width)
        self.q_norm = Norm(head_size) if shape.qk_norm else nn.Identity()
        self.k_norm = Norm(head_size) if shape.qk_norm else nn.Identity()
        self.qkv = shape.linear(width, head_size * sum(self.heads))
        self.attn_out = shape.linear(width, width, is_output=True)
        self.gate_proj = shape.linear(width, shape.mlp_width)
        self.up = shape.linear(width, shape.mlp_width)
        self.down = shape.linear(shape.mlp_width, width, is_output=True)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, is_compiled: bool) -> Tensor:
        project, finish = _compiled() if is_compiled else (Block.project, Block.finish)
        return finish(self, x, attend(*project(self, x, cos, sin)))

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rotated queries and keys and the values, each ``(sequences, heads, tokens, head size)``."""
        # Merge the leading axes into one, and split the channels into heads: (sequences, tokens, heads, head size).
        joined = self.qkv(self.attn_norm(x)).flatten(0, -3).unflatten(-1, (sum(self.heads), -1))
        q, k, v = joined.split(self.heads, 2)
        q = _rotate(self.q_norm(q), cos, sin)
        k = _rotate(self.k_norm(k), cos, sin)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add the attention's output, and then the MLP's, to the residual stream ``x``."""
        x = x + self.attn_out(attended.transpose(1, 2).reshape(x.shape))
        normed = self.mlp_norm(x)
        return x + self.down(silu(self.gate_proj(normed)) * self.up(normed))


class Stack(nn.Module):
    """An embedding, blocks, and the norm that follows them."""

    def __init__(self, shape: StackShape, vocabulary: int) -> None:
        super().__init__()
        self.shape = shape
        self.token_embedding = shape.embedding(vocabulary)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.final_norm = Norm(shape.width)

    def apply_blocks(
        self, x: Tensor, positions: Tensor, attend: Attend | Sequence[Attend], is_compiled: bool = False
    ) -> Tensor:
        """Apply the blocks, without the final norm. ``attend`` is one function for all blocks, or one for each."""
        cos, sin = _rotation(positions, self.shape.width // self.shape.heads, x.dtype)
        for index, block in enumerate(self.blocks):
            x = block(x, cos, sin, attend if callable(attend) else attend[index], is_compiled)
        return x


def _rotation(positions: Tensor, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return RoPE's factors, ``(tokens, 1, size)``, in float32 at least. Channel i pairs with i + size / 2."""
    channels = torch.arange(0, size, 2, device=positions.device, dtype=torch.promote_types(dtype, torch.float32))
    angles = positions[:, None, None] * _ROPE_BASE ** (-channels / size)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding. Rolling by half swaps each channel with its partner, and ``sin`` has the signs."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


@cache
def _compiled() -> tuple[Callable[..., tuple[Tensor, Tensor, Tensor]], Callable[..., Tensor]]:
    """Compile the parts before and after attention. Attention is left out, since its shapes differ by chunk size."""
    return torch.compile(Block.project, dynamic=True), torch.compile(Block.finish, dynamic=True)
