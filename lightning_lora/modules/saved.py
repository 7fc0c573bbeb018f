"""The folders that a model is saved as, which plain peft or plain transformers opens, and our notes in them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.errors import InputError, first_line
from lightning_lora.files import atomic_path, require_version, write_json

VERSION = 1
_MANIFEST = "lightning_lora.json"


def save(
    folder: Path,
    model: PeftModel | PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    notes: Mapping[str, Any],
) -> None:
    """Write the folder in place of what was there."""
    with atomic_path(folder) as temporary:
        if isinstance(model, PeftModel):
            # An adapter that came with embeddings of its own has to pass them on.
            model.save_pretrained(str(temporary), save_embedding_layers=getattr(model, "saves_embeddings", False))
            (temporary / "README.md").unlink(missing_ok=True)  # peft's blank model card.
        else:
            model.save_pretrained(temporary)
        if tokenizer is not None:
            tokenizer.save_pretrained(temporary)
        name = "adapter" if isinstance(model, PeftModel) else "model"
        write_json(temporary / _MANIFEST, {"format": f"lightning_lora.{name}", "version": VERSION, **notes})


def notes(folder: str) -> dict[str, Any]:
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
