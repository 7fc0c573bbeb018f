"""Tokens that the base model has never seen, and how an adapter trains and saves their embeddings.

In this module a token's *row* is its vector in the embedding matrix or in the output head's weight. peft can train a
few such rows (``trainable_token_indices``), or train and save a layer *whole* (``modules_to_save``). A head is *tied*
if it shares its weight with the embeddings.
"""

import copy
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.compat.peft import check_target_module_exists
from lightning_lora.errors import InputError
from lightning_lora.models.target_modules import head_modules, is_named


class TrainedTokens(NamedTuple):
    """The tokens whose embeddings a new adapter has to train.

    Attributes:
        added: The ids that the base model does not have.
        end: The id that ends a reply under the chat template. It is trained unless the base ends its texts with it.
        version: The version of the rule that chooses the layers in which these tokens are trained. A checkpoint records
            it as ``token_layout``, because the checkpoint's tensors fit no other version.
    """

    added: Sequence[int]
    end: int | None = None
    version: int = 2


def added_tokens(tokenizer: PreTrainedTokenizerBase, base_size: int | None, config: PreTrainedConfig) -> list[int]:
    """Return the ids that were added to the base tokenizer, which had ``base_size`` tokens if that is known.

    The model may already have spare embeddings for some of them.
    """
    size = config.get_text_config().vocab_size
    added = tokenizer.added_tokens_decoder
    known = size if base_size is None else base_size
    if any(token not in added for token in range(max(size, known), len(tokenizer))):
        raise InputError(
            f"The tokenizer of {tokenizer.name_or_path} has {len(tokenizer):,} tokens, and the model has {size:,} "
            "embeddings. Use the model's own tokenizer in data.tokenizer; tokens may be added to it."
        )
    return sorted(token for token in added if token >= known)


def grow_embeddings(base: PreTrainedModel, size: int, keeps_head: bool) -> list[str]:
    """Give ``base`` this many embeddings, and return the modules that an adapter has to save whole because of that.

    Some models, such as Flan-T5, are configured as tied and have a head of their own. Resizing replaces that head with
    the embeddings, also when plain peft loads the adapter. With ``keeps_head``, the model's own head is put back, and
    the adapter has to save it.
    """
    head = base.get_output_embeddings()
    own_head = head.weight.detach().clone() if keeps_head and _has_untied_head_despite_config(base) else None
    base.resize_token_embeddings(size, mean_resizing=base.device.type != "meta")
    if own_head is None:
        return []
    new_rows = own_head.mean(0).expand(size - len(own_head), -1)
    base.get_output_embeddings().weight = nn.Parameter(torch.cat([own_head, new_rows]))
    return head_modules(base)


def train_tokens(config: LoraConfig, base: PreTrainedModel, tokens: list[int], has_old_tokens: bool) -> None:
    """Complete ``config`` so that it trains and saves these tokens, both as inputs and as outputs.

    Where peft can, only the tokens' own rows are trained. Where it cannot, the layer is trained whole.
    ``has_old_tokens`` says whether the base has learnt any of them, so that their rows have to start as they are.
    """
    embeddings = base.get_input_embeddings()
    head = base.get_output_embeddings()
    paths = {module: path for path, module in base.named_modules()}
    lookups = _embedding_layers(base)
    # In an encoder-decoder model, the module that owns the embeddings is never run, so it cannot be adapted itself.
    owner = paths[embeddings]
    head_path = paths.get(head)
    is_unused_owner_adapted = owner not in lookups and _is_changed(config, owner)
    if is_unused_owner_adapted or (tokens and any(_is_changed(config, path) for path in lookups)):
        _save_whole(config, lookups)
    if is_unused_owner_adapted:  # Its parameters would get no gradient, which DDP refuses.
        config.modules_to_save = [name for name in config.modules_to_save or () if not is_named(owner, name)]
        _exclude(config, owner)
    if not tokens:
        return

    is_head_targeted = head_path is not None and _is_targeted(config, head_path)
    if head_path and is_head_targeted and config.use_dora:  # peft's DoRA cannot wrap a layer with trained rows.
        _save_whole(config, [head_path])

    # peft shares an embedding's trained rows with the head of a tied model, unless the embedding is trained whole.
    head_shares_rows = _is_configured_as_tied(base) and not _is_trained_whole(config, lookups[0])
    if head_path and head_shares_rows:
        # Shared rows would replace those of a head that is really separate, so such a head is trained whole if it has
        # learnt rows to lose or is changed anyway.
        if _has_untied_head_despite_config(base) and (has_old_tokens or _is_changed(config, head_path)):
            _save_whole(config, [head_path])
        # A head that is trained whole cannot share rows, so the embeddings are trained whole too. The two copies are
        # tied only if there is a single embedding layer, and the head is really tied and is no LoRA target.
        if _is_trained_whole(config, head_path):
            _save_whole(config, lookups)
            config.ensure_weight_tying = len(lookups) == 1 and not (
                _has_untied_head_despite_config(base) or is_head_targeted
            )

    # What is not trained whole gets trained rows. A head that is really tied already shares those of the embeddings.
    layers = [] if _is_trained_whole(config, lookups[0]) else [owner]
    if (
        head_path
        and not _is_trained_whole(config, head_path)
        and (not head_shares_rows or _has_untied_head_despite_config(base))
    ):
        # LoRA wraps a layer, and keeps the original as `base_layer`.
        layers.append(f"{head_path}.base_layer" if _is_changed(config, head_path) else head_path)
    config.trainable_token_indices = dict.fromkeys(layers, tokens) or None


