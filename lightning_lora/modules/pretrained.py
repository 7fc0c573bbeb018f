"""Loading a base model and its tokenizer. Code that comes with a model is never run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from lightning_lora.errors import InputError, first_line, listing

_OPTION = "model.model_name_or_path"


def load_config(name_or_path: str) -> PreTrainedConfig:
    """The configuration of a causal language model."""
    if (Path(name_or_path) / "adapter_config.json").is_file() and not (Path(name_or_path) / "config.json").is_file():
        raise InputError(f"{_OPTION} is {name_or_path!r}, which is an adapter. Pass it as model.adapter.")
    with _explained(name_or_path):
        config = AutoConfig.from_pretrained(name_or_path, trust_remote_code=False)
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or is_encoder or config.is_encoder_decoder:
        raise InputError(
            f"{_OPTION} is {name_or_path!r}, a {config.model_type} model, which is not a causal language model. "
            "Give a decoder such as EleutherAI/pythia-70m."
        )
    return config


def empty_model(config: PreTrainedConfig) -> PreTrainedModel:
    """The architecture without weights, against which options can be checked before anything large is loaded."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def load_model(name_or_path: str, dtype: torch.dtype) -> PreTrainedModel:
    with _explained(name_or_path):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name_or_path, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    model, report = loaded
    if report["missing_keys"]:
        raise InputError(
            f"{_OPTION} is {name_or_path!r}, whose files lack {listing(sorted(report['missing_keys']), 3)}. "
            "Those weights would stay random; give a model that was saved with its language-model head."
        )
    return model


def base_dtype(trainer: Trainer | None) -> torch.dtype:
    """The type of the frozen weights. It follows the Trainer's precision, not the type that they were stored in."""
    precision = "32-true" if trainer is None else str(trainer.precision)
    types = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
    return types.get(precision.partition("-")[0], torch.float32)


@contextmanager
def _explained(name_or_path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{_OPTION} is {name_or_path!r}, which could not be loaded. Give a folder that save_pretrained wrote, or "
            f"the name of a model on the Hugging Face Hub. transformers said: {first_line(error)}"
        ) from error
