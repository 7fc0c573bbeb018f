"""LoRA fine-tuning of an encoder-decoder model."""

from torch import Tensor

from lightning_lora.models.batch_layouts import Seq2SeqLayout
from lightning_lora.models.lm_head import Head
from lightning_lora.modules.fine_tuning import FineTuningModule


class LoRASeq2SeqLM(FineTuningModule):
    """A Hugging Face sequence-to-sequence model, such as T5 or BART, with a LoRA adapter.

    Batches hold the prompts as ``input_ids`` and ``attention_mask``, and the responses as ``labels``, padded with -100.
    """

    kind = "seq2seq"
    _batch_layout = Seq2SeqLayout()
    _has_logits_bias = False

    def forward(self, input_ids: Tensor, decoder_input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return the full logits, ``(rows, decoder tokens, vocabulary)``. Training avoids holding them all at once."""
        return self._logits(input_ids=input_ids, attention_mask=attention_mask, decoder_input_ids=decoder_input_ids)

    def _prepare_weights(self) -> None:
        bias = getattr(self.model, "final_logits_bias", None)
        self._has_logits_bias = bias is not None and bool(bias.any())

    @property
    def _head(self) -> Head:
        head = super()._head
        bias = getattr(self.model, "final_logits_bias", None)  # BART and its relatives keep it outside the head.
        return head.with_bias(bias[0]) if bias is not None and self._has_logits_bias else head
