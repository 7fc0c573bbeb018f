"""Making the token ids of examples for each kind of model, and batches of them."""

from lightning_lora.datamodules.tokenization.encoders.base import Encoded, Encoder, Outcome
from lightning_lora.datamodules.tokenization.encoders.classifier import ClassifierEncoder
from lightning_lora.datamodules.tokenization.encoders.generative import CausalEncoder, Seq2SeqEncoder

__all__ = ["CausalEncoder", "ClassifierEncoder", "Encoded", "Encoder", "Outcome", "Seq2SeqEncoder"]
