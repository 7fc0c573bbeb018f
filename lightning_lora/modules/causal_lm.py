"""LoRA fine-tuning of a causal language model."""

from torch import Tensor

from lightning_lora.models.batch_layouts import CausalLayout
from lightning_lora.modules.fine_tuning import FineTuningModule


class LoRACausalLM(FineTuningModule):
    """A Hugging Face causal language model with a LoRA adapter.

    Batches hold ``input_ids``, ``attention_mask`` and ``labels``, unshifted, with -100 where there is no loss.
    """

    kind = "causal"
    _batch_layout = CausalLayout()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return the full logits, ``(rows, tokens, vocabulary)``. Training avoids holding them all at once."""
        return self._logits(input_ids=input_ids, attention_mask=attention_mask)
