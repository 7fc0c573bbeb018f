"""The frozen model that a student learns from."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.compat.peft import frozen_layer, quantization_flags
from lightning_lora.core.data_settings import DataSettings, max_tokens
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.text import listing
from lightning_lora.devices.capabilities import CPU, forked_random_state
from lightning_lora.errors import InputError
from lightning_lora.gradients.identity import is_same_base
from lightning_lora.models.adapters import BASE_PRESERVING_INITS, WEIGHTS_FILE, read_adapter_config
from lightning_lora.models.batch_layouts import causal_attention_mask
from lightning_lora.models.builder import PretrainedBuilder
from lightning_lora.models.hub import model_metadata
from lightning_lora.models.lm_head import Head, HeadSplit
from lightning_lora.models.loading import absolute_if_local
from lightning_lora.models.modes import autocast_to, without_waiting
from lightning_lora.models.onednn import use_onednn
from lightning_lora.models.option_names import OptionNames
from lightning_lora.models.quantization import Quantization
from lightning_lora.models.tokenizer import load_tokenizer
from lightning_lora.models.vocabulary import TrainedTokens, added_tokens

_OPTIONS = OptionNames("model.teacher", "model.teacher_adapter", "model.teacher_quantization")


class Teacher:
    """A frozen causal language model, which is loaded on demand.

    It is not an ``nn.Module``, so that it stays out of its student's parameters, modes, checkpoints and DDP wrapper. A
    pickled or copied teacher has no weights, and loads them again.

    Args:
        name: A name on the Hugging Face Hub, a model's folder, or an adapter's folder.
        adapter: A peft adapter folder for the base that ``name`` gives.
        quantization: How to quantise the base. By default as the adapter's run did.
        allow_other_base: Accept an adapter that was trained on a base with other weights.

    Attributes:
        model: The network. It exists once :meth:`load` has run.
        base_sample: A sample of weights that identifies the base. It exists once :meth:`load` has run.
    """

    model: Any
    base_sample: str

    def __init__(
        self, name: str | None, *, adapter: str | None, quantization: Quantization | None, allow_other_base: bool
    ) -> None:
        self._name = name and absolute_if_local(os.fspath(name))
        self._adapter = adapter and absolute_if_local(os.fspath(adapter))
        self._quantization = quantization
        self._allow_other_base = allow_other_base
        self._dtype = torch.float32
        self._head_split = HeadSplit()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}

    @cached_property
    def builder(self) -> PretrainedBuilder:
        """The teacher's builder. It is made late, so that a student can be exported after its teacher has moved."""
        name, adapter = self._name, self._adapter
        if not name and adapter is None:
            raise InputError("model.teacher is not set; name a model, or the folder of an adapter.")
        if adapter is None and name and (Path(name) / "adapter_config.json").is_file():
            name, adapter = None, name
        return PretrainedBuilder.from_options(
            "causal",
            name,
            adapter=adapter,
            quantization=self._quantization,
            allow_other_base=self._allow_other_base,
            names=_OPTIONS,
        )

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The base model's configuration."""
        return self.builder.load_config()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The adapter's tokenizer if it has one, or else the base model's."""
        adapter = self.builder.adapter
        if adapter is not None and (Path(adapter) / "tokenizer_config.json").is_file():
            return load_tokenizer(adapter, _OPTIONS.adapter)
        return self._base_tokenizer

    @property
    def is_loaded(self) -> bool:
        """Whether the weights have been loaded."""
        return hasattr(self, "model")

    @property
    def head(self) -> Head:
        """The output head, which maps :meth:`hidden_states` to logits."""
        return self._head_split.head(self.model)

    def hyperparameters(self) -> dict[str, Any]:
        """Return the arguments of ``Distiller`` that lead to this teacher."""
        return {"teacher": self._name, "teacher_adapter": self._adapter, "teacher_quantization": self._quantization}

    def identity(self) -> dict[str, Any]:
        """Return the record by which a later run recognises this teacher, which has to be loaded.

        The record's ``names`` are the base's and the adapter's names without their parent folders, which may move, and
        the fingerprint of the weights if this package trained them.
        """
        paths = self.builder.name_or_path, self.builder.adapter or ""
        names = [*(Path(path).name for path in paths), self.builder.metadata().get("model_fingerprint")]
        return {"base": self.base_sample, "adapter": self._adapter_fingerprint, "names": names}

    def has_weights_of(self, identity: Mapping[str, Any]) -> bool:
        """Return whether an earlier :meth:`identity` describes this teacher's weights, under whatever name."""
        return identity["adapter"] == self._adapter_fingerprint and is_same_base(identity["base"], self.base_sample)

    def data_settings(self) -> DataSettings:
        """Return the settings that the teacher was tuned with, if this package tuned it."""
        source = self._adapter or self._name
        return DataSettings.of(model_metadata(source) if source else {})

    def vocabulary_difference(self, tokenizer: PreTrainedTokenizerBase) -> str | None:
        """Return a clause on how the teacher's tokens differ from those of ``tokenizer``, or ``None`` if they agree."""
        student_ids, teacher_ids = tokenizer.get_vocab(), self.tokenizer.get_vocab()
        if student_ids == teacher_ids:
            return None
        tokens = student_ids | teacher_ids
        differing = sorted(token for token in tokens if student_ids.get(token) != teacher_ids.get(token))
        return (
            f"model.teacher is {self.builder.adapter or self.builder.name_or_path!r}, whose tokenizer has "
            f"{len(teacher_ids):,} tokens to the student's {len(student_ids):,}, and differs in "
            f"{listing(map(repr, differing), 3)}"
        )

    def check(self, max_length: int | None, is_sharded: bool) -> None:
        """Raise ``InputError`` if the teacher cannot be built or does not suit the run. This loads no weights.

        Args:
            max_length: The most tokens in a row that the teacher has to read, if that is known.
            is_sharded: Whether the teacher will be sharded.
        """
        if self.builder.adapter is not None:
            with torch.random.fork_rng(devices=[]):  # The check must not change the run's random numbers.
                self.builder.check(self.config, TrainedTokens(self._added_tokens))
        limit = max_tokens(self.config)
        if limit is not None and max_length is not None and max_length > limit:
            raise InputError(f"data.max_length is {max_length}, and the teacher has {limit} positions. Lower it.")
        if is_sharded and self.builder.is_quantized(self.config):
            raise InputError(
                "A quantised teacher does not work with ModelParallelStrategy. Set trainer.strategy to ddp."
            )

    def can_share_base(self, student: PretrainedBuilder) -> bool:
        """Return whether teacher and student have the same base and neither changes it, so one copy serves both."""
        own = self.builder
        return (
            (own.name_or_path, own.base.revision) == (student.name_or_path, student.base.revision)
            and own.quantization == student.quantization
            and not student.train_all_weights
            and not student.changes_base
            and _preserves_base(own.adapter)
            and _preserves_base(student.adapter)
            and not self._added_tokens
        )

    def load(self, dtype: torch.dtype, device: torch.device, shared: PeftModel | None) -> None:
        """Load the weights in ``dtype``. If ``shared`` is a student's network, use its frozen layers as the base."""
        self._build(dtype, device, shared)
        self._prepare(dtype)

    def load_sharded(self, dtype: torch.dtype, shard: Callable[[nn.Module], None]) -> None:
        """Map the weights from their files, and have ``shard`` copy this process's part of them in ``dtype``."""
        self._build(None, CPU, None)
        with torch.inference_mode(False):
            shard(self.model)
        self._prepare(dtype)

    def to(self, device: torch.device) -> None:
        """Move the weights to ``device``, unless they are there already."""
        if any(parameter.device != device for parameter in self.model.parameters()):
            with torch.inference_mode(False):
                self.model.to(device)

    @torch.no_grad()
    def hidden_states(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the input of the output head, ``(rows, tokens, width)``."""
        return self._head_split.hidden_states(self.model, self._logits, inputs)

    def _build(self, dtype: torch.dtype | None, device: torch.device, shared: PeftModel | None) -> None:
        with torch.inference_mode(False), forked_random_state(device), device:
            if shared is None:
                base, random_weights = self.builder.load_base(self.config, dtype, device)
            else:
                base = _share_layers(shared, self.builder.base.build_empty(self.config))
                random_weights = []
            built = self.builder.build_frozen(base, random_weights, TrainedTokens(self._added_tokens))
        self.model = built.model
        self.base_sample = built.base_sample

    def _prepare(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        use_onednn(self.model)
        # A trial pass on four tokens shows whether the output head can be applied apart from the rest of the model.
        ids = torch.arange(4, device=self.model.device)[None]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        with autocast_to(dtype, self.model):
            self._head_split = HeadSplit.detect(self.model, self._logits, inputs)

    def _logits(self, **inputs: Tensor) -> Tensor:
        mask = causal_attention_mask(inputs["attention_mask"])
        with autocast_to(self._dtype, self.model), without_waiting(self.model):
            return self.model(input_ids=inputs["input_ids"], attention_mask=mask, use_cache=False).logits

    @cached_property
    def _adapter_fingerprint(self) -> str | None:
        if not self.builder.adapter:
            return None
        weights = load_file(Path(self.builder.adapter, WEIGHTS_FILE))
        return fingerprint(*(weights[name] for name in sorted(weights)))

    @cached_property
    def _base_tokenizer(self) -> PreTrainedTokenizerBase:
        return self.builder.load_tokenizer()

    @cached_property
    def _added_tokens(self) -> list[int]:
        return added_tokens(self.tokenizer, len(self._base_tokenizer), self.config)


def _preserves_base(adapter: str | None) -> bool:
    """Return whether loading the adapter leaves its base unchanged.

    An adapter changes its base if it brings embeddings of its own, or has an initialisation such as PiSSA.
    """
    if adapter is None:
        return True
    config = read_adapter_config(adapter, {})
    if not isinstance(config, LoraConfig) or config.init_lora_weights not in BASE_PRESERVING_INITS:
        return False
    with safe_open(Path(adapter) / WEIGHTS_FILE, "pt") as file:
        return all(".lora_" in name for name in file.keys())  # noqa: SIM118 (the file is not a mapping)


def _share_layers(student: PeftModel, empty: PreTrainedModel) -> PreTrainedModel:
    """Return ``empty``, a model on the meta device, with the student's frozen layers in place of its own.

    The result has none of the student's adapter, so it can take the teacher's.
    """
    loaded: Any = student.get_base_model()
    for name, part in list(empty.named_modules()):
        shared = frozen_layer(loaded.get_submodule(name))
        tensor_names = [key for key, _ in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))]
        # A layer without submodules is shared whole. Of any other module, only its own tensors are shared.
        if tensor_names and not any(part.children()):
            empty.set_submodule(name, shared)
        else:
            for key in tensor_names:
                setattr(part, key, getattr(shared, key))
    empty.generation_config = loaded.generation_config
    for flag, value in quantization_flags(loaded).items():
        setattr(empty, flag, value)
    return empty
