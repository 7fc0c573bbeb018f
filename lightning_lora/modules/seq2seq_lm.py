"""LoRA fine-tuning of an encoder-decoder model."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.models.lm_head import Head
from lightning_lora.modules.base import Batch
from lightning_lora.modules.language_model import LanguageModel


class LoRASeq2SeqLM(LanguageModel):
    """A Hugging Face sequence-to-sequence model, such as T5 or BART, with a LoRA adapter.

    Batches hold the prompts as ``input_ids`` and ``attention_mask``, and the responses as ``labels``, padded with -100.
    """

    kind = "seq2seq"

    def forward(self, input_ids: Tensor, decoder_input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The full logits, ``(rows, decoder tokens, vocabulary)``. Training never forms them."""
        with self._autocast():
            return self.model(
                input_ids=input_ids, attention_mask=attention_mask, decoder_input_ids=decoder_input_ids, use_cache=False
            ).logits

    def token_masks(self, batch: Batch) -> list[Tensor]:
        """Which of the encoder's and of the decoder's positions are not padding. The two differ in width."""
        return [batch["attention_mask"], self._positions(batch)]

    def _inputs(self, batch: Batch) -> dict[str, Tensor]:
        labels = self._targets(batch).clone()
        labels[:, 0].clamp_(min=0)  # mBART looks for a row's last token, and an idle row has none.
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            shifted = self.model.prepare_decoder_input_ids_from_labels(labels)
        else:
            shifted = pad(labels[:, :-1], (1, 0), value=self.config.decoder_start_token_id)
            shifted = shifted.masked_fill(shifted == IGNORE_INDEX, self.config.pad_token_id)
        given = {name: batch[name] for name in ("input_ids", "attention_mask") if name in batch}
        return given | {"decoder_input_ids": shifted}

    def _targets(self, batch: Batch) -> Tensor:
        # Gradient capture tells a layer's side by the width of its input, so one more column of padding breaks a tie.
        labels = batch["labels"]
        return pad(labels, (0, 1), value=IGNORE_INDEX) if labels.shape == batch["input_ids"].shape else labels

    def _positions(self, batch: Batch) -> Tensor:
        is_real = self._targets(batch) != IGNORE_INDEX
        is_real[:, 0] = True
        return is_real

    def _prompts(self, batch: Batch) -> list[list[int]]:
        return [
            ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]

    @property
    def _head(self) -> Head:
        head, bias = super()._head, getattr(self.model, "final_logits_bias", None)
        return head if bias is None or not bias.any() else replace(head, layer=_Biased(head.layer, bias[0]))


class _Biased(nn.Module):
    """BART and its kin keep their head's bias outside the head."""

    def __init__(self, layer: nn.Module, bias: Tensor) -> None:
        super().__init__()
        self.layer, self.bias = layer, bias

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.add(self.layer(hidden), self.bias)
