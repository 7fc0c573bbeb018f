"""Loading a base model of any kind. Code that comes with a model is never run."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file

import lightning_lora.cat.models  # noqa: F401 (this registers the package's own architectures with transformers)
from lightning_lora.compat.transformers import load_state_dict
from lightning_lora.core.data_settings import ModelKind, head_classes
from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError
from lightning_lora.gradients.identity import is_unquantized, sample_tensors
from lightning_lora.models.hub import explain_failure, split_revision
from lightning_lora.models.option_names import MODEL_OPTIONS, OptionNames

_AUTO_CLASSES: dict[ModelKind, Any] = {
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classifier": transformers.AutoModelForSequenceClassification,
}
_KIND_NAMES: dict[ModelKind, str] = {
    "causal": "a causal language model",
    "seq2seq": "a sequence-to-sequence model",
    "classifier": "a classifier",
}
_PRESETS: dict[ModelKind, str] = {
    "causal": "--config finetune (LoRACausalLM)",
    "seq2seq": "--config seq2seq (LoRASeq2SeqLM)",
    "classifier": "--config classify (LoRAClassifier)",
}


@dataclass(frozen=True)
class BaseModelLoader:
    """Loads a pretrained base model, and explains failures in terms of the user's options.

    Attributes:
        name_or_path: A name on the Hugging Face Hub, or a folder.
        kind: The task to load the model for.
        revision: The branch, tag or commit on the Hub.
        attn_implementation: The attention implementation to ask transformers for.
        names: The options to name in errors.
    """

    name_or_path: str
    kind: ModelKind
    revision: str | None = None
    attn_implementation: str | None = None
    names: OptionNames = MODEL_OPTIONS

    def load_config(self) -> PreTrainedConfig:
        """Return the model's configuration. Raise ``InputError`` if the architecture is of another ``kind``."""
        folder = Path(self.name_or_path)
        if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
            raise InputError(
                f"{self.names.base} is {self.name_or_path!r}, which is an adapter. Pass it as {self.names.adapter}."
            )
        with self._explaining_errors():
            config = AutoConfig.from_pretrained(self.name_or_path, revision=self.revision, trust_remote_code=False)
        if self.kind not in (kinds := _supported_kinds(config)):
            fix = f"Use {' or '.join(_PRESETS[kind] for kind in kinds)}, or name" if kinds else "Name"
            raise InputError(
                f"{self.names.base} is {self.name_or_path!r}, a {config.model_type} model, which is not "
                f"{_KIND_NAMES[self.kind]}. {fix} another model."
            )
        return config

    def build_empty(self, config: PreTrainedConfig) -> PreTrainedModel:
        """Return the architecture on the meta device, so that options can be checked before weights are loaded."""
        try:
            with torch.device("meta"):
                model = _AUTO_CLASSES[self.kind].from_config(copy.deepcopy(config), **self._options())
        except (ValueError, ImportError, OSError) as error:
            if self.attn_implementation is None:
                raise
            raise InputError(
                f"model.attn_implementation is {self.attn_implementation!r}, which cannot be used here. Leave it out, "
                f"or give sdpa or eager. transformers said: {first_line(error)}"
            ) from error
        return model

    def load(
        self, config: PreTrainedConfig, dtype: torch.dtype | None, **options: Any
    ) -> tuple[PreTrainedModel, list[str]]:
        """Return the model, and the names of the weights that are random because its files have none that fit.

        With no ``dtype``, the weights keep the type that they are stored in, and on the CPU stay mapped from the files.
        """
        config = copy.deepcopy(config)
        if dtype is None:
            config.dtype = None  # transformers would otherwise believe the configuration, and not the files.
        with self._explaining_errors(), _without_load_report():
            model, report = _AUTO_CLASSES[self.kind].from_pretrained(
                self.name_or_path,
                config=config,
                revision=self.revision,
                dtype=dtype or "auto",
                use_kernels=False,  # On CUDA, transformers would otherwise fetch kernels from the Hub and run them.
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **self._options(),
                **options,
            )
        return model, sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})

    def sample_weights(self, model: PreTrainedModel, is_left_out: Callable[[str], bool]) -> str:
        """Return a sample of weights that identifies ``model``. ``is_left_out`` excludes parameters by name.

        The values of a layer that was quantised as it was loaded come from the files, since its own are too coarse.
        """
        parameters = model.named_parameters()
        weights: dict[str, Tensor] = {name: tensor for name, tensor in parameters if not is_left_out(name)}
        prefix = f"{model.base_model_prefix}."
        quantized = {name.removeprefix(prefix): name for name, tensor in weights.items() if not is_unquantized(tensor)}
        files = self._weight_files() if quantized else []
        for path in files:
            # The tensors are memory-mapped, so only the values that are used are read.
            for key, tensor in load_state_dict(str(path)).items():
                if (name := quantized.get(key.removeprefix(prefix))) is not None:
                    weights[name] = tensor
        return sample_tensors(weights.items())

    def commit(self) -> str | None:
        """Return the commit of a model that has been fetched from the Hub, and ``None`` for a folder."""
        if Path(self.name_or_path).is_dir():
            return None
        config = try_to_load_from_cache(self.name_or_path, CONFIG_NAME, revision=self.revision)
        return Path(config).parent.name if isinstance(config, str) else None  # The cache has a folder for each commit.

    def _weight_files(self) -> list[Path]:
        config = cached_file(self.name_or_path, CONFIG_NAME, revision=self.revision, local_files_only=True)
        folder = Path(config or "").parent
        return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))

    def _options(self) -> dict[str, Any]:
        chosen = {} if self.attn_implementation is None else {"attn_implementation": self.attn_implementation}
        return {"trust_remote_code": False, **chosen}

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            revision = "" if self.revision is None else f" at model.revision {self.revision!r}"
            fix = "Give a folder that save_pretrained wrote, or the name of a model on the Hugging Face Hub."
            raise InputError(
                f"{self.names.base} is {self.name_or_path!r}, which could not be loaded{revision}. "
                + explain_failure(error, self.name_or_path, fix)
            ) from error


