"""Saving a model as a folder that plain peft or plain transformers opens, with this package's metadata in it."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.core.files import atomic_path, write_json, write_text
from lightning_lora.core.manifest import read_manifest
from lightning_lora.core.patching import set_temporarily
from lightning_lora.gradients.identity import is_unquantized
from lightning_lora.models.card_snippet import PromptFrame, snippet
from lightning_lora.models.model_card import CARD_FILE, model_card

VERSION = 1
IMPROVED_CAT_VERSION = 2
"""The newest version of models and checkpoints. Only an improved CAT has it, which older code would run wrongly."""
REFERENCE_FILE = "reference.safetensors"
"""The file in which a preference-tuned adapter keeps the adapter that its training started from."""
MANIFEST_FILE = "lightning_lora.json"


def save_model(
    folder: Path,
    model: PeftModel | PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    metadata: Mapping[str, Any],
    *,
    saves_embeddings: bool = False,
    tensor_files: Mapping[str, Mapping[str, Tensor]] | None = None,
    base: str | None = None,
    revision: str | None = None,
    prompt_frame: PromptFrame | None = None,
) -> None:
    """Write an adapter or a whole model to ``folder`` atomically, replacing what was there.

    The manifest gets ``metadata``, and the dtype in which the model has to be loaded. With ``saves_embeddings``, an
    adapter is saved together with the model's embeddings. ``tensor_files`` holds the tensors of further files by
    their names, and one without tensors is not written. The model card names the ``base`` and its ``revision``,
    and its snippet uses the ``prompt_frame``.
    """
    metadata = {**metadata, "dtype": metadata.get("dtype") or base_dtype_name(model)}
    card = model_card(model, metadata, base, revision, snippet(model, metadata, tokenizer is not None, prompt_frame))
    with atomic_path(folder) as temporary:
        if isinstance(model, PeftModel):
            format_name = "lightning_lora.adapter"
            with ExitStack() as changes:  # With the revision, peft loads the same base after the Hub's has changed.
                set_temporarily(changes, model.active_peft_config, "revision", revision)
                model.save_pretrained(str(temporary), save_embedding_layers=saves_embeddings)
        else:
            format_name = "lightning_lora.model"
            model.save_pretrained(temporary)
        write_text(temporary / CARD_FILE, card)
        if tokenizer is not None:
            tokenizer.save_pretrained(temporary)
        for name, tensors in (tensor_files or {}).items():
            if tensors:
                save_file(dict(tensors), temporary / name)
        write_json(temporary / MANIFEST_FILE, {"format": format_name, "version": VERSION, **metadata})


def base_dtype_name(model: PeftModel | PreTrainedModel) -> str:
    """Return the name of the base's dtype, such as ``bfloat16``. An adapter's own weights are always in float32."""
    weights = [parameter for parameter in model.parameters() if is_unquantized(parameter)]
    # Under an adapter, the base's weights are the frozen ones. Without one, the first weight stands for all.
    frozen = (parameter for parameter in weights if isinstance(model, PeftModel) and not parameter.requires_grad)
    return str(next(frozen, weights[0]).dtype).removeprefix("torch.")


def read_metadata(folder: str) -> dict[str, Any]:
    """Return what :func:`save_model` recorded. A folder from elsewhere gives an empty dict."""
    path = Path(folder) / MANIFEST_FILE
    if not path.is_file():
        return {}
    return read_manifest(path, newest_version=IMPROVED_CAT_VERSION, repair="Copy or export it again.")
