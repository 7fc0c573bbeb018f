"""From a module's options to its network: the base, its added tokens, and the adapter or the weights to train."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedModel

from lightning_lora.core.data_settings import ModelKind
from lightning_lora.core.text import listing
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.identity import BASE_SAMPLE, is_same_base
from lightning_lora.models import adapters
from lightning_lora.models.export import read_metadata
from lightning_lora.models.generation import end_tokens
from lightning_lora.models.loading import Pretrained, absolute_if_local, describe_kind
from lightning_lora.models.quantization import Quantization, keep_differentiable, loading_options, require_available
from lightning_lora.models.target_modules import head_modules, inner_poolers, is_inside
from lightning_lora.models.vocabulary import Tokens, grow_embeddings, train_end_token


class Built(NamedTuple):
    """A network, and the sample that identifies its frozen base. The sample is empty if all weights are trained."""

    model: PeftModel | PreTrainedModel
    base_sample: str


@dataclass(frozen=True)
class ModelBuilder:
    """The options that shape the network, with those that an adapter implies filled in."""

    base: Pretrained
    adapter: str | None
    lora: dict[str, Any]
    train_all_weights: bool
    quantization: Quantization
    activation_checkpointing: bool
    allow_other_base: bool

    @classmethod
    def resolve(
        cls,
        kind: ModelKind,
        name_or_path: str | None,
        adapter: str | None,
        lora: dict[str, Any],
        *,
        train_all_weights: bool = False,
        quantization: Quantization | None = None,
        activation_checkpointing: bool = False,
        revision: str | None = None,
        attn_implementation: str | None = None,
        allow_other_base: bool = False,
    ) -> "ModelBuilder":
        if adapter is not None:
            config = adapters.read_adapter_config(adapter, lora)
            if (theirs := adapters.adapter_kind(config) or kind) != kind:
                raise InputError(f"model.adapter is {adapter!r}, which was trained on {describe_kind(theirs)}.")
            if name_or_path in (None, config.base_model_name_or_path):
                name_or_path, revision = config.base_model_name_or_path, revision or config.revision
            quantization = quantization or read_metadata(adapter).get("quantization")
        if not name_or_path:
            raise InputError("model.model_name_or_path is not set; name a base model, such as EleutherAI/pythia-70m.")
        quantization = quantization or "none"
        require_available(quantization)
        if train_all_weights and (adapter is not None or quantization != "none"):
            other = "model.quantization" if adapter is None else "model.adapter"
            raise InputError(
                f"model.train_all_weights is set together with {other}, which needs a frozen base. Drop one. "
                "To go on from an adapter, export it merged and give that as model.model_name_or_path."
            )
        if train_all_weights and lora not in ({}, {"target_modules": "all-linear"}):  # That is in the presets.
            message = f"model.train_all_weights is set, so model.lora ({listing(lora)}) is not used."
            warnings.warn(message, InputWarning, stacklevel=1)
        base = Pretrained(absolute_if_local(name_or_path), kind, revision, attn_implementation)
        return cls(base, adapter, lora, train_all_weights, quantization, activation_checkpointing, allow_other_base)

    def options(self) -> dict[str, Any]:
        """The module's arguments that lead here, in types that load with ``weights_only=True``."""
        return {
            "model_name_or_path": self.base.name_or_path,
            "adapter": self.adapter and absolute_if_local(self.adapter),
            "lora": dict(self.lora),
            "train_all_weights": self.train_all_weights,
            "quantization": self.quantization,
            "activation_checkpointing": self.activation_checkpointing,
            "revision": self.base.revision,
            "attn_implementation": self.base.attn_implementation,
            "allow_other_base": self.allow_other_base,
        }

    def notes(self) -> dict[str, Any]:
        """What was recorded with the weights that it starts from, if they are ours and of its kind."""
        found = read_metadata(self.adapter or self.base.name_or_path)
        return found if found.get("kind", self.base.kind) == self.base.kind else {}

    def is_quantized(self, config: PreTrainedConfig) -> bool:
        return self.quantization != "none" or getattr(config, "quantization_config", None) is not None

    def try_out(self, config: PreTrainedConfig, tokens: Tokens) -> None:
        """Raise what :meth:`build` would, as far as that is known without the weights."""
        if self.train_all_weights and self.is_quantized(config):
            raise InputError(f"model.train_all_weights is set, and {self.base.name_or_path} is quantised. Drop it.")
        self._complete(self.base.empty(config), [], tokens)

    def build(self, config: PreTrainedConfig, tokens: Tokens, dtype: torch.dtype, device: torch.device) -> Built:
        """Load the network. Frozen weights are in ``dtype``, and trained ones in float32 at least."""
        base, random_weights = self.load_base(config, dtype, device)
        sample = self._checked_sample(base, random_weights)
        return Built(self._complete(base, random_weights, tokens), sample)

    def frozen(self, base: PreTrainedModel, random_weights: list[str], tokens: Tokens) -> Built:
        """Prepare what :meth:`load_base` gave for evaluation alone, with the saved adapter if there is one."""
        sample = self._checked_sample(base, random_weights)
        model = base if self.adapter is None else self._complete(base, random_weights, tokens)
        return Built(model.requires_grad_(False).eval(), sample)

    def load_base(
        self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device
    ) -> tuple[PreTrainedModel, list[str]]:
        """Also the names of the weights that its files lack."""
        options = {}
        if self.train_all_weights:
            dtype = torch.promote_types(dtype, torch.float32)
        elif self.quantization != "none":
            empty = self.base.empty(config)
            trained_whole = [*head_modules(empty), *inner_poolers(empty), *self.lora.get("modules_to_save", [])]
            options = loading_options(self.quantization, dtype, device, trained_whole)
        base, random_weights = self.base.load(config, dtype, **options)
        keep_differentiable(base)
        return base, random_weights

    def _complete(
        self, base: PreTrainedModel, random_weights: list[str], tokens: Tokens
    ) -> PeftModel | PreTrainedModel:
        new_modules = self._new_modules(base, random_weights)
        if tokens.added and tokens.added[-1] >= base.config.get_text_config().vocab_size:
            keeps_head = self.adapter is None and tokens.layout > 1
            new_modules += grow_embeddings(base, tokens.added[-1] + 1, keeps_head)
        if self.activation_checkpointing:
            if not base.supports_gradient_checkpointing:
                raise InputError(f"model.activation_checkpointing is set, and {type(base).__name__} has none. Drop it.")
            base.activation_checkpointing_enable({"use_reentrant": False})
        if self.train_all_weights:
            return base

        config: Any
        if self.adapter is None:
            config = adapters.new_config(self.lora, base, self.base.kind, new_modules, tokens)
            if tokens.end is not None and tokens.end not in end_tokens(base):
                train_end_token(config, base, tokens.end)
        else:
            config = adapters.read_adapter_config(self.adapter, self.lora)
        if base.device.type == "meta" and adapters.method_of(config) != "LORA":
            return base  # Many of the other methods compute with the base's weights as they start.
        config.base_model_name_or_path = None  # peft fills it in, and warns if it named another place.
        config.revision = self.base.revision
        model = adapters.attach(base, config, self.base.kind, self.adapter)
        saved_whole = getattr(config, "modules_to_save", None) or []
        if lost := [name for name in random_weights if not any(f".{part}." in f".{name}" for part in saved_whole)]:
            raise InputError(
                f"Neither {self.base.name_or_path} nor the adapter {self.adapter} has {listing(lost, 3)}, so the "
                "weights that it was trained with are lost. Train it again with their module in modules_to_save."
            )
        return model

    def _checked_sample(self, base: PreTrainedModel, random_weights: list[str]) -> str:
        """Return the sample of the weights that stay frozen, and refuse an adapter that was trained on others."""
        new_modules = self._new_modules(base, random_weights)
        if self.train_all_weights:
            return ""
        sample = self.base.sample(base, left_out=lambda name: is_inside(name, new_modules))
        if self.adapter and not (self.allow_other_base or is_same_base(self.notes().get(BASE_SAMPLE), sample)):
            trained_on = adapters.read_adapter_config(self.adapter, {}).base_model_name_or_path
            then = "its files have changed since" if trained_on == self.base.name_or_path else f"that was {trained_on}"
            raise InputError(
                f"model.adapter is {self.adapter!r}, which was trained on a base with other weights than those of "
                f"{self.base.name_or_path} ({then}). Set model.model_name_or_path to the model that it was trained "
                "on. To move the adapter to this base on purpose, set model.allow_other_base to true."
            )
        return sample

    def _new_modules(self, base: PreTrainedModel, random_weights: list[str]) -> list[str]:
        """A classifier's head with its pooler. No other weight may be missing."""
        modules = [*head_modules(base), *inner_poolers(base)] if self.base.kind == "classifier" else []
        if missing := [name for name in random_weights if not is_inside(name, modules)]:
            raise InputError(
                f"model.model_name_or_path is {self.base.name_or_path!r}, whose files lack {listing(missing, 3)}. "
                "Those weights would stay random; give a model that was saved with all of them."
            )
        return modules
