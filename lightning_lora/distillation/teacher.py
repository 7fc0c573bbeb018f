"""The frozen model that a student learns from."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.text import listing
from lightning_lora.errors import InputError
from lightning_lora.models import adapters
from lightning_lora.models.builder import ModelBuilder
from lightning_lora.models.export import read_metadata
from lightning_lora.models.lm_head import Head, HeadSplit
from lightning_lora.models.loading import absolute_if_local
from lightning_lora.models.onednn import use_onednn
from lightning_lora.models.quantization import Quantization
from lightning_lora.models.tokenizer import load_tokenizer
from lightning_lora.models.vocabulary import Tokens, added_tokens

_OPTIONS = {
    "model.model_name_or_path": "model.teacher",
    "model.adapter": "model.teacher_adapter",
    "model.quantization": "model.teacher_quantization",
}


class Teacher:
    """No ``nn.Module``, so that it stays out of its student's parameters, modes, checkpoints and DDP wrapper.

    Attributes:
        model: There once it is loaded.
        base_sample: Identifies its base, once it is loaded.
    """

    model: Any
    base_sample: str

    def __init__(
        self, name: str | None, adapter: str | None, quantization: Quantization | None, allow_other_base: bool
    ) -> None:
        self._name, self._adapter = (path and absolute_if_local(os.fspath(path)) for path in (name, adapter))
        self._quantization, self._dtype = quantization, torch.float32
        self._allow_other_base = allow_other_base

    @cached_property
    def recipe(self) -> ModelBuilder:
        """Not at once: a student that is only exported or asked has no need of its teacher, which may have moved."""
        name, adapter = self._name, self._adapter
        if not name and adapter is None:
            raise InputError("model.teacher is not set; name a model, or the folder of an adapter.")
        if adapter is None and name and (Path(name) / "adapter_config.json").is_file():
            name, adapter = None, name
        with _naming_the_teacher():
            return ModelBuilder.resolve(
                "causal", name, adapter, {}, quantization=self._quantization, allow_other_base=self._allow_other_base
            )

    @cached_property
    def config(self) -> PreTrainedConfig:
        with _naming_the_teacher():
            return self.recipe.base.config()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        adapter = self.recipe.adapter
        has_own = adapter is not None and (Path(adapter) / "tokenizer_config.json").is_file()
        return load_tokenizer(str(adapter), "model.teacher_adapter") if has_own else self._base_tokenizer

    @property
    def is_loaded(self) -> bool:
        return hasattr(self, "model")

    @property
    def head(self) -> Head:
        return self._readout.head(self.model)

    @property
    def base(self) -> Any:
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    def options(self) -> dict[str, Any]:
        """The student's arguments that lead here."""
        return {"teacher": self._name, "teacher_adapter": self._adapter, "teacher_quantization": self._quantization}

    @property
    def identity(self) -> list[str | None]:
        """Its names without their folders, which may move, and the fingerprint of weights that were trained here."""
        paths = self.recipe.base.name_or_path, self.recipe.adapter or ""
        return [*(Path(path).name for path in paths), self.recipe.notes().get("model_fingerprint")]

    @cached_property
    def adapter_fingerprint(self) -> str | None:
        """A digest of its adapter's weights, if it has an adapter."""
        adapter = self.recipe.adapter
        weights = load_file(Path(adapter, adapters.WEIGHTS)) if adapter else {}
        return adapter and fingerprint(*(weights[name] for name in sorted(weights)))

    def data_settings(self) -> DataSettings:
        """The settings that the teacher was tuned with, if that was done here."""
        source = self._adapter or self._name
        return DataSettings.of(read_metadata(source) if source else {})

    def unloaded(self) -> "Teacher":
        other = copy.copy(self)
        vars(other).pop("model", None)
        return other

    def check(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Refuse, without its weights, a teacher that cannot be built or whose ids mean other tokens."""
        ours, theirs = tokenizer.get_vocab(), self.tokenizer.get_vocab()
        if ours != theirs:
            differing = sorted(token for token in ours | theirs if ours.get(token) != theirs.get(token))
            raise InputError(
                f"model.teacher is {self.recipe.adapter or self.recipe.base.name_or_path!r}, whose tokenizer has "
                f"{len(theirs):,} tokens to the student's {len(ours):,}, and differs in "
                f"{listing(map(repr, differing), 3)}. Choose a teacher and a student with one tokenizer."
            )
        if self.recipe.adapter is not None:
            with _naming_the_teacher(), torch.random.fork_rng(devices=[]):
                self.recipe.try_out(self.config, Tokens(self._added_tokens))

    def can_share(self, student: ModelBuilder) -> bool:
        """Whether both have one base, which neither changes."""
        ours = self.recipe
        is_same = (ours.base.name_or_path, ours.base.revision) == (student.base.name_or_path, student.base.revision)
        is_frozen = not student.train_all_weights and all(map(_leaves_the_base, (ours.adapter, student.adapter)))
        is_frozen &= student.lora.get("init_lora_weights", True) in adapters.BASE_PRESERVING_INITS
        return is_same and is_frozen and ours.quantization == student.quantization and not self._added_tokens

    def load(self, dtype: torch.dtype, device: torch.device, shared: PeftModel | None) -> None:
        """``shared`` is a student whose base's layers serve this model too."""
        self._dtype = dtype
        with _naming_the_teacher(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            if shared is None:
                base, random_weights = self.recipe.load_base(self.config, dtype, device)
            else:
                base, random_weights = _on_layers_of(shared, self.recipe.base.empty(self.config)), []
            model, self.base_sample = self.recipe.frozen(base, random_weights, Tokens(self._added_tokens))
        use_onednn(model)
        self.model, ids = model, torch.arange(4, device=model.device)[None]
        with self._autocast():
            self._readout = HeadSplit.tried(
                model, self._logits, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            )

    def to(self, device: torch.device) -> None:
        if any(parameter.device != device for parameter in self.model.parameters()):
            with torch.inference_mode(False):
                self.model.to(device)

    @torch.no_grad()
    def hidden_states(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self._readout.hidden_states(self.model, self._logits, inputs)

    def _logits(self, **inputs: Tensor) -> Tensor:
        with self._autocast():
            return self.model(**inputs, use_cache=False).logits

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.model.device.type, self._dtype) if self._dtype.itemsize == 2 else nullcontext()

    @cached_property
    def _base_tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.recipe.base.name_or_path, "model.teacher", self.recipe.base.revision)

    @cached_property
    def _added_tokens(self) -> list[int]:
        return list(added_tokens(self.tokenizer, len(self._base_tokenizer), self.config))


def _leaves_the_base(adapter: str | None) -> bool:
    """An adapter may bring embeddings of its own, and PiSSA and its like start by changing the base."""
    if adapter is None:
        return True
    config = adapters.read_adapter_config(adapter, {})
    if not isinstance(config, LoraConfig) or config.init_lora_weights not in adapters.BASE_PRESERVING_INITS:
        return False
    with safe_open(Path(adapter) / adapters.WEIGHTS, "pt") as file:
        return all(".lora_" in name for name in file.keys())  # noqa: SIM118 (it is no mapping)


def _on_layers_of(student: PeftModel, empty: PreTrainedModel) -> PreTrainedModel:
    """``empty`` with the student's frozen layers in place of its own, so that it can take another adapter."""
    loaded = student.get_base_model()
    for name, part in list(empty.named_modules()):
        theirs: Any = loaded.get_submodule(name)
        theirs = getattr(theirs, "original_module", getattr(theirs, "base_layer", theirs))
        own = [key for key, _ in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))]
        if own and not any(part.children()):
            empty.set_submodule(name, theirs)
        else:
            for key in own:
                setattr(part, key, getattr(theirs, key))
    for note in ("generation_config", "is_loaded_in_4bit", "is_loaded_in_8bit"):
        if hasattr(loaded, note):
            setattr(empty, note, getattr(loaded, note))
    return empty


@contextmanager
def _naming_the_teacher() -> Iterator[None]:
    """The code that builds a model names the student's options."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for students, teachers in _OPTIONS.items():
            message = message.replace(students, teachers)
        raise InputError(message) from error
