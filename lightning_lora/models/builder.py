"""Builders, which turn a module's options into its network: a pretrained one with its adapter, or a new one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.compat.peft import import_bitsandbytes_offline, keep_differentiable
from lightning_lora.compat.transformers import enable_activation_checkpointing
from lightning_lora.core.data_settings import ModelKind
from lightning_lora.core.text import listing
from lightning_lora.core.validation import chosen_options
from lightning_lora.errors import InputError, warn
from lightning_lora.gradients.identity import BASE_SAMPLE, is_same_base
from lightning_lora.models.adapters import (
    BASE_PRESERVING_INITS,
    adapter_kind,
    attach_adapter,
    load_adapter_weights,
    peft_method,
    read_adapter_config,
)
from lightning_lora.models.export import read_metadata
from lightning_lora.models.generation import end_tokens
from lightning_lora.models.hub import adapter_folder, model_metadata, split_revision
from lightning_lora.models.loading import BaseModelLoader, absolute_if_local, describe_kind
from lightning_lora.models.lora_options import REQUESTED_OPTIONS, LoRAOptions, new_lora_config, requested_options
from lightning_lora.models.option_names import MODEL_OPTIONS, OptionNames
from lightning_lora.models.quantization import Quantization, loading_options, require_available
from lightning_lora.models.target_modules import head_modules, inner_poolers, is_inside
from lightning_lora.models.tokenizer import BYTES, load_tokenizer
from lightning_lora.models.vocabulary import TrainedTokens, grow_embeddings, train_end_token

BASE_COMMIT = "base_commit"
"""The key under which checkpoints and manifests record the commit of a base from the Hub."""

_PRESET_LORA_OPTIONS = {"target_modules": "all-linear"}
"""What presets such as ``classify`` set. The user did not ask for it, so ignoring it needs no warning."""


class BuiltModel(NamedTuple):
    """A network that a builder has made.

    Attributes:
        model: The network.
        base_sample: A sample of weights that identifies its frozen base. It is empty if nothing is frozen.
        saves_embeddings: Whether its adapter came with embeddings of its own, so that an export has to save them too.
    """

    model: PeftModel | PreTrainedModel
    base_sample: str = ""
    saves_embeddings: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelBuilder(ABC):
    """Makes a module's network. It also gives the configuration and the tokenizer before any weights exist.

    The fields have the meanings of the modules' options of the same names.
    """

    adapter: str | None = None
    lora: dict[str, Any] = field(default_factory=dict)
    train_all_weights: bool = True
    quantization: Quantization = "none"
    activation_checkpointing: bool = False

    @property
    def name_or_path(self) -> str | None:
        """The name or absolute path of the base model, if the weights start from one."""
        return None

    @property
    def attn_implementation(self) -> str | None:
        """The attention implementation that the user chose, if any."""
        return None

    @property
    def changes_base(self) -> bool:
        """Whether attaching the adapter rewrites the base's weights, as PiSSA's initialisation does."""
        options = vars(read_adapter_config(self.adapter, {})) if self.adapter else self.lora
        return options.get("init_lora_weights", True) not in BASE_PRESERVING_INITS

    @abstractmethod
    def load_config(self) -> PreTrainedConfig:
        """Return the configuration of the base model."""

    @abstractmethod
    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        """Return the tokenizer that the base model comes with."""

    @abstractmethod
    def check(self, config: PreTrainedConfig, tokens: TrainedTokens) -> None:
        """Raise the errors that :meth:`build` would, as far as they can be found without the weights."""

    @abstractmethod
    def build(
        self, config: PreTrainedConfig, tokens: TrainedTokens, dtype: torch.dtype | None, device: torch.device
    ) -> BuiltModel:
        """Return the network to train, on PyTorch's default device. A quantised base goes to ``device``.

        Trained weights are in float32 at least. Frozen ones are in ``dtype``, or with ``None`` as they are stored.
        """

    def commit(self) -> str | None:
        """Return the commit that the base was fetched at, if it comes from the Hub."""
        return None

    def metadata(self) -> dict[str, Any]:
        """Return what this package recorded with the weights that training starts from, if anything."""
        return {}

    def lora_metadata(self) -> dict[str, Any]:
        """Return the metadata that records which LoRA options the user gave when the adapter was new."""
        options = self.metadata().get(REQUESTED_OPTIONS, {}) if self.adapter else requested_options(self.lora)
        return {REQUESTED_OPTIONS: options}

    def is_quantized(self, config: PreTrainedConfig) -> bool:
        """Return whether the base is quantised, either as it is loaded or already in its files."""
        return self.quantization != "none" or getattr(config, "quantization_config", None) is not None

    def _apply_activation_checkpointing(self, model: PreTrainedModel) -> None:
        if not self.activation_checkpointing:
            return
        if not model.supports_gradient_checkpointing:
            raise InputError(f"model.activation_checkpointing is set, and {type(model).__name__} has none. Drop it.")
        enable_activation_checkpointing(model)


@dataclass(frozen=True, kw_only=True)
class ScratchBuilder(ModelBuilder):
    """Builds a causal language model with random weights, which are all trained.

    Attributes:
        config_class: The class of the model's configuration.
        sizes: The fields of the configuration that the user has set.
    """

    config_class: type[PreTrainedConfig]
    sizes: dict[str, Any]

    def config_for(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
        """Return the model's configuration, with the vocabulary of ``tokenizer``."""
        vocabulary: dict[str, Any] = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
        return self.config_class(**self.sizes, **vocabulary)

    def load_config(self) -> PreTrainedConfig:
        return self.config_for(self.load_tokenizer())

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        """Return the byte tokenizer, which a new model uses unless the data brings another."""
        return load_tokenizer(BYTES, "data.tokenizer")

    def check(self, config: PreTrainedConfig, tokens: TrainedTokens) -> None:
        """Do nothing: the configuration checked its sizes when it was made."""

    def build(
        self, config: PreTrainedConfig, tokens: TrainedTokens, dtype: torch.dtype | None, device: torch.device
    ) -> BuiltModel:
        model = AutoModelForCausalLM.from_config(config, dtype=_trained_dtype(dtype))
        self._apply_activation_checkpointing(model)
        return BuiltModel(model)


