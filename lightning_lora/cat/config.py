"""The sizes of the CAT and of its dense baseline, as ``config.json`` holds them.

CAT stands for Compress and Attend Transformer. The *dense* model is an ordinary causal transformer.
"""

from typing import Any, Literal, get_args

from transformers import PreTrainedConfig

from lightning_lora.cat.blocks import StackShape, default_mlp_width
from lightning_lora.cat.layout import ChunkLayout
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.errors import InputError

Variant = Literal["improved", "published"]
"""How a CAT passes a finished chunk on to its decoder. :mod:`lightning_lora.cat` has the differences."""


class DenseConfig(PreTrainedConfig):
    """The sizes of the dense model. The fields have the meanings of ``DenseLanguageModel``'s options."""

    model_type = "lightning_lora_dense"
    attribute_map = {  # noqa: RUF012 (as the base class has it)
        "max_position_embeddings": "context",
        "num_hidden_layers": "layers",
        "hidden_size": "width",
        "num_attention_heads": "heads",
    }

    vocab_size: int = 257  # The 256 bytes and an end token.
    context: int = 256
    layers: int = 4
    width: int = 64
    heads: int = 2
    kv_heads: int | None = None
    mlp_width: int | None = None
    qk_norm: bool = True
    eos_token_id: int | None = None
    tie_word_embeddings: bool = False

    def __post_init__(self, **options: Any) -> None:
        require_positive("model.context", self.context)
        _checked_shape("", self.layers, self.width, self.heads, self.kv_heads, self.mlp_width, self.qk_norm)
        super().__post_init__(**options)

    @property
    def decoder_shape(self) -> StackShape:
        """The sizes of the decoder, with their defaults filled in."""
        return _checked_shape("", self.layers, self.width, self.heads, self.kv_heads, self.mlp_width, self.qk_norm)

    def resolved(self, name: str) -> Any:
        """Return a field's value, or the default that follows from the other fields if it is not set."""
        return getattr(self.decoder_shape if name in StackShape._fields else self, name)


class CATConfig(DenseConfig):
    """The sizes of a CAT. The fields have the meanings of ``CATLanguageModel``'s options.

    ``variant`` is ``published`` by default here, because that is the variant of a ``config.json`` that names none.
    """

    model_type = "lightning_lora_cat"

    width: int = 128
    heads: int = 4
    chunk_sizes: list[int] | tuple[int, ...] = (4, 8, 16, 32)
    chunk_size: int | None = None
    variant: Variant = "published"
    fixed_size: bool = False
    compressor_layers: int | None = None
    compressor_width: int | None = None
    compressor_heads: int | None = None
    compressor_mlp_width: int | None = None

    def __post_init__(self, **options: Any) -> None:
        super().__post_init__(**options)
        sizes = self.chunk_sizes = sorted(set(self.chunk_sizes))
        if not sizes or any(size < 1 or size.bit_count() != 1 or size > self.context for size in sizes):
            raise InputError(f"model.chunk_sizes is {sizes}; give powers of 2 up to the context, {self.context}.")
        if self.fixed_size and len(sizes) > 1:
            raise InputError(f"model.fixed_size is set, and model.chunk_sizes is {sizes}. Give one size.")
        require_choice("model.variant", self.variant, get_args(Variant))
        if self.fixed_size and self.is_improved:
            raise InputError("model.fixed_size is set, which needs model.variant published. Leave the variant out.")
        _ = self.layout(), self.compressor_shape  # Both raise an error for bad values.

    @property
    def is_improved(self) -> bool:
        """Whether the variant is ``improved``. Both variants have the same parameters."""
        return self.variant == "improved"

    @property
    def compressor_shape(self) -> StackShape:
        """The sizes of the compressor: by default half as wide as the decoder, with a quarter of its layers."""
        layers = max(1, self.layers // 4) if self.compressor_layers is None else self.compressor_layers
        width = self.width // 2 if self.compressor_width is None else self.compressor_width
        heads = max(1, self.heads // 2) if self.compressor_heads is None else self.compressor_heads
        return _checked_shape("compressor_", layers, width, heads, None, self.compressor_mlp_width, self.qk_norm)

    def resolved(self, name: str) -> Any:
        if name.startswith("compressor_"):
            return getattr(self.compressor_shape, name.removeprefix("compressor_"))
        return super().resolved(name)

    def layout(self, chunk_size: int | None = None) -> ChunkLayout:
        """Return the decoder's layout at a trained chunk size: by default ``self.chunk_size``, or else the smallest."""
        size = next(size for size in (chunk_size, self.chunk_size, self.chunk_sizes[0]) if size is not None)
        if size not in self.chunk_sizes:
            trained = listing(self.chunk_sizes, 12)
            raise InputError(f"model.chunk_size is {size}, and the model is trained at {trained}. Give one of those.")
        return ChunkLayout(size, markers=1 if self.fixed_size else 2, advance=1 if self.is_improved else 0)


def _checked_shape(
    prefix: str, layers: int, width: int, heads: int, kv_heads: int | None, mlp_width: int | None, qk_norm: bool
) -> StackShape:
    """Return the sizes with their defaults filled in. Errors put ``prefix`` before the names of the options."""
    sizes = {"layers": layers, "width": width, "heads": heads, "kv_heads": kv_heads, "mlp_width": mlp_width}
    for name, size in sizes.items():
        require_positive(f"model.{prefix}{name}", size)
    if width % (2 * heads):  # Rotary positions turn pairs of channels, so each head needs an even width.
        raise InputError(f"model.{prefix}width is {width}; give a multiple of twice model.{prefix}heads, {heads}.")
    if heads % (kv_heads or heads):
        raise InputError(f"model.kv_heads is {kv_heads}; give a divisor of model.heads, {heads}.")
    return StackShape(layers, width, heads, kv_heads or heads, mlp_width or default_mlp_width(width), qk_norm)
