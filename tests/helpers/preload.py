"""Work that every run repeats, done once in the server from which ``tests.helpers.processes`` forks.

Nothing here may start a thread or run a backward pass, because neither survives a fork.
"""

import contextlib
import io
import os
from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from lightning_lora.core.plotting import heat_map
from tests.helpers import runs
from tests.helpers.tuning import freeze_imports, tune_process

_LAZY_IMPORTS = (
    "bitsandbytes",
    "nltk",
    "pandas",
    "peft.utils.transformers_weight_conversion",
    "pytest",
    "sklearn.cluster",
    "sklearn.mixture",
    "torch._inductor.config",
    "torch.utils.tensorboard",
    *(f"transformers.models.{model}.modeling_{model}" for model in ("llama", "gpt_neox", "t5", "bert")),
)

tune_process()
for name in _LAZY_IMPORTS:
    import_module(name)

# The first call of each of these fills caches: of regular expressions, of fonts, and of signatures.
get_checkpoint_conversion_mapping("llama")
heat_map([[0.0]], ["row"], ["column"], ("rows", "columns", "values"))
with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
    runs.command(*runs.fit_arguments("Influence", "--print_config"))

# A spawned process would inherit the seed from its run, and a forked one cannot.
os.environ["PL_GLOBAL_SEED"] = "0"
freeze_imports()
