"""The ``audit`` command, which finds the wrong rows of a file without any training."""

import pkgutil
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import yaml
from jsonargparse import Namespace

from lightning_lora.callbacks import DataAudit
from lightning_lora.cli.arguments import normalize_arguments
from lightning_lora.cli.checks import require_rows_of_text
from lightning_lora.cli.classes import given_options
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.parser import run_command
from lightning_lora.configs import presets
from lightning_lora.core.text import listing
from lightning_lora.datamodules.formatting.column_detection import detect_label_layout, detect_prompt_layout, has_pairs
from lightning_lora.datamodules.io import Table, read_table
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.models.loading import saved_kind

_DEFAULT_MODELS = {
    "classifier": "sentence-transformers/all-MiniLM-L6-v2",
    "causal": "HuggingFaceTB/SmolLM2-135M",
    "seq2seq": "google/flan-t5-small",
}
_LABEL_OPTIONS = {"label_column", "text_pair_column", "regression", "multi_label"}
_REPLY_OPTIONS = {"prompt_column", "response_column", "messages_column", "template"}
_PAIR_OPTIONS = {"chosen_column", "rejected_column"}
_OTHER_OPTIONS = _LABEL_OPTIONS | {"response_column", "messages_column", "text_column"}
"""The options which say that a table's pairs are not what is to be audited."""


def main(args: list[str]) -> None:
    """Run the command on the arguments that follow its name."""
    preset = _choose_preset(normalize_arguments(args, switches=()))
    # The preset's options end up in the run's config.yaml, so that `retrain` trains as that preset does.
    run_command(COMMAND, args, None if preset is None else yaml.safe_load(presets()[preset].read_bytes()))


def _choose_preset(args: list[str]) -> str | None:
    """Return the preset that suits the training data, or ``None`` if the options already decide the model's class."""
    model = given_options("model", args)
    data = given_options("data", args)
    has_checkpoint = any(arg.startswith("--ckpt_path") for arg in args)
    if has_checkpoint or model.keys() & {"class_path", "adapter", "teacher"} or "class_path" in data:
        return None
    if not isinstance(data.get("train"), str | list):
        return None
    if data.keys() & _PAIR_OPTIONS or (data.keys().isdisjoint(_OTHER_OPTIONS) and has_pairs(_training_table(data))):
        return "preference"
    if _has_labels(data):
        return "classify"
    base = model.get("model_name_or_path")
    return "seq2seq" if base and saved_kind(str(base)) == "seq2seq" else "finetune"


def _training_table(data: Mapping[str, Any]) -> Table:
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # The datamodule repeats these.
        return read_table(data["train"], "data.train", data.get("text_unit", "line"))


def _has_labels(data: Mapping[str, Any]) -> bool:
    """Return whether the training rows have labels, and not replies or only text, given the options of the data."""
    if data.keys() & (_LABEL_OPTIONS | _REPLY_OPTIONS):
        return not data.keys().isdisjoint(_LABEL_OPTIONS)
    table = _training_table(data)
    named = {role: str(data[f"{role}_column"]) for role in ("text", "group") if f"{role}_column" in data}
    is_plain_text = False
    with suppress(InputError):
        if detect_prompt_layout(table, named, optional=()).name != "text":
            return False
        is_plain_text = True
    with suppress(InputError):
        detect_label_layout(table, named, optional=())
        return True
    if is_plain_text and len(table.columns) == 1:
        return False
    raise InputError(
        f"{table.name} has the columns {listing(map(repr, table.columns), 20)}, and it is not clear which to audit. "
        "Set data.text_column and data.label_column for labels, or data.prompt_column and data.response_column for "
        "replies. For plain text, add --config finetune."
    )


def _prepare_config(config: Namespace) -> None:
    config.update(Namespace(active_learning=None, federated=None))
    if config.trainer.limit_val_batches == 0:  # The audit follows the validation loop, so that loop has to run.
        config.trainer.limit_val_batches = None
    kind = getattr(pkgutil.resolve_name(config.model.class_path), "kind", None)
    weights = (
        config.ckpt_path,
        config.get("model.init_args.adapter"),
        config.get("model.init_args.model_name_or_path"),
    )
    if not any(weights) and kind in _DEFAULT_MODELS and "init_args.model_name_or_path" in config.model:
        config.model.init_args.model_name_or_path = _DEFAULT_MODELS[kind]


def _audit(session: Session) -> None:
    with ExitStack() as contexts:
        if isinstance(session.data, RowDataModule):
            contexts.enter_context(session.data.skipping_validation())
        session.trainer.validate(**session.loop_arguments(), verbose=False)


COMMAND = Command(
    name="audit",
    prepare_config=_prepare_config,
    prepare_session=partial(require_rows_of_text, "audit"),
    run=_audit,
    needed_split="train",
    needed_callbacks=(DataAudit,),
    base_alone="expect",
    audits_rows=True,
    uses_pretrained_model_as_base=True,
)
