"""The base class of all modules around a Hugging Face model: building it, checkpointing it, and saving it.

Updates are *local* (``update_policy.is_local``) while each process trains weights of its own, as a federated client
does. Those weights are not the final model, so they are neither saved after an epoch nor tracked as the best.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.compat.lightning import attached_trainer, is_spawned
from lightning_lora.core.data_settings import DataSettings, TextModel
from lightning_lora.core.files import back_up_existing, require_new_folder
from lightning_lora.datamodules.row import FileDataModule
from lightning_lora.errors import InputError
from lightning_lora.federated.lora_state import LoRAView
from lightning_lora.gradients.blocks import learnt_state, model_fingerprint, restore_learnt_state
from lightning_lora.gradients.identity import BASE_SAMPLE
from lightning_lora.models.adapters import peft_method, require_differentiable
from lightning_lora.models.builder import BASE_COMMIT, ModelBuilder
from lightning_lora.models.card_snippet import PromptFrame
from lightning_lora.models.export import base_dtype_name, save_model
from lightning_lora.models.loading import absolute_if_local, base_dtype, portable_attention, require_usable_attention
from lightning_lora.models.lora_options import require_same_scale
from lightning_lora.models.merging import merge_adapter
from lightning_lora.models.modes import autocast_to
from lightning_lora.models.onednn import use_onednn
from lightning_lora.models.tokenizer import load_tokenizer
from lightning_lora.models.vocabulary import TrainedTokens, added_tokens, lone_token_parameters
from lightning_lora.modules.base import RowLossModule
from lightning_lora.modules.placement import PlacedModule
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import is_dry_run, run_folder
from lightning_lora.training import checkpoint as checkpoints
from lightning_lora.training.best_weights import Best, BestWeights, best_in_place, best_weights
from lightning_lora.training.record import Origin, TrainingRecord
from lightning_lora.training.sharding import require_shardable, require_supported_strategy, shard
from lightning_lora.training.stopping import is_last_update


class TransformersModule(RowLossModule, PlacedModule, TextModel):
    """A Hugging Face model that ``builder`` makes on demand, with an adapter or with all its weights trained.

    The fine-tuning modules share the options below, and inherit these descriptions for their ``--help``. They pass on
    those that shape the network as the ``builder``.

    Args:
        model_name_or_path: The base model: a name on the Hugging Face Hub, or a folder. By default, the adapter's base.
        adapter: A peft adapter to start from: a folder, or a name on the Hub. It may be made with LoRA or another
            of peft's methods.
        lora: Options of a new adapter, under peft's names: r (8), lora_alpha (16), lora_dropout, target_modules (by
            the architecture), exclude_modules, layers_to_transform, modules_to_save, trainable_token_indices,
            rank_pattern, alpha_pattern, use_rslora, use_dora and init_lora_weights.
        learning_rate: AdamW's peak learning rate. By default 0.001 for an adapter, and 0.00002 for all weights.
        weight_decay: AdamW's decoupled weight decay.
        warmup_fraction: Fraction of the updates over which the learning rate rises, before its cosine decay.
        train_all_weights: Train the model's own weights instead of an adapter, and save the model as model/.
        quantization: Hold the base in 8bit or 4bit, through bitsandbytes. By default as the adapter's run did.
        activation_checkpointing: Compute each layer's activations again in the backward pass, to save memory.
        revision: The base model's branch, tag or commit on the Hub. By default, the one that the adapter names.
        attn_implementation: transformers' attention implementation, such as sdpa, eager or flash_attention_2.
        allow_other_base: Accept an adapter that was trained on a base with other weights.

    Attributes:
        model: The ``PeftModel``, or a ``PreTrainedModel`` if all weights are trained. ``configure_model`` makes it.
        base_sample: A sample of the frozen weights that identifies them, once they are loaded.
        best: When the present weights were reached, if they are those at which a monitored metric was best.
        privacy: The ``epsilon`` and ``delta`` that their training has spent, if it was private. It is empty if the
            module's own rows were private, and others that shaped the weights may not have been.
    """

    model: Any
    _saves_each_epoch: ClassVar[bool] = True  # If false, the weights are saved only after the last epoch.

    def __init__(
        self, builder: ModelBuilder, *, learning_rate: float | None, weight_decay: float, warmup_fraction: float
    ) -> None:
        if learning_rate is None:
            learning_rate = 2e-5 if builder.train_all_weights else 1e-3
        super().__init__(learning_rate, weight_decay, warmup_fraction)
        metadata = builder.metadata()
        adapter_metadata = metadata if builder.adapter else {}
        self._builder = builder
        self.model_name_or_path = builder.name_or_path  # None for a model that starts from random weights.
        self.adapter = builder.adapter
        self.data_settings = DataSettings.of(metadata)
        self.base_sample = ""
        self.best = Best(**adapter_metadata["best"]) if adapter_metadata.get("best") else None
        self.privacy: dict[str, float] | None = adapter_metadata.get("privacy")
        # This is the dtype that the base model had in the run that trained the loaded weights.
        self._trained_dtype: str | None = adapter_metadata.get("dtype")
        self._training = TrainingRecord(metadata if builder.adapter or builder.train_all_weights else {})
        self._validated_step: int | None = None
        self._base_commit: str | None = None
        self._saves_embeddings = False
        self._last_checked: object = None  # The arguments that `check_options` last accepted.
        self._built_tokens = TrainedTokens([])
        self._checkpoint_metadata: Mapping[str, Any] | None = None
        self._base_vocabulary_size: int | None = None
        self._undo_lora_state: ExitStack | None = None
        self.save_hyperparameters(
            {"learning_rate": learning_rate, "weight_decay": weight_decay, "warmup_fraction": warmup_fraction}
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_undo_lora_state": None}

    @cached_property
    def config(self) -> PreTrainedConfig:  # type: ignore[override]
        """The base model's configuration."""
        return self._builder.load_config()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:  # type: ignore[override]
        """The adapter's tokenizer if it has one, else the base model's. A datamodule with its own replaces it."""
        if self.adapter is not None and (Path(self.adapter) / "tokenizer_config.json").is_file():
            return load_tokenizer(self.adapter, "model.adapter")
        return self._load_base_tokenizer()

    @property
    def has_adapter(self) -> bool:
        """Whether an adapter is trained, and not the model's own weights."""
        return not self._builder.train_all_weights

    @property
    def unscored_parameters(self) -> set[torch.nn.Parameter]:
        """The trained parameters that per-row gradients leave out: the end token's embedding, if no other is trained.

        An embedding is not a linear layer, so its per-row gradients would need a separate pass for each row.
        """
        return lone_token_parameters(self.model, self._end_token)

    def base_vocabulary_size(self) -> int | None:
        if self._base_vocabulary_size is None and self.model_name_or_path is not None:
            with suppress(InputError):
                self._load_base_tokenizer()
        return self._base_vocabulary_size

    def set_data_settings(self, tokenizer: PreTrainedTokenizerBase, settings: DataSettings) -> None:
        is_vocabulary_fixed = self.adapter is not None or hasattr(self, "model")
        before = self._tokenizer_if_any() if is_vocabulary_fixed else None
        super().set_data_settings(tokenizer, settings)
        if before is not None and len(tokenizer) > len(before) and self._added_tokens():
            raise InputError(
                "data.tokenizer has added tokens that the adapter was made without, and cannot learn. Start a new "
                "adapter; to keep what this one learnt, export it merged and give that as model.model_name_or_path."
            )

    def check_options(self) -> None:
        """Try the options on the architecture alone, so that a mistake shows before any weights are fetched."""
        arguments = self._task_config(), self._tokens_to_train()
        if arguments != self._last_checked:
            with torch.random.fork_rng(devices=[]):
                self._builder.check(*arguments)
            self._last_checked = arguments

    def setup(self, stage: str) -> None:
        super().setup(stage)
        require_supported_strategy(self.trainer)
        if stage == TrainerFn.FITTING and not self.update_policy.is_local:
            BestWeights.follow(self.trainer)
        if not hasattr(self, "model"):
            self.check_options()
            precision = str(self.trainer.precision)
            require_usable_attention(self._builder.attn_implementation, base_dtype(precision), precision)

    def configure_model(self) -> None:
        trainer = attached_trainer(self)
        if trainer is not None:
            self._replace_automatic_dtype(base_dtype(str(trainer.precision)))
        if hasattr(self, "model"):
            return
        if self._sharding is not None:
            require_shardable(self._builder, self.config)
        if trainer is not None:
            self._chosen_dtype = base_dtype(str(trainer.precision))
        device = trainer.strategy.root_device if trainer else self.device
        self._built_tokens = self._tokens_to_train()
        # A model that is to be sharded stays in its files, until each process copies its own part from there.
        dtype = self._base_dtype if self._sharding is None or self._builder.changes_base else None
        # A running Trainer has made its device the default already, while `self.device` is still the CPU.
        with nullcontext() if self.device.type == "cpu" or self._sharding is not None else self.device:
            built = self._builder.build(self._task_config(), self._built_tokens, dtype, device)
        self.model = built.model.eval()
        self.base_sample = built.base_sample
        self._base_commit = self._builder.commit()
        self._saves_embeddings = built.saves_embeddings
        use_onednn(self.model)
        self._prepare_weights()
        if self._sharding is not None:
            shard(self.model, self._sharding, distributed_context(self.trainer), self._base_dtype)
        with portable_attention(self.model, self._builder.attn_implementation):
            if self.adapter is not None and peft_method(self.model.active_peft_config) != "LORA":
                with self._autocast(), torch.enable_grad():
                    require_differentiable(self.model, self.adapter)
            self._probe_model()
        self.model.train()  # from_pretrained gives evaluation mode, and Lightning would keep it.
        if self._sharding is not None or self._builder.is_quantized(self.config):
            checkpoints.hide_frozen(self)  # Sharded or quantised frozen weights are kept out of `state_dict()`.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        # After a run, a spawned process hands only this dictionary back, to a parent that has never seen the rows.
        trainer = attached_trainer(self)
        if trainer is not None and trainer.state.finished and is_spawned(trainer):
            checkpoints.add_metadata(state, self._checkpoint_entries())
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if checkpoints.has_metadata(state_dict):
            self.follow_checkpoint(state_dict)
            state_dict = checkpoints.without_metadata(state_dict)
        self.configure_model()
        return super().load_state_dict(state_dict, strict, assign)

    def export(self, folder: str | os.PathLike[str], *, merge: bool = False) -> None:
        """Write the adapter for plain peft, or a whole model for plain transformers, with its tokenizer and template.

        Args:
            folder: A new or empty folder to write to.
            merge: Fold the adapter into the base. Where all weights were trained, the whole model is always written.
        """
        self.check_export(folder, merge)
        self.configure_model()
        if merge and self._has_automatic_dtype:
            self.cpu()  # The base in float32 may not fit on the accelerator, to which `generate` will return.
            self._has_chosen_device = False
            self._replace_automatic_dtype(torch.float32)
        model = merge_adapter(self.model) if merge and isinstance(self.model, PeftModel) else self.model
        self._save(Path(folder).expanduser().resolve(), model)

    def check_export(self, folder: str | os.PathLike[str], merge: bool) -> None:
        """Raise the errors that :meth:`export` would, as far as they can be found without the weights."""
        require_new_folder(folder)
        if merge and self._builder.is_quantized(self.config):
            raise InputError(
                "A quantised base cannot take an adapter's weights and keep its logits. Export the adapter; or set "
                "model.quantization to none, which merges it into the unquantised base and changes them slightly."
            )

    def load_lora_state(self, arrays: Mapping[str, Tensor], scales: Mapping[str, float]) -> None:
        """Make the adapter equal the given LoRA factors and corrections, and raise its rank if that is needed.

        The *corrections* are the low-rank changes that federated training has made to the frozen weights. Loading a
        checkpoint afterwards first gives the adapter its own rank back.
        """
        self._undo_lora_state = LoRAView(self).merge_corrections(arrays, scales)

    def mark_training_start(self) -> None:
        """Record that the present weights are those that training starts from, where that is not a ``fit``'s start."""

    def record_best(self, best: Best) -> None:
        """Record that the module's present weights are those at which the monitored metric was best."""
        self.best = best

    def follow_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Take over the data settings and the tokenizer of a checkpoint's run. Call this before the rows are made."""
        metadata = checkpoints.checkpoint_metadata(checkpoint)
        self._checkpoint_metadata = metadata
        self.data_settings = DataSettings.of(metadata)
        self._training = TrainingRecord(metadata)
        if "tokenizer" in metadata:
            with suppress(InputError):  # If the tokenizer has moved, data.tokenizer has to say where it is.
                self.tokenizer = load_tokenizer(metadata["tokenizer"], "The checkpoint's tokenizer")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoints.drop_frozen(checkpoint, self, self._checkpoint_entries())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.require_complete(checkpoint)
        if self._undo_lora_state is not None:
            self._undo_lora_state.close()
        self.best = None
        self._training = TrainingRecord(checkpoints.checkpoint_metadata(checkpoint))
        self._trained_dtype = checkpoints.checkpoint_metadata(checkpoint).get("dtype")
        self.privacy = checkpoints.checkpoint_metadata(checkpoint).get("privacy")
        checkpoints.require_private_resuming(checkpoint, attached_trainer(self))
        self._rebuild_for_checkpoint(checkpoint)
        if self.adapter is None:
            require_same_scale(checkpoint["hyper_parameters"].get("lora", {}), self._builder.lora)
        checkpoints.require_same_base(checkpoint, self, self.model_name_or_path)
        checkpoints.restore_frozen(checkpoint, self)
        super().on_load_checkpoint(checkpoint)
        if not self.update_policy.is_local:
            checkpoints.load_corrections(checkpoint, self, self.load_lora_state)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.best = self.privacy = None
        self._trained_dtype = None
        if (folder := self._output_folder()) is not None:
            back_up_existing(folder)

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        self._validated_step = None if self.update_policy.is_local else self.trainer.global_step

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        # Callbacks get `on_train_end` before the module does, and a failure in one of them must not cost the weights.
        if not self.update_policy.is_local and (self._saves_each_epoch or is_last_update(self.trainer)):
            with best_weights(self.trainer):
                self._save_in_run()

    def on_train_end(self) -> None:
        tracker = find_callback(self.trainer, BestWeights)
        if tracker is not None and tracker.best is not None:
            tracker.put_in_place(self)
            self.record_best(tracker.best)
        super().on_train_end()
        self._validated_step = self.trainer.global_step  # The Trainer's metrics are now those of the final weights.
        self._save_in_run()
        self._validated_step = None

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        if stage == TrainerFn.FITTING and self.best is not None and (folder := self._output_folder()) is not None:
            print_paragraph(f"The weights in {folder} are those with {self.best}.")

    def _task_config(self) -> PreTrainedConfig:
        """Return the configuration to build the model from."""
        return self.config

    def _prepare_weights(self) -> None:
        """Change the weights of a newly built model, before it is sharded and probed."""

    def _prompt_frame(self) -> PromptFrame | None:
        """Return how the model is given a prompt, if it is a language model."""
        return None

    def _tokenizer_to_save(self) -> PreTrainedTokenizerBase | None:
        return self._tokenizer_if_any()

    def _probe_model(self) -> None:
        """Find out what has to be known about a newly built model by running it. It is in evaluation mode."""

    def _template_end_token(self) -> int | None:
        """Return the token with which a chat template ends a reply, if the model has to write that."""
        return None

    @property
    def _sharding(self) -> ModelParallelStrategy | None:
        """The Trainer's strategy, if it shards the model."""
        trainer = attached_trainer(self)
        return trainer.strategy if trainer and isinstance(trainer.strategy, ModelParallelStrategy) else None

    @property
    def _base_dtype(self) -> torch.dtype:
        """The type of the frozen weights: that of the Trainer's precision, or the one that the user asked for."""
        return self._chosen_dtype or torch.float32

    def _autocast(self) -> AbstractContextManager[Any]:
        return autocast_to(self._base_dtype, self.model)

    def _replace_automatic_dtype(self, dtype: torch.dtype) -> None:
        """Load the base again in ``dtype`` if ``generate`` has chosen another type for it, and keep what is trained."""
        needs_change = self._has_automatic_dtype and dtype != self._chosen_dtype
        self._has_automatic_dtype = False
        if needs_change and hasattr(self, "model"):
            state = learnt_state(self)
            del self.model
            self._chosen_dtype = dtype
            self.configure_model()
            restore_learnt_state(self, state)

    def _rebuild_for_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Take over a checkpoint's settings. If they differ, prepare the rows and build the network again."""
        metadata = checkpoints.checkpoint_metadata(checkpoint)
        trainer = attached_trainer(self)
        built_for = self.config.get_text_config().vocab_size, self._built_tokens
        if trainer is None:
            self.follow_checkpoint(checkpoint)
        # A sharding strategy has already asked for the loaders and wrapped the network, so neither can change.
        elif self._sharding is None and metadata != self._checkpoint_metadata:
            self._checkpoint_metadata = metadata
            settings = checkpoints.with_row_settings(self.data_settings, checkpoint)
            data = getattr(trainer, "datamodule", None)
            if isinstance(data, FileDataModule) and settings != self.data_settings:
                self.data_settings = settings
                data.load_for(self)  # Options that the datamodule was given still take precedence.
        checkpoints.compare_settings(checkpoint, self.data_settings)
        if hasattr(self, "model") and built_for != (self.config.get_text_config().vocab_size, self._tokens_to_train()):
            del self.model
        self.configure_model()

    def _output_folder(self) -> Path | None:
        """Return the folder in which this process saves the weights, or ``None``. All ranks must call this."""
        if is_dry_run(self.trainer):
            return None
        folder = run_folder(self.trainer) / ("adapter" if self.has_adapter else "model")
        return folder if self.trainer.is_global_zero else None

    def _save_in_run(self) -> None:
        if (folder := self._output_folder()) is not None:
            self._save(folder, self.model)

    def _save(self, folder: Path, model: PeftModel | PreTrainedModel) -> None:
        """Write ``model`` with the tokenizer, and with metadata on its data, its base and when it was best."""
        trainer = attached_trainer(self)
        data: Any = getattr(trainer, "datamodule", None)
        # Private weights get no digest of their rows, because a guess at a row could be tested against it.
        records_rows = hasattr(data, "provenance") and self.privacy is None
        metadata = (data.provenance() if records_rows else {}) | self._metadata()
        best = self.best or (trainer and best_in_place(trainer))
        if best:
            metadata["best"] = asdict(best)
        if isinstance(model, PeftModel):
            metadata |= self._builder.lora_metadata() | {BASE_SAMPLE: self.base_sample, "dtype": self._trained_dtype}
        entries, tensor_files = self._folder_contents(model)
        tokenizer = self._tokenizer_to_save()
        # A whole model that is only exported again is its own base, so its card names what its training started from.
        origin = self._base_origin if self.has_adapter else self._training.origin or self._base_origin
        save_model(
            folder,
            model,
            tokenizer,
            metadata | entries,
            saves_embeddings=self._saves_embeddings,
            tensor_files=tensor_files,
            base=origin.base,
            revision=origin.revision,
            prompt_frame=None if tokenizer is None else self._prompt_frame(),
        )

    @property
    def _base_origin(self) -> Origin:
        return Origin(self.model_name_or_path, self._base_commit or self.hparams.get("revision"))

    def _folder_contents(self, model: PeftModel | PreTrainedModel) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return further entries for the manifest of a saved model, and the tensors of further files by their names."""
        return {}, {}

    def _checkpoint_entries(self) -> dict[str, Any]:
        """Return what a checkpoint records, so that the same network can be built for its weights."""
        metadata = self._metadata()
        tokenizer = self._tokenizer_if_any()
        if tokenizer and tokenizer.name_or_path:
            source = absolute_if_local(tokenizer.name_or_path)
            if self.model_name_or_path is None or source != absolute_if_local(self.model_name_or_path):
                metadata["tokenizer"] = source
        metadata["token_layout"] = self._built_tokens.version
        metadata["dtype"] = self._trained_dtype or base_dtype_name(self.model)
        metadata[BASE_SAMPLE] = self.base_sample
        return metadata

    def _metadata(self) -> dict[str, Any]:
        """Return what both checkpoints and exported folders record."""
        metadata: dict[str, Any] = {"kind": self.kind, "quantization": self._builder.quantization}
        if (end_token := self._end_token) is not None:
            metadata["end_token"] = end_token
        if self.privacy:
            metadata["privacy"] = self.privacy
        if self._base_commit is not None:
            metadata[BASE_COMMIT] = self._base_commit
        metadata["model_fingerprint"] = model_fingerprint(self)
        return metadata | self._training_metadata(metadata["model_fingerprint"]) | self.data_settings.known()

    def _training_metadata(self, fingerprint: str) -> dict[str, Any]:
        """Return the settings and the metrics of the training that gave the present weights."""
        trainer = attached_trainer(self)
        if trainer is not None and trainer.state.fn == TrainerFn.FITTING and not trainer.state.finished:
            self._training.note_settings(trainer, self._base_origin, self.update_policy.is_local)
            if self._validated_step == trainer.global_step or best_in_place(trainer):
                self._training.note_metrics(trainer, fingerprint)
        return self._training.metadata(fingerprint)

    def _load_base_tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = self._builder.load_tokenizer()
        if self.model_name_or_path is not None:  # The size is taken now, since the user may add tokens later.
            self._base_vocabulary_size = len(tokenizer)
        return tokenizer

    def _tokenizer_if_any(self) -> PreTrainedTokenizerBase | None:
        try:
            return self.tokenizer
        except InputError:  # The model has no tokenizer, and the user brought token ids.
            return None

    def _tokens_to_train(self) -> TrainedTokens:
        """Return the tokens that a new adapter trains. A checkpoint's adapter keeps those that it was made with."""
        if self.adapter is not None or self._builder.train_all_weights:
            return TrainedTokens(self._added_tokens())
        if (metadata := self._checkpoint_metadata) is None:
            return TrainedTokens(self._added_tokens(), self._template_end_token())
        # `token_layout` is the version of the rule that chose the layers in which tokens are trained.
        return TrainedTokens(self._added_tokens(), metadata.get("end_token"), metadata.get("token_layout", 1))

    @property
    def _end_token(self) -> int | None:
        """The template's end token, if the adapter was made to train it."""
        return self._builder.metadata().get("end_token") if self.adapter else self._built_tokens.end

    def _added_tokens(self) -> Sequence[int]:
        tokenizer = self._tokenizer_if_any()
        return [] if tokenizer is None else added_tokens(tokenizer, self.base_vocabulary_size(), self.config)
