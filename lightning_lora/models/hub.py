"""Names on the Hugging Face Hub: their revisions, the adapters that they hold, and why access to one is refused."""

import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError

from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError
from lightning_lora.models.export import MANIFEST_FILE, REFERENCE_FILE, read_metadata

_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)(?P<repository>/\w[\w.-]*)?)(?:@(?P<revision>[\w./-]+))?", re.ASCII)
_ADAPTER_FILES = ["adapter_model.safetensors", REFERENCE_FILE, "*.json", "*.jinja", "*.txt", "*.model"]
"""An adapter's weights, its settings and its tokenizer. Pickles and code are not fetched."""


def split_revision(name_or_path: str) -> tuple[str, str | None]:
    """Split ``NAME@REVISION``. A local path, and a name without a revision, come back whole with ``None``.

    Example:
        >>> split_revision("EleutherAI/pythia-70m@step3000")
        ('EleutherAI/pythia-70m', 'step3000')
    """
    match = _NAME.fullmatch(name_or_path)
    if match is None or Path(name_or_path).exists():
        return name_or_path, None
    return match["name"], match["revision"]


def adapter_folder(name_or_path: str, option: str) -> str:
    """Return the folder of an adapter. ``OWNER/NAME`` is downloaded, unless ``OWNER`` is a folder here."""
    match = _NAME.fullmatch(name_or_path)
    if match is None or not match["repository"] or Path(match["owner"]).exists():
        return str(Path(name_or_path).expanduser())
    try:
        return snapshot_download(match["name"], revision=match["revision"], allow_patterns=_ADAPTER_FILES)
    except (OSError, ValueError) as error:
        fix = "Give a folder that peft's save_pretrained wrote, or the name of an adapter on the Hub."
        raise InputError(
            f"{option} is {name_or_path!r}, which is not a folder, and could not be fetched from the Hub. "
            + explain_failure(error, match["name"], fix, library="huggingface_hub")
        ) from error


def model_metadata(name_or_path: str, revision: str | None = None) -> dict[str, Any]:
    """Return what this package recorded with a whole model, in a folder or on the Hub. Any other model has nothing."""
    name, named_revision = split_revision(os.path.expanduser(name_or_path))  # noqa: PTH111 (it may not be a path)
    if Path(name).exists() or not _NAME.fullmatch(name):
        return read_metadata(name)
    try:
        manifest = hf_hub_download(name, MANIFEST_FILE, revision=revision or named_revision)
    except (EntryNotFoundError, OSError, ValueError):  # If the model cannot be reached, loading it will say why.
        return {}
    return read_metadata(str(Path(manifest).parent))


def explain_failure(error: BaseException, name: str, fix: str, library: str = "transformers") -> str:
    """Return the sentences that say why ``name`` could not be loaded, and what to do. ``fix`` is the usual advice."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return f"It is gated. Ask for access at https://huggingface.co/{name}, and log in with `hf auth login`."
        if isinstance(cause, RepositoryNotFoundError):
            return f"The Hub shows nothing of that name. If it is private, log in with `hf auth login`. {fix}"
        cause = cause.__cause__
    return f"{fix} {library} said: {first_line(error)}"
