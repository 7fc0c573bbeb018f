"""Reading a saved peft adapter, and attaching an adapter to a base model."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import ModulesToSaveWrapper
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from lightning_lora.compat.peft import drops_bias_of_trained_tokens
from lightning_lora.core.data_settings import ModelKind
from lightning_lora.core.text import first_line, listing
from lightning_lora.errors import InputError
from lightning_lora.models.lora_options import TASK_TYPES, require_consistent_options
from lightning_lora.models.option_names import MODEL_OPTIONS, OptionNames
from lightning_lora.models.target_modules import describe_linear_layers

WEIGHTS_FILE = "adapter_model.safetensors"
BASE_PRESERVING_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of ``init_lora_weights`` that leave the base's weights unchanged. PiSSA, for one, changes them."""

_MODEL_CLASSES: dict[ModelKind, Mapping[str, str]] = {
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "classifier": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
_UNSUPPORTED_METHODS = {
    "POLY": "needs a task id for each row",
    "MULTITASK_PROMPT_TUNING": "needs a task id for each row",
    "XLORA": "mixes adapters from other folders",
}
_USE_OWN_MODULE = "Load it in a LightningModule of your own, and give its Trainer InfluenceScoring."


def adapter_kind(config: PeftConfig) -> ModelKind | None:
    """Return the kind of model that an adapter was trained on, from its task type or else its recorded model class."""
    if config.task_type is None:
        name = (config.auto_mapping or {}).get("base_model_class")
        return next((kind for kind, classes in _MODEL_CLASSES.items() if name in classes.values()), None)
    return next((kind for kind, task in TASK_TYPES.items() if task == config.task_type), None)


def peft_method(config: PeftConfig) -> str:
    """Return peft's name for the adapter's method, such as ``LORA`` or ``IA3``."""
    return str(getattr(config.peft_type, "value", config.peft_type))


def read_adapter_config(folder: str, options: Mapping[str, Any], names: OptionNames = MODEL_OPTIONS) -> PeftConfig:
    """Return the configuration of the adapter in ``folder``, set up for further training.

    Args:
        folder: A folder that peft's ``save_pretrained`` wrote.
        options: The user's LoRA options. They may repeat the adapter's settings, and may change only its dropout.
        names: The options to name in errors.
    """
    subject = f"{names.adapter} is {folder!r}"
    for name in ("adapter_config.json", WEIGHTS_FILE):
        if not (Path(folder) / name).is_file():
            problem = f"has no {name}" if Path(folder).is_dir() else "is not a folder"
            raise InputError(
                f"{subject}, which {problem}. Give a folder that peft's save_pretrained wrote in the safetensors "
                "format, such as a run's adapter/."
            )
    try:
        config = PeftConfig.from_pretrained(folder)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{subject}, whose settings are damaged: {first_line(error)}") from error
    if reason := _UNSUPPORTED_METHODS.get(peft_method(config)):
        raise InputError(f"{subject}, a {peft_method(config)} adapter, which {reason}. {_USE_OWN_MODULE}")
    if config.task_type not in (None, *TASK_TYPES.values()):
        raise InputError(f"{subject}, whose task_type is {config.task_type}. {_USE_OWN_MODULE}")

    # For prompt learning, peft saves the prompt that the encoder produced, and not the encoder. It applies that saved
    # prompt only in inference mode. Every other adapter has inference mode off, so that its weights are trainable.
    config.inference_mode = config.is_prompt_learning
    if isinstance(config, LoraConfig):
        require_consistent_options(options, config, folder)
        config.lora_dropout = options.get("lora_dropout", config.lora_dropout)
    return config


def attach_adapter(
    base: PreTrainedModel, config: Any, kind: ModelKind, folder: str | None, names: OptionNames
) -> PeftModel:
    """Return ``base`` with a newly initialised adapter. Errors name ``folder``, if ``config`` is from one."""
    if base.device.type == "meta":
        config.init_lora_weights = True  # Initialisations such as PiSSA would read the base's weights.
    if config.is_prompt_learning:  # peft applies a prompt only if it knows the task.
        config.task_type = TASK_TYPES[kind]
    model = _get_peft_model(base, config, folder, names)
    if drops_bias_of_trained_tokens(model):
        raise InputError(
            "The adapter trains some tokens of an output head that has a bias, and this version of peft would leave "
            'the bias out. Run `pip install "peft>=0.22"`, or put the head in model.lora.modules_to_save.'
        )

    if config.is_prompt_learning:
        # A saved prompt is set up in inference mode, which freezes it, so it and any head are made trainable again.
        heads = [layer.modules_to_save for layer in model.modules() if isinstance(layer, ModulesToSaveWrapper)]
        for part in (model.prompt_encoder, *heads):
            part.requires_grad_()
    for parameter in model.parameters():
        if parameter.requires_grad:  # peft leaves a module that is trained whole in the base's dtype.
            parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float32))
    return model


