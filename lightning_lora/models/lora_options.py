"""The options of a new LoRA adapter, the peft configuration that they lead to, and checks against saved ones."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from peft import LoraConfig
from transformers import PreTrainedModel

from lightning_lora.core.data_settings import ModelKind
from lightning_lora.core.text import first_line
from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.errors import InputError
from lightning_lora.models.export import read_metadata
from lightning_lora.models.target_modules import default_targets, parse_module_names, require_modules
from lightning_lora.models.vocabulary import TrainedTokens, train_tokens, train_tokens_as_in_version_1

TASK_TYPES: dict[ModelKind, str] = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS"}
"""peft's ``task_type`` for each kind of model."""
REQUESTED_OPTIONS = "lora_options"
"""The key in an adapter's metadata under which :func:`requested_options` are stored."""

_DEFAULT_RANK = 8
_DEFAULT_ALPHA = 16


@dataclass
class LoRAOptions:
    """Options of peft's LoraConfig. Those that several configuration files give are combined.

    Args:
        r: Rank of the LoRA factors. By default 8.
        lora_alpha: LoRA's update is multiplied by lora_alpha / r. By default 16.
        lora_dropout: Dropout probability on the input of the LoRA factors. By default 0.
        target_modules: Layers that get LoRA factors: names, a regular expression, or all-linear. By default peft's
            choice for the architecture.
        exclude_modules: Layers that get no LoRA factors, although target_modules matches them.
        layers_to_transform: Indices of the transformer layers to adapt. By default all of them.
        modules_to_save: Modules that are trained whole and saved with the adapter.
        trainable_token_indices: Ids of the tokens whose embeddings are trained.
        rank_pattern: Ranks that differ from r, by the name of the layer.
        alpha_pattern: Values that differ from lora_alpha, by the name of the layer.
        use_rslora: Multiply the update by lora_alpha / sqrt(r), as in rank-stabilised LoRA.
        use_dora: Train the magnitude and the direction of each weight separately, as in DoRA.
        init_lora_weights: Initialisation of the factors: true (peft's default), gaussian, or false for a random update.
    """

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


def new_lora_config(
    options: Mapping[str, Any],
    base: PreTrainedModel,
    kind: ModelKind,
    new_modules: list[str],
    new_tokens: TrainedTokens,
) -> LoraConfig:
    """Check the user's options, and return the configuration of a new adapter.

    Args:
        options: The fields of :class:`LoRAOptions` that the user has set.
        base: The model to adapt. It may be on the meta device.
        kind: The task of the model.
        new_modules: Modules without pretrained weights, such as a classifier's head. They are trained whole.
        new_tokens: The tokens whose embeddings have to be trained.
    """
    settings: dict[str, Any] = {"r": _DEFAULT_RANK, "lora_alpha": _DEFAULT_ALPHA, **options}
    require_positive("model.lora.r", settings["r"])
    require_positive("model.lora.lora_alpha", settings["lora_alpha"])
    require_between("model.lora.lora_dropout", settings.get("lora_dropout", 0), 0, 1)

    if not settings.get("target_modules"):
        settings["target_modules"] = default_targets(base)
    elif (names := parse_module_names(settings["target_modules"])) is not None:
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
        config = LoraConfig(task_type=TASK_TYPES[kind], **settings)
    except ValueError as error:
        raise InputError(f"model.lora is {options}, which peft refuses: {first_line(error)}") from error
    if new_tokens.version == 1:  # An old checkpoint is being loaded, whose tensors fit only the earlier rule.
        train_tokens_as_in_version_1(config, base, tokens)
        return config
    with suppress(re.error):  # A bad pattern fails again when the adapter is attached, and is explained there.
        train_tokens(config, base, tokens, has_old_tokens=len(tokens) > len(new_tokens.added))
    return config


def requested_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's own values of three options that :func:`new_lora_config` may add to, in JSON's types.

    They are saved with the adapter, so that the same options are accepted again when the adapter is trained further.
    """
    names = options.keys() & {"modules_to_save", "exclude_modules", "trainable_token_indices"}
    return {name: options[name] if isinstance(options[name], str) else sorted(options[name]) for name in sorted(names)}


def require_consistent_options(options: Mapping[str, Any], saved: LoraConfig, folder: str) -> None:
    """Raise ``InputError`` if the user's options contradict the configuration of the adapter in ``folder``."""
    recorded = read_metadata(folder).get(REQUESTED_OPTIONS, {})
    for name, value in options.items():
        is_as_recorded = name in recorded and recorded[name] == requested_options(options)[name]
        if not is_as_recorded and not _agrees(name, value, getattr(saved, name)):
            raise InputError(
                f"model.lora.{name} is {value}, but the adapter {folder} was made with "
                f"{getattr(saved, name)}. Leave the option out: an adapter keeps its own settings."
            )


def require_same_scale(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Raise ``InputError`` if the current options scale LoRA's update differently from a checkpoint's.

    These options change no shape, so the checkpoint would load without an error and compute something else.
    """
    for name, default in (("lora_alpha", _DEFAULT_ALPHA), ("use_rslora", False), ("alpha_pattern", {})):
        if saved.get(name, default) != current.get(name, default):
            raise InputError(
                f"model.lora.{name} is {current.get(name, default)}, and the checkpoint was trained with "
                f"{saved.get(name, default)}. Set it to that."
            )


def _agrees(name: str, given: Any, saved: Any) -> bool:
    """Return whether the ``given`` value of an option could have led to the value that peft saved."""
    if name == "target_modules":  # peft saves a pattern such as all-linear as the layers that it matched.
        names = parse_module_names(given)
        return names is None or set(names) == saved
    if name == "exclude_modules":
        return given == saved or set(given) == saved
    if name in ("modules_to_save", "trainable_token_indices"):  # New modules and tokens were added to these.
        saved_items = set().union(*saved.values()) if isinstance(saved, dict) else set(saved or ())
        return set(given) <= saved_items
    # The dropout may be changed, and the saved weights replace any initialisation.
    return name in ("lora_dropout", "init_lora_weights") or given == saved
