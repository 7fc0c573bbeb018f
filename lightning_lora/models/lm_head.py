"""A language model's output head, applied to a few hundred positions at a time so that full logits are never held."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from lightning_lora.compat.peft import TrainableTokensWrapper, frozen_layer, trained_token_rows
from lightning_lora.core.dtypes import at_least_float32
from lightning_lora.devices.transfers import send
from lightning_lora.errors import warn
from lightning_lora.models.cross_entropy import cross_entropy_with_trained_tokens, fused_cross_entropy, tile_shape

_ROUNDING_TOLERANCE = 0.02
"""The relative difference between two sets of logits that 16-bit rounding can explain."""


@dataclass(frozen=True)
class Head:
    """Maps hidden states to logits.

    Attributes:
        layer: The output layer.
        scale: The factor by which the architecture multiplies the layer's output.
        softcap: If set, the logits then become ``softcap * tanh(logits / softcap)``, as in Gemma 2.
    """

    layer: nn.Module
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def from_config(cls, layer: nn.Module, config: PreTrainedConfig) -> Self:
        """Return the head of ``layer``, with the scale and the soft cap that the model's configuration gives."""
        config = config.get_text_config()

        def setting(name: str) -> Any:
            return getattr(config, name, None)

        # Each architecture has its own name for the scale: these are Cohere's, Falcon-H1's and Granite's.
        scale = (setting("logit_scale") or setting("lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        return cls(layer, scale, setting("final_logit_softcapping") or setting("logits_soft_cap"))

    @property
    def is_plain(self) -> bool:
        """Whether the logits are just the output of a linear layer."""
        return type(self.layer) is nn.Linear and self.scale == 1 and self.softcap is None

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return the logits of ``hidden``, in float32 at least."""
        logits = at_least_float32(self.layer(hidden))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def with_bias(self, bias: Tensor) -> Self:
        """Return a head that adds ``bias``, ``(vocabulary,)``, to the layer's output."""
        return replace(self, layer=_BiasedLayer(self.layer, bias))

    def token_losses(self, hidden: Tensor, targets: Tensor, vocabulary: int | None = None) -> Tensor:
        """Return the cross-entropy at each position, ``(positions,)``.

        Args:
            hidden: The hidden states, ``(positions, width)``.
            targets: The token that each position should predict, ``(positions,)``.
            vocabulary: If set, only this many logits take part in the softmax.
        """
        layer: Any = self.layer
        if self._is_plain_and_frozen:
            bias = None if layer.bias is None else layer.bias[:vocabulary]
            return fused_cross_entropy(hidden, layer.weight[:vocabulary], bias, targets)

        if (trained := self._trained_tokens()) is not None and vocabulary is None:
            tokens, token_weights = trained
            frozen = frozen_layer(layer)
            return cross_entropy_with_trained_tokens(hidden, frozen.weight, frozen.bias, targets, tokens, token_weights)

        def losses(hidden: Tensor, targets: Tensor) -> Tensor:
            return cross_entropy(self(hidden)[:, :vocabulary], targets, reduction="none")

        size, _ = tile_shape(hidden.device)
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])

    def reduce_logits(self, hidden: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """Return ``reduce(logits)``, computed a chunk of positions at a time. ``reduce`` must keep the first axis."""
        size, _ = tile_shape(hidden.device)
        return torch.cat([reduce(self(chunk)) for chunk in hidden.split(size)])

    @property
    def _is_plain_and_frozen(self) -> bool:
        return self.is_plain and not any(parameter.requires_grad for parameter in self.layer.parameters())

    def _trained_tokens(self) -> tuple[Tensor, Tensor] | None:
        """Return the ids of the tokens whose output weights peft trains, and those weights, ``(tokens, width)``.

        Return ``None`` if there are no such tokens, or if the rest of the head is not a plain, frozen linear layer.
        """
        if not isinstance(self.layer, TrainableTokensWrapper) or self.layer.disable_adapters:
            return None
        unwrapped_head = replace(self, layer=frozen_layer(self.layer))
        if not unwrapped_head._is_plain_and_frozen:
            return None
        tokens, token_weights = trained_token_rows(self.layer)
        return send(torch.tensor(tokens), token_weights.device), token_weights


@dataclass(frozen=True)
class HeadSplit:
    """Divides a model's forward pass into its hidden states and its :class:`Head`.

    Attributes:
        is_split: Whether the model can be divided so. If it cannot, its logits serve as the hidden states, and the head
            is the identity.
    """

    is_split: bool = True

    @classmethod
    @torch.no_grad()
    def detect(cls, model: Any, forward: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> Self:
        """Try the split on ``inputs``, and keep it if it reproduces the logits of ``forward``. Warn if it does not."""
        split, unsplit = cls(is_split=True), cls(is_split=False)
        logits = split.head(model)(split.hidden_states(model, forward, inputs))
        expected = unsplit.head(model)(unsplit.hidden_states(model, forward, inputs))
        if logits.shape == expected.shape:
            # A NaN makes this false, so a model that overflows on the trial input keeps the split.
            is_different = (logits - expected).norm() > _ROUNDING_TOLERANCE * expected.norm()
            if not is_different:
                return split
        warn(
            f"The architecture {model.config.model_type} changes its logits after the output head in a way that is not "
            "known here. Its whole logits are formed instead, which takes more memory, and stand in for hidden states."
        )
        return unsplit

    def head(self, model: Any) -> Head:
        """Return the function from :meth:`hidden_states` to the model's logits."""
        return Head.from_config(model.get_output_embeddings(), model.config) if self.is_split else Head(nn.Identity())

    def hidden_states(self, model: Any, forward: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> Tensor:
        """Return what ``forward`` passes to the output layer, ``(rows, tokens, width)``, without computing logits."""
        captured = []

        def intercept(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            hidden = args[0]
            captured.append(hidden)
            return hidden[:, :0]  # The output layer gets zero positions in their place, so it computes no logits.

        if self.is_split:
            with model.get_output_embeddings().register_forward_pre_hook(intercept):
                forward(**inputs)
        else:
            captured.append(forward(**inputs))
        tokens = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
        return captured[-1][:, -tokens:]  # Prompt tuning puts positions of its own in front.


class _BiasedLayer(nn.Module):
    """An output layer followed by a bias that is stored outside it."""

    def __init__(self, layer: nn.Module, bias: Tensor) -> None:
        super().__init__()
        self.layer = layer
        self.bias = bias

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.add(self.layer(hidden), self.bias)