def load_adapter_weights(model: PeftModel, folder: str, names: OptionNames, *, check_only: bool) -> bool:
    """Load a saved adapter's weights into ``model``, and return whether they include the model's embeddings.

    With ``check_only``, as for a model on the meta device, the names and shapes are checked and nothing is loaded.
    """
    weights = _read_matching_weights(model, folder, names)
    if check_only:
        return False
    set_peft_model_state_dict(model, weights)
    without_embeddings = get_peft_model_state_dict(model, save_embedding_layers=False)
    return len(weights) > len(without_embeddings)


def require_differentiable(model: PeftModel, folder: str | None) -> None:
    """Raise ``InputError`` unless a forward and a backward pass on a few tokens succeed.

    peft builds some adapters that then need more inputs than tokens, or that fail on this architecture.
    """
    if torch.is_inference_mode_enabled():  # Nothing that is built in inference mode can be differentiated.
        return
    ids = torch.arange(4, device=model.device)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder and model.can_generate():
        inputs["decoder_input_ids"] = ids
    elif model.config.is_encoder_decoder:  # An encoder-decoder classifier reads the state of the end token.
        ids[0, -1] = model.config.eos_token_id
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        torch.autograd.grad(model(**inputs).logits.sum(), trained, allow_unused=True)
    except (ValueError, TypeError, AttributeError, LookupError, RuntimeError) as error:
        raise _unusable_adapter_error(folder, model.active_peft_config, error, MODEL_OPTIONS) from error


def _get_peft_model(base: PreTrainedModel, config: Any, folder: str | None, names: OptionNames) -> PeftModel:
    """Call peft's ``get_peft_model``, and turn its refusals into errors that name the option."""
    layers = describe_linear_layers(base)  # peft changes the base in place, even if it then fails.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="fan_in_fan_out is set to")  # peft corrects it by itself.
            warnings.filterwarnings("ignore", message="Model has `tie_word_embeddings=True`")  # Merging unties them.
            model = get_peft_model(base, config)
    except (ValueError, re.error) as error:
        if not isinstance(config, LoraConfig):
            raise _unusable_adapter_error(folder, config, error, names) from error
        option = "model.lora.target_modules" if folder is None else f"In the adapter {folder}, target_modules"
        raise InputError(
            f"{option} is {config.target_modules!r}, which does not fit the model. {layers} "
            f"peft said: {first_line(error)}"
        ) from error
    if not isinstance(model, PeftModel):
        raise TypeError(f"peft returned a {type(model).__name__}.")
    return model


def _unusable_adapter_error(folder: str | None, config: PeftConfig, error: Exception, names: OptionNames) -> InputError:
    return InputError(
        f"{names.adapter} is {folder!r}, a {peft_method(config)} adapter, which cannot be run and differentiated on "
        f"this model ({first_line(error)}). Set {names.base} to the model that it was trained on. If it is that model "
        "already, load the adapter in a LightningModule of your own, and give its Trainer InfluenceScoring."
    )


def _read_matching_weights(model: PeftModel, folder: str, names: OptionNames) -> dict[str, Tensor]:
    """Return the adapter's saved weights, and raise ``InputError`` unless they fit the model exactly.

    peft only warns about weights that it could not place, and would leave the adapter partly untrained.
    """
    path = Path(folder) / WEIGHTS_FILE
    try:
        saved = load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Copy or export it again.") from error
    needed = get_peft_model_state_dict(model, save_embedding_layers=False)
    allowed = get_peft_model_state_dict(model, save_embedding_layers=True)
    mismatches = {
        "lacks": [key for key in needed if key not in saved],
        "has no place for": [key for key in saved if key not in allowed],
        "has another shape for": [key for key in allowed if key in saved and saved[key].shape != allowed[key].shape],
    }
    if problems := [f"{problem} {listing(keys, 2)}" for problem, keys in mismatches.items() if keys]:
        raise InputError(
            f"{names.adapter} is {folder!r}, which does not fit the base model: it {', and '.join(problems)}. "
            f"Set {names.base} to the model that it was trained on, with as many embeddings."
        )
    return saved
