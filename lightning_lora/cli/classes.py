"""Working out the classes of the model and the datamodule, so that most commands need no preset.

A run's *kind* is a key of ``MODEL_CLASSES``, such as ``causal``. The *base* is the model that
``--model.model_name_or_path`` names.
"""

import pkgutil
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lightning_lora.cli.arguments import CONFIG_FLAGS, flags_and_values
from lightning_lora.cli.checkpoints import MODEL_CLASSES, PRETRAINING_KINDS, checkpoint_kind, read_checkpoint
from lightning_lora.cli.command import Command
from lightning_lora.datamodules.indexed.folders import find_token_files
from lightning_lora.models.adapters import adapter_kind, read_adapter_config
from lightning_lora.models.export import read_metadata
from lightning_lora.models.hub import adapter_folder, model_metadata
from lightning_lora.models.loading import saved_kind
from lightning_lora.training.reference import METADATA_KEY

_PROMPTS = "lightning_lora.datamodules.PromptDataModule"
_PROMPTS_OR_TOKEN_FILES = "lightning_lora.datamodules.DistillationDataModule"
_WINDOWS = "lightning_lora.datamodules.TokenDataModule"
_DATA_CLASSES = {
    "causal": _PROMPTS,
    "seq2seq": _PROMPTS,
    "classifier": "lightning_lora.datamodules.ClassificationDataModule",
    "preference": "lightning_lora.datamodules.PreferenceDataModule",
    "distill": _PROMPTS_OR_TOKEN_FILES,
    "cat": _WINDOWS,
    "dense": _WINDOWS,
}
_GROUPS = ("model", "data")


def default_classes(command: Command, args: list[str], defaults: Mapping[str, Any]) -> dict[str, str]:
    """Return the import paths of the classes for the option groups ``model`` and ``data``.

    A class that ``defaults`` or ``args`` name wins over one that the weights imply. It has to become the parser's
    default too, because the parser would otherwise carry the default class's options over to it.
    """
    classes = _implied_classes(command, args)
    if classes["data"] == _PROMPTS and _names_token_files(args):
        classes["data"] = _PROMPTS_OR_TOKEN_FILES
    for config in (defaults, *_configs_in(args)):
        classes |= _named_classes(config)
    return classes


def given_options(group: str, args: list[str]) -> dict[str, Any]:
    """Return the options of ``model`` or ``data`` that ``args`` and their config files set, before they are parsed."""
    options: dict[str, Any] = {}
    for config in _configs_in(args):
        settings = config.get(group) if isinstance(config, Mapping) else None
        if isinstance(settings, Mapping):
            options |= {**settings, **(settings.get("init_args") or {})}
        elif settings is not None:
            options["class_path"] = settings
    for flag, value in flags_and_values(args):
        if flag.startswith(f"--{group}."):
            is_list = value.startswith("[") and not Path(value).exists()
            with suppress(yaml.YAMLError):
                options[flag.rpartition(".")[2]] = yaml.safe_load(value) if is_list or value == "null" else value
    return {name: value for name, value in options.items() if value is not None}


def _implied_classes(command: Command, args: list[str]) -> dict[str, str]:
    """Infer the classes from the checkpoint, the teacher, the adapter or the base that ``args`` name, in that order."""
    given = {flag.replace(".init_args", ""): value for flag, value in flags_and_values(args) if value != "null"}
    if "--ckpt_path" in given:
        return _classes_of_kind(checkpoint_kind(read_checkpoint(given["--ckpt_path"])))
    if "--model.teacher" in given:
        return _classes_of_kind("distill")
    if command.writes_token_files:
        return {"model": MODEL_CLASSES["causal"], "data": _PROMPTS_OR_TOKEN_FILES}
    if "--model.adapter" in given:
        folder = adapter_folder(given["--model.adapter"], "model.adapter")
        if METADATA_KEY in read_metadata(folder):
            return _classes_of_kind("preference")
        return _classes_of_kind(adapter_kind(read_adapter_config(folder, {})) or "causal")
    if "--model.model_name_or_path" not in given:
        return _classes_of_kind("causal")

    base = given["--model.model_name_or_path"]
    metadata = model_metadata(base)
    if METADATA_KEY in metadata:
        return _classes_of_kind("preference")
    pretraining_kind = PRETRAINING_KINDS.get(metadata.get("architecture"))
    # A model that this package pre-trained goes back to its own module, unless it was since tuned on prompts.
    if pretraining_kind and metadata.get("layout") == "text" and not command.uses_pretrained_model_as_base:
        return _classes_of_kind(pretraining_kind)
    if "--model.chunk_size" in given:  # This is an option of the Compress and Attend Transformer (CAT).
        return {"model": MODEL_CLASSES["cat"], "data": _PROMPTS}
    return _classes_of_kind(metadata.get("kind") or saved_kind(base))


def _classes_of_kind(kind: str) -> dict[str, str]:
    return {"model": MODEL_CLASSES[kind], "data": _DATA_CLASSES[kind]}


def _names_token_files(args: list[str]) -> bool:
    sources = [
        value for flag, value in flags_and_values(args) if re.fullmatch(r"--data\.(train|validation|test)", flag)
    ]
    return any(find_token_files(source, "train") for source in sources)


def _configs_in(args: list[str]) -> Iterator[Any]:
    """Yield the contents of each config file, and each value of ``--model`` or ``--data``, in their order."""
    for flag, value in flags_and_values(args):
        group = flag.removeprefix("--").removesuffix(".class_path")
        with suppress(OSError, ValueError, yaml.YAMLError):  # The parser will report these.
            if flag in CONFIG_FLAGS:
                yield yaml.safe_load(Path(value).read_text(encoding="utf-8"))
            elif group in _GROUPS:
                yield {group: yaml.safe_load(value)}


def _named_classes(config: Any) -> dict[str, str]:
    """Return the importable classes that a config names. The parser will report any other."""
    classes = {}
    for group in _GROUPS:
        settings = config.get(group) if isinstance(config, Mapping) else None
        path = settings.get("class_path") if isinstance(settings, Mapping) else settings
        with suppress(ImportError, AttributeError, ValueError):
            if isinstance(path, str) and isinstance(pkgutil.resolve_name(path), type):
                classes[group] = path
    return classes
