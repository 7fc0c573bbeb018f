"""A loss for each row, and own answers, from a module that knows nothing of this package."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

from lightning_lora.core.rows import IGNORE_INDEX, RowLosses
from lightning_lora.errors import InputError
from lightning_lora.models.cross_entropy import at_least_float32
from lightning_lora.models.generation import Decoding, end_tokens, generate_training_batch

LOSS_FN_ADVICE = "Give the callback a loss_fn(module, batch) that returns a loss per row."

_NEEDED = ("attention_mask", "labels")


def move_padding_right(batch: Any, has_encoder: bool) -> Any:
    """A batch in which each row has the loss that it has alone: padding comes last, and is never a target."""
    if not isinstance(batch, Mapping) or not all(isinstance(batch.get(name), Tensor) for name in _NEEDED):
        return batch
    batch, mask, labels = dict(batch), batch["attention_mask"], batch["labels"]
    if mask.ndim != 2 or "input_ids" not in batch:
        return batch
    has_token_labels = labels.shape == mask.shape and not labels.is_floating_point()
    names = ["input_ids", "attention_mask", "token_type_ids", "position_ids"]
    if has_token_labels and not has_encoder:
        batch["labels"] = labels.masked_fill(mask == 0, IGNORE_INDEX)
        names.append("labels")
    _move_left(batch, names, mask != 0)
    if has_encoder and labels.ndim == 2 and not labels.is_floating_point():
        if (labels[:, 0] == IGNORE_INDEX).any() and "decoder_attention_mask" not in batch:
            _move_left(batch, ["labels"], labels != IGNORE_INDEX)
            batch.pop("decoder_input_ids", None)  # The model makes them from the labels.
        if has_token_labels:  # Capture tells a layer's side by the width of its input, so a tie has to be broken.
            fillers = {"labels": IGNORE_INDEX, "decoder_input_ids": 0, "decoder_attention_mask": 0}
            batch |= {name: pad(batch[name], (0, 1), value=fillers[name]) for name in fillers.keys() & batch.keys()}
    return batch


def _move_left(batch: dict[str, Any], names: list[str], is_real: Tensor) -> None:
    width = is_real.shape[1]
    order = (torch.arange(width, device=is_real.device) + is_real.int().argmax(1, keepdim=True)) % width
    batch |= {
        name: batch[name].gather(1, order) for name in names if name in batch and batch[name].shape == order.shape
    }


def losses_from_labels(model: Any, batch: Any) -> RowLosses:
    """The loss that a Hugging Face model takes from ``labels``, summed over each row's targets."""
    if not isinstance(batch, Mapping) or "labels" not in batch:
        raise InputError(f"A batch is a {type(batch).__name__} with no 'labels' entry. {LOSS_FN_ADVICE}")
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    taken = inspect.signature(base.forward).parameters.keys() - (() if model.config.is_encoder_decoder else {"labels"})
    options = {"use_cache": False} if "use_cache" in taken else {}
    logits = getattr(model(**{name: batch[name] for name in batch if name in taken} | options), "logits", None)
    if logits is None:
        raise InputError(f"{type(base).__name__} gives no logits. {LOSS_FN_ADVICE}")
    logits, labels = at_least_float32(logits), batch["labels"]
    if logits.ndim == 3 and labels.ndim == 2:
        # Prompt tuning puts positions of its own in front.
        labels = aligned(model, pad(labels, (logits.shape[1] - labels.shape[1], 0), value=IGNORE_INDEX))
        losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    elif logits.ndim != 2:
        raise InputError(f"{type(base).__name__} gives logits of shape {tuple(logits.shape)}. {LOSS_FN_ADVICE}")
    elif logits.shape[1] == 1 or model.config.problem_type == "regression":
        losses = (logits - labels.view_as(logits)).square()
    elif labels.shape == logits.shape:
        losses = binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
    else:
        losses = cross_entropy(logits, labels.flatten(), reduction="none")
    return RowLosses(losses.view(len(labels), -1).sum(1), _counts(labels))


def target_counts(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    return _counts(aligned(model, batch["labels"]))


def aligned(model: Any, labels: Tensor) -> Tensor:
    """What each position of the logits should predict."""
    is_causal = model.can_generate() and not model.config.is_encoder_decoder and labels.ndim == 2
    return pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX) if is_causal else labels


def _counts(labels: Tensor) -> Tensor:
    return (labels != IGNORE_INDEX).view(len(labels), -1).sum(1)


def self_answered(model: Any, batch: Mapping[str, Tensor], max_new_tokens: int) -> Mapping[str, Tensor]:
    """A batch that is padded on the right, with the model's greedy answers in place of its labels.

    Where all of a row is its target, as in a plain text, there is no answer to hide.
    """
    ids, is_target = batch["input_ids"], batch["labels"] != IGNORE_INDEX
    if model.config.is_encoder_decoder:
        lengths = batch.get("attention_mask", torch.ones_like(ids)).sum(1)
    elif (lengths := is_target.int().argmax(1)).max() == 0:
        return batch
    if not (stops := end_tokens(model)):
        raise InputError(f"{type(model).__name__} cannot end an answer. Set its generation_config.eos_token_id.")
    prompts = [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
    return generate_training_batch(model, prompts, stops, Decoding(max_new_tokens))
