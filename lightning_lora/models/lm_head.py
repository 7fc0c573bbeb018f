"""A language model's output head, applied to a few hundred positions at a time so that full logits are never held."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from lightning_lora.errors import InputWarning
from lightning_lora.models.cross_entropy import (
    at_least_float32,
    cross_entropy_with_rows,
    fused_cross_entropy,
    tile_shape,
)


@dataclass(frozen=True)
class Head:
    """Hidden states to logits: ``layer``, and then what some architectures do to its output."""

    layer: nn.Module
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, layer: nn.Module, config: PreTrainedConfig) -> "Head":
        config = config.get_text_config()

        def setting(name: str) -> Any:
            return getattr(config, name, None)

        scale = (setting("logit_scale") or setting("lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        return cls(layer, scale, setting("final_logit_softcapping") or setting("logits_soft_cap"))

    @property
    def is_plain(self) -> bool:
        """Whether the logits are just those of a linear layer."""
        return type(self.layer) is nn.Linear and self.scale == 1 and self.softcap is None

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = at_least_float32(self.layer(hidden))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def token_losses(self, hidden: Tensor, targets: Tensor, vocabulary: int | None = None) -> Tensor:
        """The cross-entropy of each of ``targets``, ``(positions,)``, from ``hidden``, ``(positions, width)``.

        Logits beyond ``vocabulary`` are left out.
        """
        layer: Any = self.layer
        if self.is_plain and not any(parameter.requires_grad for parameter in layer.parameters()):
            bias = None if layer.bias is None else layer.bias[:vocabulary]
            return fused_cross_entropy(hidden, layer.weight[:vocabulary], bias, targets)

        if (trained := self._trained_rows()) is not None and vocabulary is None:
            frozen = layer.original_module
            return cross_entropy_with_rows(hidden, frozen.weight, frozen.bias, targets, *trained)

        def losses(hidden: Tensor, targets: Tensor) -> Tensor:
            return cross_entropy(self(hidden)[:, :vocabulary], targets, reduction="none")

        size, _ = tile_shape(hidden.device)
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])

    def _trained_rows(self) -> tuple[Tensor, Tensor] | None:
        """Return the ids and the rows of the trained tokens, if the head is otherwise plain and frozen."""
        if not isinstance(self.layer, TrainableTokensWrapper) or self.layer.disable_adapters:
            return None
        adapter, frozen = self.layer.token_adapter, replace(self, layer=self.layer.original_module)
        if not frozen.is_plain or any(parameter.requires_grad for parameter in frozen.layer.parameters()):
            return None
        (name,) = adapter.active_adapters
        rows = adapter.trainable_tokens_delta[name]
        return torch.tensor(adapter.token_indices[name], device=rows.device), rows

    def reduce_logits(self, hidden: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """``reduce(logits)``, which must keep the first axis, chunk by chunk."""
        return torch.cat([reduce(self(chunk)) for chunk in hidden.split(tile_shape(hidden.device)[0])])


@dataclass(frozen=True)
class HeadSplit:
    """A model's forward pass, cut in two before its head. One that cannot be cut has its logits for hidden states."""

    is_cut: bool = True

    @classmethod
    @torch.no_grad()
    def tried(cls, model: Any, forward: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> "HeadSplit":
        """Cut, if :class:`Head` then gives the model's own logits but for rounding."""
        ours, theirs = (cut.head(model)(cut.hidden_states(model, forward, inputs)) for cut in (cls(), cls(False)))
        if ours.shape == theirs.shape and not (ours - theirs).norm() > 0.02 * theirs.norm():
            return cls()
        warnings.warn(
            f"The architecture {model.config.model_type} changes its logits after the output head in a way that is not "
            "known here. Its whole logits are formed instead, which takes more memory, and stand in for hidden states.",
            InputWarning,
            stacklevel=1,
        )
        return cls(False)

    def head(self, model: Any) -> Head:
        return Head.of(model.get_output_embeddings(), model.config) if self.is_cut else Head(nn.Identity())

    def hidden_states(self, model: Any, forward: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> Tensor:
        """What ``forward`` hands to the model's head, ``(rows, tokens, width)``. The head is given no position."""
        taken = []

        def intercept(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            taken.append(args[0])
            return args[0][:, :0]

        if self.is_cut:
            with model.get_output_embeddings().register_forward_pre_hook(intercept):
                forward(**inputs)
        else:
            taken.append(forward(**inputs))
        # Prompt tuning puts positions of its own in front.
        return taken[-1][:, -inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1] :]
