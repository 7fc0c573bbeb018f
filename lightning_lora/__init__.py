"""Fine-tune a language model with Lightning, and know what each row of your data did to it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_lora.modules import (
        CATLanguageModel,
        DenseLanguageModel,
        Distiller,
        LoRACausalLM,
        LoRAClassifier,
        LoRAPreferenceLM,
        LoRASeq2SeqLM,
    )

__all__ = [
    "CATLanguageModel",
    "DenseLanguageModel",
    "Distiller",
    "LoRACausalLM",
    "LoRAClassifier",
    "LoRAPreferenceLM",
    "LoRASeq2SeqLM",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `lightning_lora.influence` imports without Lightning and transformers.
    if name in __all__:
        return getattr(import_module("lightning_lora.modules"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
