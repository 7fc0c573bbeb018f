"""What the commands ``deploy``, ``coordinate`` and ``join`` need of their options."""

from pathlib import Path

from jsonargparse import Namespace

from lightning_lora.callbacks import FederatedRounds
from lightning_lora.cli.command import Session
from lightning_lora.cli.usage import model_usage
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.errors import InputError
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.run_folder import CONFIG_FILE

_GROUPS_THAT_READ_ROWS = ("influence", "gradients", "audit", "trajectories", "active_learning")


def folder_and_options(command: str, args: list[str]) -> tuple[Path, list[str]]:
    """Split a command's arguments into the folder that they start with, and the rest."""
    if not args or args[0].startswith("-"):
        raise InputError(f"{command} needs a folder before its options. {model_usage(command).folder_help}")
    return Path(args[0]).expanduser(), args[1:]


def with_config_of(folder: Path, options: list[str]) -> list[str]:
    """Return the arguments for the folder's ``config.yaml``, followed by the user's own ``options``."""
    return ["--config", str(folder / CONFIG_FILE), *options]


def require_site_options(config: Namespace) -> None:
    """Raise ``InputError`` for an option that rounds between sites cannot follow."""
    for group in _GROUPS_THAT_READ_ROWS:
        if config[group] is not None:
            raise InputError(
                f"{group} is set, and is not part of rounds between sites. Set --{group} null. Each site can run it "
                "afterwards, on its own rows and the final adapter."
            )
    if config.trainer.max_steps != -1:
        raise InputError("trainer.max_steps is set, and sites train whole rounds. Unset it, and set federated.rounds.")
    if config.ckpt_path is not None:
        raise InputError("--ckpt_path is set, and sites start anew. Give deploy its run's adapter/ as model.adapter.")
    if config.get("model.init_args.train_all_weights"):
        raise InputError("model.train_all_weights is set, and sites exchange only a LoRA adapter. Unset it.")


def parts_of(session: Session) -> tuple[TransformersModule, TextDataModule, FederatedRounds]:
    """Return the module, the datamodule and the rounds, or raise ``InputError`` if sites cannot use them."""
    if not isinstance(session.model, TransformersModule) or not isinstance(session.data, TextDataModule):
        raise InputError(
            f"Sites cannot train a {type(session.model).__name__} on a {type(session.data).__name__}. Use the classes "
            "of --config finetune, classify or seq2seq, or subclasses of them."
        )
    if (rounds := find_callback(session.trainer, FederatedRounds)) is None:
        raise InputError("The options have no federated rounds. Add --config federated.")
    return session.model, session.data, rounds
