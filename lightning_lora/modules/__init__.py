"""The LightningModules."""

from lightning_lora.modules.causal_lm import LoRACausalLM
from lightning_lora.modules.classifier import LoRAClassifier
from lightning_lora.modules.distiller import Distiller
from lightning_lora.modules.seq2seq_lm import LoRASeq2SeqLM

__all__ = ["Distiller", "LoRACausalLM", "LoRAClassifier", "LoRASeq2SeqLM"]
