"""The folders that a model is saved as, which plain peft or plain transformers opens, and our notes in them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.core.files import atomic_path, write_json, write_text
from lightning_lora.core.manifest import require_version
from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError
from lightning_lora.gradients.identity import is_unquantized
from lightning_lora.models.model_card import adapter_card

VERSION = 1
_MANIFEST = "lightning_lora.json"


def save_model(
    folder: Path,
    model: PeftModel | PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    notes: Mapping[str, Any],
) -> None:
    """Write the folder in place of what was there. Its files say which type the model has to be loaded in."""
    is_adapter = isinstance(model, PeftModel)
    dtype = notes.get("dtype") or base_dtype_name(model)
    with atomic_path(folder) as temporary:
        if isinstance(model, PeftModel):
            # An adapter that came with embeddings of its own has to pass them on.
            model.save_pretrained(str(temporary), save_embedding_layers=getattr(model, "saves_embeddings", False))
            write_text(temporary / "README.md", adapter_card(model, dtype, notes.get("quantization")))
        else:
            model.save_pretrained(temporary)
        if tokenizer is not None:
            tokenizer.save_pretrained(temporary)
        header = {"format": f"lightning_lora.{'adapter' if is_adapter else 'model'}", "version": VERSION}
        write_json(temporary / _MANIFEST, {**header, **notes, "dtype": dtype})


def base_dtype_name(model: PeftModel | PreTrainedModel) -> str:
    """Return the name of the base's type. What an adapter trains is in float32, whatever its base is in."""
    weights = [parameter for parameter in model.parameters() if is_unquantized(parameter)]
    frozen = (parameter for parameter in weights if isinstance(model, PeftModel) and not parameter.requires_grad)
    return str(next(frozen, weights[0]).dtype).removeprefix("torch.")


def read_metadata(folder: str) -> dict[str, Any]:
    """What :func:`save` recorded. A folder from elsewhere, or a name on the Hub, has nothing."""
    manifest = Path(folder) / _MANIFEST
    if not manifest.is_file():
        return {}
    try:
        found = json.loads(manifest.read_text(encoding="utf-8"))
        version = int(found["version"])
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{manifest} is damaged: {first_line(error)}. Copy or export it again.") from error
    require_version(str(folder), version, VERSION)
    return found
