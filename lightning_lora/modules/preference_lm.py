"""Preference tuning of a causal language model.

A *pair* is a prompt with a chosen and a rejected reply. The *reference* is the model as it was when training started.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from lightning_lora.compat.transformers import checkpointed_layers, checkpointing_in_evaluation
from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.rows import RowLosses
from lightning_lora.datamodules.requirements import data_requirements
from lightning_lora.errors import InputError
from lightning_lora.models.export import REFERENCE_FILE
from lightning_lora.models.lora_options import LoRAOptions
from lightning_lora.models.modes import evaluating
from lightning_lora.models.quantization import Quantization
from lightning_lora.modules.base import Batch
from lightning_lora.modules.fine_tuning import FineTuningModule
from lightning_lora.preference.losses import LossName, PreferenceLoss, ReplyLogProbs
from lightning_lora.preference.sequences import (
    PairLayout,
    PairSequences,
    SeparateReplies,
    SharedPrompt,
    shared_prompt_limit,
    sum_by_reply,
)
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.training import checkpoint as checkpoints
from lightning_lora.training.reference import METADATA_KEY, ReferenceKeeper

_DEFAULT_ADAPTER_RATE = 4e-4
_DEFAULT_FULL_RATE = 1e-6
_METRICS = ("accuracy", "margin", "chosen_log_prob", "rejected_log_prob")
_STATE_KEY = "preference_reference"


class LoRAPreferenceLM(FineTuningModule):
    """A causal language model with a LoRA adapter, which learns to prefer each pair's chosen reply to its rejected one.

    The reference is the model as training starts, with its adapter if it has one. Dropout is off. ``LoRACausalLM`` can
    open what this module saves.

    Args:
        learning_rate: AdamW's peak learning rate. By default 0.0004 for an adapter, and 0.000001 for all weights.
        loss: The loss: dpo, ipo or simpo. By default the one that the adapter was trained with, else dpo. The adapter's
            loss also brings its values of the four options below.
        beta: The loss's scale. A higher value keeps the model nearer its reference. By default 0.1, and 2 for simpo.
        label_smoothing: For dpo, the probability that a pair is the wrong way round. By default 0.
        gamma: For simpo, the lead that the chosen reply should have, after scaling by beta. By default 1.
        sft_weight: Weight of the chosen reply's mean token loss, which is added to each pair's loss. By default 0.
    """

    kind = "causal"
    takes_pairs = True
    _batch_layout = PairLayout()

    def __init__(
        self,
        model_name_or_path: str | None = None,
        adapter: str | None = None,
        lora: LoRAOptions | Mapping[str, Any] | None = None,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        warmup_fraction: float = 0.05,
        *,
        loss: LossName | None = None,
        beta: float | None = None,
        label_smoothing: float | None = None,
        gamma: float | None = None,
        sft_weight: float | None = None,
        train_all_weights: bool = False,
        quantization: Quantization | None = None,
        activation_checkpointing: bool = False,
        revision: str | None = None,
        attn_implementation: str | None = None,
        allow_other_base: bool = False,
        max_new_tokens: int = 256,
    ) -> None:
        if learning_rate is None:
            learning_rate = _DEFAULT_FULL_RATE if train_all_weights else _DEFAULT_ADAPTER_RATE
        super().__init__(
            model_name_or_path=model_name_or_path,
            adapter=adapter,
            lora=lora,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            warmup_fraction=warmup_fraction,
            train_all_weights=train_all_weights,
            quantization=quantization,
            activation_checkpointing=activation_checkpointing,
            revision=revision,
            attn_implementation=attn_implementation,
            allow_other_base=allow_other_base,
            max_new_tokens=max_new_tokens,
        )
        del self.hparams["answer_metrics"]  # A pair has no one right answer to compare a generated one with.
        options = {"beta": beta, "label_smoothing": label_smoothing, "gamma": gamma, "sft_weight": sft_weight}
        saved = self._builder.metadata().get(METADATA_KEY, {}).get("loss", {})
        self.loss = PreferenceLoss(**saved).with_options(loss, **options)
        self.save_hyperparameters({"loss": self.loss.loss} | options)
        self._reference = ReferenceKeeper(self._builder)
        self._shared_prompt_limit = 0
        self._dropout_off: ExitStack | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_dropout_off": None}

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        """Return the full logits, ``(rows, tokens, vocabulary)``. Training avoids holding them all at once."""
        positions = {} if position_ids is None else {"position_ids": position_ids}
        return self._logits(input_ids=input_ids, attention_mask=attention_mask, **positions)

    def row_losses(self, batch: Batch) -> RowLosses:
        """Return each pair's loss, with one target. A row with one reply, such as a query, gets its cross-entropy."""
        if "rejected_starts" not in batch:
            return super().row_losses(batch)
        policy, reference = self._log_probs_with_reference(batch)
        return _row_losses(self.loss(policy, reference), policy)

    def attribution_losses(self, batch: Batch) -> RowLosses:
        """Return ``row_losses`` with gradients that do not fade as a pair is learnt. Influence is scored by these."""
        if "rejected_starts" not in batch:
            return super().row_losses(batch)
        policy, reference = self._log_probs_with_reference(batch)
        return _row_losses(self.loss.with_starting_slope(policy, reference), policy)

    @torch.no_grad()
    def reply_embeddings(self, batch: Batch) -> Tensor:
        """Return the mean of the hidden states that predict each of the two replies, ``(rows, 2, width)``."""
        positions = self._batch_layout.target_positions(batch)
        sums, targets = sum_by_reply(positions.select(self._batch_hidden_states(batch)).float(), positions, batch)
        return sums / targets.clamp(min=1)[..., None]

    def token_masks(self, batch: Batch) -> Sequence[Tensor]:
        return self._sequences(batch).token_masks() if "rejected_starts" in batch else super().token_masks(batch)

    def contributions_by_position(self, batch: Batch, contributions: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        """Add up the parts of a pair's influence score, given for each sequence that was run, at its positions."""
        return self._sequences(batch).by_position(contributions)

    def mark_training_start(self) -> None:
        self._reference.restart()
        if hasattr(self, "model"):
            self._reference.settle(self.model)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == TrainerFn.FITTING and self.trainer.global_step == 0:
            self._reference.restart()  # A checkpoint, which is loaded later, brings its own.

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.loss.needs_reference:
            self._reference.require_known_start()
        self._reference.settle(self.model)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._dropout_off = ExitStack()
        self._dropout_off.enter_context(evaluating(self.model))
        self._dropout_off.enter_context(checkpointing_in_evaluation(checkpointed_layers(self.model)))
        if self.loss.needs_reference:
            self._reference.before_first_update(self.trainer, self._remember_reference)

    def on_train_epoch_end(self) -> None:
        self._reference.cache.share(distributed_context(self.trainer))
        super().on_train_epoch_end()

    def on_train_end(self) -> None:
        if self._dropout_off is not None:
            self._dropout_off.close()
        super().on_train_end()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        self._reference.cache.share(distributed_context(self.trainer))
        # A guess at a private row could be tested against the digests that key the log-probabilities.
        is_private = self.privacy is not None or data_requirements(self.trainer).is_private
        checkpoint[_STATE_KEY] = self._reference.state_dict(self.model, with_log_probs=not is_private)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _STATE_KEY not in checkpoint:
            raise InputError(
                "The checkpoint is not from preference tuning. To start from its weights, give its run's adapter/ as "
                "model.adapter."
            )
        super().on_load_checkpoint(checkpoint)
        self._reference.load_state_dict(checkpoint[_STATE_KEY])

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if checkpoints.has_metadata(state):  # A spawned process is handing its run back to its parent.
            state[_STATE_KEY] = self._reference.state_dict(self.model, with_log_probs=False)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self._reference.note_changed_weights()
        if _STATE_KEY in state_dict:
            self._reference.load_state_dict(state_dict[_STATE_KEY])
        weights = {name: value for name, value in state_dict.items() if name != _STATE_KEY}
        return super().load_state_dict(weights, strict, assign)

    def _probe_model(self) -> None:
        super()._probe_model()
        attention = self._builder.attn_implementation
        self._shared_prompt_limit = shared_prompt_limit(self.model, attention, self._hidden_states, self._base_dtype)

    def _sequences(self, batch: Batch) -> PairSequences:
        width = batch["input_ids"].shape[1]
        if self._sharding is not None:  # The ranks must make equally many passes, whatever rows they have.
            width = 2 * (self.data_settings.max_length or self._shared_prompt_limit + 1)
        return SharedPrompt(batch, self._base_dtype) if width <= self._shared_prompt_limit else SeparateReplies(batch)

    def _batch_hidden_states(self, batch: Batch) -> Tensor:
        if "rejected_starts" not in batch:
            return super()._batch_hidden_states(batch)
        return self._sequences(batch).hidden_states(self._hidden_states)

    def _log_probs(self, batch: Batch) -> ReplyLogProbs:
        positions, losses = self._token_losses(batch)
        return ReplyLogProbs(*sum_by_reply(-losses, positions, batch))

    def _log_probs_with_reference(self, batch: Batch) -> tuple[ReplyLogProbs, Tensor | None]:
        if not self.loss.needs_reference:
            return self._log_probs(batch), None
        reference = self._reference_log_probs(batch)  # This comes first, while no activations are held.
        policy = self._log_probs(batch)
        return policy, reference.to(policy.sums.dtype)

    @torch.no_grad()
    def _reference_log_probs(self, batch: Batch) -> Tensor:
        def compute(new_pairs: Batch) -> Tensor:
            with ExitStack() as changes:
                set_temporarily(changes, self, "model", changes.enter_context(self._reference.applied(self.model)))
                if self.model.training:
                    changes.enter_context(evaluating(self.model))
                return self._log_probs(new_pairs).sums

        precision = f"{self._base_dtype} {self._builder.quantization}"
        return self._reference.cache.lookup(batch, compute, precision, self._shard_ranks)

    def _remember_reference(self, batch: Batch) -> None:
        """Put a batch's reference into the cache, computed in the micro-batches that a step would use."""

        def as_losses(micro_batch: Batch) -> RowLosses:
            return RowLosses(*self._reference_log_probs(micro_batch).unbind(1))

        self._in_micro_batches(as_losses, batch, is_step=False)

    def _measured_losses(self, split: str, batch: Batch) -> RowLosses:
        """Return ``row_losses``, and add the sums of the pairs' metrics and their number to the totals of ``split``."""
        if "rejected_starts" not in batch:
            raise InputError("A batch has no rejected_starts, so its rows are not pairs. Use PreferenceDataModule.")
        policy, reference = self._log_probs_with_reference(batch)
        margins = self.loss.margins(policy, reference).detach()
        values = torch.stack([margins > 0, margins, *policy.sums.detach().unbind(1), torch.ones_like(margins)], 1)
        self._accumulate(f"{split} pairs", values.where(policy.targets[:, 1:] > 0, 0).sum(0))
        return _row_losses(self.loss(policy, reference), policy)

    def _training_losses(self, batch: Batch, batch_idx: int) -> RowLosses:
        return self._evaluation_losses("train", batch)

    def _evaluation_losses(self, split: str, batch: Batch) -> RowLosses:
        return self._in_micro_batches(partial(self._measured_losses, split), batch)

    def _on_mean_gradients(self, parameters: Sequence[nn.Parameter]) -> dict[str, Tensor]:
        return _mean_metrics("train", self._updating_ranks.all_reduce(self._totals.pop("train pairs")))

    def _log_evaluation(self, split: str) -> None:
        super()._log_evaluation(split)
        totals = self._pop_total(f"{split} pairs")
        if totals[-1]:
            metrics = _mean_metrics(split, totals)
            self._log_reduced({f"{split}/accuracy": metrics.pop(f"{split}/accuracy")})
            self._log_reduced(metrics, on_bar=False)

    def _score_answers(self, split: str, batch: Batch) -> None:
        """Do nothing, since a pair has no one right answer to compare a generated one with."""

    def _folder_contents(self, model: PeftModel | PreTrainedModel) -> tuple[dict[str, Any], dict[str, Any]]:
        record, tensors = self._reference.to_save(self.model, is_merged=model is not self.model)
        return {METADATA_KEY: {"loss": self.loss.options(), "reference": record}}, {REFERENCE_FILE: tensors}


def _row_losses(pair_losses: Tensor, policy: ReplyLogProbs) -> RowLosses:
    """Give each pair its loss and one target, and each row with a single reply its cross-entropy."""
    is_pair = policy.targets[:, 1] > 0
    return RowLosses(pair_losses.where(is_pair, -policy.sums[:, 0]), policy.targets[:, 0].masked_fill(is_pair, 1))


def _mean_metrics(split: str, totals: Tensor) -> dict[str, Tensor]:
    """Return the metrics by name, given their sums followed by the number of pairs."""
    return {f"{split}/{name}": total / totals[-1] for name, total in zip(_METRICS, totals, strict=False)}
