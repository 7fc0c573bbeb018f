"""The LightningModules."""

from lightning_lora.modules.causal_lm import LoRACausalLM

__all__ = ["LoRACausalLM"]
