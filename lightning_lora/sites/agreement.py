"""What the coordinator and a site must have in common before the site trains."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lightning_lora.callbacks.federated.options import TrainingOptions
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.datamodules.tokenization.job import tokenizer_fingerprint
from lightning_lora.federated.aggregator import Aggregator
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.federated.registry import aggregator_name
from lightning_lora.gradients.identity import is_same_base
from lightning_lora.modules.transformers_module import TransformersModule

_BASE = "base model"
ASPECTS = (_BASE, "tokenizer", "template", "classes", "length limit", "adapter", "aggregator", "number of rounds")
"""The entries of a description. A site that differs names these, and never its own values."""


def describe(module: TransformersModule, aggregator: Aggregator, options: TrainingOptions) -> dict[str, Any]:
    """Return the value of each of ``ASPECTS`` for a module whose model is built, in a form that JSON keeps."""
    settings = asdict(module.data_settings)
    view = LoRAView(module)
    shapes = {name: list(tensor.shape) for name, tensor in view.tensors.items()}
    config = module.config.get_text_config()
    # Samples are compared only where their tensors have the same name and shape, so the architecture is added.
    architecture = [getattr(config, name, None) for name in ("model_type", "hidden_size", "num_hidden_layers")]
    template_names = ("template", "template_arguments", "train_on_prompts", "special_tokens", "preserve_thinking")
    values = (
        {"architecture": architecture, "sample": module.base_sample},
        tokenizer_fingerprint(module.tokenizer),
        [settings[name] or None for name in template_names],
        # The layout tells single texts from pairs. A language model's rows may have any columns.
        [settings[name] or None for name in ("labels", "multi_label", "layout")] if module.kind == "classifier" else [],
        [settings["max_length"], settings["max_prompt_length"]],
        fingerprint(json.dumps([shapes, view.scales, options.client_ranks], sort_keys=True)),
        aggregator_name(aggregator),
        options.rounds,
    )
    return json.loads(json.dumps(dict(zip(ASPECTS, values, strict=True))))


def differences(own: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Return the aspects in which two descriptions differ. The base's weights may differ by rounding."""
    own_base, other_base = own[_BASE], other[_BASE]
    has_same_architecture = own_base["architecture"] == other_base["architecture"]
    has_same_base = has_same_architecture and is_same_base(own_base["sample"], other_base["sample"])
    return [aspect for aspect in ASPECTS if not (has_same_base if aspect == _BASE else own[aspect] == other[aspect])]
