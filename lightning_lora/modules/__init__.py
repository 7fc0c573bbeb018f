"""The LightningModules.

RowLossModule                       optimises the mean loss per target, given a loss per row
└── TransformersModule              builds, checkpoints and exports a Hugging Face model
    ├── LoRAClassifier
    └── LanguageModel               has a loss over target tokens, and generates answers
        ├── FineTuningModule        LoRACausalLM, LoRASeq2SeqLM, LoRAPreferenceLM, Distiller
        └── PretrainingModule       CATLanguageModel, DenseLanguageModel
"""

from lightning_lora.modules.cat_lm import CATLanguageModel
from lightning_lora.modules.causal_lm import LoRACausalLM
from lightning_lora.modules.classifier import LoRAClassifier
from lightning_lora.modules.dense_lm import DenseLanguageModel
from lightning_lora.modules.distiller import Distiller
from lightning_lora.modules.preference_lm import LoRAPreferenceLM
from lightning_lora.modules.seq2seq_lm import LoRASeq2SeqLM

__all__ = [
    "CATLanguageModel",
    "DenseLanguageModel",
    "Distiller",
    "LoRACausalLM",
    "LoRAClassifier",
    "LoRAPreferenceLM",
    "LoRASeq2SeqLM",
]
