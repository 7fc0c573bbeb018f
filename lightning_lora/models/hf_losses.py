"""Per-row losses and generated answers for a Hugging Face model inside an external module.

An external module is one that does not derive from this package's modules.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

from lightning_lora.core.dtypes import at_least_float32
from lightning_lora.core.rows import IGNORE_INDEX, RowLosses
from lightning_lora.errors import InputError
from lightning_lora.models.generation import Decoding, end_tokens, generate_training_batch

LOSS_FN_ADVICE = "Give the callback a loss_fn(module, batch) that returns a loss per row."

_DECODER_PADDING = {"labels": IGNORE_INDEX, "decoder_input_ids": 0, "decoder_attention_mask": 0}


def move_padding_right(batch: Any, has_encoder: bool) -> Any:
    """Return the batch with its padding moved to the right, so that each row has the loss that it would have alone.

    Padding is also removed from the targets. ``has_encoder`` says whether the model is an encoder-decoder. A batch that
    is not a mapping with ``input_ids``, ``attention_mask`` and ``labels`` is returned as it is.
    """
    if not isinstance(batch, Mapping):
        return batch
    if not all(isinstance(batch.get(name), Tensor) for name in ("attention_mask", "labels")):
        return batch
    batch = dict(batch)
    mask, labels = batch["attention_mask"], batch["labels"]
    if mask.ndim != 2 or "input_ids" not in batch:
        return batch

    has_token_labels = labels.shape == mask.shape and not labels.is_floating_point()
    names = ["input_ids", "attention_mask", "token_type_ids", "position_ids"]
    if has_token_labels and not has_encoder:
        batch["labels"] = labels.masked_fill(mask == 0, IGNORE_INDEX)
        names.append("labels")
    _roll_tokens_left(batch, names, mask != 0)

    if has_encoder and labels.ndim == 2 and not labels.is_floating_point():
        # Labels that start with IGNORE_INDEX are padded on the left.
        if (labels[:, 0] == IGNORE_INDEX).any() and "decoder_attention_mask" not in batch:
            _roll_tokens_left(batch, ["labels"], labels != IGNORE_INDEX)
            batch.pop("decoder_input_ids", None)  # The model makes them from the labels.
        if has_token_labels:
            # Gradient capture tells encoder layers from decoder layers by the length of their input. The two
            # lengths are equal here, so the decoder gets one more position of padding.
            for name in _DECODER_PADDING.keys() & batch.keys():
                batch[name] = pad(batch[name], (0, 1), value=_DECODER_PADDING[name])
    return batch


def losses_from_labels(model: Any, batch: Any) -> RowLosses:
    """Return the loss that a Hugging Face model would compute from ``labels``, summed over each row's targets."""
    if not isinstance(batch, Mapping) or "labels" not in batch:
        raise InputError(f"A batch is a {type(batch).__name__} with no 'labels' entry. {LOSS_FN_ADVICE}")
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    accepted = set(inspect.signature(base.forward).parameters)
    if not model.config.is_encoder_decoder:  # Only an encoder-decoder model needs the labels, as its decoder's input.
        accepted.discard("labels")
    inputs = {name: batch[name] for name in batch if name in accepted}
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    logits = getattr(model(**inputs), "logits", None)
    if logits is None:
        raise InputError(f"{type(base).__name__} gives no logits. {LOSS_FN_ADVICE}")

    logits = at_least_float32(logits)
    labels = batch["labels"]
    if logits.ndim == 3 and labels.ndim == 2:
        virtual_tokens = logits.shape[1] - labels.shape[1]  # Prompt tuning puts positions of its own in front.
        labels = align_labels(model, pad(labels, (virtual_tokens, 0), value=IGNORE_INDEX))
        losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    elif logits.ndim != 2:
        raise InputError(f"{type(base).__name__} gives logits of shape {tuple(logits.shape)}. {LOSS_FN_ADVICE}")
    elif logits.shape[1] == 1 or model.config.problem_type == "regression":
        losses = (logits - labels.view_as(logits)).square()
    elif labels.shape == logits.shape:
        losses = binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
    else:
        losses = cross_entropy(logits, labels.flatten(), reduction="none")
    return RowLosses(losses.view(len(labels), -1).sum(1), _count_targets(labels))


def target_counts(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Return the number of targets in each row, ``(rows,)``."""
    return _count_targets(align_labels(model, batch["labels"]))


def align_labels(model: Any, labels: Tensor) -> Tensor:
    """Return what each position of the logits should predict. A causal model's labels are shifted left by one."""
    is_causal = model.can_generate() and not model.config.is_encoder_decoder and labels.ndim == 2
    return pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX) if is_causal else labels


def self_answered(model: Any, batch: Mapping[str, Tensor], max_new_tokens: int) -> Mapping[str, Tensor]:
    """Return a right-padded batch with the model's greedy answers in place of its labels.

    A batch of plain texts, in which every token is a target, has no answers to replace and is returned as it is.
    """
    ids = batch["input_ids"]
    if model.config.is_encoder_decoder:
        lengths = batch.get("attention_mask", torch.ones_like(ids)).sum(1)
    else:  # A prompt ends at its row's first target.
        lengths = (batch["labels"] != IGNORE_INDEX).int().argmax(1)
        if lengths.max() == 0:
            return batch
    if not (stops := end_tokens(model)):
        raise InputError(f"{type(model).__name__} cannot end an answer. Set its generation_config.eos_token_id.")
    prompts = [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
    return generate_training_batch(model, prompts, stops, Decoding(max_new_tokens))


def _roll_tokens_left(batch: dict[str, Any], names: list[str], is_real: Tensor) -> None:
    """Rotate each row of the named entries so that its first real token comes first."""
    width = is_real.shape[1]
    order = (torch.arange(width, device=is_real.device) + is_real.int().argmax(1, keepdim=True)) % width
    for name in names:
        if name in batch and batch[name].shape == order.shape:
            batch[name] = batch[name].gather(1, order)


def _count_targets(labels: Tensor) -> Tensor:
    return (labels != IGNORE_INDEX).view(len(labels), -1).sum(1)
