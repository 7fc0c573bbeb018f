"""Settings that make a test process faster, and keep a GPU in float32."""

import functools
import gc

import jinja2
import torch
import transformers

from lightning_lora.cli import defaults
from lightning_lora.modules import placement


def tune_process():
    """Cut the fixed costs that outweigh the work of a tiny model."""
    transformers.logging.disable_progress_bar()
    # The models are too small to gain from threads, and several processes share the cores in some tests.
    torch.set_num_threads(1)
    if torch.cuda.is_available():  # The tests' tolerances are for float32. Those of 16 bits name their precision.
        defaults.has_fast_bfloat16 = placement.has_fast_bfloat16 = lambda _device: False
    # Each time that peft saves an adapter, it compiles the same template for the model card.
    jinja2.Template.__new__ = staticmethod(functools.cache(jinja2.Template.__new__))


def freeze_imports():
    """Keep the garbage collector from scanning the million objects that the imports have made."""
    gc.collect()
    gc.freeze()
