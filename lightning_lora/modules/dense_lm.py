"""Pre-training of the dense baseline."""

from lightning_lora.cat.config import DenseConfig
from lightning_lora.modules.pretraining import PretrainingModule


class DenseLanguageModel(PretrainingModule):
    """An ordinary causal transformer, of the blocks that CAT is made of. The data's tokenizer gives the vocabulary.

    Args:
        model_name_or_path: A run's model/ to go on from, whose sizes then hold. By default a new model.
        context: The most tokens that it reads. By default 256.
        layers: By default 4.
        width: By default 64.
        heads: By default 2.
        kv_heads: Of keys and values. By default as many.
        mlp_width: By default 8/3 of the width, rounded up to a multiple of 256.
        qk_norm: Normalise queries and keys. By default true.
        learning_rate: AdamW's peak rate.
        weight_decay: Of all weights.
        warmup_fraction: The share of updates over which the rate rises from 0, before its cosine decay.
        floor_fraction: The share of the peak rate at which that ends.
        compile: Fuse each block's norms, rotations and MLP with torch.compile, in training.
        activation_checkpointing: Compute each layer's activations again in the backward pass, to save memory.
        max_new_tokens: The most tokens that it generates.
    """

    _config_class = DenseConfig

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
        learning_rate: float = 0.004,
        weight_decay: float = 0.1,
        warmup_fraction: float = 0.05,
        floor_fraction: float = 0.1,
        compile: bool = False,
        activation_checkpointing: bool = False,
        max_new_tokens: int = 256,
    ) -> None:
        sizes = {"context": context, "layers": layers, "width": width, "heads": heads, "kv_heads": kv_heads}
        sizes |= {"mlp_width": mlp_width, "qk_norm": qk_norm}
        rates = learning_rate, weight_decay, warmup_fraction, floor_fraction
        super().__init__(model_name_or_path, sizes, *rates, compile, activation_checkpointing, max_new_tokens)
