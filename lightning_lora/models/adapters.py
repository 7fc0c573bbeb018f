"""Putting an adapter on a base model: a new LoRA, or any from a peft folder."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import ModulesToSaveWrapper
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from lightning_lora.core.data_settings import ModelKind
from lightning_lora.core.text import first_line, listing
from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.errors import InputError
from lightning_lora.models.export import read_metadata
from lightning_lora.models.target_modules import as_names, choices, default_targets, require_modules
from lightning_lora.models.vocabulary import Tokens, train_tokens, train_tokens_in_first_layout

_TASKS: dict[ModelKind, str] = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS"}
_CLASSES: dict[ModelKind, Mapping[str, str]] = {
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "classifier": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
_REFUSED = {
    "POLY": "needs a task id for each row",
    "MULTITASK_PROMPT_TUNING": "needs a task id for each row",
    "XLORA": "mixes adapters from other folders",
}
_OWN_MODULE = "Load it in a LightningModule of your own, and give its Trainer InfluenceScoring."
_ALPHA = 16
WEIGHTS = "adapter_model.safetensors"
ASKED = "lora_options"
"""The entry of an adapter's notes with the user's own values of the options that we add to."""
BASE_PRESERVING_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""Values of ``init_lora_weights``."""


@dataclass
class LoRAOptions:
    """Options of peft's LoraConfig. A class, not a dictionary, so that several configuration files add up."""

    r: int | None = None
    lora_alpha: int | float | None = None
    lora_dropout: float | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = None
    use_dora: bool | None = None
    init_lora_weights: bool | Literal["gaussian"] | None = None


def new_config(
    options: Mapping[str, Any], base: PreTrainedModel, kind: ModelKind, new_modules: list[str], new_tokens: Tokens
) -> LoraConfig:
    """A configuration for a fresh adapter on ``base``, which need have no weights. What is new is trained whole."""
    settings: dict[str, Any] = {"r": 8, "lora_alpha": _ALPHA, **options}
    require_positive("model.lora.r", settings["r"])
    require_positive("model.lora.lora_alpha", settings["lora_alpha"])
    require_between("model.lora.lora_dropout", settings.get("lora_dropout", 0), 0, 1)
    if not settings.get("target_modules"):
        settings["target_modules"] = default_targets(base)
    elif (names := as_names(settings["target_modules"])) is not None:
        require_modules("model.lora.target_modules", names, base)
        settings["target_modules"] = names
    text_config = base.config.get_text_config()
    for layer in settings.get("layers_to_transform", []):
        require_between("model.lora.layers_to_transform", layer, 0, text_config.num_hidden_layers - 1)
    require_modules("model.lora.modules_to_save", settings.get("modules_to_save", []), base)
    settings["modules_to_save"] = list(dict.fromkeys([*settings.get("modules_to_save", []), *new_modules])) or None
    tokens = sorted({*settings.pop("trainable_token_indices", []), *new_tokens.added})
    for token in tokens:
        require_between("model.lora.trainable_token_indices", token, 0, text_config.vocab_size - 1)
    try:
        config = LoraConfig(task_type=_TASKS[kind], **settings)
    except ValueError as error:
        raise InputError(f"model.lora is {options}, which peft refuses: {first_line(error)}") from error
    if new_tokens.layout == 1:
        train_tokens_in_first_layout(config, base, tokens)
        return config
    with suppress(re.error):  # peft meets a bad pattern again when it attaches the adapter, which explains it.
        train_tokens(config, base, tokens, has_old_tokens=len(tokens) > len(new_tokens.added))
    return config


def adapter_kind(config: PeftConfig) -> ModelKind | None:
    """From its task_type. Without one, peft records the class of the model."""
    if config.task_type is None:
        name = (config.auto_mapping or {}).get("base_model_class")
        return next((kind for kind, classes in _CLASSES.items() if name in classes.values()), None)
    return next((kind for kind, task in _TASKS.items() if task == config.task_type), None)


def method_of(config: PeftConfig) -> str:
    return str(getattr(config.peft_type, "value", config.peft_type))


def read_adapter_config(folder: str, options: Mapping[str, Any]) -> PeftConfig:
    """The configuration of an adapter folder. ``options`` may repeat its settings, and may not contradict them."""
    for name in ("adapter_config.json", WEIGHTS):
        if not (Path(folder) / name).is_file():
            problem = f"has no {name}" if Path(folder).is_dir() else "is not a folder"
            raise InputError(
                f"model.adapter is {folder!r}, which {problem}. Give a folder that peft's save_pretrained wrote "
                "in the safetensors format, such as a run's adapter/."
            )
    try:
        config = PeftConfig.from_pretrained(folder)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"model.adapter is {folder!r}, whose settings are damaged: {first_line(error)}") from error
    if reason := _REFUSED.get(method_of(config)):
        raise InputError(f"model.adapter is {folder!r}, a {method_of(config)} adapter, which {reason}. {_OWN_MODULE}")
    if config.task_type not in (None, *_TASKS.values()):
        raise InputError(f"model.adapter is {folder!r}, whose task_type is {config.task_type}. {_OWN_MODULE}")
    # Of a prompt encoder peft saves only the output, which it uses only in inference mode.
    config.inference_mode = config.is_prompt_learning
    if not isinstance(config, LoraConfig):
        return config
    asked = read_metadata(folder).get(ASKED, {})
    for name, value in options.items():
        is_as_asked = name in asked and asked[name] == asked_options(options)[name]
        if not is_as_asked and not _agrees(name, value, getattr(config, name)):
            raise InputError(
                f"model.lora.{name} is {options[name]}, but the adapter {folder} was made with "
                f"{getattr(config, name)}. Leave the option out: an adapter keeps its own settings."
            )
    config.lora_dropout = options.get("lora_dropout", config.lora_dropout)
    return config


