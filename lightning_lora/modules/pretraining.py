"""Training a CAT or a dense model from the start: what the two modules share."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.cat.config import DenseConfig
from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.markdown import table, verbatim
from lightning_lora.core.rows import RowLosses
from lightning_lora.core.validation import require_between
from lightning_lora.errors import InputError
from lightning_lora.models.generation import Decoding
from lightning_lora.models.loading import Pretrained
from lightning_lora.models.tokenizer import BYTES, load_tokenizer
from lightning_lora.modules.base import Batch
from lightning_lora.modules.causal_lm import LoRACausalLM
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import save_checkpoint
from lightning_lora.runtime.tensorboard import tensorboard_writers
from lightning_lora.training.schedule import FlooredCosine

_NEW, _SAMPLE_PROMPT, _SAMPLE_TOKENS = "<a new model>", 32, 128
_HIGHEST_LOSS = 88
"""Beyond this, a perplexity overflows float32."""


@dataclass(frozen=True)
class _Untrained(Pretrained):
    def load(self, config: PreTrainedConfig, dtype: torch.dtype, **options: Any) -> tuple[PreTrainedModel, list[str]]:
        return AutoModelForCausalLM.from_config(config, dtype=dtype), []


class PretrainingModule(LoRACausalLM):
    """Trains all weights, with AdamW's betas at 0.9 and 0.95, and saves them as model/.

    ``sizes`` are those of the configuration's fields that were given.
    """

    _config_class: ClassVar[type[DenseConfig]]
    _betas = (0.9, 0.95)
    saves_each_epoch = False

    def __init__(
        self,
        model_name_or_path: str | None,
        sizes: Mapping[str, Any],
        learning_rate: float,
        weight_decay: float,
        warmup_fraction: float,
        floor_fraction: float,
        compile: bool,
        activation_checkpointing: bool,
        max_new_tokens: int,
    ) -> None:
        super().__init__(
            model_name_or_path or _NEW,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            warmup_fraction=warmup_fraction,
            train_all_weights=True,
            activation_checkpointing=activation_checkpointing,
            max_new_tokens=max_new_tokens,
            answer_metrics=False,
        )
        require_between("model.floor_fraction", floor_fraction, 0, 1)
        self._is_new, self._floor, self._compiles = not model_name_or_path, floor_fraction, compile
        self._sizes = {name: size for name, size in sizes.items() if size is not None}
        if self._is_new:
            self._recipe = replace(self._recipe, base=_Untrained(_NEW, self.kind))
        self._schedule = FlooredCosine(1, warmup_fraction, floor=floor_fraction)
        self._began, self._sample_prompt = 0.0, list[int]()
        kept = ("learning_rate", "weight_decay", "warmup_fraction", "activation_checkpointing", "max_new_tokens")
        options = {name: self.hparams[name] for name in kept} | {"floor_fraction": floor_fraction, "compile": compile}
        self.hparams.clear()
        self.save_hyperparameters({"model_name_or_path": None if self._is_new else self.model_name_or_path, **options})
        self.save_hyperparameters(dict(sizes))
        _ = self.config

    @cached_property
    def config(self) -> Any:  # type: ignore[override]
        """Of a new model, for the tokenizer that it has now."""
        if self._is_new:
            words = {"vocab_size": len(self.tokenizer), "eos_token_id": self.tokenizer.eos_token_id}
            return self._config_class(**self._sizes, **words)
        config, name = self._recipe.base.config(), self.model_name_or_path
        if type(config) is not self._config_class:
            raise InputError(
                f"model.model_name_or_path is {name!r}, a {config.model_type} model, which {type(self).__name__} did "
                "not make. Use its own preset: cat, dense or finetune."
            )
        return self._config_class.from_dict(config.to_dict() | self._sizes)

    @property
    def takes_any_tokenizer(self) -> bool:
        """Whether the vocabulary is still open, so that token files may bring their own."""
        return self._is_new and not hasattr(self, "model") and self.tokenizer.name_or_path == BYTES

    def set_data_settings(self, tokenizer: PreTrainedTokenizerBase, settings: DataSettings) -> None:
        if (not self._is_new or hasattr(self, "model")) and tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise InputError(f"data.tokenizer is {tokenizer.name_or_path!r}, and the model has another. Unset it.")
        if settings.max_length and settings.max_length < (largest := max(getattr(self.config, "chunk_sizes", [0]))):
            raise InputError(f"data.max_length is {settings.max_length}, below the chunk size {largest}. Raise it.")
        self.tokenizer, self.data_settings = tokenizer, settings
        vars(self).pop("config", None)

    def follow_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        super().follow_checkpoint(checkpoint)
        vars(self).pop("config", None)

    def check_options(self) -> None:
        if not self._is_new:
            self._require_sizes_of(self._recipe.base.config(), self.model_name_or_path)

    def step_losses(self, batch: Batch) -> RowLosses:
        return self._passed(None, self.row_losses(batch))  # Short passes would each form every weight's gradient.

    def on_fit_start(self) -> None:
        self.model.is_compiled = self._compiles
        counts = self.model.parameter_counts()
        rank_zero_info("\n".join(f"{name:<28}{count:>14,}" for name, count in counts.items()))
        for board in tensorboard_writers(self.trainer):
            board.add_text("parameters", table(["component", "count"], ([k, f"{n:,}"] for k, n in counts.items())))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        tokens = self._positions(batch).sum().cpu()  # Which waits for an accelerator.
        self._count("speed", torch.stack([tokens, torch.tensor(time.perf_counter() - self._began)]))

    def on_train_end(self) -> None:
        # The checkpoints' interval may have missed the last weights, which the best are about to replace.
        if folder := getattr(self.trainer.checkpoint_callback, "dirpath", None):
            save_checkpoint(self.trainer, Path(folder, "end.ckpt"))
        super().on_train_end()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        then = {name: checkpoint["hyper_parameters"].get(name) for name in self._sizes.keys() - {"chunk_size"}}
        if self._is_new:
            given = {name: size for name, size in then.items() if size is not None}
            self._require_sizes_of(self._config_class(**given), "the checkpoint")
        super().on_load_checkpoint(checkpoint)

    def _complete_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        self.log("train/gradient_norm", nn.utils.get_total_norm(gradients))
        # Means since the last logged step: that step's own figures might always be of one chunk size.
        is_last = self.global_step + 1 == self._schedule.steps
        if is_last or (self.global_step + 1) % max(1, self.trainer.log_every_n_steps) == 0:  # type: ignore[attr-defined]
            for name in sorted(name for name in self._totals if name == "speed" or name.startswith("train/")):
                total, count = distributed_context(self.trainer).all_reduce(self._totals.pop(name))
                if name == "speed":
                    self.log("train/tokens_per_second", total * self.trainer.world_size / count)
                elif count:
                    self.log(name, total / count)

    def _evaluate(self, split: str, batch: Batch) -> None:
        self._add(f"{split}/loss", losses := self._evaluation_losses(split, batch))
        self._add(split, losses)
        self._sample_prompt = self._sample_prompt or batch["input_ids"][0, :_SAMPLE_PROMPT].tolist()

    def _evaluation_losses(self, split: str, batch: Batch) -> RowLosses:
        return self.step_losses(batch)

    def _log_evaluation(self, split: str) -> None:
        for name in sorted(name for name in self._totals if name.startswith(f"{split}/loss")):
            loss, targets = distributed_context(self.trainer).all_reduce(self._totals.pop(name))
            if targets:
                found = {name.replace("loss", "perplexity"): (loss / targets).clamp(max=_HIGHEST_LOSS).exp()}
                self._log_shared(found | ({} if name == f"{split}/loss" else {name: loss / targets}), on_bar=False)
        super()._log_evaluation(split)
        if (
            not self.trainer.sanity_checking
            and self.trainer.is_global_zero
            and (boards := tensorboard_writers(self.trainer))
        ):
            prompt = self._sample_prompt[: self.config.context // 2]
            with self._seeded():
                (text,) = self._answers([prompt], Decoding(min(self.max_new_tokens, _SAMPLE_TOKENS), 1.0))
            for board in boards:
                board.add_text(f"{split}/sample", verbatim(f"{self.tokenizer.decode(prompt)}{text}"), self.global_step)

    def _require_sizes_of(self, saved: Any, source: str) -> None:
        for name in sorted(self._sizes.keys() - {"chunk_size"}):
            if (then := saved.resolved(name)) != self.config.resolved(name):
                raise InputError(
                    f"model.{name} is {self._sizes[name]}, and {source} was made with {then}. Leave it out: a saved "
                    "model keeps its sizes."
                )

    def _apply_settings(self) -> None:
        self._schedule.floor = self._floor  # type: ignore[attr-defined]
        super()._apply_settings()

    def _notes(self) -> dict[str, Any]:
        return super()._notes() | {"architecture": self.config.model_type}

    def _base_tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(BYTES, "data.tokenizer") if self._is_new else super()._base_tokenizer()

    def _added_tokens(self) -> Sequence[int]:
        return []