def describe_kind(kind: ModelKind) -> str:
    """Return the end of an error message that names this kind of model, and the preset and class that take it."""
    return f"{_KIND_NAMES[kind]}. Use {_PRESETS[kind]}"


def saved_kind(name_or_path: str) -> ModelKind:
    """Return the kind that a whole model was saved as.

    A model whose configuration cannot be read counts as causal. The error is reported later, when the model is loaded.
    """
    try:
        name, revision = split_revision(absolute_if_local(name_or_path))
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError):
        return "causal"
    if head_classes(config) is not None:
        return "classifier"
    return "seq2seq" if "seq2seq" in _supported_kinds(config) else "causal"


def base_dtype(precision: str) -> torch.dtype:
    """Return the dtype of frozen weights under the Trainer's ``precision``, whatever they were stored in."""
    types = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
    return types.get(precision.partition("-")[0], torch.float32)


def require_usable_attention(chosen: str | None, dtype: torch.dtype, precision: str) -> None:
    """Raise ``InputError`` if the chosen attention is FlashAttention, and the Trainer's precision has over 16 bits."""
    if chosen is not None and "flash" in chosen and dtype.itemsize > 2:
        raise InputError(
            f"model.attn_implementation is {chosen!r}, which needs 16 bits, and trainer.precision is {precision}. "
            "Set that to bf16-mixed, or leave model.attn_implementation out."
        )


@contextmanager
def portable_attention(model: Any, chosen: str | None) -> Iterator[None]:
    """Use eager attention while on the CPU. The ``chosen`` kind may be FlashAttention, which runs only on a GPU."""
    with ExitStack() as undo:
        if chosen and model.device.type == "cpu":
            model.set_attn_implementation("eager")
            undo.callback(model.set_attn_implementation, chosen)
        yield


def absolute_if_local(name_or_path: str) -> str:
    """Return a local folder as an absolute path, which works from any working directory, and a Hub name as it is."""
    path = Path(name_or_path).expanduser()
    return str(path.absolute()) if path.is_dir() else str(name_or_path)


def _supported_kinds(config: PreTrainedConfig) -> list[ModelKind]:
    """Return the tasks that this architecture can be loaded for."""
    family = type(config)
    # transformers also lists encoders such as BERT as causal models, but they are causal only with `is_decoder`.
    is_encoder = family in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    fits: dict[ModelKind, bool] = {
        "causal": family in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (is_encoder or config.is_encoder_decoder),
        "seq2seq": family in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and config.is_encoder_decoder,
        "classifier": family in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    }
    return [kind for kind, does_fit in fits.items() if does_fit]


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Silence transformers' warning about new weights. The caller either trains those or refuses the model."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
