"""The model card of a saved adapter or model. It names no local path, and has no text of any training row."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from peft import PeftModel
from transformers import PreTrainedModel

CARD_FILE = "README.md"

_PIPELINES = {"causal": "text-generation", "classifier": "text-classification"}
_KINDS = {"causal": "causal language model", "seq2seq": "sequence-to-sequence model", "classifier": "classifier"}
_ADAPTER_SETTINGS = ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora")
_SAVED_SETTINGS = ("template", "template_arguments", "train_on_prompts", "max_length", "quantization", "privacy")


def is_local(name_or_path: str) -> bool:
    """Return whether a model is named by a path, and not by a name on the Hub."""
    return Path(name_or_path).is_absolute() or Path(name_or_path).exists()


def model_card(
    model: PeftModel | PreTrainedModel, metadata: Mapping[str, Any], base: str | None, revision: str | None, code: str
) -> str:
    """Return the card's text.

    Args:
        model: The adapter with its base, or the whole model.
        metadata: The folder's manifest.
        base: The name or path of the model that training started from, if it started from any.
        revision: The commit or the revision of that model on the Hub, if that is known.
        code: The Python snippet that loads the model.
    """
    is_adapter = isinstance(model, PeftModel)
    public_base = None if base is None or is_local(base) else base
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "base_model": public_base,
        "pipeline_tag": _PIPELINES.get(metadata.get("kind", "")),
        "tags": ["lightning-lora"],
    }
    kind = _KINDS.get(metadata.get("kind", ""), "model")
    sections = [
        f"---\n{yaml.safe_dump({name: value for name, value in header.items() if value}, sort_keys=False)}---",
        f"# An adapter for a {kind}" if is_adapter else f"# A {kind}",
        f"It was trained with lightning_lora. {_describe_base(base, revision, is_adapter)}",
        f"## Use\n\nThese lines load the model as it was trained:\n\n```python\n{code}\n```",
        _settings_section(model, metadata),
        _metrics_section(metadata),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _describe_base(base: str | None, revision: str | None, is_adapter: bool) -> str:
    if base is None:
        return "It started from random weights."
    if is_local(base):
        return "Its base is a local model" + (", which `adapter_config.json` names." if is_adapter else ".")
    return f"Its base is `{base}`" + (f", at the revision `{revision}`." if revision else ".")


def _settings_section(model: PeftModel | PreTrainedModel, metadata: Mapping[str, Any]) -> str:
    settings = dict(metadata.get("training", {}).get("settings", {}))
    if isinstance(model, PeftModel):
        settings |= {name: getattr(model.active_peft_config, name, None) for name in _ADAPTER_SETTINGS}
    settings |= metadata.get("preference", {}).get("loss", {})
    settings |= {name: metadata.get(name) for name in _SAVED_SETTINGS}
    # JSON keeps each value on one line, so that no text of a user's template can end the block.
    lines = [f"{name}: {json.dumps(value)}" for name, value in settings.items() if value not in (None, "none", {})]
    return "\n".join(["## Settings\n\n```yaml", *lines, "```"]) if lines else ""


def _metrics_section(metadata: Mapping[str, Any]) -> str:
    metrics = metadata.get("training", {}).get("metrics")
    if not metrics:
        return ""
    lines = ["## Metrics", "", "| Metric | Value |", "|---|---|"]
    lines += [f"| `{name}` | {value:.4g} |" for name, value in metrics.items()]
    if best := metadata.get("best"):
        lines += ["", f"These weights are from update {best['step']:,}, at which the monitored metric was best."]
    return "\n".join(lines)
