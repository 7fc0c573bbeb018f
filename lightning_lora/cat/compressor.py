"""The compressor, which turns each finished chunk into one vector, its summary."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from lightning_lora.cat.blocks import Stack, StackShape, attention

_SUMMARY_DAMPING = 4
"""Sets the scale of the improved variant's summaries. It was chosen by the loss on held-out text."""


def slice_projection(projection: Tensor, chunk_size: int, width: int) -> Tensor:
    """Return the projection's columns for the last ``chunk_size`` token slots, each of ``width`` channels.

    The result is scaled down. Adam changes every weight by about as much in a step, so a summary would otherwise grow
    with the chunk size, and drown the token embeddings that the decoder adds to it.
    """
    return projection[:, -chunk_size * width :] / (_SUMMARY_DAMPING * chunk_size)


def resize_projection(projection: Tensor, ratio: int) -> Tensor:
    """Return the projection with ``1 / ratio`` of its columns, by linear interpolation.

    This follows FlexiViT (Beyer et al., arXiv 2212.08013). It blends neighbouring channels, and not token slots, and
    the published weights depend on that.
    """
    if ratio == 1:
        return projection
    # Each run of `ratio` columns is interpolated at its centre, which gives the mean of its two middle columns.
    middle = ratio // 2
    return projection.unflatten(1, (-1, ratio))[..., middle - 1 : middle + 1].mean(2)


class Compressor(Stack):
    """A bidirectional transformer over one chunk at a time.

    Learnt *markers* go before a chunk's tokens: one for the chunk size, and one for the chunk's place in the sequence.

    Args:
        shape: The sizes of the transformer.
        vocabulary: The number of token ids.
        context: The most tokens in a sequence.
        largest: The largest chunk size. Chunk sizes are powers of 2, and the size ``2**i`` has the marker ``i``.
        outputs: The width of a summary.
        is_fixed: Whether there is only one chunk size, which then needs no marker.
    """

    def __init__(
        self, shape: StackShape, vocabulary: int, context: int, largest: int, outputs: int, is_fixed: bool
    ) -> None:
        super().__init__(shape, vocabulary)
        self.largest = largest
        most_chunks = context // largest if is_fixed else context  # The smallest possible chunk size is 1.
        self.chunk_position = shape.random_parameter(most_chunks, shape.width)
        self.size_indicator = None if is_fixed else shape.random_parameter(largest.bit_length(), shape.width)
        self.projection = shape.random_parameter(outputs, largest * shape.width)

    def projection_for(self, chunk_size: int, is_improved: bool = False) -> Tensor:
        """Return the matrix that maps the states of a chunk of this size to its summary, in one of the variants."""
        if is_improved:
            return slice_projection(self.projection, chunk_size, self.shape.width)
        return resize_projection(self.projection, self.largest // chunk_size)

    def forward(self, chunks: Tensor, projection: Tensor, first: int = 0, is_compiled: bool = False) -> Tensor:
        """Return the summaries, ``(rows, chunks, outputs)``, of ids of shape ``(rows, chunks, chunk size)``.

        ``first`` is the index that the first of these chunks has in the sequence.
        """
        rows, count, size = chunks.shape
        tokens = self.token_embedding(chunks)
        markers = [self.chunk_position[first : first + count, None]]
        if self.size_indicator is not None:
            markers.insert(0, self.size_indicator[size.bit_length() - 1])
        x = torch.cat([*(marker.expand(rows, count, 1, -1) for marker in markers), tokens], 2)
        x = self.apply_blocks(x, torch.arange(x.shape[2], device=x.device), attention, is_compiled)
        return linear(self.final_norm(x[:, :, len(markers) :]).flatten(2), projection)
