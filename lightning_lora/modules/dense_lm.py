"""Pre-training of an ordinary transformer, the dense baseline for the Compress and Attend Transformer (CAT).

:class:`PretrainingModule` documents the options of training, from ``learning_rate`` on.
"""

from lightning_lora.cat.config import DenseConfig
from lightning_lora.modules.pretraining import PretrainingModule


class DenseLanguageModel(PretrainingModule):
    """An ordinary causal transformer, made of the same blocks as a CAT. The data's tokenizer gives the vocabulary.

    The options give the model's sizes first, and then its training.

    Args:
        model_name_or_path: A run's model/ folder to use or to train further, which keeps its sizes. By default a new
            model is made.
        context: The most tokens that the model reads. By default 256.
        layers: Number of transformer layers. By default 4.
        width: Size of the hidden states. By default 64.
        heads: Number of attention heads. By default 2.
        kv_heads: Number of key and value heads, for grouped-query attention. By default as many as heads.
        mlp_width: Hidden size of each MLP. By default 8/3 of the width, rounded up to a multiple of 256.
        qk_norm: Apply RMSNorm to queries and keys. By default true.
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
        sizes = {
            "context": context,
            "layers": layers,
            "width": width,
            "heads": heads,
            "kv_heads": kv_heads,
            "mlp_width": mlp_width,
            "qk_norm": qk_norm,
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
