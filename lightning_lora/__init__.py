"""Fine-tune a language model with Lightning, and know what each row of your data did to it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_lora.auditing import audit_rows
    from lightning_lora.modules import (
        CATLanguageModel,
        DenseLanguageModel,
        Distiller,
        LoRACausalLM,
        LoRAClassifier,
        LoRAPreferenceLM,
        LoRASeq2SeqLM,
    )
    from lightning_lora.results.run import Run, load_run

__all__ = [
    "CATLanguageModel",
    "DenseLanguageModel",
    "Distiller",
    "LoRACausalLM",
    "LoRAClassifier",
    "LoRAPreferenceLM",
    "LoRASeq2SeqLM",
    "Run",
    "audit_rows",
    "load_run",
]
_HOMES = {"Run": "results.run", "load_run": "results.run", "audit_rows": "auditing"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `lightning_lora.influence` imports without Lightning and transformers.
    if name in __all__:
        return getattr(import_module(f"lightning_lora.{_HOMES.get(name, 'modules')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
