"""8-bit and 4-bit bases, through bitsandbytes (Dettmers et al., arXiv 2208.07339 and 2305.14314)."""

from importlib.util import find_spec
from typing import Any, Literal, get_args

import torch
from torch import nn
from transformers import BitsAndBytesConfig

from lightning_lora.core.validation import require_choice
from lightning_lora.errors import InputError

Quantization = Literal["none", "8bit", "4bit"]


def require_available(option: str, quantization: str) -> None:
    """Raise ``InputError``, naming ``option``, if the quantisation is unknown or bitsandbytes is not installed."""
    require_choice(option, quantization, get_args(Quantization))
    if quantization != "none" and find_spec("bitsandbytes") is None:
        raise InputError(
            f"{option} is {quantization!r}, which needs bitsandbytes. Run `pip install bitsandbytes`, "
            "or set it to none."
        )


def loading_options(
    quantization: Quantization, dtype: torch.dtype, device: torch.device, skipped: list[str]
) -> dict[str, Any]:
    """Return the arguments with which ``from_pretrained`` quantises all linear layers outside ``skipped``."""
    if quantization == "none":
        return {}
    config = BitsAndBytesConfig(
        load_in_8bit=quantization == "8bit",
        load_in_4bit=quantization == "4bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        # Outliers are found across a batch, so a row's loss would depend on its neighbours.
        llm_int8_threshold=0.0,
        llm_int8_skip_modules=skipped,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def parameter_count(model: nn.Module) -> int:
    """Return the number of parameters. A 4-bit layer, which packs two into a byte, counts by its original shape."""
    states = ((parameter, getattr(parameter, "quant_state", None)) for parameter in model.parameters())
    return sum((parameter if state is None else state).shape.numel() for parameter, state in states)
