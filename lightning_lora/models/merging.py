"""Folding an adapter into its base."""

import copy
import warnings
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from lightning_lora.compat.peft import TrainableTokensWrapper
from lightning_lora.errors import InputError
from lightning_lora.models.adapters import peft_method


def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """Return a plain model with the same logits. ``model`` is not changed, and shares the weights that stay equal."""
    method = peft_method(model.active_peft_config)
    refusal = InputError(f"model.adapter is a {method} adapter, which peft cannot merge. Export it without merge.")
    if not hasattr(model, "merge_and_unload"):
        raise refusal
    # Listing the parameters in deepcopy's memo copies the modules and shares their parameters.
    clone = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    # peft merges in place, so each adapted layer gets its own copy of its weights. That also keeps an adapter on the
    # embeddings from changing a head that is tied to them.
    changed = {layer.get_base_layer() for layer in clone.modules() if isinstance(layer, BaseTunerLayer)}
    for module in clone.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            values = parameter.detach().clone() if module in changed else parameter.detach()
            setattr(module, name, nn.Parameter(values, requires_grad=False))
    # peft cannot merge LoRA factors into a layer that is wrapped for its trained tokens, so merge those first.
    for path, module in list(clone.named_modules()):
        if isinstance(module, TrainableTokensWrapper):
            merged = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            clone.set_submodule(path, merged)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        try:
            plain: Any = clone.merge_and_unload()
        except NotImplementedError as error:
            raise refusal from error

    embeddings, head = plain.get_input_embeddings(), plain.get_output_embeddings()
    if head is not None and getattr(model.config, "tie_word_embeddings", False):
        is_tied = torch.equal(head.weight, embeddings.weight)  # The two differ if an adapter changed only one.
        if is_tied:
            head.weight = embeddings.weight
        # An encoder and a decoder still share their embeddings, and T5 reads this flag to scale its logits.
        plain.config.tie_word_embeddings = is_tied or plain.config.is_encoder_decoder
    # Modules that were trained whole are in float32, whatever the base is in.
    return plain.to(embeddings.weight.dtype)
