"""Opening the folder of an earlier run, for the commands that take their options from it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from lightning_lora.cli.usage import command_option_names
from lightning_lora.core.text import first_line
from lightning_lora.errors import InputError
from lightning_lora.gradients.store import read_manifest
from lightning_lora.runtime.run_folder import CONFIG_FILE

_CHECKPOINT_COMMENT = re.compile(r"# Loaded the checkpoint '(.+)'\.\n")


def checkpoint_comment(ckpt_path: str | None) -> str:
    """Return the first line of the ``config.yaml`` of a run that loaded a checkpoint. :class:`SavedRun` reads it."""
    return "" if ckpt_path is None else f"# Loaded the checkpoint '{ckpt_path}'.\n"


def saved_weights(folder: Path) -> tuple[str, Path] | None:
    """Return the name of the model's option that loads a run's saved weights, and their folder, if there are any."""
    for option, name in (("adapter", "adapter"), ("model_name_or_path", "model")):
        if (folder / name).is_dir():
            return option, folder / name
    return None


@dataclass(frozen=True)
class SavedRun:
    """A run that the command line made.

    Attributes:
        folder: The run's folder.
        config: The options in its ``config.yaml``, without those that only its own command takes.
        loaded_checkpoint: The checkpoint that the run started from, if any.
    """

    folder: Path
    config: dict[str, Any]
    loaded_checkpoint: str | None

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read a run's ``config.yaml``. Raise ``InputError`` if it is missing or damaged."""
        path = folder / CONFIG_FILE
        if not path.is_file():
            raise InputError(
                f"RUN is {str(folder)!r}, which has no config.yaml. Give a run's folder, such as "
                "lightning_logs/version_0."
            )
        try:
            text = path.read_text(encoding="utf-8")
            config = yaml.safe_load(text)
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is damaged: {first_line(error)}") from error
        if not isinstance(config, dict):
            raise InputError(f"{path} is damaged: it holds no options.")
        config = {name: value for name, value in config.items() if name not in command_option_names()}
        # A run that names no precision was in float32, and its gradients and flags are only comparable in that.
        trainer = config.get("trainer")
        if isinstance(trainer, dict) and trainer.get("precision") is None and not trainer.get("plugins"):
            trainer["precision"] = "32-true"
        comment = _CHECKPOINT_COMMENT.match(text)
        return cls(folder, config, comment[1] if comment else None)

    def weights_config(self) -> dict[str, Any]:
        """Return the options that load the run's final weights, in the form of a config file."""
        weights = saved_weights(self.folder)
        if weights is not None:
            option, path = weights
            return {"model": {"init_args": {option: str(path)}}}
        return {} if self.loaded_checkpoint is None else {"ckpt_path": self.loaded_checkpoint}

    def training_run(self, has_scored: bool) -> "SavedRun | None":
        """Return the run whose options train this run's model afresh, or ``None`` if there is none.

        That is this run if it trained a model, or only audited its rows. If it looked at weights that were trained
        already, as one that ``has_scored`` influence without training did, it is the run that trained them.
        """
        if saved_weights(self.folder) is not None:
            return self
        model = (self.config.get("model") or {}).get("init_args") or {}
        if not has_scored and self.loaded_checkpoint is None and not model.get("adapter"):
            return self
        if self.loaded_checkpoint is not None:
            folder = Path(self.loaded_checkpoint).parent.parent  # The file is in a folder such as checkpoints/.
        else:
            folder = Path(model.get("adapter") or model.get("model_name_or_path") or self.folder / "model").parent
        if (folder / CONFIG_FILE).is_file() and saved_weights(folder) is not None:
            return SavedRun.open(folder)
        return None

    def gradient_store(self) -> str | None:
        """Return the folder in which the run stored its training rows' gradients, if it still has them."""
        folders = [str(self.folder / "gradients")]
        for group in ("influence", "gradients"):
            options = (self.config.get(group) or {}).get("init_args", {})
            if options.get("store"):
                folders.append(options["store"])
        return next((folder for folder in folders if _has_gradients(Path(folder).expanduser())), None)


def _has_gradients(folder: Path) -> bool:
    """Return whether the folder, or a subfolder of it that is not hidden, is a store of gradients."""
    return folder.is_dir() and any(read_manifest(store) for store in (folder, *folder.glob("[!.]*/")))