def train_tokens_as_in_version_1(config: LoraConfig, base: PreTrainedModel, tokens: list[int]) -> None:
    """Complete ``config`` for a checkpoint of version 1, which has token rows for every layer not trained whole."""
    layers = [base.get_input_embeddings()]
    if (head := base.get_output_embeddings()) is not None and head.weight is not layers[0].weight:
        layers.append(head)
    paths = [path for path, module in base.named_modules() if module in layers]
    partial_layers = [path for path in paths if path.rpartition(".")[2] not in (config.modules_to_save or ())]
    config.trainable_token_indices = dict.fromkeys(partial_layers, tokens) if tokens and partial_layers else None


def train_end_token(config: LoraConfig, base: PreTrainedModel, token: int) -> None:
    """Complete ``config`` so that the model can learn to write a token that its base has never written."""
    embeddings = base.get_input_embeddings()
    head = base.get_output_embeddings()
    paths = {module: path for path, module in base.named_modules()}
    if _is_changed(config, paths[head]):  # The head is trained already, so it can learn the token.
        return
    stays_tied = head.weight is embeddings.weight and not _is_changed(config, paths[embeddings])
    # The token joins any rows that are trained already. Otherwise it gets a row in the layer that the head reads.
    layers: Any = config.trainable_token_indices or {paths[embeddings if stays_tied else head]: []}
    config.trainable_token_indices = {path: sorted({*tokens, token}) for path, tokens in layers.items()}


def lone_token_parameters(model: nn.Module, token: int | None) -> set[nn.Parameter]:
    """Return the parameters that hold this token's trained rows, unless they hold other tokens' too."""
    layers = getattr(getattr(model, "active_peft_config", None), "trainable_token_indices", None)
    if not isinstance(layers, dict) or any(tokens != [token] for tokens in layers.values()):
        return set()
    return {parameter for name, parameter in model.named_parameters() if ".trainable_tokens_delta." in name}


def _is_configured_as_tied(base: PreTrainedModel) -> bool:
    return getattr(base.config, "tie_word_embeddings", False) and base.get_output_embeddings() is not None


def _has_untied_head_despite_config(base: PreTrainedModel) -> bool:
    """Return whether the model has a head of its own, although its configuration says that it has not."""
    return (
        _is_configured_as_tied(base) and base.get_output_embeddings().weight is not base.get_input_embeddings().weight
    )


def _embedding_layers(base: PreTrainedModel) -> list[str]:
    """Return the paths of the layers that look the input's tokens up. An encoder and a decoder each have their own."""
    weight = base.get_input_embeddings().weight
    modules = base.named_modules(remove_duplicate=False)
    paths = [path for path, module in modules if isinstance(module, nn.Embedding) and module.weight is weight]
    # In an encoder-decoder model, the first path is the shared module that owns the weight and is never run.
    return paths[1:] if base.config.is_encoder_decoder and len(paths) > 1 else paths


def _exclude(config: LoraConfig, path: str) -> None:
    """Keep LoRA factors off this layer."""
    excluded: Any = config.exclude_modules or ()
    if isinstance(excluded, str):
        config.exclude_modules = f"{excluded}|{re.escape(path)}"
    elif check_target_module_exists(config, path):
        config.exclude_modules = {*excluded, path}  # type: ignore[assignment]


def _save_whole(config: LoraConfig, paths: list[str]) -> None:
    config.modules_to_save = [
        *(config.modules_to_save or ()),
        *(path for path in paths if not _is_trained_whole(config, path)),
    ]


def _is_trained_whole(config: LoraConfig, path: str) -> bool:
    return any(is_named(path, name) for name in config.modules_to_save or ())


def _is_changed(config: LoraConfig, path: str) -> bool:
    """Return whether the layer is trained whole or gets LoRA factors."""
    return _is_trained_whole(config, path) or _is_targeted(config, path)


def _is_targeted(config: LoraConfig, path: str) -> bool:
    """Return whether ``target_modules`` names the layer, even if it is trained whole."""
    targets = copy.copy(config)
    targets.modules_to_save = None
    return bool(check_target_module_exists(targets, path))
