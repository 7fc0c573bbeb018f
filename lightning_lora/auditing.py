"""An audit without any training, and the choice of the model that makes it."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_lora.callbacks import DataAudit
from lightning_lora.core.text import listing
from lightning_lora.datamodules import ClassificationDataModule, PreferenceDataModule, PromptDataModule
from lightning_lora.datamodules.formatting.column_detection import detect_label_layout, detect_prompt_layout, has_pairs
from lightning_lora.datamodules.io import Table, read_table
from lightning_lora.datamodules.text import DataSource
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.models.loading import saved_kind
from lightning_lora.modules import LoRACausalLM, LoRAClassifier, LoRAPreferenceLM, LoRASeq2SeqLM
from lightning_lora.results.run import Run
from lightning_lora.runtime.library_messages import quiet_libraries

if TYPE_CHECKING:
    from lightning_lora.callbacks.audit.data_audit import TrustedOption

DEFAULT_MODELS = {
    "classifier": "sentence-transformers/all-MiniLM-L6-v2",
    "causal": "HuggingFaceTB/SmolLM2-135M",
    "seq2seq": "google/flan-t5-small",
}
_CLASSES: dict[str, tuple[Any, Any]] = {
    "classify": (LoRAClassifier, ClassificationDataModule),
    "finetune": (LoRACausalLM, PromptDataModule),
    "seq2seq": (LoRASeq2SeqLM, PromptDataModule),
    "preference": (LoRAPreferenceLM, PreferenceDataModule),
}
_LABEL_OPTIONS = {"label_column", "text_pair_column", "regression", "multi_label"}
_REPLY_OPTIONS = {"prompt_column", "response_column", "messages_column", "template"}
_PAIR_OPTIONS = {"chosen_column", "rejected_column"}
_OTHER_OPTIONS = _LABEL_OPTIONS | {"response_column", "messages_column", "text_column"}
"""The options which say that a table's pairs are not what is to be audited."""


def audit_rows(
    train: DataSource,
    *,
    trusted: "TrustedOption | None" = None,
    model_name_or_path: str | None = None,
    default_root_dir: str | Path | None = None,
    **data_options: Any,
) -> Run:
    """Find the rows that are wrong, without training, as the command ``audit`` does. Return the run's results.

    Args:
        train: The rows: a DataFrame, a Dataset, a list of dicts, or anything that data.train takes.
        trusted: Rows that a person has checked, as ``DataAudit`` takes them.
        model_name_or_path: The model that judges the rows. By default a small one that suits their columns.
        default_root_dir: The folder under which the run is written. By default the working folder.
        data_options: Further arguments of the datamodule, such as text_column, label_column, validation and test.
    """
    module_class, data_class = _CLASSES[choose_preset({"train": train, **data_options}, model_name_or_path)]
    data = data_class(train, **data_options)
    module = module_class(model_name_or_path or DEFAULT_MODELS[module_class.kind])
    audit = DataAudit(trusted)
    with quiet_libraries(), data.skipping_validation():
        trainer = Trainer(devices=1, default_root_dir=default_root_dir, callbacks=[audit, TQDMProgressBar()])
        trainer.validate(module, data, verbose=False)
    return audit.results


def choose_preset(data: Mapping[str, Any], base: str | None) -> str:
    """Return the name of the preset that suits the training rows, given the options of the data and any base model."""
    if audits_pairs(data):
        return "preference"
    if _has_labels(data):
        return "classify"
    return "seq2seq" if base and saved_kind(str(base)) == "seq2seq" else "finetune"


def audits_pairs(data: Mapping[str, Any]) -> bool:
    """Return whether the rows are to be audited as preference pairs, given the options of the data."""
    if data.keys() & _PAIR_OPTIONS:
        return True
    return data.keys().isdisjoint(_OTHER_OPTIONS) and has_pairs(_training_table(data))


def _training_table(data: Mapping[str, Any]) -> Table:
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # The datamodule repeats these.
        return read_table(data["train"], "data.train", data.get("text_unit", "line"))


def _has_labels(data: Mapping[str, Any]) -> bool:
    """Return whether the training rows have labels, and not replies or only text, given the options of the data."""
    if data.keys() & (_LABEL_OPTIONS | _REPLY_OPTIONS):
        return not data.keys().isdisjoint(_LABEL_OPTIONS)
    table = _training_table(data)
    named = {role: data[f"{role}_column"] for role in ("text", "group") if f"{role}_column" in data}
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
