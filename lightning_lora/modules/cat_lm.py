"""Pre-training of the CAT (Compress and Attend Transformer) at several chunk sizes. See :mod:`lightning_lora.cat`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, get_args

from lightning_lora.cat.chunk_order import ChunkOrder, chunk_size_at
from lightning_lora.cat.config import CATConfig, Variant
from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.rows import RowLosses
from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError
from lightning_lora.models.export import IMPROVED_CAT_VERSION
from lightning_lora.modules.base import Batch
from lightning_lora.modules.language_model import Prompt
from lightning_lora.modules.pretraining import PretrainingModule
from lightning_lora.training.checkpoint import checkpoint_metadata


class CATLanguageModel(PretrainingModule):
    """A decoder that attends to its own chunk's tokens, and to a summary of each earlier chunk (arXiv 2511.05313).

    The data's tokenizer gives the vocabulary. The options give the sizes of the decoder, then those of the compressor
    that makes the summaries, and then the chunks. The remaining options are for training.

    Args:
        model_name_or_path: A run's model/ folder to use or to train further, which keeps its sizes. By default a new
            model is made.
        context: The most tokens that the model reads. By default 256.
        layers: Number of the decoder's layers. By default 4.
        width: Size of the decoder's hidden states. By default 128.
        heads: Number of the decoder's attention heads. By default 4.
        kv_heads: Number of the decoder's key and value heads, for grouped-query attention. By default as many as heads.
        mlp_width: Hidden size of each MLP. By default 8/3 of the width, rounded up to a multiple of 256.
        qk_norm: Apply RMSNorm to queries and keys. By default true.
        compressor_layers: Number of the compressor's layers. By default a quarter of the decoder's.
        compressor_width: Size of the compressor's hidden states. By default half the decoder's.
        compressor_heads: Number of the compressor's attention heads. By default half the decoder's.
        compressor_mlp_width: Hidden size of each of the compressor's MLPs. By default 8/3 of the compressor's width,
            rounded up to a multiple of 256.
        chunk_sizes: Chunk sizes to train at, in tokens. Each is a power of 2. By default 4, 8, 16 and 32.
        chunk_size: Chunk size for generation, for val/loss and for each row's loss. By default the smallest trained.
        chunk_order: How training batches take the chunk sizes: cycle (in turn), random, or mostly_smallest, which takes
            the smallest for the first quarter of the run and for every second batch after. By default mostly_smallest
            for a new model of the improved variant, and otherwise cycle.
        variant: The architecture: improved, in which the decoder finds the most recent text more easily, or published,
            which is the paper's. By default a saved model or checkpoint keeps its own, and a new model is improved.
        fixed_size: Use the paper's architecture for a single chunk size, which implies the published variant. It omits
            the learnt vector that otherwise stands between a summary and the next chunk's tokens.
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
        chunk_order: ChunkOrder | None = None,
        variant: Variant | None = None,
        fixed_size: bool | None = None,
        learning_rate: float = 0.004,
        weight_decay: float = 0.1,
        warmup_fraction: float = 0.05,
        floor_fraction: float = 0.1,
        compile: bool = False,
        activation_checkpointing: bool = False,
        max_new_tokens: int = 256,
    ) -> None:
        require_choice("model.chunk_order", chunk_order or "cycle", get_args(ChunkOrder))
        # A checkpoint may yet replace this default, since both variants have the same parameters.
        self._default_variant: Variant = "published" if fixed_size else "improved"
        sizes = {
            "context": context,
            "layers": layers,
            "width": width,
            "heads": heads,
            "kv_heads": kv_heads,
            "mlp_width": mlp_width,
            "qk_norm": qk_norm,
            "variant": variant,
            "fixed_size": fixed_size,
            "compressor_layers": compressor_layers,
            "compressor_width": compressor_width,
            "compressor_heads": compressor_heads,
            "compressor_mlp_width": compressor_mlp_width,
            "chunk_sizes": chunk_sizes,
            "chunk_size": chunk_size,
        }
        super().__init__(
            model_name_or_path,
            sizes,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            warmup_fraction=warmup_fraction,
            floor_fraction=floor_fraction,
            compile=compile,
            activation_checkpointing=activation_checkpointing,
            max_new_tokens=max_new_tokens,
        )
        self.chunk_order = chunk_order
        self.save_hyperparameters({"chunk_order": chunk_order})

    @property
    def trains_on_row_losses(self) -> bool:
        # `row_losses` uses one chunk size, while training takes all of them in turn or at random.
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
        """Continue prompts in one batch, at any ``chunk_size`` that was trained, by default the module's own."""
        self._prepare_to_generate()
        with self._using_chunk_size(chunk_size):
            return super().generate(prompts, max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p)

    def follow_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self._follow_variant(checkpoint)
        super().follow_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._follow_variant(checkpoint)
        super().on_load_checkpoint(checkpoint)

    def _follow_variant(self, checkpoint: Mapping[str, Any]) -> None:
        """Take over the variant that a checkpoint's weights were trained in, unless the options demand the other."""
        saved = checkpoint_metadata(checkpoint).get("variant", "published")
        is_settled = "variant" in self._sizes or self.model_name_or_path is not None
        if is_settled and saved != self.config.variant:
            raise InputError(
                f"model.variant is {self.config.variant}, and the checkpoint was made with {saved}. "
                "Leave it out: a checkpoint keeps its variant."
            )
        self._default_variant = self.config.variant = saved
        if hasattr(self, "model"):
            self.model.config.variant = saved

    def _make_config(self) -> Any:
        config = super()._make_config()
        if self.model_name_or_path is None and "variant" not in self._sizes:
            config.variant = self._default_variant
        return config

    def _metadata(self) -> dict[str, Any]:
        metadata = super()._metadata() | {"variant": self.config.variant}
        return metadata | {"version": IMPROVED_CAT_VERSION} if self.config.is_improved else metadata

    def _training_losses(self, batch: Batch, batch_idx: int) -> RowLosses:
        accumulation = self.trainer.accumulate_grad_batches
        # The batch's number in the whole run, which a resumed run counts in the same way.
        index = self.global_step * accumulation + batch_idx % accumulation
        is_new = self.config.is_improved and self.model_name_or_path is None
        order = self.chunk_order or ("mostly_smallest" if is_new else "cycle")
        size = chunk_size_at(index, self._lr_schedule.steps * accumulation, self.config.chunk_sizes, order)
        return self._losses_at(size, "train", batch)

    def _evaluation_losses(self, split: str, batch: Batch) -> RowLosses:
        by_size = {size: self._losses_at(size, split, batch) for size in self.config.chunk_sizes}
        return by_size[self.config.layout().chunk_size]  # The default layout has the size `model.chunk_size`.

    def _losses_at(self, chunk_size: int, split: str, batch: Batch) -> RowLosses:
        """Return the batch's losses at this chunk size, and add them to that size's total for ``split``."""
        with self._using_chunk_size(chunk_size):
            losses = self.step_losses(batch)
        self._accumulate_losses(f"{split}/loss_chunk{chunk_size}", losses)
        return losses

    @contextmanager
    def _using_chunk_size(self, chunk_size: int | None) -> Iterator[None]:
        config = self.model.config
        layout = config.layout(chunk_size)  # This checks the size, and takes the default one for None.
        with ExitStack() as changes:
            set_temporarily(changes, config, "chunk_size", layout.chunk_size)
            yield
