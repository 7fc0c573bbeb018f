"""Hidden states and logits of a module that knows nothing of this package, by listening to its forward pass."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.core.rows import IGNORE_INDEX, RowFeatures, RowLogits, RowLosses
from lightning_lora.errors import InputError
from lightning_lora.models.cross_entropy import at_least_float32
from lightning_lora.models.hf_losses import aligned
from lightning_lora.models.inspection import own_linear_layers
from lightning_lora.models.uncertainty import features_of, mean_by_row, uncertainty


class HookedOutputs:
    """What the last linear layer was given in ``forward``; and the logits of the Hugging Face ``model``, or its own."""

    def __init__(self, module: nn.Module, forward: Callable[[], RowLosses], model: Any, batch: Any) -> None:
        heard: dict[str, Any] = {}
        with ExitStack() as hooks:
            for layer in own_linear_layers(module):
                hooks.enter_context(layer.register_forward_hook(lambda _, args, out: heard.update(last=(*args, out))))
            if model is not None:
                hooks.enter_context(model.register_forward_hook(lambda _, args, out: heard.update(model=out)))
            rows = len(forward().loss)
        if "last" not in heard or len(heard["last"][0]) != rows:
            raise InputError(
                f"{type(module).__name__} has no linear layer that takes the rows last, so its hidden states are not "
                "known. Give it a row_features method, or choose an estimator or a strategy that needs none."
            )
        hidden, logits = heard["last"][0], heard["last"][-1]
        if "model" in heard and model.get_output_embeddings() is not None:
            logits = getattr(heard["model"], "logits", logits)  # It may have scaled or capped them.
        self._hidden, self._logits = (part.reshape(rows, -1, part.shape[-1]) for part in (hidden, logits))
        self._model, self._entries = model, batch if isinstance(batch, Mapping) else {}

    def hidden(self) -> Tensor:
        """Of a sequence: at the first target, else the last token, else the mean."""
        return self._at_answer(self._hidden)

    def logits(self) -> RowLogits:
        if (is_target := self._targets()) is None:
            logits = at_least_float32(self._at_answer(self._logits))
            return RowLogits(logits, torch.ones_like(logits[:, :1], dtype=torch.bool))
        return RowLogits(at_least_float32(self._logits[:, -is_target.shape[1] :][is_target]), is_target)

    def features(self) -> RowFeatures:
        (logits, mask), hidden = self.logits(), self.hidden()
        if self._targets() is None:
            return features_of(hidden, hidden, uncertainty(logits), mask)
        is_real = mask if self._model.config.is_encoder_decoder else self._entries.get("attention_mask", mask).bool()
        pooled = mean_by_row(self._hidden[:, -is_real.shape[1] :][is_real], is_real)
        return features_of(hidden, pooled, uncertainty(logits), mask)

    def _targets(self) -> Tensor | None:
        """Which positions predict a token, if the rows are a Hugging Face model's sequences."""
        labels = self._entries.get("labels")
        if self._model is None or labels is None or labels.ndim != 2 or self._hidden.shape[1] < labels.shape[1]:
            return None
        if not self._model.can_generate() and "attention_mask" in self._entries:  # A tagger's labels may be hidden.
            return self._entries["attention_mask"].bool() if labels.shape == self._hidden.shape[:2] else None
        return aligned(self._model, labels) != IGNORE_INDEX

    def _at_answer(self, values: Tensor) -> Tensor:
        if (is_target := self._targets()) is not None:
            positions = is_target.int().argmax(1) - is_target.shape[1]
        elif "attention_mask" in self._entries and values.shape[1] > 1:
            positions = -1 - self._entries["attention_mask"].flip(1).int().argmax(1)
        else:
            return values.mean(1)
        return values[torch.arange(len(values), device=values.device), positions]