@dataclass(frozen=True, kw_only=True)
class PretrainedBuilder(ModelBuilder):
    """Loads a pretrained model, and attaches a new or saved peft adapter unless all weights are trained.

    ``adapter`` is always a folder. ``adapter_source`` is what the user gave, which may be a name on the Hub.
    """

    base: BaseModelLoader
    adapter_source: str | None = None
    allow_other_base: bool = False

    @classmethod
    def from_options(
        cls,
        kind: ModelKind,
        name_or_path: str | None,
        *,
        adapter: str | None = None,
        lora: LoRAOptions | Mapping[str, Any] | None = None,
        train_all_weights: bool = False,
        quantization: Quantization | None = None,
        activation_checkpointing: bool = False,
        revision: str | None = None,
        attn_implementation: str | None = None,
        allow_other_base: bool = False,
        names: OptionNames = MODEL_OPTIONS,
    ) -> Self:
        """Check a module's options, and fill in the base, revision and quantisation that a saved adapter implies."""
        name_or_path = name_or_path and os.fspath(name_or_path)
        if name_or_path:
            name_or_path, named_revision = split_revision(name_or_path)
            revision = revision or named_revision
        adapter_source = adapter and os.path.expanduser(adapter)  # noqa: PTH111 (a name on the Hub is not a path)
        adapter = adapter_source and adapter_folder(adapter_source, names.adapter)
        lora_options = chosen_options(lora, LoRAOptions, "model.lora")
        if adapter is not None:
            config = read_adapter_config(adapter, lora_options, names)
            saved_kind = adapter_kind(config)
            if saved_kind is not None and saved_kind != kind:
                raise InputError(f"{names.adapter} is {adapter!r}, which was trained on {describe_kind(saved_kind)}.")
            if name_or_path in (None, config.base_model_name_or_path):
                name_or_path = config.base_model_name_or_path
                revision = revision or config.revision
            quantization = quantization or read_metadata(adapter).get("quantization")
        if not name_or_path:
            raise InputError(f"{names.base} is not set; name a base model, such as EleutherAI/pythia-70m.")
        quantization = quantization or "none"
        require_available(names.quantization, quantization)

        if train_all_weights and (adapter is not None or quantization != "none"):
            other = names.quantization if adapter is None else names.adapter
            raise InputError(
                f"model.train_all_weights is set together with {other}, which needs a frozen base. Drop one. "
                f"To go on from an adapter, export it merged and give that as {names.base}."
            )
        if train_all_weights and lora_options not in ({}, _PRESET_LORA_OPTIONS):
            warn(f"model.train_all_weights is set, so model.lora ({listing(lora_options)}) is not used.")
        return cls(
            base=BaseModelLoader(absolute_if_local(name_or_path), kind, revision, attn_implementation, names),
            adapter=adapter,
            adapter_source=adapter_source,
            lora=lora_options,
            train_all_weights=train_all_weights,
            quantization=quantization,
            activation_checkpointing=activation_checkpointing,
            allow_other_base=allow_other_base,
        )

    @property
    def name_or_path(self) -> str:
        return self.base.name_or_path

    @property
    def attn_implementation(self) -> str | None:
        return self.base.attn_implementation

    def hyperparameters(self) -> dict[str, Any]:
        """Return the module's arguments that lead to this builder, in types that load with ``weights_only=True``."""
        return {
            "model_name_or_path": self.name_or_path,
            "adapter": self.adapter_source and absolute_if_local(self.adapter_source),
            "lora": dict(self.lora),
            "train_all_weights": self.train_all_weights,
            "quantization": self.quantization,
            "activation_checkpointing": self.activation_checkpointing,
            "revision": self.base.revision,
            "attn_implementation": self.attn_implementation,
            "allow_other_base": self.allow_other_base,
        }

    def metadata(self) -> dict[str, Any]:
        metadata = read_metadata(self.adapter) if self.adapter else self._base_metadata
        is_same_kind = metadata.get("kind", self.base.kind) == self.base.kind
        return metadata if is_same_kind else {}

    @cached_property
    def _base_metadata(self) -> dict[str, Any]:
        return model_metadata(self.name_or_path, self.base.revision)

    def load_config(self) -> PreTrainedConfig:
        return self.base.load_config()

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.name_or_path, self.base.names.base, self.base.revision)

    def check(self, config: PreTrainedConfig, tokens: TrainedTokens) -> None:
        if self.train_all_weights and self.is_quantized(config):
            raise InputError(f"model.train_all_weights is set, and {self.name_or_path} is quantised. Drop it.")
        self._adapt(self.base.build_empty(config), random_weights=[], tokens=tokens)

    def build(
        self, config: PreTrainedConfig, tokens: TrainedTokens, dtype: torch.dtype | None, device: torch.device
    ) -> BuiltModel:
        base, random_weights = self.load_base(config, dtype, device)
        sample = self._identify_base(base, random_weights)
        return self._adapt(base, random_weights, tokens)._replace(base_sample=sample)

    def commit(self) -> str | None:
        return self.base.commit()

    def build_frozen(self, base: PreTrainedModel, random_weights: list[str], tokens: TrainedTokens) -> BuiltModel:
        """Return a frozen network from what :meth:`load_base` gave, with the saved adapter if there is one."""
        sample = self._identify_base(base, random_weights)
        model = base if self.adapter is None else self._adapt(base, random_weights, tokens).model
        return BuiltModel(model.requires_grad_(False).eval(), sample)

    def load_base(
        self, config: PreTrainedConfig, dtype: torch.dtype | None, device: torch.device
    ) -> tuple[PreTrainedModel, list[str]]:
        """Return the base model, and the names of the weights that are random because its files lack them."""
        import_bitsandbytes_offline()
        options = {}
        if self.train_all_weights:
            dtype = _trained_dtype(dtype)
        elif self.quantization != "none":
            empty = self.base.build_empty(config)
            trained_whole = [*head_modules(empty), *inner_poolers(empty), *self.lora.get("modules_to_save", [])]
            options = loading_options(self.quantization, dtype or torch.float32, device, trained_whole)
        base, random_weights = self.base.load(config, dtype, **options)
        keep_differentiable(base)
        return base, random_weights

    def _adapt(self, base: PreTrainedModel, random_weights: list[str], tokens: TrainedTokens) -> BuiltModel:
        """Make ``base`` ready for training: add embeddings for new tokens, and attach the adapter if there is one."""
        new_modules = self._new_modules(base, random_weights)
        if tokens.added and tokens.added[-1] >= base.config.get_text_config().vocab_size:
            # Resizing the embeddings overwrites the separate output head of models such as Flan-T5, and a new adapter
            # puts that head back. A saved adapter was trained without that repair, and so was a checkpoint whose
            # `tokens.version` is 1, so their head has to stay overwritten.
            keeps_head = self.adapter is None and tokens.version > 1
            new_modules += grow_embeddings(base, tokens.added[-1] + 1, keeps_head)
        self._apply_activation_checkpointing(base)
        if self.train_all_weights:
            return BuiltModel(base)

        import_bitsandbytes_offline()
        config: Any
        if self.adapter is None:
            config = new_lora_config(self.lora, base, self.base.kind, new_modules, tokens)
            # If replies end with a token that the base has never written, the config gets its embedding to train too.
            if tokens.end is not None and tokens.end not in end_tokens(base):
                train_end_token(config, base, tokens.end)
        else:
            config = read_adapter_config(self.adapter, self.lora, self.base.names)
        is_empty = base.device.type == "meta"
        if is_empty and peft_method(config) != "LORA":
            return BuiltModel(base)  # Many of peft's other methods read the base's weights as they are initialised.
        config.base_model_name_or_path = None  # peft fills it in, and warns if it named another place.
        config.revision = self.base.revision
        model = attach_adapter(base, config, self.base.kind, self.adapter, self.base.names)
        has_embeddings = False
        if self.adapter is not None:
            has_embeddings = load_adapter_weights(model, self.adapter, self.base.names, check_only=is_empty)

        saved_whole = getattr(config, "modules_to_save", None) or []
        # The dots make a module's name match only whole components of a weight's path.
        lost = [name for name in random_weights if not any(f".{module}." in f".{name}" for module in saved_whole)]
        if lost:
            raise InputError(
                f"Neither {self.name_or_path} nor the adapter {self.adapter} has {listing(lost, 3)}, so the "
                "weights that it was trained with are lost. Train it again with their module in modules_to_save."
            )
        return BuiltModel(model, saves_embeddings=has_embeddings)

    def _identify_base(self, base: PreTrainedModel, random_weights: list[str]) -> str:
        """Return a sample of the weights that stay frozen, and refuse an adapter that was trained on other weights."""
        new_modules = self._new_modules(base, random_weights)
        if self.train_all_weights:
            return ""
        sample = self.base.sample_weights(base, is_left_out=lambda name: is_inside(name, new_modules))
        if not self.adapter or self.allow_other_base or is_same_base(self.metadata().get(BASE_SAMPLE), sample):
            return sample
        names = self.base.names
        trained_on = read_adapter_config(self.adapter, {}, names).base_model_name_or_path
        # This explains in the message why the weights differ.
        cause = "its files have changed since" if trained_on == self.name_or_path else f"that was {trained_on}"
        if commit := self.metadata().get(BASE_COMMIT):
            cause += f"; {trained_on}@{commit} names the weights that it had"
        raise InputError(
            f"{names.adapter} is {self.adapter!r}, which was trained on a base with other weights than those of "
            f"{self.name_or_path} ({cause}). Set {names.base} to the model that it was trained on. To move the "
            "adapter to this base on purpose, set model.allow_other_base to true."
        )

    def _new_modules(self, base: PreTrainedModel, random_weights: list[str]) -> list[str]:
        """Return the modules that may start from random weights, which are a classifier's head and pooler.

        Raise ``InputError`` if any of ``random_weights`` lies outside those modules.
        """
        modules = [*head_modules(base), *inner_poolers(base)] if self.base.kind == "classifier" else []
        if missing := [name for name in random_weights if not is_inside(name, modules)]:
            raise InputError(
                f"{self.base.names.base} is {self.name_or_path!r}, whose files lack {listing(missing, 3)}. "
                "Those weights would stay random; give a model that was saved with all of them."
            )
        return modules


def _trained_dtype(base_dtype: torch.dtype | None) -> torch.dtype:
    return torch.promote_types(base_dtype or torch.float32, torch.float32)
