"""The LightningDataModules, with the readers, templates and plans behind them."""

from lightning_lora.datamodules.classification import ClassificationDataModule
from lightning_lora.datamodules.distillation import DistillationDataModule
from lightning_lora.datamodules.prompt import PromptDataModule
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.tokens import TokenDataModule

__all__ = ["ClassificationDataModule", "DistillationDataModule", "PromptDataModule", "RowDataModule", "TokenDataModule"]
