"""The private parts of transformers that this package uses, and what differs between its supported versions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TokenizersBackend, masking_utils
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import load_state_dict

from lightning_lora.core.patching import set_temporarily

__all__ = ["bytes_to_unicode", "load_state_dict"]

_MASK_CHECKS = ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa")
"""The functions that read a padding mask, to find out whether attention can do without it."""


def enable_activation_checkpointing(model: Any) -> None:
    """Turn on non-reentrant activation checkpointing. The method has had two names."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def checkpointed_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers for which activation checkpointing is turned on."""
    layers = (layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer))
    return [layer for layer in layers if layer.gradient_checkpointing]


@contextmanager
def checkpointing_in_evaluation(layers: Iterable[Any]) -> Iterator[None]:
    """Have these layers checkpoint their activations in evaluation mode too, in the forward and the backward pass.

    A layer checkpoints only if its ``training`` is true, but some layers apply dropout under the same flag. The flag
    is therefore true when the layer is called, and false again inside the function that is checkpointed.
    """
    with ExitStack() as changes:
        for layer in layers:
            if not layer.training:
                checkpoint = partial(_checkpoint_in_evaluation, layer, layer._gradient_checkpointing_func)
                set_temporarily(changes, layer, "_gradient_checkpointing_func", checkpoint)
                set_temporarily(changes, layer, "training", True)
        yield


@contextmanager
def unread_attention_masks() -> Iterator[None]:
    """Keep transformers from reading the values of masks and positions, which makes the host wait for an accelerator.

    A mask that is given is then always applied, and a row is never taken for several packed sequences.
    """
    with ExitStack() as changes:
        for name in _MASK_CHECKS:
            set_temporarily(changes, masking_utils, name, partial(_only_without_mask, getattr(masking_utils, name)))
        set_temporarily(changes, masking_utils, "find_packed_sequence_indices", lambda _position_ids: None)
        yield


def only_wraps_backend(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether a tokenizer passes texts to the ``tokenizers`` library unchanged. Code Llama's does not."""
    methods = ("__call__", "_encode_plus")
    return all(getattr(type(tokenizer), name, None) is getattr(TokenizersBackend, name) for name in methods)


def _checkpoint_in_evaluation(
    layer: nn.Module, checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    def forward_in_evaluation(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as changes:
            set_temporarily(changes, layer, "training", False)
            return forward(*args, **kwargs)

    return checkpoint(forward_in_evaluation, *args, **kwargs)


def _only_without_mask(check: Callable[..., bool], padding_mask: Tensor | None, *args: Any, **kwargs: Any) -> bool:
    return padding_mask is None and check(None, *args, **kwargs)
