"""Uploading an exported adapter or model to the Hugging Face Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError
from lightning_lora.models.card_snippet import FOLDER_PLACEHOLDER
from lightning_lora.models.export import MANIFEST_FILE
from lightning_lora.models.model_card import CARD_FILE, is_local

_MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "adapter_config.json", "config.json", "*.jinja")
"""The files of an earlier upload that would change how the new one loads, and so must not stay beside it."""


class HubUpload:
    """An upload to one repository. Creating it checks all that can be checked before the model is loaded.

    Args:
        name: The repository, as ``OWNER/NAME``, or as ``NAME`` for one of the user who is logged in.
        is_public: Whether the repository may be public.
        adapter_base: The base that the upload needs in order to be loaded, if it is an adapter.
    """

    def __init__(self, name: str, is_public: bool, adapter_base: str | None) -> None:
        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise InputError(f"--push_to_hub is {name!r}. Give a name such as OWNER/NAME. {error}") from error
        if adapter_base is not None and is_local(adapter_base):
            raise InputError(
                f"--push_to_hub is set, and the adapter's base is the local folder {adapter_base}, so no one could "
                "load it from the Hub. Add --merge, or give the base's name on the Hub as --model.model_name_or_path."
            )
        if get_token() is None:
            raise InputError("--push_to_hub is set, and you are not logged in. Run `hf auth login`, or set HF_TOKEN.")
        self._api = HfApi()
        self._is_public = is_public
        self._earlier_files: list[str] = []
        with _naming_failure(name):
            self.name = name if "/" in name else f"{self._api.whoami()['name']}/{name}"
            if self._api.repo_exists(self.name):
                self._check_existing()

    def upload(self, folder: Path) -> str:
        """Upload the files of a folder that was just exported, in one commit, and return the repository's address."""
        paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        files: dict[str, Path | bytes] = {
            **paths,
            CARD_FILE: paths[CARD_FILE].read_bytes().replace(FOLDER_PLACEHOLDER.encode(), self.name.encode()),
            MANIFEST_FILE: _without_local_reference(paths[MANIFEST_FILE]),
        }
        stale = [name for name in self._earlier_files if name not in files and any(map(Path(name).match, _MODEL_FILES))]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in stale if "/" not in name),
            *(CommitOperationAdd(name, content) for name, content in files.items()),
        ]
        with _naming_failure(self.name):
            address = self._api.create_repo(self.name, private=not self._is_public, exist_ok=True)
            self._api.create_commit(self.name, operations, commit_message="Upload with lightning_lora")
        return str(address)

    def _check_existing(self) -> None:
        info = self._api.model_info(self.name)
        if bool(info.private) == self._is_public:
            found, fix = ("private", "Leave out") if info.private else ("public", "Add")
            raise InputError(f"--push_to_hub is {self.name!r}, which is {found}. {fix} --public, or give another name.")
        self._earlier_files = [file.rfilename for file in info.siblings or () if file.rfilename != ".gitattributes"]
        if self._earlier_files and MANIFEST_FILE not in self._earlier_files:
            raise InputError(
                f"--push_to_hub is {self.name!r}, which has files that lightning_lora did not upload, such as "
                f"{self._earlier_files[0]}. Give a new name."
            )


def _without_local_reference(path: Path) -> bytes:
    """Return a manifest without the reference model of preference tuning, if that is named by a local path."""
    manifest = json.loads(path.read_bytes())
    reference = manifest.get("preference", {}).get("reference") or {}
    if "name_or_path" in reference and is_local(reference["name_or_path"]):
        manifest["preference"]["reference"] = None
    return json.dumps(manifest, indent=2).encode()


@contextmanager
def _naming_failure(name: str) -> Iterator[None]:
    """Turn a refusal by the Hub, or a failure to reach it, into an ``InputError``."""
    try:
        yield
    except Exception as error:
        # The errors of the HTTP client are no OSErrors, and which client that is depends on huggingface_hub's version.
        if not (isinstance(error, OSError) or type(error).__module__.startswith("httpx")):
            raise
        raise InputError(
            f"--push_to_hub is {name!r}, and the request to the Hub failed: {first_line(error)} Check the connection, "
            "and that the token of `hf auth login` may write there."
        ) from error
