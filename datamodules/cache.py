"""Where rows and their tokens wait on disk between runs. Everything in it can be made again."""

import os
from pathlib import Path

VARIABLE = "LIGHTNING_LORA_CACHE"


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lightning_lora"
    return Path(os.environ.get(VARIABLE) or usual).expanduser()
