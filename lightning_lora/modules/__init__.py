"""The LightningModules."""

from lightning_lora.modules.causal_lm import LoRACausalLM
from lightning_lora.modules.classifier import LoRAClassifier
from lightning_lora.modules.seq2seq_lm import LoRASeq2SeqLM

__all__ = ["LoRACausalLM", "LoRAClassifier", "LoRASeq2SeqLM"]
