"""LoRA fine-tuning of a causal language model."""

import os
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.errors import InputError, InputWarning
from lightning_lora.files import set_aside
from lightning_lora.gradients.blocks import model_fingerprint
from lightning_lora.modules import adapter as adapters
from lightning_lora.modules import checkpoint as checkpoints
from lightning_lora.modules import pretrained
from lightning_lora.modules.adapter import LoRAOptions
from lightning_lora.modules.head import Head, uncertainty
from lightning_lora.modules.row_loss import Batch, RowLossModule
from lightning_lora.modules.sharding import require_supported_strategy, shard
from lightning_lora.rows import IGNORED, RowFeatures, RowLosses
from lightning_lora.run import is_dry_run, ranks_of, run_folder
from lightning_lora.tokenizer import load_tokenizer


class LoRACausalLM(RowLossModule):
    """A Hugging Face causal language model with a LoRA adapter.

    Batches hold ``input_ids``, ``attention_mask`` and ``labels``, unshifted, with -100 where there is no loss.

    Args:
        model_name_or_path: The base model: a name on the Hugging Face Hub, or a folder. By default, the adapter's.
        adapter: A peft adapter folder to start from.
        lora: Options of a new adapter, under peft's names. By default r is 8, lora_alpha is 16, and target_modules
            is peft's choice for the architecture.
        learning_rate: AdamW's peak rate.
        weight_decay: AdamW's decoupled weight decay.
        warmup_fraction: The share of updates over which the rate rises, before its cosine decay.
    """

    model: PeftModel

    def __init__(
        self,
        model_name_or_path: str | None = None,
        adapter: str | None = None,
        lora: LoRAOptions | Mapping[str, Any] | None = None,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
        warmup_fraction: float = 0.05,
    ) -> None:
        super().__init__(learning_rate, weight_decay, warmup_fraction)
        self.adapter = None if adapter is None else os.fspath(adapter)
        self.lora = adapters.chosen_options(lora)
        if model_name_or_path is None and self.adapter is not None:
            model_name_or_path = adapters.saved_config(self.adapter, self.lora).base_model_name_or_path
        if not model_name_or_path:
            raise InputError("model.model_name_or_path is not set; name a base model, such as EleutherAI/pythia-70m.")
        self.model_name_or_path = _absolute_if_local(model_name_or_path)
        # Checkpoints are loaded with weights_only=True, which admits strings and not paths.
        self.save_hyperparameters(
            {
                "model_name_or_path": self.model_name_or_path,
                "adapter": self.adapter and _absolute_if_local(self.adapter),
                "lora": dict(self.lora),
                "learning_rate": learning_rate,
                "weight_decay": weight_decay,
                "warmup_fraction": warmup_fraction,
            }
        )

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The base model's configuration."""
        return pretrained.load_config(self.model_name_or_path)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The adapter's tokenizer if it has one, else the base model's. A datamodule with its own replaces it."""
        if self.adapter is not None and (Path(self.adapter) / "tokenizer_config.json").is_file():
            return load_tokenizer(self.adapter, "model.adapter")
        return load_tokenizer(self.model_name_or_path, "model.model_name_or_path")

    def check_options(self) -> None:
        """Try the adapter on the bare architecture, so that a mistake shows before any weights are fetched."""
        with torch.random.fork_rng(devices=[]):
            self._with_adapter(pretrained.empty_model(self.config))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        require_supported_strategy(self.trainer)
        if not hasattr(self, "model"):
            self.check_options()
        if self.adapter is not None and stage != "fit" and self.trainer.is_global_zero:
            then, now = adapters.saved_notes(self.adapter), self._data_provenance()
            for name in ("template", "max_length"):
                if name in then and name in now and then[name] != now[name]:
                    message = f"The adapter was trained with {name} {then[name]}, and the data now has {now[name]}."
                    warnings.warn(f"{message} Use the data options of its run.", InputWarning, stacklevel=1)

    def configure_model(self) -> None:
        if hasattr(self, "model"):
            return
        trainer = self._attached_trainer()
        base = pretrained.load_model(self.model_name_or_path, pretrained.base_dtype(trainer))
        self.model = self._with_adapter(base).eval()
        self._require_known_head()
        self.model.train()  # from_pretrained gives evaluation mode, and Lightning would keep it.
        if trainer is not None and isinstance(trainer.strategy, ModelParallelStrategy):
            shard(base, trainer.strategy, ranks_of(trainer))
            checkpoints.hide_frozen(self)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        # Spawned processes send their weights back to a parent that has not built the model.
        self.configure_model()
        return super().load_state_dict(state_dict, strict, assign)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The full logits, ``(rows, tokens, vocabulary)``. Training never forms them."""
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits

    def row_losses(self, batch: Batch) -> RowLosses:
        hidden, labels = self._hidden_states(batch)[:, :-1], batch["labels"][:, 1:]
        has_target = labels != IGNORED
        losses = self._head.token_losses(hidden[has_target], labels[has_target])
        return RowLosses(_sum_by_row(losses, has_target), has_target.sum(1))

    @torch.no_grad()
    def row_features(self, batch: Batch) -> RowFeatures:
        hidden, has_target = self._hidden_states(batch), batch["labels"][:, 1:] != IGNORED
        first_targets = hidden[torch.arange(len(hidden), device=hidden.device), has_target.int().argmax(1)]
        is_real = batch["attention_mask"].bool()
        pooled = _sum_by_row(hidden[is_real], is_real) / is_real.sum(1, keepdim=True)
        per_token = self._head.reduce_logits(hidden[:, :-1][has_target], uncertainty)
        means = _sum_by_row(per_token, has_target) / has_target.sum(1, keepdim=True).clamp(min=1)
        return RowFeatures(first_targets, pooled, *means.unbind(1))

    @torch.no_grad()
    def row_answers(self, batch: Batch) -> list[str]:
        """The model's greedy answer to what precedes each row's first target, of at most 64 tokens."""
        answers = []
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            targets = torch.where(labels != IGNORED)[0]
            prompt, last = ids[None, : targets[0]], int(ids[targets[-1]])
            # A chat template may end a turn with another token than the tokenizer's end token.
            stops = [self.tokenizer.eos_token_id, *([last] if last in self.tokenizer.added_tokens_decoder else [])]
            limit = getattr(self.config.get_text_config(), "max_position_embeddings", None) or torch.inf
            settings = GenerationConfig(
                max_new_tokens=min(64, limit - prompt.shape[1]),
                do_sample=False,
                repetition_penalty=1.0,
                eos_token_id=stops,
                pad_token_id=stops[0],
            )
            output = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), generation_config=settings)
            answer = [token for token in output[0, prompt.shape[1] :].tolist() if token not in stops]
            answers.append(str(self.tokenizer.decode(answer)).strip())
        return answers

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoints.drop_frozen(checkpoint, self, model_fingerprint(self))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.restore_frozen(checkpoint, self)
        super().on_load_checkpoint(checkpoint)

    def on_train_start(self) -> None:
        super().on_train_start()
        if (folder := self._adapter_folder()) is not None:
            set_aside(folder)

    def on_train_epoch_end(self) -> None:
        # Not only at the end: callbacks get `on_train_end` first, and a failure in one must not cost the adapter.
        self._save_adapter()

    def on_train_end(self) -> None:
        super().on_train_end()
        self._save_adapter()

    def _adapter_folder(self) -> Path | None:
        """Where this process writes the adapter, if it does. All ranks must call this."""
        if is_dry_run(self.trainer):
            return None
        folder = run_folder(self.trainer) / "adapter"
        return folder if self.trainer.is_global_zero else None

    def _save_adapter(self) -> None:
        if (folder := self._adapter_folder()) is None:
            return
        try:
            tokenizer = self.tokenizer
        except InputError:  # The model has none, and the user brought token ids.
            tokenizer = None
        adapters.save(
            folder, self.model, tokenizer, {"model_fingerprint": model_fingerprint(self), **self._data_provenance()}
        )

    def _data_provenance(self) -> dict[str, Any]:
        return getattr(getattr(self.trainer, "datamodule", None), "provenance", dict)()

    def _attached_trainer(self) -> Trainer | None:
        try:
            return self.trainer
        except RuntimeError:
            return None

    def _with_adapter(self, base: PreTrainedModel) -> PeftModel:
        config: LoraConfig
        if self.adapter is None:
            config = adapters.new_config(self.lora, base)
        else:
            config = adapters.saved_config(self.adapter, self.lora)
        config.base_model_name_or_path = None  # peft fills it in, and warns if it named another place.
        return adapters.attach(base, config, self.adapter)

    @property
    def _head(self) -> Head:
        return Head.of(self.model.get_output_embeddings(), self.config)

    def _hidden_states(self, batch: Batch) -> Tensor:
        """What the model hands to its output head, ``(rows, tokens, width)``. The head is given no position."""
        taken = []

        def intercept(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            taken.append(args[0])
            return args[0][:, :0]

        with self.model.get_output_embeddings().register_forward_pre_hook(intercept):
            self(batch["input_ids"], batch.get("attention_mask"))
        return taken[0]

    @torch.no_grad()
    def _require_known_head(self) -> None:
        """Refuse an architecture that does something to its logits which ``Head`` would leave out."""
        ids = torch.arange(4, device=self.model.device)[None]
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        ours, theirs = self._head(self._hidden_states(batch)), self(**batch)
        if ours.shape != theirs.shape or (ours - theirs).norm() > 0.02 * theirs.norm():
            raise InputError(
                f"model.model_name_or_path is {self.model_name_or_path!r}. Its architecture, {self.config.model_type}, "
                "changes its logits after the output head in a way that is not supported. Choose another model."
            )


def _absolute_if_local(name_or_path: str) -> str:
    """What is saved has to be found again from another working folder."""
    path = Path(name_or_path).expanduser()
    return str(path.absolute()) if path.is_dir() else os.fspath(name_or_path)


def _sum_by_row(values: Tensor, mask: Tensor) -> Tensor:
    """Sum ``values``, one for each true entry of ``mask``, over each row, in an order that never varies."""
    spread = values.new_zeros(*mask.shape, *values.shape[1:])
    spread[mask] = values
    return spread.sum(1)
