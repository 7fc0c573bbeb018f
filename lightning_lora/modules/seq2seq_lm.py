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

    def forward(self, input_ids: Tensor, decoder_input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return the full logits, ``(rows, decoder tokens, vocabulary)``. Training avoids holding them all at once."""
        return self._logits(input_ids=input_ids, attention_mask=attention_mask, decoder_input_ids=decoder_input_ids)

    @property
    def _head(self) -> Head:
        head = super()._head
        bias = getattr(self.model, "final_logits_bias", None)  # BART and its relatives keep it outside the head.
        # A bias of zeros can be left out, but finding that out on an accelerator would make the host wait.
        return head if bias is None or (bias.is_cpu and not bias.any()) else head.with_bias(bias[0])
