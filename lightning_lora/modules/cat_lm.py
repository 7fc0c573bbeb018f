"""Pre-training of the CAT transformer, at several chunk sizes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, get_args

import numpy as np

from lightning_lora.cat.config import CATConfig
from lightning_lora.core.rows import RowLosses
from lightning_lora.core.validation import require_choice
from lightning_lora.modules.base import Batch
from lightning_lora.modules.language_model import Prompt
from lightning_lora.modules.pretraining import PretrainingModule

ChunkOrder = Literal["cycle", "random"]


def chunk_size_at(index: int, sizes: Sequence[int], order: ChunkOrder) -> int:
    """Of the run's micro-batch of this number. It depends on nothing else, so ranks and resumed runs agree."""
    return sizes[index % len(sizes) if order == "cycle" else int(np.random.default_rng(index).integers(len(sizes)))]


class CATLanguageModel(PretrainingModule):
    """A decoder that sees its own chunk's tokens, and a summary of each earlier chunk (arXiv 2511.05313).

    The data's tokenizer gives the vocabulary.

    Args:
        model_name_or_path: A run's model/ to use or to go on from, whose sizes then hold. By default a new model.
        context: The most tokens that it reads. By default 256.
        layers: The decoder's. By default 4.
        width: The decoder's. By default 128.
        heads: The decoder's. By default 4.
        kv_heads: The decoder's, of keys and values. By default as many.
        mlp_width: By default 8/3 of the width, rounded up to a multiple of 256.
        qk_norm: Normalise queries and keys. By default true.
        compressor_layers: By default a quarter of the decoder's.
        compressor_width: By default half the decoder's.
        compressor_heads: By default half the decoder's.
        compressor_mlp_width: By default by the same rule.
        chunk_sizes: Powers of 2 to train at. By default 4, 8, 16 and 32.
        chunk_size: The one for generating, for val/loss and for a row's loss. By default the smallest.
        chunk_order: Whether micro-batches take the sizes in turn, or at random.
        fixed_size: The paper's variant for a single size, with no separator.
        learning_rate: AdamW's peak rate.
        weight_decay: Of all weights.
        warmup_fraction: The share of updates over which the rate rises from 0, before its cosine decay.
        floor_fraction: The share of the peak rate at which that ends.
        compile: Fuse each block's norms, rotations and MLP with torch.compile, in training.
        activation_checkpointing: Compute each layer's activations again in the backward pass, to save memory.
        max_new_tokens: The most tokens that it generates.
    """

    _config_class = CATConfig

    def __init__(
        self,
        model_name_or_path: str | None = None,
        *,
        context: int | None = None,
        layers: int | None = None,
        width: int | None = None,
        heads: int | None = None,
        kv_heads: int | None = None,
        mlp_width: int | None = None,
        qk_norm: bool | None = None,
        compressor_layers: int | None = None,
        compressor_width: int | None = None,
        compressor_heads: int | None = None,
        compressor_mlp_width: int | None = None,
        chunk_sizes: list[int] | None = None,
        chunk_size: int | None = None,
        chunk_order: ChunkOrder = "cycle",
        fixed_size: bool | None = None,
        learning_rate: float = 0.004,
        weight_decay: float = 0.1,
        warmup_fraction: float = 0.05,
        floor_fraction: float = 0.1,
        compile: bool = False,
        activation_checkpointing: bool = False,
        max_new_tokens: int = 256,
    ) -> None:
        require_choice("model.chunk_order", chunk_order, get_args(ChunkOrder))
        sizes: dict[str, Any] = {"context": context, "layers": layers, "width": width, "heads": heads}
        sizes |= {"kv_heads": kv_heads, "mlp_width": mlp_width, "qk_norm": qk_norm, "fixed_size": fixed_size}
        sizes |= {"compressor_layers": compressor_layers, "compressor_width": compressor_width}
        sizes |= {"compressor_heads": compressor_heads, "compressor_mlp_width": compressor_mlp_width}
        sizes |= {"chunk_sizes": chunk_sizes, "chunk_size": chunk_size}
        rates = learning_rate, weight_decay, warmup_fraction, floor_fraction
        super().__init__(model_name_or_path, sizes, *rates, compile, activation_checkpointing, max_new_tokens)
        self.chunk_order = chunk_order
        self.save_hyperparameters({"chunk_order": chunk_order})

    @property
    def trains_on_row_losses(self) -> bool:
        return len(self.config.chunk_sizes) == 1

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        chunk_size: int | None = None,
    ) -> list[str]:
        """Continue prompts in one batch, at any trained ``chunk_size``; by default the module's."""
        self.configure_model()
        with self._at(chunk_size):
            return super().generate(prompts, max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p)

    @contextmanager
    def _at(self, chunk_size: int | None) -> Iterator[None]:
        config = self.model.config
        usual, config.chunk_size = config.chunk_size, config.layout(chunk_size).chunk_size
        try:
            yield
        finally:
            config.chunk_size = usual

    def _training_losses(self, batch: Batch, batch_idx: int) -> RowLosses:
        window = self.trainer.accumulate_grad_batches
        size = chunk_size_at(self.global_step * window + batch_idx % window, self.config.chunk_sizes, self.chunk_order)
        with self._at(size):
            self._add(f"train/loss_chunk{size}", losses := self.step_losses(batch))
        return losses

    def _evaluation_losses(self, split: str, batch: Batch) -> RowLosses:
        found = {}
        for size in self.config.chunk_sizes:
            with self._at(size):
                found[size] = self.step_losses(batch)
            self._add(f"{split}/loss_chunk{size}", found[size])
        return found[self.config.layout().chunk_size]
