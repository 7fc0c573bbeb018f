"""Embedding the rows of a classifier, or pairs' replies, with the Trainer's module."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import normalize

from lightning_lora.audit.label_checks import pair_embeddings
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.rows import Rows
from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.tokenization.encoders import Encoder
from lightning_lora.datamodules.tokenization.queries import QueryRows
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import row_values
from lightning_lora.modules import LoRAPreferenceLM

_PAIR_FIELDS = ("text", "text_pair")


def embed(runner: LightningRunner, parts: Sequence[tuple[Rows, Sequence[int]]], description: str) -> Tensor:
    """Return the embeddings of some rows on every rank, with shape ``(rows, width)``.

    Args:
        runner: Runs the module.
        parts: Each holds a source of rows, and the ids to embed of it. The training rows come first.
        description: The title of the progress bar.
    """
    together = _embed_parts(runner, parts, description)
    train, _ = parts[0]
    if not (isinstance(train, TokenizedRows) and train.layout.name == "pair_label"):
        return together
    # A frozen model's embedding of a pair as one sequence says little about how its two texts relate.
    first, second = (
        _embed_parts(runner, [(_one_text(train.encoder, rows, ids, name), ids) for rows, ids in parts], description)
        for name in _PAIR_FIELDS
    )
    return pair_embeddings(together, first, second)


def embed_reply_differences(runner: LightningRunner, rows: Rows, ids: Sequence[int], description: str) -> Tensor:
    """Return the embedding of each pair's chosen reply minus that of its rejected one, on every rank."""
    module = runner.module
    if not isinstance(module, LoRAPreferenceLM):
        raise InputError(f"The audit of pairs needs a LoRAPreferenceLM, and the module is a {type(module).__name__}.")

    def measure(_ids: Sequence[int], batch: Any) -> list[Tensor]:
        with runner.trainer.precision_plugin.forward_context():
            chosen, rejected = normalize(module.reply_embeddings(batch), dim=2).unbind(1)
        return [chosen - rejected]

    return row_values(runner, rows, ids, measure, description)[0].nan_to_num_()


def has_tokens(batch: Any) -> bool:
    """Return whether a batch has one sequence of tokens for each row, as its ``input_ids``."""
    return isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), Tensor) and batch["input_ids"].ndim == 2


@torch.no_grad()
def can_embed(runner: LightningRunner, batch: Any) -> bool:
    """Return whether the module gives an embedding for each row of a batch. One with no linear layer does not."""
    try:
        _mean_hidden_states(runner, batch)
    except InputError:
        return False
    return True


def _embed_parts(runner: LightningRunner, parts: Sequence[tuple[Rows, Sequence[int]]], description: str) -> Tensor:
    def measure(_ids: Sequence[int], batch: Any) -> list[Tensor]:
        return [normalize(_mean_hidden_states(runner, batch).float())]

    embeddings = [row_values(runner, rows, ids, measure, description)[0] for rows, ids in parts]
    return torch.cat(embeddings).nan_to_num_()


def _mean_hidden_states(runner: LightningRunner, batch: Any) -> Tensor:
    """Return the mean of each row's last hidden states, or for a model without tokens the input of its last layer."""
    model = runner.adapter.hf_model
    if (
        hasattr(runner.module, "row_features")
        or model is None
        or not has_tokens(batch)
        or "attention_mask" not in batch
    ):
        return runner.features(batch).pooled
    base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    body = base.get_encoder() if base.config.is_encoder_decoder else base.base_model
    accepted = inspect.signature(base.forward).parameters.keys() - {"labels"}
    # Asking for `output_hidden_states` would leave hooks of transformers' own in the user's model.
    outputs = []
    with (
        body.register_forward_hook(lambda _body, _args, output: outputs.append(output)),
        runner.trainer.precision_plugin.forward_context(),
    ):
        model(**{name: batch[name] for name in batch if name in accepted})
    states = outputs[0][0]
    mask = batch["attention_mask"]
    return (states[:, -mask.shape[1] :] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _one_text(encoder: Encoder, rows: Rows, ids: Sequence[int], name: str) -> Rows:
    """Return rows of which each is just one text of a pair."""
    examples = {row: Example({"text": rows.describe(row).fields[name]}) for row in ids}
    results = zip(ids, encoder.encode(list(examples.values()), needs_answers=False), strict=True)
    tokens = {row: result.encoded for row, result in results if result.encoded is not None}
    return QueryRows(encoder, tokens, texts={}, examples=examples)
