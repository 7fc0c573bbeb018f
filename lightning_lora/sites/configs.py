"""Dividing the options of a simulated run into the coordinator's and the sites'. Neither gets any training file."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MODEL_FOLDER_OPTIONS = (("model", "model_name_or_path"), ("model", "adapter"), ("data", "tokenizer"))
"""The group and the name of each option that may name a local folder, or else a model on the Hub."""
_PARTITION_OPTIONS = ("partition", "num_clients", "beta", "min_client_rows")
_SPLITS = ("train", "validation", "test", "predict")
_UPDATE_OPTIONS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
"""The Trainer's options that shape an update. A site chooses the others itself, such as its devices."""
_COORDINATOR_OPTIONS = ("precision", "callbacks", "limit_val_batches")


def site_config(config: Mapping[str, Any], data_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a site's options, given a run's ``config.yaml`` and the ``DataSettings`` that all parties must share."""
    own = _shared_config(config, data_settings, _UPDATE_OPTIONS)
    validation = config["data"]["init_args"]["validation"]
    if isinstance(validation, float):
        own["data"]["init_args"]["validation"] = validation
    if config["privacy"] is not None:
        own["privacy"] = _without_nulls(config["privacy"])
    return own


def coordinator_config(config: Mapping[str, Any], data_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the coordinator's options. It keeps the trusted rows, and validation rows that are not the clients'."""
    own = _shared_config(config, data_settings, _COORDINATOR_OPTIONS)
    if isinstance(validation := config["data"]["init_args"]["validation"], str):
        own["data"]["init_args"]["validation"] = _absolute(validation)
    if (trusted := config["federated"]["init_args"]["trusted"]) is not None:
        own["federated"]["init_args"]["trusted"] = _absolute(trusted)
    return own


def _shared_config(
    config: Mapping[str, Any], data_settings: Mapping[str, Any], trainer_options: tuple[str, ...]
) -> dict[str, Any]:
    model, data, federated = (copy.deepcopy(config[group]) for group in ("model", "data", "federated"))
    for name in (*_SPLITS, "group_column", "max_rows"):
        data["init_args"].pop(name, None)
    for name in (*_PARTITION_OPTIONS, "trusted"):
        del federated["init_args"][name]
    # What a simulated run takes from its rows is written out, so that no site's own rows can change it.
    for name in ("labels", "regression", "multi_label"):
        if name in model["init_args"]:
            model["init_args"][name] = data_settings.get(name, None if name == "labels" else False)
    if "template" in data["init_args"]:
        data["init_args"]["template"] = data_settings.get("template")
        data["init_args"]["template_arguments"] = data_settings.get("template_arguments")
    if "preserve_thinking" in data["init_args"] and data_settings.get("template") == "chat":
        data["init_args"]["preserve_thinking"] = data_settings.get("preserve_thinking", False)
    trainer = {name: config["trainer"][name] for name in trainer_options}
    groups = {"trainer": trainer, "model": model, "data": data, "federated": federated}
    for group, name in MODEL_FOLDER_OPTIONS:
        groups[group]["init_args"][name] = _absolute(groups[group]["init_args"].get(name))
    return {"seed_everything": config["seed_everything"], **_without_nulls(groups)}


def _absolute(name: str | None) -> str | None:
    """Return a local file's or folder's absolute path, since the commands will run elsewhere. Other names stay."""
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def _without_nulls(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return {name: _without_nulls(value) if isinstance(value, Mapping) else value for name, value in given.items()}
