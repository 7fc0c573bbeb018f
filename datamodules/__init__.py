"""The LightningDataModules, and the readers, templates and batch plans that they are built from."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_lora.datamodules.classification import ClassificationDataModule
    from lightning_lora.datamodules.distillation import DistillationDataModule
    from lightning_lora.datamodules.preference import PreferenceDataModule
    from lightning_lora.datamodules.prompt import PromptDataModule
    from lightning_lora.datamodules.row import RowDataModule
    from lightning_lora.datamodules.tokens import TokenDataModule

__all__ = [
    "ClassificationDataModule",
    "DistillationDataModule",
    "PreferenceDataModule",
    "PromptDataModule",
    "RowDataModule",
    "TokenDataModule",
]

_MODULE_OF_CLASS = {
    "ClassificationDataModule": "classification",
    "DistillationDataModule": "distillation",
    "PreferenceDataModule": "preference",
    "PromptDataModule": "prompt",
    "RowDataModule": "row",
    "TokenDataModule": "tokens",
}


def __getattr__(name: str) -> Any:
    # The classes are loaded on first use, so that `datamodules.io` imports without torch, Lightning and transformers.
    if name in _MODULE_OF_CLASS:
        return getattr(import_module(f"{__name__}.{_MODULE_OF_CLASS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
