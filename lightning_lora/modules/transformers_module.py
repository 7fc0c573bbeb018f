"""What the three kinds of model share: a pretrained base, what is trained on it, and how that is saved."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.cat.config import DenseConfig
from lightning_lora.core.data_settings import DataSettings, TextModel
from lightning_lora.core.files import back_up_existing, require_new_folder
from lightning_lora.core.validation import chosen_options
from lightning_lora.datamodules.row import FileDataModule
from lightning_lora.errors import InputError
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.gradients.blocks import model_fingerprint
from lightning_lora.gradients.identity import BASE_SAMPLE
from lightning_lora.models.adapters import (
    ASKED,
    LoRAOptions,
    asked_options,
    method_of,
    require_gradients,
    require_same_scale,
)
from lightning_lora.models.builder import ModelBuilder
from lightning_lora.models.export import base_dtype_name, save_model
from lightning_lora.models.loading import absolute_if_local, base_dtype, portable_attention
from lightning_lora.models.merging import merged
from lightning_lora.models.onednn import use_onednn
from lightning_lora.models.quantization import Quantization
from lightning_lora.models.tokenizer import load_tokenizer
from lightning_lora.models.vocabulary import Tokens, added_tokens, lone_token_parameters
from lightning_lora.modules.base import RowLossModule
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.compat import attached_trainer
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import is_dry_run, run_folder
from lightning_lora.training import checkpoint as checkpoints
from lightning_lora.training.best_weights import Best, BestWeights, best_in_place, best_weights
from lightning_lora.training.checkpoint import checkpoint_metadata
from lightning_lora.training.sharding import require_supported_strategy, shard
from lightning_lora.training.stopping import is_last_update


class TransformersModule(RowLossModule, TextModel):
    """A Hugging Face model with a LoRA adapter, or with all its weights trained.

    Args:
        model_name_or_path: The base model: a name on the Hugging Face Hub, or a folder. By default, the adapter's.
        adapter: A peft adapter folder to start from: LoRA, or another of peft's methods.
        lora: Options of a new adapter, under peft's names: r (8), lora_alpha (16), lora_dropout, target_modules (by
            the architecture), exclude_modules, layers_to_transform, modules_to_save, trainable_token_indices,
            rank_pattern, alpha_pattern, use_rslora, use_dora and init_lora_weights.
        learning_rate: AdamW's peak rate. By default 0.001 for an adapter, and 0.00002 for all weights.
        weight_decay: AdamW's decoupled weight decay.
        warmup_fraction: The share of updates over which the rate rises, before its cosine decay.
        train_all_weights: Train the model itself instead of an adapter, and save it as model/.
        quantization: Hold the base in 8bit or 4bit, through bitsandbytes. By default as the adapter's run did.
        activation_checkpointing: Compute each layer's activations again in the backward pass, to save memory.
        revision: The base model's branch, tag or commit on the Hub. By default, the adapter's.
        attn_implementation: transformers' attention, such as sdpa, eager or flash_attention_2.
        allow_other_base: Accept an adapter that was trained on a base with other weights.
    """

    model: Any
    """A ``PeftModel``, or with ``train_all_weights`` a ``PreTrainedModel``."""
    base_sample = ""
    """Identifies the frozen weights, once they are loaded."""
    saves_each_epoch = True
    _undo_lora_state: ExitStack | None = None
    """Gives the adapter back the rank that it had before it took in a federated correction."""
    best: Best | None = None
    """When the present weights were reached, if they are those of a monitored metric's best."""

    def __init__(
        self,
        model_name_or_path: str | None,
        adapter: str | None,
        lora: LoRAOptions | Mapping[str, Any] | None,
        learning_rate: float | None,
        weight_decay: float,
        warmup_fraction: float,
        *,
        train_all_weights: bool,
        quantization: Quantization | None,
        activation_checkpointing: bool,
        revision: str | None,
        attn_implementation: str | None,
        allow_other_base: bool,
    ) -> None:
        if learning_rate is None:
            learning_rate = 2e-5 if train_all_weights else 1e-3
        super().__init__(learning_rate, weight_decay, warmup_fraction)
        self._recipe = ModelBuilder.resolve(
            self.kind,
            model_name_or_path and os.fspath(model_name_or_path),
            adapter and str(Path(adapter).expanduser()),
            chosen_options(lora, LoRAOptions, "model.lora"),
            train_all_weights=train_all_weights,
            quantization=quantization,
            activation_checkpointing=activation_checkpointing,
            revision=revision,
            attn_implementation=attn_implementation,
            allow_other_base=allow_other_base,
        )
        self.model_name_or_path, self.adapter = self._recipe.base.name_or_path, self._recipe.adapter
        notes = self._recipe.notes()
        self.data_settings = DataSettings.of(notes)
        self._autocast_dtype = torch.float32
        self._checked: object = None
        self._built_for = Tokens([])
        self._followed_notes: Mapping[str, Any] | None = None
        self._base_tokens: int | None = None
        # The type of the base under which the present weights were trained, if an earlier run trained them.
        self._trained_in: str | None = notes.get("dtype") if self.adapter else None
        if self.adapter and (best := notes.get("best")):
            self.best = Best(**best)
        optimization = {"learning_rate": learning_rate, "weight_decay": weight_decay}
        self.save_hyperparameters(self._recipe.options() | optimization | {"warmup_fraction": warmup_fraction})

    @cached_property
    def config(self) -> PreTrainedConfig:  # type: ignore[override]
        """The base model's configuration."""
        return self._recipe.base.config()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:  # type: ignore[override]
        """The adapter's tokenizer if it has one, else the base model's. A datamodule with its own replaces it."""
        if self.adapter is not None and (Path(self.adapter) / "tokenizer_config.json").is_file():
            return load_tokenizer(self.adapter, "model.adapter")
        return self._base_tokenizer()

    @property
    def unscored_parameters(self) -> set[torch.nn.Parameter]:
        """The end token's embedding, if no other token's is trained. Scoring it would take the rows one at a time."""
        return lone_token_parameters(self.model, self._end_token)

    def set_data_settings(self, tokenizer: PreTrainedTokenizerBase, settings: DataSettings) -> None:
        is_fixed = self.adapter is not None or hasattr(self, "model")
        before = self._tokenizer_if_any() if is_fixed else None
        super().set_data_settings(tokenizer, settings)
        if before is not None and len(tokenizer) > len(before) and self._added_tokens():
            raise InputError(
                "data.tokenizer has added tokens that the adapter was made without, and cannot learn. Start a new "
                "adapter; to keep what this one learnt, export it merged and give that as model.model_name_or_path."
            )

    def check_options(self) -> None:
        """Try the options on the bare architecture, so that a mistake shows before any weights are fetched."""
        question = self._task_config(), self._tokens()
        if question != self._checked:
            with torch.random.fork_rng(devices=[]):
                self._recipe.try_out(*question)
            self._checked = question

    def setup(self, stage: str) -> None:
        super().setup(stage)
        require_supported_strategy(self.trainer)
        # Federated rounds keep their own best, which is the server's state.
        if stage == TrainerFn.FITTING and not self.update_policy.is_local:
            BestWeights.follow(self.trainer)
        if not hasattr(self, "model"):
            self.check_options()

    def configure_model(self) -> None:
        if hasattr(self, "model"):
            return
        trainer, sharding = attached_trainer(self), self._sharding
        is_quantized = self._recipe.is_quantized(self.config)
        if sharding is not None and isinstance(self.config, DenseConfig):
            raise InputError("A CAT or its dense baseline does not work with ModelParallelStrategy. Use ddp.")
        if sharding is not None and (is_quantized or self._recipe.train_all_weights):
            option = "model.quantization" if is_quantized else "model.train_all_weights"
            raise InputError(f"{option} does not work with ModelParallelStrategy. Set trainer.strategy to ddp.")
        self._autocast_dtype = base_dtype("32-true" if trainer is None else str(trainer.precision))
        device = trainer.strategy.root_device if trainer else self.device
        self._built_for = self._tokens()
        built = self._recipe.build(self._task_config(), self._built_for, self._autocast_dtype, device)
        self.model, self.base_sample = built.model.eval(), built.base_sample
        use_onednn(self.model)
        self._prepare_weights()
        with portable_attention(self.model, self._recipe.base.attn_implementation):
            if self.adapter is not None and method_of(self.model.active_peft_config) != "LORA":
                with self._autocast(), torch.enable_grad():
                    require_gradients(self.model, self.adapter)
            self._check_model()
        self.model.train()  # from_pretrained gives evaluation mode, and Lightning would keep it.
        if trainer is not None and sharding is not None:
            shard(self.model.get_base_model(), sharding, distributed_context(trainer))
        if sharding is not None or is_quantized:
            checkpoints.hide_frozen(self)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        # Spawned processes send their weights back to a parent that has not built the model.
        self.configure_model()
        return super().load_state_dict(state_dict, strict, assign)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_undo_lora_state": None}

    def export(self, folder: str | os.PathLike[str], *, merge: bool = False) -> None:
        """Write the adapter for plain peft, or a whole model for plain transformers, with its tokenizer and template.

        Args:
            folder: A new or empty folder.
            merge: Fold the adapter into the base. Where all weights were trained, the whole model is always written.
        """
        self.check_export(folder, merge)
        self.configure_model()
        model = merged(self.model) if merge and isinstance(self.model, PeftModel) else self.model
        self._save(Path(folder).expanduser().resolve(), model)

    def check_export(self, folder: str | os.PathLike[str], merge: bool) -> None:
        require_new_folder(folder)
        if merge and self._recipe.is_quantized(self.config):
            raise InputError(
                "A quantised base cannot take an adapter's weights and keep its logits. Export the adapter; or set "
                "model.quantization to none, which merges it into the unquantised base and changes them slightly."
            )

    def load_lora_state(self, arrays: Mapping[str, Tensor], scales: Mapping[str, float]) -> None:
        """Make the adapter equal the given LoRA factors and corrections, and raise its rank if that is needed.

        Loading a checkpoint afterwards first gives the adapter its own rank back.
        """
        self._undo_lora_state = LoRAView(self).merge_corrections(arrays, scales)

    def record_best(self, best: Best) -> None:
        """Record that the module's present weights are those at which the monitored metric was best."""
        self.best = best

    def follow_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Take over the data settings and the tokenizer of a checkpoint's run, before rows are made."""
        notes = self._followed_notes = checkpoint_metadata(checkpoint)
        self.data_settings = DataSettings.of(notes)
        if "tokenizer" in notes:
            with suppress(InputError):  # It has moved, and data.tokenizer has to say where.
                self.tokenizer = load_tokenizer(notes["tokenizer"], "The checkpoint's tokenizer")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        tokenizer = self._tokenizer_if_any()
        name = tokenizer.name_or_path if tokenizer else ""
        is_other = name and absolute_if_local(name) != absolute_if_local(self.model_name_or_path)
        notes = self._notes() | ({"tokenizer": absolute_if_local(name)} if is_other else {})
        notes |= {"token_layout": self._built_for.layout, "dtype": self._trained_in or base_dtype_name(self.model)}
        checkpoints.drop_frozen(checkpoint, self, notes | {BASE_SAMPLE: self.base_sample})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoints.WITHIN_ROUND in checkpoint:
            raise InputError(
                "The checkpoint is from within a round, with one client's weights. Give federated/round.ckpt."
            )
        if self._undo_lora_state is not None:
            self._undo_lora_state.close()
        self.best, self._trained_in = None, checkpoint_metadata(checkpoint).get("dtype")
        self._take_settings(checkpoint)
        if self.adapter is None:
            require_same_scale(checkpoint["hyper_parameters"].get("lora", {}), self._recipe.lora)
        checkpoints.require_same_base(checkpoint, self, self.model_name_or_path)
        checkpoints.restore_frozen(checkpoint, self)
        super().on_load_checkpoint(checkpoint)
        if checkpoints.CORRECTIONS in checkpoint and not self.update_policy.is_local:
            self._take_corrections(checkpoint)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.best = self._trained_in = None
        if (folder := self._folder()) is not None:
            back_up_existing(folder)

    def on_train_epoch_end(self) -> None:
        # Not only at the end: callbacks get `on_train_end` first, and a failure in one must not cost the adapter.
        if not self.update_policy.is_local and (self.saves_each_epoch or is_last_update(self.trainer)):
            with best_weights(self.trainer):
                self._save_in_run()

    def on_train_end(self) -> None:
        keeper = find_callback(self.trainer, BestWeights)
        if keeper is not None and keeper.best is not None:
            keeper.put_in_place(self)
            self.best = keeper.best
        super().on_train_end()
        self._save_in_run()

    def teardown(self, stage: str) -> None:
        if stage == TrainerFn.FITTING and self.best is not None and (folder := self._folder()) is not None:
            print_paragraph(f"The weights in {folder} are those with {self.best}.")

    @property
    def _sharding(self) -> ModelParallelStrategy | None:
        trainer = attached_trainer(self)
        return trainer.strategy if trainer and isinstance(trainer.strategy, ModelParallelStrategy) else None

    def _take_settings(self, checkpoint: Mapping[str, Any]) -> None:
        """Follow a checkpoint that comes after the rows and the network were made, and make those again if need be."""
        notes, trainer = checkpoint_metadata(checkpoint), attached_trainer(self)
        before, data = (self.config.get_text_config().vocab_size, self._built_for), getattr(trainer, "datamodule", None)
        if trainer is None:
            self.follow_checkpoint(checkpoint)
        # A sharding strategy has already asked for the loaders, and has wrapped the network.
        elif self._sharding is None and notes != self._followed_notes:
            self._followed_notes, settings = notes, checkpoints.with_row_settings(self.data_settings, checkpoint)
            if isinstance(data, FileDataModule) and settings != self.data_settings:
                self.data_settings = settings
                data.load_for(self)  # Options that the datamodule was given still win.
        checkpoints.compare_settings(checkpoint, self.data_settings)
        if hasattr(self, "model") and before != (self.config.get_text_config().vocab_size, self._tokens()):
            del self.model
        self.configure_model()

    def _take_corrections(self, checkpoint: dict[str, Any]) -> None:
        """Into the adapter, whose rank grows."""
        if (trainer := attached_trainer(self)) is not None and trainer.state.fn == TrainerFn.FITTING:
            raise InputError("The checkpoint is from federated rounds. Go on with those, or from its run's adapter/.")
        self.load_state_dict(checkpoint["state_dict"], strict=self.strict_loading)
        view = LoRAView(self)
        corrections = {name: array.cpu() for name, array in checkpoint[checkpoints.CORRECTIONS].items()}
        self.load_lora_state(view.read() | corrections, view.scales)
        checkpoint["state_dict"] = self.state_dict()

    def _task_config(self) -> PreTrainedConfig:
        """The configuration to build the model from."""
        return self.config

    def _check_model(self) -> None:
        """Refuse a model that was just built, and is in evaluation mode, if it cannot be trained rightly."""

    def _autocast(self) -> AbstractContextManager[Any]:
        """Trained weights are in float32 beside a 16-bit base, also outside the Trainer's own context."""
        is_half = self._autocast_dtype.itemsize == 2
        return torch.autocast(self.model.device.type, self._autocast_dtype) if is_half else nullcontext()

    def _prepare_weights(self) -> None:
        """Change the weights of a newly built model, before it is checked and sharded."""

    def _folder(self) -> Path | None:
        """Where this process saves what it trained, if it does. All ranks must call this."""
        if is_dry_run(self.trainer):
            return None
        folder = run_folder(self.trainer) / ("model" if self._recipe.train_all_weights else "adapter")
        return folder if self.trainer.is_global_zero else None

    def _save_in_run(self) -> None:
        if (folder := self._folder()) is not None:
            self._save(folder, self.model)

    def _save(self, folder: Path, model: PeftModel | PreTrainedModel) -> None:
        trainer = attached_trainer(self)
        notes = getattr(getattr(trainer, "datamodule", None), "provenance", dict)() | self._notes()
        if (best := self.best or (best_in_place(trainer) if trainer else None)) is not None:
            notes["best"] = asdict(best)
        if isinstance(model, PeftModel):
            asked = self._recipe.notes().get(ASKED, {}) if self.adapter else asked_options(self._recipe.lora)
            notes |= {ASKED: asked, BASE_SAMPLE: self.base_sample, "dtype": self._trained_in}
        save_model(folder, model, self._tokenizer_if_any(), notes)

    def _notes(self) -> dict[str, Any]:
        recipe: dict[str, Any] = {"kind": self.kind, "quantization": self._recipe.quantization}
        if (end := self._end_token) is not None:
            recipe["end_token"] = end
        return {**recipe, "model_fingerprint": model_fingerprint(self), **self.data_settings.known()}

    def _base_tokenizer(self) -> PreTrainedTokenizerBase:
        base = self._recipe.base
        tokenizer = load_tokenizer(base.name_or_path, "model.model_name_or_path", base.revision)
        self._base_tokens = len(tokenizer)  # Now, since the user may add to it.
        return tokenizer

    def _tokenizer_if_any(self) -> PreTrainedTokenizerBase | None:
        try:
            return self.tokenizer
        except InputError:  # The model has none, and the user brought token ids.
            return None

    def _tokens(self) -> Tokens:
        """Return the tokens that a new adapter trains. A checkpoint's adapter keeps those that it was made with."""
        if self.adapter is not None or self._recipe.train_all_weights:
            return Tokens(self._added_tokens())
        if (notes := self._followed_notes) is None:
            return Tokens(self._added_tokens(), self._template_end())
        return Tokens(self._added_tokens(), notes.get("end_token"), notes.get("token_layout", 1))

    def _template_end(self) -> int | None:
        """Return the token with which a chat template ends a reply, if the model has to write that."""
        return None

    @property
    def _end_token(self) -> int | None:
        """The template's end token, if the adapter was made to train it."""
        return self._recipe.notes().get("end_token") if self.adapter else self._built_for.end

    def _added_tokens(self) -> Sequence[int]:
        if (tokenizer := self._tokenizer_if_any()) is None:
            return []
        return added_tokens(tokenizer, self.base_vocabulary_size(), self.config)

    def base_vocabulary_size(self) -> int | None:
        if self._base_tokens is None:
            with suppress(InputError):
                self._base_tokenizer()
        return self._base_tokens
