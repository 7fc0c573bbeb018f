"""Laying out prompts and replies as token ids, in the same way for training and for generation."""

from lightning_lora.datamodules.formatting.templates.base import Template
from lightning_lora.datamodules.formatting.templates.factory import choose_template, default_template
from lightning_lora.datamodules.formatting.templates.prompting import Prompter, make_prompter
from lightning_lora.datamodules.formatting.templates.strings import check_template

__all__ = ["Prompter", "Template", "check_template", "choose_template", "default_template", "make_prompter"]
