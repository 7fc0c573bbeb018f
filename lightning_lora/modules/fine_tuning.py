"""The base class of the language models that start from pretrained weights."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_lora.compat.lightning import attached_trainer, has_gradient_scaler
from lightning_lora.core.rows import RowLosses
from lightning_lora.errors import warn
from lightning_lora.models.builder import PretrainedBuilder
from lightning_lora.models.generation import end_tokens
from lightning_lora.models.lora_options import LoRAOptions
from lightning_lora.models.micro_batching import losses_in_micro_batches, tokens_per_micro_batch
from lightning_lora.models.quantization import Quantization
from lightning_lora.modules.base import Batch
from lightning_lora.modules.language_model import LanguageModel
from lightning_lora.training.sharding import is_sharded


class FineTuningModule(LanguageModel):
    """A pretrained language model with a LoRA adapter, or with all its weights trained.

    Args:
        max_new_tokens: The most tokens in a generated answer.
        answer_metrics: Whether validation and testing generate answers, for ROUGE-L and exact match. By default
            testing does, and so does the validate command.
    """

    _builder: PretrainedBuilder

    def __init__(
        self,
        model_name_or_path: str | None = None,
        adapter: str | None = None,
        lora: LoRAOptions | Mapping[str, Any] | None = None,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        warmup_fraction: float = 0.05,
        *,
        train_all_weights: bool = False,
        quantization: Quantization | None = None,
        activation_checkpointing: bool = False,
        revision: str | None = None,
        attn_implementation: str | None = None,
        allow_other_base: bool = False,
        max_new_tokens: int = 256,
        answer_metrics: bool | None = None,
    ) -> None:
        builder = PretrainedBuilder.from_options(
            self.kind,
            model_name_or_path,
            adapter=adapter,
            lora=lora,
            train_all_weights=train_all_weights,
            quantization=quantization,
            activation_checkpointing=activation_checkpointing,
            revision=revision,
            attn_implementation=attn_implementation,
            allow_other_base=allow_other_base,
        )
        super().__init__(
            builder,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            warmup_fraction=warmup_fraction,
            max_new_tokens=max_new_tokens,
            answer_metrics=answer_metrics,
        )
        self.save_hyperparameters(builder.hyperparameters() | {"answer_metrics": answer_metrics})

    def step_losses(self, batch: Batch) -> RowLosses:
        return self._in_micro_batches(self.row_losses, batch)

    def on_fit_start(self) -> None:
        # A new adapter trains the template's end token. A saved adapter keeps its own settings, which may omit it.
        token = self._template_end_token()
        if token is None or token in end_tokens(self.model):
            return
        if not any(parameter.requires_grad for parameter in self.model.get_output_embeddings().parameters()):
            warn(
                f"The chat template ends a reply with {self.tokenizer.decode([token])}, which is not among the base "
                "model's end tokens, and this adapter was made without training it. If the base never learnt that "
                "token, the model may not learn to stop. A new adapter would train it."
            )

    def _template_end_token(self) -> int | None:
        is_chat = self._batch_layout.is_causal and self.data_settings.template == "chat"
        return self.prompter().stop_ids[0] if is_chat else None  # The template's own end token comes first.

    def _in_micro_batches(
        self, row_losses: Callable[[Batch], RowLosses], batch: Batch, *, is_step: bool = True
    ) -> RowLosses:
        """Return ``row_losses(batch)``, computed in micro-batches where that is possible and saves memory.

        The micro-batch hooks are called only if the pass ``is_step`` of training or evaluation.
        """

        def micro_batch_losses(micro_batch: Batch, positions: list[int] | None = None) -> RowLosses:
            losses = row_losses(micro_batch)
            return self._call_micro_batch_hooks(losses, positions) if is_step else losses

        tokens = tokens_per_micro_batch(self.device)
        trainer = attached_trainer(self)
        # Sharded ranks must make equally many passes, and a gradient scaler must see the loss before any backward pass.
        needs_whole_batch = trainer is not None and (is_sharded(trainer) or has_gradient_scaler(trainer))
        if tokens is None or needs_whole_batch or not self._batch_layout.is_causal:
            return micro_batch_losses(batch)
        return losses_in_micro_batches(micro_batch_losses, batch, self.parameters(), tokens)
