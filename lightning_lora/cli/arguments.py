"""What is done to the arguments before the parser sees them, and what they say about the kind of model."""

import json
import pickle
import pkgutil
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import Namespace, get_loader

from lightning_lora.cat.config import CATConfig, DenseConfig
from lightning_lora.cli.shorthands import SCORING
from lightning_lora.configs import presets
from lightning_lora.core.text import suggestion
from lightning_lora.datamodules.indexed.folders import find_token_files
from lightning_lora.errors import InputError
from lightning_lora.models import adapters
from lightning_lora.models.export import read_metadata
from lightning_lora.models.loading import saved_kind
from lightning_lora.training.checkpoint import checkpoint_metadata

_PRETRAINED: dict[str | None, str] = {CATConfig.model_type: "cat", DenseConfig.model_type: "dense"}
_LISTS_OF_NAMES = ("--model.labels", "--data.special_tokens")
_SWITCHES = ("--json", "--merge")
_TEXT_OPTION = re.compile(r"--(data|influence)\.(?:init_args\.)?(template|\w+_column|prompt|response|correction)")


def load_value(text: str) -> Any:
    """YAML, except that a value such as the column name ``#1 String`` is no comment."""
    return text if text.startswith("#") and "\n" not in text else get_loader("yaml")(text)


def expanded(args: list[str]) -> list[str]:
    """With each preset's name replaced by its file, a value for each bare switch, and text kept from YAML."""
    args = [part for arg in args for part in (arg.split("=", 1) if _is_rewritten(arg.partition("=")[0]) else [arg])]
    for index, (flag, value) in enumerate(pairwise([*args, "--"])):
        # jsonargparse reads a nested option as YAML before it looks at its type: `Q: {prompt}` would be a mapping.
        if (option := _TEXT_OPTION.fullmatch(flag)) and value != "--" and (option[1], value) != ("data", "null"):
            group = {"class_path": SCORING} if option[1] == "influence" else {}
            text = json.dumps(group | {"init_args": {option[2]: value}}, ensure_ascii=False)
            args[index : index + 2] = f"--{option[1]}", text
        if flag in _LISTS_OF_NAMES and (names := re.fullmatch(r"\[([^'\"]*)\]", value)):  # Or `no` would be false.
            args[index + 1] = json.dumps([name.strip() for name in names[1].split(",")], ensure_ascii=False)
        if flag in _SWITCHES and value.startswith("-"):
            args[index] = f"{flag}=true"
        if flag in ("--config", "-c") and value != "--" and not Path(value).is_file():
            if value not in presets():
                raise InputError(
                    f"--config is {value!r}, which is neither a file on this machine nor a preset. "
                    f"The presets are {', '.join(presets())}.{suggestion(value, presets())}"
                )
            args[index + 1] = str(presets()[value])
    return args


def _is_rewritten(flag: str) -> bool:
    return flag in ("--config", *_LISTS_OF_NAMES) or _TEXT_OPTION.fullmatch(flag) is not None


def named_classes(args: list[str]) -> dict[str, str]:
    """The last class that expanded ``args`` or their files give to ``model`` and to ``data``.

    These have to be the parser's defaults: it would carry another class's default options over to them.
    """
    found: dict[str, Any] = {}
    for flag, value in pairwise(_split(args)):
        with suppress(OSError, ValueError, yaml.YAMLError, AttributeError, TypeError):  # The parser will say what.
            if flag in ("--config", "-c"):
                given = yaml.safe_load(Path(value).read_text(encoding="utf-8"))
            elif (group := flag.removeprefix("--").removesuffix(".class_path")) in ("model", "data"):
                given = {group: yaml.safe_load(value)}
            else:
                continue
            for group in {"model", "data"} & given.keys():
                name = given[group] if isinstance(given[group], str) else given[group].get("class_path")
                with suppress(ImportError):
                    found |= {group: name} if name and isinstance(pkgutil.resolve_name(name), type) else {}
    return found


def names_token_files(args: list[str]) -> bool:
    sources = (
        value for flag, value in pairwise(_split(args)) if re.fullmatch(r"--data\.(train|validation|test)", flag)
    )
    return any(find_token_files(source, "train") for source in sources)


def _split(args: list[str]) -> list[str]:
    return [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--") else [arg])]


def implied_kind(args: list[str]) -> str:
    """The kind of model or of work that ``args`` point to, so that they need no preset."""
    given = {flag.replace(".init_args", ""): value for flag, value in pairwise(_split(args)) if value != "null"}
    if "--ckpt_path" in given:
        checkpoint = read_checkpoint(given["--ckpt_path"])
        return method_of(checkpoint) or checkpoint_metadata(checkpoint).get("kind", "causal")
    if "--model.teacher" in given:
        return "distill"
    if args[:1] == ["tokenize"]:
        return "tokenize"
    if "--model.adapter" in given:
        folder = str(Path(given["--model.adapter"]).expanduser())
        return adapters.adapter_kind(adapters.read_adapter_config(folder, {})) or "causal"
    if "--model.model_name_or_path" in given:
        base = given["--model.model_name_or_path"]
        notes = read_metadata(base)
        preset = _PRETRAINED.get(notes.get("architecture"))
        if preset and notes.get("layout") == "text" and args[0] not in ("fit", "retrain", "predict", "preview"):
            return preset
        return "tuned cat" if "--model.chunk_size" in given else notes.get("kind") or saved_kind(base)
    return "causal"


def method_of(checkpoint: dict[str, Any]) -> str | None:
    """The preset of a checkpoint's run, unless that was plain fine-tuning."""
    architecture = checkpoint_metadata(checkpoint).get("architecture")
    return "distill" if "teacher" in checkpoint["hyper_parameters"] else _PRETRAINED.get(architecture)


def name_trained_pool(config: Namespace) -> None:
    """A model that was trained on a selection is scored on those rows, which the run of its weights has."""
    weights = config.get("model.init_args.adapter") or config.get("model.init_args.model_name_or_path")
    if config.ckpt_path is None and weights and (Path(weights).parent / "selection/manifest.json").is_file():
        config.active_learning.init_args.pool = str(Path(weights).parent)
    if config.active_learning.init_args.pool is None:
        raise InputError(
            "It is not known which rows these weights were trained on. Set --active_learning.pool to their run."
        )


def read_checkpoint(path: str) -> dict[str, Any]:
    """A checkpoint, whose tensors stay on disk until they are used. Of a sharded one, all but the tensors."""
    fix = "Give a file from a run's checkpoints/ folder"
    file = Path(path) / "meta.pt" if Path(path).is_dir() else Path(path)
    if not Path(path).exists():
        raise InputError(f"--ckpt_path is {path!r}, which does not exist. {fix}.")
    if not file.exists():
        raise InputError(f"--ckpt_path is {path!r}, a folder. {fix}, or pass an adapter's folder as --model.adapter.")
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        checkpoint["hyper_parameters"].keys()
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"--ckpt_path is {path!r}, which is damaged or is not a checkpoint. {fix}.") from error
    return checkpoint


def require_one_source(checkpoint: dict[str, Any], path: str, adapter: str | None) -> None:
    """The adapter that the checkpoint's run started from gives the architecture, and may be named again or moved."""
    started_from = checkpoint["hyper_parameters"].get("adapter")
    is_other = started_from is None or (
        Path(started_from).exists() and Path(started_from).resolve() != Path(adapter or "").resolve()
    )
    if adapter is not None and is_other:
        raise InputError(
            f"--model.adapter is {adapter!r}, but --ckpt_path, {path!r}, would replace its weights. "
            "Set one of them to null."
        )
