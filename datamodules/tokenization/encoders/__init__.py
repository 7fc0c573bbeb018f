"""Encoders, which turn examples into token ids and batches. There is one for each kind of model."""

from lightning_lora.datamodules.tokenization.encoders.base import Encoded, Encoder, EncodeResult
from lightning_lora.datamodules.tokenization.encoders.classifier import ClassifierEncoder
from lightning_lora.datamodules.tokenization.encoders.generative import CausalEncoder, Seq2SeqEncoder

__all__ = ["CausalEncoder", "ClassifierEncoder", "EncodeResult", "Encoded", "Encoder", "Seq2SeqEncoder"]
