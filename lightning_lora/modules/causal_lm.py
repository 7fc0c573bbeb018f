"""LoRA fine-tuning of a causal language model."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from peft import PeftModel
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from lightning_lora.core.rows import IGNORE_INDEX, RowLosses
from lightning_lora.errors import InputWarning
from lightning_lora.models.generation import end_tokens
from lightning_lora.models.micro_batching import losses_in_micro_batches, tokens_per_micro_batch
from lightning_lora.modules.base import Batch
from lightning_lora.modules.language_model import LanguageModel
from lightning_lora.runtime.compat import attached_trainer
from lightning_lora.training.sharding import is_sharded


class LoRACausalLM(LanguageModel):
    """A Hugging Face causal language model with a LoRA adapter.

    Batches hold ``input_ids``, ``attention_mask`` and ``labels``, unshifted, with -100 where there is no loss.
    """

    kind = "causal"

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The full logits, ``(rows, tokens, vocabulary)``. Training never forms them."""
        with self._autocast():
            return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits

    def step_losses(self, batch: Batch) -> RowLosses:
        return self._in_passes(self.row_losses, batch)

    def _in_passes(self, row_losses: Callable[[Batch], RowLosses], batch: Batch) -> RowLosses:
        tokens, trainer = tokens_per_micro_batch(self.device), attached_trainer(self)
        # Sharded ranks must all make as many passes, and a gradient scaler must see the loss before any backward pass.
        if tokens is None or (trainer and (is_sharded(trainer) or getattr(trainer.precision_plugin, "scaler", None))):
            return self._passed(None, row_losses(batch))
        return losses_in_micro_batches(
            lambda part, positions: self._passed(positions, row_losses(part)), batch, self.parameters(), tokens
        )

    def token_masks(self, batch: Batch) -> Sequence[Tensor]:
        """Which inputs of the layers are not padding. A CAT's layers see other sequences than the tokens."""
        masks = [batch["attention_mask"]] if "attention_mask" in batch else []
        return self.model.token_masks(*masks) if masks and hasattr(self.model, "token_masks") else masks

    def on_fit_start(self) -> None:
        # A new adapter trains that token. One that is given keeps its own settings.
        is_head_trained = any(parameter.requires_grad for parameter in self.model.get_output_embeddings().parameters())
        token = None if is_head_trained else self._template_end()
        if self.trainer.is_global_zero and token is not None and token not in end_tokens(self.model):
            warnings.warn(
                f"The chat template ends a reply with {self.tokenizer.decode([token])}, which is not among the base "
                "model's end tokens, and this adapter was made without training it. If the base never learnt that "
                "token, the model may not learn to stop. A new adapter would train it.",
                InputWarning,
                stacklevel=1,
            )

    def _template_end(self) -> int | None:
        return self._prompter().stop_ids[0] if self.data_settings.template == "chat" else None

    def _save(self, folder: Path, model: PeftModel | PreTrainedModel) -> None:
        if isinstance(model, PreTrainedModel) and self.data_settings.template is not None:
            # Or plain transformers would generate past the template's end token.
            ends = dict.fromkeys([*self._prompter().stop_ids, *end_tokens(model)])
            model.generation_config.eos_token_id = list(ends)
        super()._save(folder, model)

    def _inputs(self, batch: Batch) -> dict[str, Tensor]:
        return {name: batch[name] for name in ("input_ids", "attention_mask") if name in batch}

    def _targets(self, batch: Batch) -> Tensor:
        if "shift_labels" in batch:
            return batch["shift_labels"]
        return pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)

    def _positions(self, batch: Batch) -> Tensor:
        return batch["attention_mask"].bool()

    def _prompts(self, batch: Batch) -> list[list[int]]:
        lengths = (
            batch["prompt_lengths"] if "prompt_lengths" in batch else (batch["labels"] != IGNORE_INDEX).int().argmax(1)
        )
        return [ids[:length] for ids, length in zip(batch["input_ids"].tolist(), lengths.tolist(), strict=True)]
