"""What a run imports on its way, done once in the server that the tests' processes are forked from."""

import gc
import os
from importlib import import_module

for name in (
    "bitsandbytes",
    "lightning_lora.cli.parser",
    "matplotlib.backends.backend_agg",
    "nltk",
    "pandas",
    "sklearn.cluster",
    "sklearn.mixture",
    "tests.helpers.tiny",
    "torch._inductor.config",
    "torch.utils.tensorboard",
    *(f"transformers.models.{model}.modeling_{model}" for model in ("llama", "gpt_neox", "t5", "bert")),
):
    import_module(name)
os.environ["PL_GLOBAL_SEED"] = "0"  # A spawned process would inherit it from its run, and a forked one cannot.
gc.freeze()  # Or each process would copy the pages that a collection touches.
