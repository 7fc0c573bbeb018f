"""Summing the Kronecker factors of linear layers, from the vectors that a backward pass hands over layer by layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lightning_lora.gradients.blocks import Factors
from lightning_lora.gradients.outer_products import add_lower


@dataclass
class FactorSums:
    """Adds one batch's tokens to running factors, in their lower triangles.

    Attributes:
        factors: The running factors of each block.
        token_masks: Masks of shape ``(rows, tokens)`` that are false on padding. Each layer uses the masks whose
            number of tokens matches its input.
        added: The sums that have these rows already, each as the number of a layer's call and an axis. A pass that
            runs out of memory leaves some here, and they are not added again when its rows are repeated.
    """

    factors: Mapping[str, Factors]
    token_masks: Sequence[Tensor] = ()
    added: set[tuple[int, int]] = field(default_factory=set)

    def add(self, call: int, block: str, vectors: tuple[Tensor, Tensor], has_finite_loss: Tensor) -> None:
        """Add the outer products of the vectors along a block's two axes, each of shape ``(rows, tokens, width)``.

        Padding is left out, and so is a row whose loss or whose vectors are not finite.
        """
        left, right = vectors
        is_finite = has_finite_loss & (left.sum((1, 2)) + right.sum((1, 2))).isfinite()
        is_counted = is_finite[:, None].expand(left.shape[:2])
        for mask in self.token_masks:
            if mask.shape == is_counted.shape:
                is_counted = is_counted & mask.bool()
        for axis, (total, side) in enumerate(zip(self.factors[block], vectors, strict=True)):
            if (call, axis) not in self.added:
                # Tokens are zeroed and not selected, because the host would have to wait for their number.
                add_lower(total, side.where(is_counted[..., None], 0).flatten(0, 1))
                self.added.add((call, axis))
