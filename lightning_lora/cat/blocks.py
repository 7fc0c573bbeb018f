"""The block that the compressor, the decoder and the dense model share. It has no biases and no dropout."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers.modeling_layers import GradientCheckpointingLayer

_EPSILON, _ROPE_BASE = 1e-5, 10_000

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Queries, keys and values, each ``(rows, heads, tokens, head size)`` -> what the queries read."""


class Shape(NamedTuple):
    """Of a stack of blocks."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    qk_norm: bool

    def drawn(self, *size: int, is_output: bool = False) -> nn.Parameter:
        """As in GPT-NeoX: what writes to the residual stream starts smaller."""
        deviation = 1 / (self.layers * math.sqrt(self.width)) if is_output else math.sqrt(2 / (5 * self.width))
        return nn.Parameter(deviation * torch.randn(size))

    def linear(self, inputs: int, outputs: int, is_output: bool = False) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        layer.weight = self.drawn(outputs, inputs, is_output=is_output)
        return layer

    def embedding(self, rows: int) -> nn.Embedding:
        return nn.Embedding(rows, self.width, _weight=self.drawn(rows, self.width))


def usual_mlp_width(width: int) -> int:
    return 256 * math.ceil(8 * width // 3 / 256)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    return scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1])


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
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
    """Takes ``(rows, ..., tokens, width)``. Only attention folds the leading axes, so layers see each row apart."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, size = shape.width, shape.width // shape.heads
        self.heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.attn_norm, self.mlp_norm = Norm(width), Norm(width)
        self.q_norm, self.k_norm = (Norm(size) if shape.qk_norm else nn.Identity() for _ in range(2))
        self.qkv, self.attn_out = shape.linear(width, size * sum(self.heads)), shape.linear(width, width, True)
        self.gate_proj, self.up = (shape.linear(width, shape.mlp_width) for _ in range(2))
        self.down = shape.linear(shape.mlp_width, width, is_output=True)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, is_compiled: bool) -> Tensor:
        project, finish = _compiled() if is_compiled else (Block.project, Block.finish)
        return finish(self, x, attend(*project(self, x, cos, sin)))

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        joined = self.qkv(self.attn_norm(x)).flatten(0, -3).unflatten(-1, (sum(self.heads), -1))
        q, k, v = joined.split(self.heads, 2)
        q, k = (_rotated(part, cos, sin) for part in (self.q_norm(q), self.k_norm(k)))
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.attn_out(attended.transpose(1, 2).reshape(x.shape))
        normed = self.mlp_norm(x)
        return x + self.down(silu(self.gate_proj(normed)) * self.up(normed))


class Stack(nn.Module):
    """An embedding, blocks, and the norm that follows them."""

    def __init__(self, shape: Shape, vocabulary: int) -> None:
        super().__init__()
        self.shape, self.token_embedding = shape, shape.embedding(vocabulary)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.final_norm = Norm(shape.width)

    def through_blocks(
        self, x: Tensor, positions: Tensor, attend: Attend | Sequence[Attend], is_compiled: bool = False
    ) -> Tensor:
        """``attend`` serves every block, or has one for each."""
        cos, sin = _rotation(positions, self.shape.width // self.shape.heads, x.dtype)
        for index, block in enumerate(self.blocks):
            x = block(x, cos, sin, attend if callable(attend) else attend[index], is_compiled)
        return x


def _rotation(positions: Tensor, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """RoPE's factors, ``(tokens, 1, size)``, in float32 at least. Channel ``i`` is paired with ``i + size / 2``."""
    channels = torch.arange(0, size, 2, device=positions.device, dtype=torch.promote_types(dtype, torch.float32))
    angles = positions[:, None, None] * _ROPE_BASE ** (-channels / size)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


@cache
def _compiled() -> tuple[Callable[..., tuple[Tensor, Tensor, Tensor]], Callable[..., Tensor]]:
    """What comes before attention and after it. Attention stays outside, since its tiles differ by chunk size."""
    return torch.compile(Block.project, dynamic=True), torch.compile(Block.finish, dynamic=True)
