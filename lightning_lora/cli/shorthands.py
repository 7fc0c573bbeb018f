"""``ask RUN`` and ``retrain RUN``, which take their options from the run, written out as arguments of the parser."""

import json
import re
from argparse import ArgumentParser
from pathlib import Path

import yaml

from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError
from lightning_lora.gradients.store import read_manifest

SCORING = "lightning_lora.callbacks.InfluenceScoring"
LOADED = "# Loaded the checkpoint"
"""How a run's ``config.yaml`` begins, if it did."""

_RUN = "A run's folder, such as lightning_logs/version_0."


def ask_arguments(args: list[str]) -> list[str]:
    parser = ArgumentParser(
        "lightning-lora ask",
        description="Answer new queries about a run's training rows.",
        epilog="Any option of the influence command may follow, such as --influence.estimator.",
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument("--prompt", default="", help="A prompt, or a classifier's text.")
    parser.add_argument("--response", default="", help="Its response or label. By default the model's own.")
    parser.add_argument("--correction", default="", help="What that answer should have been.")
    parser.add_argument("--queries", metavar="FILE", help="A file of queries, in place of those.")
    parser.add_argument("--unwanted", action="store_true", help="The responses are not right answers.")
    chosen, rest = parser.parse_known_args(args)
    if not chosen.prompt and chosen.queries is None:
        raise InputError("There is nothing to ask. Give --prompt or --queries.")
    run = Path(chosen.run).expanduser()
    config = _config(run)
    try:
        groups = [(yaml.safe_load(config.read_text("utf-8")).get(name) or {}) for name in ("influence", "gradients")]
    except (yaml.YAMLError, AttributeError, UnicodeDecodeError) as error:
        raise InputError(f"{config} is damaged: {first_line(error)}") from error
    places = [run / "gradients", *filter(None, (group.get("init_args", {}).get("store") for group in groups))]
    # Without a store, the influence command computes the gradients again.
    store = next((str(place) for place in places if _has_gradients(Path(place).expanduser())), None)
    options = {name: getattr(chosen, name) for name in ("prompt", "response", "correction", "queries")}
    options |= {"query_kind": "unwanted" if chosen.unwanted else "trusted", "store": store, "flag": None}
    weights = []
    if (run / "adapter").is_dir():
        weights = ["--model.adapter", str(run / "adapter")]
    elif (run / "model").is_dir():
        weights = ["--model.model_name_or_path", str(run / "model")]
    elif loaded := re.match(f"{LOADED} (.+)\\.\n", config.read_text("utf-8")):
        weights = ["--ckpt_path", loaded[1][1:-1]]
    scoring = json.dumps({"class_path": SCORING, "init_args": options}, ensure_ascii=False)
    return ["influence", "--config", str(config), *weights, "--gradients", "null", "--influence", scoring, *rest]


def retrain_arguments(args: list[str]) -> list[str]:
    parser = ArgumentParser(
        "lightning-lora retrain",
        description="Train as a run did: on all rows, without its flagged rows, and without as many random ones.",
        epilog="Any option of fit may follow, such as --data.test.",
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument("--count", type=int, metavar="N", help="Take the N rows of highest harm for the flagged ones.")
    parser.add_argument("--config", action="append", default=[], help="How to train, if not as RUN did.")
    chosen, rest = parser.parse_known_args(args)
    run = Path(chosen.run).expanduser()
    configs = chosen.config or [str(_config(run))]
    if not chosen.config and not any((run / name).is_dir() for name in ("adapter", "model")):
        raise InputError(
            f"{run} scored a model and did not train it. Add --config with the training run's config.yaml."
        )
    count = [] if chosen.count is None else ["--count", str(chosen.count)]
    return ["retrain", *(f"--config={config}" for config in configs), "--run", str(run), *count, *rest]


def _config(run: Path) -> Path:
    if not (run / "config.yaml").is_file():
        raise InputError(f"RUN is {str(run)!r}, which has no config.yaml. Give {_RUN[0].lower()}{_RUN[1:]}")
    return run / "config.yaml"


def _has_gradients(folder: Path) -> bool:
    return folder.is_dir() and any(read_manifest(place) for place in (folder, *folder.glob("[!.]*/")))