def asked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the options that :func:`new_config` may change for the sake of tokens, in JSON's types."""
    names = options.keys() & {"modules_to_save", "exclude_modules", "trainable_token_indices"}
    return {name: options[name] if isinstance(options[name], str) else sorted(options[name]) for name in sorted(names)}


def _agrees(name: str, given: Any, saved: Any) -> bool:
    if name == "target_modules":  # peft saves a pattern such as all-linear as the layers that it matched.
        return (names := as_names(given)) is None or set(names) == saved
    if name == "exclude_modules":
        return given == saved or set(given) == saved
    if name in ("modules_to_save", "trainable_token_indices"):  # What is new has been added to these.
        return set(given) <= (set().union(*saved.values()) if isinstance(saved, dict) else set(saved or ()))
    return name in ("lora_dropout", "init_lora_weights") or given == saved


def require_same_scale(then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """These options leave every shape as it is, so a checkpoint would load and mean something else."""
    for name, default in (("lora_alpha", _ALPHA), ("use_rslora", False), ("alpha_pattern", {})):
        if then.get(name, default) != now.get(name, default):
            raise InputError(
                f"model.lora.{name} is {now.get(name, default)}, and the checkpoint was trained with "
                f"{then.get(name, default)}. Set it to that."
            )


def attach(base: PreTrainedModel, config: Any, kind: ModelKind, folder: str | None) -> PeftModel:
    """``base`` with a trainable adapter, whose weights come from ``folder`` if one is given."""
    layers, is_empty = choices(base), base.device.type == "meta"
    if is_empty:
        config.init_lora_weights = True  # PiSSA and its like would read the base's weights.
    if config.is_prompt_learning:  # peft applies a prompt only for a task.
        config.task_type = _TASKS[kind]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="fan_in_fan_out is set to")  # peft corrects it by itself.
            warnings.filterwarnings("ignore", message="Model has `tie_word_embeddings=True`")  # Merging unties them.
            model = get_peft_model(base, config)
    except (ValueError, re.error) as error:
        if not isinstance(config, LoraConfig):
            raise unusable(folder, config, error) from error
        option = "model.lora.target_modules" if folder is None else f"In the adapter {folder}, target_modules"
        raise InputError(
            f"{option} is {config.target_modules!r}, which does not fit the model. {layers} "
            f"peft said: {first_line(error)}"
        ) from error
    if not isinstance(model, PeftModel):
        raise TypeError(f"peft returned a {type(model).__name__}.")
    if config.is_prompt_learning:
        heads = [layer.modules_to_save for layer in model.modules() if isinstance(layer, ModulesToSaveWrapper)]
        for part in (model.prompt_encoder, *heads):
            part.requires_grad_()
    for parameter in model.parameters():
        if parameter.requires_grad:  # peft leaves a module that is trained whole in the base's type.
            parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float32))
    if folder is not None:
        weights = _matching_weights(model, folder)
        if not is_empty:
            set_peft_model_state_dict(model, weights)
            has_more = len(weights) > len(get_peft_model_state_dict(model, save_embedding_layers=False))
            model.saves_embeddings = has_more  # type: ignore[assignment]
    return model


def unusable(folder: str | None, config: PeftConfig, error: Exception) -> InputError:
    return InputError(
        f"model.adapter is {folder!r}, a {method_of(config)} adapter, which cannot be run and differentiated on this "
        f"model ({first_line(error)}). Set model.model_name_or_path to the model that it was trained on. If it is "
        "that, load the adapter in a LightningModule of your own, and give its Trainer InfluenceScoring."
    )


def require_gradients(model: PeftModel, folder: str | None) -> None:
    """peft builds some adapters that then need more inputs than tokens, or fail on this architecture."""
    if torch.is_inference_mode_enabled():  # Nothing that is built there can be differentiated.
        return
    ids = torch.arange(4, device=model.device)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder and model.can_generate():
        inputs["decoder_input_ids"] = ids
    elif model.config.is_encoder_decoder:  # Its classifier reads the end token.
        ids[0, -1] = model.config.eos_token_id
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        torch.autograd.grad(model(**inputs).logits.sum(), trained, allow_unused=True)
    except (ValueError, TypeError, AttributeError, LookupError, RuntimeError) as error:
        raise unusable(folder, model.active_peft_config, error) from error


def _matching_weights(model: PeftModel, folder: str) -> dict[str, Tensor]:
    """peft only warns about weights that it could not place, and would leave the adapter partly untrained."""
    try:
        saved = load_file(Path(folder) / WEIGHTS)
    except SafetensorError as error:
        raise InputError(f"{Path(folder) / WEIGHTS} is damaged ({error}). Copy or export it again.") from error
    needed = get_peft_model_state_dict(model, save_embedding_layers=False)
    allowed = get_peft_model_state_dict(model, save_embedding_layers=True)
    problems = {
        "lacks": [name for name in needed if name not in saved],
        "has no place for": [name for name in saved if name not in allowed],
        "has another shape for": [
            name for name in allowed if name in saved and saved[name].shape != allowed[name].shape
        ],
    }
    if found := [f"{problem} {listing(names, 2)}" for problem, names in problems.items() if names]:
        raise InputError(
            f"model.adapter is {folder!r}, which does not fit the base model: it {', and '.join(found)}. "
            "Set model.model_name_or_path to the model that it was trained on, with as many embeddings."
        )
    return saved
