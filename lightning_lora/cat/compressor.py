"""From each finished chunk to one vector, its summary."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from lightning_lora.cat.blocks import Shape, Stack, attention


def resized(projection: Tensor, ratio: int) -> Tensor:
    """With ``1 / ratio`` of its columns, by linear interpolation, as in FlexiViT (Beyer et al., arXiv 2212.08013).

    That blends neighbouring channels, and not token slots. The published weights depend on it.
    """
    return (
        projection if ratio == 1 else projection.unflatten(1, (-1, ratio))[..., ratio // 2 - 1 : ratio // 2 + 1].mean(2)
    )


class Compressor(Stack):
    """A bidirectional transformer over one chunk at a time. ``largest`` is the largest chunk size."""

    def __init__(self, shape: Shape, vocabulary: int, context: int, largest: int, outputs: int, is_fixed: bool) -> None:
        super().__init__(shape, vocabulary)
        self.largest = largest
        self.chunk_position = shape.drawn(context // largest if is_fixed else context, shape.width)
        self.size_indicator = None if is_fixed else shape.drawn(largest.bit_length(), shape.width)
        self.projection = shape.drawn(outputs, largest * shape.width)

    def projection_for(self, chunk_size: int) -> Tensor:
        return resized(self.projection, self.largest // chunk_size)

    def forward(self, chunks: Tensor, projection: Tensor, first: int = 0, is_compiled: bool = False) -> Tensor:
        """``(rows, chunks, chunk size)`` ids, of the chunks from number ``first`` on -> ``(rows, chunks, outputs)``."""
        (rows, count, size), tokens = chunks.shape, self.token_embedding(chunks)
        markers = [self.chunk_position[first : first + count, None]]
        if self.size_indicator is not None:
            markers.insert(0, self.size_indicator[size.bit_length() - 1])
        x = torch.cat([*(marker.expand(rows, count, 1, -1) for marker in markers), tokens], 2)
        x = self.through_blocks(x, torch.arange(x.shape[2], device=x.device), attention, is_compiled)
        return linear(self.final_norm(x[:, :, len(markers) :]).flatten(2), projection)
