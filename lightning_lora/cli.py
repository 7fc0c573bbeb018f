"""The ``lightning-lora`` command."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.callbacks.extra_pass import callbacks_of
from lightning_lora.configs import presets
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError, InputWarning, first_line, suggestion
from lightning_lora.files import atomic_path
from lightning_lora.modules import LoRACausalLM
from lightning_lora.run import run_folder

__all__ = ["main"]

_CALLBACK_GROUPS: dict[str, type[Callback]] = {"gradients": GradientCapture, "influence": InfluenceScoring}
_DEFAULT_EPOCHS = 3


class _Trainer(Trainer):
    """LightningCLI takes its subcommands from the Trainer's methods."""

    def influence(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Score every training row's influence on an adapter that is already trained.

        Args:
            model: The model.
            datamodule: The rows.
            ckpt_path: A checkpoint to score, instead of --model.adapter.
            weights_only: Passed to torch.load.
        """
        if ckpt_path is None and isinstance(model, LoRACausalLM) and model.adapter is None:
            raise InputError("There is nothing trained to score. Set --model.adapter to a peft folder, or --ckpt_path.")
        self.validate(model, datamodule=datamodule, ckpt_path=ckpt_path, verbose=False, weights_only=weights_only)


class _SaveRun(SaveConfigCallback):
    """Keeps ``config.yaml`` and the checkpoints in the run's folder, also where the logger has none."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = run_folder(trainer)
        path = folder / self.config_filename
        if trainer.strategy.broadcast(trainer.is_global_zero and path.exists()):
            raise InputError(f"{folder} holds an earlier run. Give the logger another version, or none.")
        for checkpointing in trainer.checkpoint_callbacks:
            if getattr(checkpointing, "dirpath", "") is None:
                setattr(checkpointing, "dirpath", str(folder / "checkpoints"))  # noqa: B010
        if trainer.is_global_zero:
            with atomic_path(path) as temporary:
                temporary.write_text(self.parser.dump(self.config, skip_none=False), encoding="utf-8")


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        raise InputError(f"{message.strip()}\nFor the options, run: {self.prog} --help")


class _CLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        commands = LightningCLI.subcommands()
        del commands["predict"]
        return commands | {"influence": {"model", "datamodule"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, kind in _CALLBACK_GROUPS.items():
            parser.add_argument(f"--{name}", type=kind | None, default=None, help=f"Options of {kind.__name__}.")
        parser.set_defaults(
            {
                "model": {"class_path": "lightning_lora.LoRACausalLM"},
                "data": {"class_path": "lightning_lora.datamodules.PromptDataModule"},
            }
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        self.config = parser.parse_args(_with_preset_paths(args if isinstance(args, list) else sys.argv[1:]))

    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        trainer = config.trainer
        if self.subcommand == "fit" and trainer.max_epochs is None and trainer.max_steps == -1:
            trainer.max_epochs = _DEFAULT_EPOCHS

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init[self.subcommand]
        listed = config.trainer.callbacks or []
        callbacks = [*(listed if isinstance(listed, list) else [listed])]
        callbacks += [config[name] for name in _CALLBACK_GROUPS if config[name] is not None]

        def lacks(kind: type[Callback]) -> bool:
            return not any(isinstance(callback, kind) for callback in callbacks)

        if self.subcommand == "influence" and lacks(InfluenceScoring):
            callbacks.append(InfluenceScoring())
        # Lightning prefers Rich, which shows no progress in a log file.
        if config.trainer.enable_progress_bar is not False and lacks(ProgressBar) and not config.trainer.barebones:
            callbacks.append(TQDMProgressBar())
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line on ``args``, by default the process's own."""
    try:
        _CLI(
            trainer_class=_Trainer,
            parser_class=_Parser,
            parser_kwargs={"prog": "lightning-lora"},
            save_config_callback=_SaveRun,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=None if args is None else list(args),
        )
    except (InputError, MisconfigurationException) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _with_preset_paths(args: list[str]) -> list[str]:
    """Replace each preset's name after ``--config`` by its file. A file of that name comes first."""
    args = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    for index, (flag, name) in enumerate(zip(args, args[1:]), start=1):
        if flag in ("--config", "-c") and not Path(name).is_file():
            if name not in presets():
                raise InputError(
                    f"--config is {name!r}, which is neither a file nor a preset. "
                    f"The presets are {', '.join(presets())}.{suggestion(name, presets())}"
                )
            args[index] = str(presets()[name])
    return args
