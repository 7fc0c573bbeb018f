"""Parsing a command's options with LightningCLI, building its objects, and running it."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import set_loader
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_lora.callbacks import (
    ActiveLearning,
    DataAudit,
    DifferentialPrivacy,
    FederatedRounds,
    GradientCapture,
    InfluenceScoring,
    LossTrajectories,
)
from lightning_lora.cli.arguments import load_value, merge_configs, normalize_arguments
from lightning_lora.cli.checkpoints import read_checkpoint, require_no_other_adapter, saved_model_options
from lightning_lora.cli.checks import check_inputs
from lightning_lora.cli.classes import default_classes
from lightning_lora.cli.command import Command, Session
from lightning_lora.cli.defaults import apply_command_defaults
from lightning_lora.cli.lightning_messages import plain_lightning_errors
from lightning_lora.cli.recording import RunRecord
from lightning_lora.cli.saved_run import checkpoint_comment
from lightning_lora.cli.usage import CHECKPOINT, model_usage
from lightning_lora.errors import InputError
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.library_messages import quiet_libraries
from lightning_lora.runtime.plugins import AtomicCheckpoints, NumberedLogger

_CALLBACK_GROUPS: dict[str, type[Callback]] = {
    "active_learning": ActiveLearning,
    "privacy": DifferentialPrivacy,
    "federated": FederatedRounds,
    "trajectories": LossTrajectories,
    "gradients": GradientCapture,
    "influence": InfluenceScoring,
    "audit": DataAudit,
}
_PARSER_MODE = "lightning_lora"

set_loader(_PARSER_MODE, load_value, (yaml.YAMLError,))


def run_command(command: Command, args: list[str], defaults: Mapping[str, Any] | None = None) -> None:
    """Build a command's objects from its options, check its inputs, and run it.

    Args:
        command: The command.
        args: The arguments after the command's name.
        defaults: Options in the form of a config file, such as an earlier run's. ``args`` win over them.
    """
    with plain_lightning_errors(), quiet_libraries():
        cli = _CLI(command, args, defaults or {})
        session = cli.session()
        command.prepare_session(session)
        check_inputs(command, session, cli.checkpoint)
        command.run(session)


class _Parser(LightningArgumentParser):
    def print_usage(self, file: Any = None) -> None:
        """Print nothing. The usage would come before every error, and is long enough to bury it."""


class _CLI(LightningCLI):
    """Parses the options and builds the objects. It runs nothing."""

    def __init__(self, command: Command, args: list[str], defaults: Mapping[str, Any]) -> None:
        self._command = command
        self._options = model_usage(command.name).options
        switches = [option.flag for option in self._options if option.type is bool]
        # The Trainer's options are those that the parser's own help lists in full.
        self._args = normalize_arguments(["--help" if arg == "--trainer.help" else arg for arg in args], switches)
        self._defaults = defaults
        self.checkpoint: dict[str, Any] | None = None
        super().__init__(
            parser_class=_Parser,
            parser_kwargs={"prog": f"lightning-lora {command.name}", "parser_mode": _PARSER_MODE},
            save_config_callback=None,
            seed_everything_default=0,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def session(self) -> Session:
        return Session(self.trainer, self.model, self.datamodule, self.config, self._rebuild, self._config_text)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, cls in _CALLBACK_GROUPS.items():
            parser.add_argument(f"--{name}", type=cls | None, default=None, help=f"Options of {cls.__name__}.")
        for option in (CHECKPOINT, *self._options):
            parser.add_argument(option.flag, type=option.type, default=option.default, help=option.help)
        parser.add_argument("--weights_only", type=bool | None, default=None, help="Passed on to Lightning's Trainer.")
        classes = default_classes(self._command, self._args, self._defaults)
        if self._defaults:
            # Defaults are not validated, so this reports a misspelt option or a class that cannot be imported.
            parser.parse_object(merge_configs(self._defaults))
        inferred = {group: {"class_path": path} for group, path in classes.items()}
        parser.set_defaults(merge_configs(inferred, self._defaults))

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        self.config = parser.parse_args(self._args)
        for option in self._options:
            if option.is_required and self.config[option.name] is None:
                raise InputError(f"{option.flag} is not set. Give {self._command.name} a new folder to write to.")
        if self.config.ckpt_path is None:
            return
        self.checkpoint = read_checkpoint(str(self.config.ckpt_path))
        require_no_other_adapter(self.checkpoint, self.config)
        if issubclass(pkgutil.resolve_name(self.config.model.class_path), TransformersModule):
            # The checkpoint's options become the defaults, so that each one that the user gives wins.
            saved = saved_model_options(self.checkpoint, self.config)
            parser.set_defaults({"model": merge_configs(saved, self._defaults.get("model", {}))})
            self.config.model = parser.parse_args(self._args).model
        else:  # For a user's own module the checkpoint's options win, as they do in Lightning.
            options = {name: value for name, value in self.checkpoint["hyper_parameters"].items() if name[0] != "_"}
            self.config = parser.parse_object({"model": {"init_args": options}}, self.config)

    def before_instantiate_classes(self) -> None:
        self._command.prepare_config(self.config)
        apply_command_defaults(self._command, self.config)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self.config_init.trainer
        if options.logger in (None, True) and not (options.barebones or options.fast_dev_run):
            kwargs["logger"] = NumberedLogger(options.default_root_dir or Path.cwd())
        trainer = super().instantiate_trainer(callbacks=self._callbacks(), **kwargs)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpoints()
        return trainer

    def _callbacks(self) -> list[Callback]:
        options = self.config_init.trainer
        listed = options.callbacks or []
        callbacks = list(listed) if isinstance(listed, list) else [listed]
        callbacks += [self.config_init[name] for name in _CALLBACK_GROUPS if self.config_init[name] is not None]
        for cls in self._command.needed_callbacks:
            if not any(isinstance(callback, cls) for callback in callbacks):
                callbacks.append(cls())
        wants_bar = options.enable_progress_bar is not False and not options.barebones
        if wants_bar and not any(isinstance(callback, ProgressBar) for callback in callbacks):
            callbacks.append(TQDMProgressBar())  # Lightning prefers Rich, which shows no progress in a log file.
        if self._command.writes_run and self._command.saves_config and not options.fast_dev_run:
            callbacks.append(RunRecord(self._config_text()))
        return callbacks

    def _config_text(self) -> str:
        """Return the run's ``config.yaml``. The checkpoint goes into a comment, or reusing the file would load it."""
        config = self.config.clone()
        config.ckpt_path = None
        return checkpoint_comment(self.config.ckpt_path) + self.parser.dump(config, skip_none=False)

    def _rebuild(self) -> Session:
        self.instantiate_classes()
        return self.session()
