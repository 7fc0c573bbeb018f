"""The base class of the two modules that train a model from random weights.

They train the CAT (Compress and Attend Transformer) of :mod:`lightning_lora.cat`, and its *dense* baseline, which is an
ordinary transformer. A CAT compresses its input in *chunks* of tokens, and may be trained with several chunk sizes.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lightning_lora.cat.config import DenseConfig
from lightning_lora.compat.lightning import logging_interval
from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.markdown import table, verbatim
from lightning_lora.core.validation import require_between
from lightning_lora.devices.transfers import on_host
from lightning_lora.errors import InputError
from lightning_lora.models.batch_layouts import CausalLayout
from lightning_lora.models.builder import ModelBuilder, PretrainedBuilder, ScratchBuilder
from lightning_lora.models.generation import Decoding
from lightning_lora.models.tokenizer import BYTES
from lightning_lora.modules.base import Batch
from lightning_lora.modules.language_model import LanguageModel
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import save_checkpoint
from lightning_lora.runtime.tensorboard import tensorboard_writers
from lightning_lora.training.checkpoint import checkpoint_metadata
from lightning_lora.training.schedule import FlooredCosine

_SAMPLE_PROMPT_TOKENS = 32
_SAMPLE_NEW_TOKENS = 128
_HIGHEST_LOSS = 88
"""The cap on a loss before it is turned into a perplexity. ``exp(89)`` would overflow float32."""


class PretrainingModule(LanguageModel):
    """Trains all weights of a new or saved model, with AdamW's betas at 0.9 and 0.95, and saves them as model/.

    Args:
        sizes: The fields of the model's configuration, with ``None`` for those that the user did not set.
        learning_rate: AdamW's peak learning rate.
        weight_decay: AdamW's decoupled weight decay, which applies to all weights.
        warmup_fraction: Fraction of the updates over which the learning rate rises from 0, before its cosine decay.
        floor_fraction: Learning rate at the end of the cosine decay, as a fraction of the peak rate.
        compile: Fuse each block's norms, rotations and MLP with torch.compile, in training.
        activation_checkpointing: Compute each layer's activations again in the backward pass, to save memory.
        max_new_tokens: The most tokens in a generated text.
    """

    kind = "causal"
    config: Any
    _batch_layout = CausalLayout()
    _config_class: ClassVar[type[DenseConfig]]
    _betas = (0.9, 0.95)
    _logs_gradient_norm = True
    _saves_each_epoch = False
    _lr_schedule: FlooredCosine

    def __init__(
        self,
        model_name_or_path: str | None,
        sizes: Mapping[str, Any],
        *,
        learning_rate: float,
        weight_decay: float,
        warmup_fraction: float,
        floor_fraction: float,
        compile: bool,
        activation_checkpointing: bool,
        max_new_tokens: int,
    ) -> None:
        given_sizes = {name: size for name, size in sizes.items() if size is not None}
        builder: ModelBuilder
        if model_name_or_path:
            builder = PretrainedBuilder.from_options(
                self.kind, model_name_or_path, train_all_weights=True, activation_checkpointing=activation_checkpointing
            )
        else:
            builder = ScratchBuilder(
                config_class=self._config_class, sizes=given_sizes, activation_checkpointing=activation_checkpointing
            )
        super().__init__(
            builder,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            warmup_fraction=warmup_fraction,
            max_new_tokens=max_new_tokens,
            answer_metrics=False,
        )
        require_between("model.floor_fraction", floor_fraction, 0, 1)
        self._sizes = given_sizes
        self._floor_fraction = floor_fraction
        self._is_compiled = compile
        # The real number of steps is filled in once the Trainer knows it.
        self._lr_schedule = FlooredCosine(steps=1, warmup_fraction=warmup_fraction, floor=floor_fraction)
        self._batch_start_time = 0.0
        self._sample_prompt: list[int] = []
        self.config = self._make_config()
        self.save_hyperparameters(
            {
                "model_name_or_path": self.model_name_or_path,
                "activation_checkpointing": activation_checkpointing,
                "floor_fraction": floor_fraction,
                "compile": compile,
            }
        )
        self.save_hyperparameters(dict(sizes))

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return the full logits, ``(rows, tokens, vocabulary)``. Training avoids holding them all at once."""
        return self._logits(input_ids=input_ids, attention_mask=attention_mask)

    @property
    def takes_any_tokenizer(self) -> bool:
        """Whether the model is not yet tied to a vocabulary, so that token files may bring their own tokenizer."""
        return self._has_open_vocabulary and self.tokenizer.name_or_path == BYTES

    def set_data_settings(self, tokenizer: PreTrainedTokenizerBase, settings: DataSettings) -> None:
        if not self._has_open_vocabulary and tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise InputError(f"data.tokenizer is {tokenizer.name_or_path!r}, and the model has another. Unset it.")
        largest_chunk = max(getattr(self.config, "chunk_sizes", [0]))  # The dense model has no chunks.
        if settings.max_length and settings.max_length < largest_chunk:
            raise InputError(
                f"data.max_length is {settings.max_length}, below the chunk size {largest_chunk}. Raise it."
            )
        super().set_data_settings(tokenizer, settings)
        self.config = self._make_config()

    def follow_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        super().follow_checkpoint(checkpoint)
        self.config = self._make_config()

    def check_options(self) -> None:
        if self.model_name_or_path is not None:
            self._require_same_sizes(self._builder.load_config(), self.model_name_or_path)
        super().check_options()

    def on_fit_start(self) -> None:
        self.model.is_compiled = self._is_compiled
        counts = {name: f"{count:,}" for name, count in self.model.parameter_counts().items()}
        rank_zero_info("\n".join(f"{name:<28}{count:>14}" for name, count in counts.items()))
        for writer in tensorboard_writers(self.trainer):
            writer.add_text("parameters", table(["component", "count"], counts.items()))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._batch_start_time = time.perf_counter()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # An update waits for the accelerator once, so the host's times add up to the time that the updates took.
        tokens = on_host(batch["attention_mask"]).sum()
        seconds = time.perf_counter() - self._batch_start_time
        self._accumulate("speed", torch.stack([tokens, torch.tensor(seconds)]))

    def on_train_end(self) -> None:
        # The checkpoints' interval may have missed the last weights, which the best ones are about to replace.
        if folder := getattr(self.trainer.checkpoint_callback, "dirpath", None):
            save_checkpoint(self.trainer, Path(folder, "end.ckpt"))
        super().on_train_end()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.model_name_or_path is None:
            # The metadata has what the run settled on where an option was left out, such as a CAT's variant.
            saved = {**checkpoint["hyper_parameters"], **checkpoint_metadata(checkpoint)}
            saved_sizes = {name: saved[name] for name in self._fixed_sizes if saved.get(name) is not None}
            self._require_same_sizes(self._config_class(**saved_sizes), "the checkpoint")
        super().on_load_checkpoint(checkpoint)

    def _on_mean_gradients(self, parameters: Sequence[nn.Parameter]) -> dict[str, Tensor]:
        metrics: dict[str, Tensor] = {}
        step = self.global_step + 1
        is_logged_step = step == self._lr_schedule.steps or step % logging_interval(self.trainer) == 0
        if not is_logged_step:
            return metrics
        # These are means since the last logged step. The logged steps alone might all have the same chunk size.
        if "speed" in self._totals:
            tokens, seconds = self._pop_total("speed")
            metrics["train/tokens_per_second"] = tokens * self.trainer.world_size / seconds
        for name in sorted(name for name in self._totals if name.startswith("train/")):
            loss, targets = self._pop_total(name)
            metrics[name] = loss / targets
        return metrics

    def _evaluate(self, split: str, batch: Batch) -> None:
        super()._evaluate(split, batch)
        if not self._sample_prompt:
            self._sample_prompt = batch["input_ids"][0, :_SAMPLE_PROMPT_TOKENS].tolist()

    def _log_evaluation(self, split: str) -> None:
        loss, targets = distributed_context(self.trainer).all_reduce(self._totals[split])
        if targets:
            self._log_reduced({f"{split}/perplexity": _perplexity(loss / targets)}, on_bar=False)
        prefix = f"{split}/loss"  # A CAT has further totals, such as val/loss_chunk4.
        for name in sorted(name for name in self._totals if name.startswith(prefix)):
            loss, targets = self._pop_total(name)
            if targets:
                perplexity_name = f"{split}/perplexity{name.removeprefix(prefix)}"
                self._log_reduced({perplexity_name: _perplexity(loss / targets), name: loss / targets}, on_bar=False)
        super()._log_evaluation(split)
        if self.trainer.is_global_zero and not self.trainer.sanity_checking:
            self._log_sample(split)

    def _apply_optimizer_options(self) -> None:
        self._lr_schedule.floor = self._floor_fraction
        super()._apply_optimizer_options()

    def _metadata(self) -> dict[str, Any]:
        return super()._metadata() | {"architecture": self.config.model_type}

    @property
    def _has_open_vocabulary(self) -> bool:
        """Whether the model is new and not yet built, so that it can still take the vocabulary of any tokenizer."""
        return self.model_name_or_path is None and not hasattr(self, "model")

    @property
    def _fixed_sizes(self) -> list[str]:
        """The names of the given sizes that a saved model cannot change. Only the chunk size in use is free."""
        return sorted(self._sizes.keys() - {"chunk_size"})

    def _make_config(self) -> Any:
        """Return the configuration with the given sizes. A new model's has the present tokenizer's vocabulary."""
        if isinstance(self._builder, ScratchBuilder):
            return self._builder.config_for(self.tokenizer)
        saved = self._builder.load_config()
        if type(saved) is not self._config_class:
            raise InputError(
                f"model.model_name_or_path is {self.model_name_or_path!r}, a {saved.model_type} model, which "
                f"{type(self).__name__} did not make. Use its own preset: cat, dense or finetune."
            )
        return self._config_class.from_dict(saved.to_dict() | self._sizes)

    def _require_same_sizes(self, saved: Any, source: str) -> None:
        """Raise ``InputError`` if a given size differs from that in ``saved``, the configuration of ``source``."""
        for name in self._fixed_sizes:
            if saved.resolved(name) != self.config.resolved(name):
                raise InputError(
                    f"model.{name} is {self._sizes[name]}, and {source} was made with {saved.resolved(name)}. "
                    "Leave it out: a saved model keeps its sizes."
                )

    def _log_sample(self, split: str) -> None:
        """Write a sampled continuation of the first evaluation row to TensorBoard."""
        writers = tensorboard_writers(self.trainer)
        if not writers:
            return
        prompt = self._sample_prompt[: self.config.context // 2]
        decoding = Decoding(min(self.max_new_tokens, _SAMPLE_NEW_TOKENS), temperature=1.0)
        with self._seeded():
            (text,) = self._generate_texts([prompt], decoding)
        for writer in writers:
            writer.add_text(f"{split}/sample", verbatim(f"{self.tokenizer.decode(prompt)}{text}"), self.global_step)


def _perplexity(mean_loss: Tensor) -> Tensor:
    return mean_loss.clamp(max=_HIGHEST_LOSS).exp()
