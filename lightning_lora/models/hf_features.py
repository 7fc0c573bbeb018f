"""Hidden states and logits of an external module, which are captured by hooks on its forward pass.

An external module is one that does not derive from this package's modules.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.core.dtypes import at_least_float32
from lightning_lora.core.rows import IGNORE_INDEX, RowFeatures, RowLogits, RowLosses
from lightning_lora.errors import InputError
from lightning_lora.models.hf_losses import align_labels
from lightning_lora.models.inspection import own_linear_layers
from lightning_lora.models.uncertainty import collect_row_features, mean_by_row, uncertainty


class HookedOutputs:
    """Runs one forward pass, and keeps the input of the last linear layer as hidden states, and the logits.

    Args:
        module: The module whose linear layers are watched.
        forward: Runs the module on the batch.
        model: The Hugging Face model in ``module``, if there is one. A language model's own logits are preferred to
            the last layer's output, because it may scale or cap them.
        batch: The batch that ``forward`` uses. Its ``labels`` and ``attention_mask`` locate the targets.
    """

    def __init__(self, module: nn.Module, forward: Callable[[], RowLosses], model: Any, batch: Any) -> None:
        captured: dict[str, Any] = {}

        def keep_layer_call(_layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            captured["last_layer"] = (*args, output)

        def keep_model_output(_model: nn.Module, _args: Any, output: Any) -> None:
            captured["model"] = output

        with ExitStack() as hooks:
            for layer in own_linear_layers(module):
                hooks.enter_context(layer.register_forward_hook(keep_layer_call))
            if model is not None:
                hooks.enter_context(model.register_forward_hook(keep_model_output))
            rows = len(forward().loss)
        # `captured["last_layer"]` holds the inputs and then the output of the linear layer that ran last.
        if "last_layer" not in captured or len(captured["last_layer"][0]) != rows:
            raise InputError(
                f"{type(module).__name__} has no linear layer that takes the rows last, so its hidden states are not "
                "known. Give it a row_features method, or choose an estimator or a strategy that needs none."
            )
        hidden, *_, logits = captured["last_layer"]
        if "model" in captured and model.get_output_embeddings() is not None:
            logits = getattr(captured["model"], "logits", logits)
        self._hidden = hidden.reshape(rows, -1, hidden.shape[-1])
        self._logits = logits.reshape(rows, -1, logits.shape[-1])
        self._model = model
        self._batch = batch if isinstance(batch, Mapping) else {}

    def hidden(self) -> Tensor:
        """Return a hidden state per row, ``(rows, width)``.

        It is the state that predicts the row's first target token. If the batch has no target tokens, it is the state
        of the row's last token, or the mean over all positions if the batch has no attention mask either.
        """
        return self._at_answer(self._hidden)

    def logits(self) -> RowLogits:
        """Return the logits at each target. A row without target tokens counts as one position."""
        is_target = self._target_mask()
        if is_target is None:
            logits = at_least_float32(self._at_answer(self._logits))
            return RowLogits(logits, torch.ones_like(logits[:, :1], dtype=torch.bool))
        return RowLogits(at_least_float32(self._logits[:, -is_target.shape[1] :][is_target]), is_target)

    def features(self) -> RowFeatures:
        """Return each row's hidden states and uncertainties."""
        logits, mask = self.logits()
        hidden = self.hidden()
        if self._target_mask() is None:
            return collect_row_features(hidden, hidden, uncertainty(logits), mask)
        is_real = mask if self._model.config.is_encoder_decoder else self._batch.get("attention_mask", mask).bool()
        pooled = mean_by_row(self._hidden[:, -is_real.shape[1] :][is_real], is_real)
        return collect_row_features(hidden, pooled, uncertainty(logits), mask)

    def _target_mask(self) -> Tensor | None:
        """Return which positions predict a token, or ``None`` unless the rows are a Hugging Face model's sequences."""
        labels = self._batch.get("labels")
        if self._model is None or labels is None or labels.ndim != 2 or self._hidden.shape[1] < labels.shape[1]:
            return None
        if not self._model.can_generate() and "attention_mask" in self._batch:
            # A token classifier's labels are masked for unlabelled rows, so every real token counts.
            return self._batch["attention_mask"].bool() if labels.shape == self._hidden.shape[:2] else None
        return align_labels(self._model, labels) != IGNORE_INDEX

    def _at_answer(self, values: Tensor) -> Tensor:
        """Reduce ``(rows, positions, width)`` to ``(rows, width)`` by the rule that :meth:`hidden` describes."""
        # Positions are negative, counted from the end, because prompt tuning puts positions of its own in front.
        if (is_target := self._target_mask()) is not None:
            positions = is_target.int().argmax(1) - is_target.shape[1]
        elif "attention_mask" in self._batch and values.shape[1] > 1:
            trailing_padding = self._batch["attention_mask"].flip(1).int().argmax(1)
            positions = -1 - trailing_padding
        else:
            return values.mean(1)
        return values[torch.arange(len(values), device=values.device), positions]
