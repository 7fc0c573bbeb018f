"""A loss and a hidden state for each row, from a module that knows nothing of this package."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import is_linear
from lightning_lora.modules.cross_entropy import at_least_float32
from lightning_lora.rows import IGNORED, RowLosses

LOSS_FN_ADVICE = "Give the callback a loss_fn(module, batch) that returns a loss per row."


def labelled_losses(model: Any, batch: Any) -> RowLosses:
    """The loss that a Hugging Face model takes from ``labels``, summed over each row's targets."""
    if not isinstance(batch, Mapping) or "labels" not in batch:
        raise InputError(f"A batch is a {type(batch).__name__} with no 'labels' entry. {LOSS_FN_ADVICE}")
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    taken = inspect.signature(base.forward).parameters.keys() - (() if model.config.is_encoder_decoder else {"labels"})
    options = {"use_cache": False} if "use_cache" in taken else {}
    logits = getattr(model(**{name: batch[name] for name in batch if name in taken} | options), "logits", None)
    if logits is None:
        raise InputError(f"{type(base).__name__} gives no logits. {LOSS_FN_ADVICE}")
    logits, labels = at_least_float32(logits), aligned_labels(model, batch)
    if logits.ndim == 3:
        # Prompt tuning puts positions of its own in front.
        losses = cross_entropy(logits[:, -labels.shape[1] :].flatten(0, 1), labels.flatten(), reduction="none")
    elif logits.shape[1] == 1 or model.config.problem_type == "regression":
        losses = (logits - labels.view_as(logits)).square()
    elif labels.is_floating_point():
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
    else:
        losses = cross_entropy(logits, labels.flatten(), reduction="none")
    return RowLosses(losses.view(len(labels), -1).sum(1), target_counts(model, batch))


def aligned_labels(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """What each position of the logits should predict."""
    labels = batch["labels"]
    is_causal = model.can_generate() and not model.config.is_encoder_decoder and labels.ndim == 2
    return pad(labels[:, 1:], (0, 1), value=IGNORED) if is_causal else labels


def target_counts(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    labels = aligned_labels(model, batch)
    return (labels != IGNORED).view(len(labels), -1).sum(1)


def last_hidden(module: nn.Module, forward: Callable[[], RowLosses], model: Any, batch: Any) -> Tensor:
    """What the last linear layer is given. Of a sequence: at the first target, else the last token, else the mean."""
    given: list[Tensor] = []

    def keep(_layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        given[:] = args[:1]

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if is_linear(layer) and "lora_" not in name:
                hooks.enter_context(layer.register_forward_pre_hook(keep))
        rows = len(forward().loss)
    if not given or len(given[0]) != rows:
        raise InputError(
            f"repsim finds no linear layer in {type(module).__name__} that takes the rows last. Give the module a "
            "row_features method, or choose another influence.estimator."
        )
    hidden = given[0].reshape(rows, -1, given[0].shape[-1])
    entries = batch if isinstance(batch, Mapping) else {}
    if model is not None and "labels" in entries and entries["labels"].ndim == 2 and hidden.shape[1] > 1:
        is_target = aligned_labels(model, batch) != IGNORED
        positions = is_target.int().argmax(1) - is_target.shape[1]
    elif "attention_mask" in entries and hidden.shape[1] > 1:
        positions = -1 - entries["attention_mask"].flip(1).int().argmax(1)
    else:
        return hidden.mean(1)
    return hidden[torch.arange(rows, device=hidden.device), positions]
