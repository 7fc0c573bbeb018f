"""The commands that need a model or its rows, through LightningCLI."""

import json
import pkgutil
from pathlib import Path
from typing import Any, cast

import yaml
from jsonargparse import Namespace, set_loader
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_lora.callbacks import (
    ActiveLearning,
    FederatedRounds,
    GradientCapture,
    InfluenceScoring,
    LossTrajectories,
)
from lightning_lora.callbacks.common.periodic import PeriodicCallback
from lightning_lora.cli.arguments import (
    expanded,
    implied_kind,
    load_value,
    method_of,
    name_trained_pool,
    named_classes,
    names_token_files,
    read_checkpoint,
    require_one_source,
)
from lightning_lora.cli.checks import check_untrained
from lightning_lora.cli.commands.filter import run_filter
from lightning_lora.cli.commands.retrain import FOLDER as RETRAINING
from lightning_lora.cli.messages import plain_errors, plain_warnings
from lightning_lora.cli.recording import RunRecord
from lightning_lora.cli.shorthands import ask_arguments, retrain_arguments
from lightning_lora.cli.trainer import CommandTrainer
from lightning_lora.datamodules.row import FileDataModule
from lightning_lora.datamodules.tokens import TokenDataModule
from lightning_lora.errors import InputError
from lightning_lora.models.export import read_metadata
from lightning_lora.models.loading import describe_kind
from lightning_lora.modules import Distiller
from lightning_lora.modules.language_model import LanguageModel
from lightning_lora.modules.pretraining import PretrainingModule
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.callbacks import callbacks_of
from lightning_lora.runtime.plugins import AtomicCheckpoints, NumberedLogger
from lightning_lora.training.checkpoint import checkpoint_metadata
from lightning_lora.training.monitoring import find_monitor, require_right_direction

_CLASSES: dict[str, tuple[str, str]] = {
    "causal": ("lightning_lora.LoRACausalLM", "lightning_lora.datamodules.PromptDataModule"),
    "seq2seq": ("lightning_lora.LoRASeq2SeqLM", "lightning_lora.datamodules.PromptDataModule"),
    "classifier": ("lightning_lora.LoRAClassifier", "lightning_lora.datamodules.ClassificationDataModule"),
    "distill": ("lightning_lora.Distiller", "lightning_lora.datamodules.DistillationDataModule"),
    "cat": ("lightning_lora.CATLanguageModel", "lightning_lora.datamodules.TokenDataModule"),
    "tuned cat": ("lightning_lora.CATLanguageModel", "lightning_lora.datamodules.PromptDataModule"),
    "dense": ("lightning_lora.DenseLanguageModel", "lightning_lora.datamodules.TokenDataModule"),
    "tokenize": ("lightning_lora.LoRACausalLM", "lightning_lora.datamodules.DistillationDataModule"),
}
_CALLBACK_GROUPS: dict[str, type[Callback]] = {
    "active_learning": ActiveLearning,
    "federated": FederatedRounds,
    "trajectories": LossTrajectories,
    "gradients": GradientCapture,
    "influence": InfluenceScoring,
}
_LIGHTNINGS = ("fit", "validate", "test")
_TRAINING = ("fit", "retrain")
_NEEDED_SPLITS = dict.fromkeys((*_TRAINING, "influence"), "train")
_NEEDED_SPLITS |= {"validate": "validation", "test": "test", "predict": "predict"}
_WITHOUT_A_RUN = ("preview", "generate", "export", "tokenize")
_DEFAULT_EPOCHS = 3
_MODE = "lightning_lora"
_SHORTHANDS = {"ask": ask_arguments, "retrain": retrain_arguments}

set_loader(_MODE, load_value, (yaml.YAMLError,))  # Here, since a spawned process gets the parser by a pickle.


class _Parser(LightningArgumentParser):
    def print_usage(self, file: Any = None) -> None:
        """The usage comes before every error, and is long enough to bury it."""


class _CLI(LightningCLI):
    def __init__(self, args: list[str]) -> None:
        self._args = expanded(args)
        self._classes = dict(zip(("model", "data"), _CLASSES[implied_kind(args)], strict=True))
        if self._classes["data"] == _CLASSES["causal"][1] and names_token_files(args):
            self._classes["data"] = _CLASSES["distill"][1]
        self._classes |= named_classes(self._args)
        self._checkpoint: dict[str, Any] | None = None
        self._model_options: Namespace | None = None
        super().__init__(
            trainer_class=CommandTrainer,
            parser_class=_Parser,
            parser_kwargs={"prog": "lightning-lora", "parser_mode": _MODE},
            save_config_callback=RunRecord,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """The one in use alone: each parser takes a while to make."""
        command = self._args[0]
        return {command: LightningCLI.subcommands()[command] if command in _LIGHTNINGS else {"model", "datamodule"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, kind in _CALLBACK_GROUPS.items():
            parser.add_argument(f"--{name}", type=kind | None, default=None, help=f"Options of {kind.__name__}.")
        parser.set_defaults({group: {"class_path": name} for group, name in self._classes.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        self.config = parser.parse_args(self._args)
        command = self.config.subcommand
        config = self.config[command]
        if config.ckpt_path is None:
            return
        path, model_class = str(config.ckpt_path), pkgutil.resolve_name(config.model.class_path)
        self._checkpoint = read_checkpoint(path)
        require_one_source(self._checkpoint, path, config.model.get("init_args.adapter"))
        if issubclass(model_class, TransformersModule):
            if (kind := checkpoint_metadata(self._checkpoint).get("kind", "causal")) != model_class.kind:
                raise InputError(f"--ckpt_path is {path!r}, which is from {describe_kind(kind)}.")
            method = method_of(self._checkpoint)
            is_its_own = issubclass(model_class, pkgutil.resolve_name(_CLASSES[method or kind][0]))
            if (method and not is_its_own) or (not method and issubclass(model_class, PretrainingModule)):
                raise InputError(
                    f"--ckpt_path is {path!r}, from another kind of run. Use --config {method or 'finetune'}."
                )
            # The checkpoint's options go first, so that each one that the user gives wins.
            earlier: Any = {
                "class_path": config.model.class_path,
                "init_args": dict(self._checkpoint["hyper_parameters"]),
            }
            if config.model.get("init_args.teacher") not in (None, earlier["init_args"].get("teacher")):
                earlier["init_args"] |= {"teacher_adapter": None, "teacher_quantization": None}  # They were another's.
            at = self._args.index(command) + 1
            again = parser.parse_args([*self._args[:at], "--model", json.dumps(earlier), *self._args[at:]])
            self._model_options = again[command].model

    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        if self._model_options is not None:  # Lightning has laid the checkpoint's over the user's.
            config.model = self._model_options
        elif self.subcommand in ("influence", "export") and config.get("model.init_args.adapter") is None:
            base = config.get("model.init_args.model_name_or_path")
            # A whole model: one that was trained here, or any that is to be scored through its own layers.
            is_whole = base is not None and (self.subcommand == "influence" or read_metadata(base))
            if is_whole and "train_all_weights" in config.model.init_args:
                config.model.init_args.train_all_weights = True
        if self.subcommand == "tokenize" and config.get("model.init_args.model_name_or_path", "") is None:
            if (name := config.get("data.init_args.tokenizer")) is None:
                raise InputError("data.tokenizer is not set; name a tokenizer or its model, or give bytes.")
            config.model.init_args.model_name_or_path = name  # It is never loaded.
        if self.subcommand in _TRAINING and config.trainer.max_epochs is None and config.trainer.max_steps == -1:
            config.trainer.max_epochs = _DEFAULT_EPOCHS
        if config.trainer.enable_model_summary is None:  # `fit` gives the counts itself, rightly for 4-bit weights too.
            config.trainer.enable_model_summary = False
        if self.subcommand == "influence" and config.trainer.limit_val_batches == 0:
            config.trainer.limit_val_batches = None  # Scoring follows the validation loop, which has to run.
        # A run's config.yaml brings along much that these commands have no use for.
        if self.subcommand in ("predict", "retrain", *_WITHOUT_A_RUN):
            config.update(Namespace(trajectories=None, gradients=None, influence=None))
        is_scoring = self.subcommand == "influence" or config.influence is not None or config.gradients is not None
        if config.active_learning is not None and is_scoring and self.subcommand not in _TRAINING:
            name_trained_pool(config)
        if self.subcommand == "retrain":
            if config.active_learning is not None or config.federated is not None:
                raise InputError("retrain takes one plain training on all the rows, and this run had rounds.")
            self.save_config_callback = None  # No options would say which rows a run lacks.
            config.trainer.update(Namespace(default_root_dir=str(Path(config.run, RETRAINING)), logger=True))
        if self.subcommand in _WITHOUT_A_RUN:
            config.trainer.update(Namespace(strategy="auto", devices=1, num_nodes=1, logger=False))
        if self.subcommand in ("generate", "export"):
            for split in {"train", "validation", "test", "predict", "plain"} & set(
                config.data.get("init_args", {}).keys()
            ):
                config.data.init_args[split] = None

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
        if config.trainer.logger in (None, True) and not (config.trainer.barebones or config.trainer.fast_dev_run):
            kwargs["logger"] = NumberedLogger(config.trainer.default_root_dir or Path.cwd())
        trainer = super().instantiate_trainer(callbacks=callbacks, **kwargs)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpoints()
        return trainer

    def after_instantiate_classes(self) -> None:
        """Find bad input in one process, before others are started and a folder is made."""
        command, model, data = self.config.subcommand, self.model, self.datamodule
        if command == "tokenize":
            return
        if isinstance(data, TokenDataModule) and command in ("predict", "preview"):
            raise InputError(f"{command} takes rows, and TokenDataModule has windows. Drop --config, or use generate.")
        if isinstance(data, FileDataModule) and command in _NEEDED_SPLITS:
            data.check_sources(needed=_NEEDED_SPLITS[command])
        require_right_direction(self.trainer)
        if isinstance(model, TransformersModule) and self._checkpoint is not None:
            model.follow_checkpoint(self._checkpoint)
        if isinstance(model, LanguageModel) and command == "validate" and model.answer_metrics is None:
            model.answer_metrics = True
        # A language model's options can be checked before the rows are read, and a classifier's only after.
        if isinstance(model, LanguageModel) and command != "preview":
            model.check_options()
        if isinstance(data, FileDataModule):
            data.trainer = self.trainer
            data.load_for(model)
        for callback in callbacks_of(self.trainer):
            if isinstance(callback, InfluenceScoring) and command not in ("predict", "retrain", *_WITHOUT_A_RUN):
                callback.queries.read_table(data)
                callback.options.with_store_settings()
        if isinstance(model, TransformersModule) and command != "preview":
            if command not in _TRAINING and self._checkpoint is None and model.adapter is None:
                check_untrained(model, command)
            model.check_options()
        if isinstance(model, Distiller) and command not in ("predict", *_WITHOUT_A_RUN):
            model.check_teacher()

    def before_retrain(self) -> None:
        def new_run() -> tuple[Trainer, LightningModule]:
            self.instantiate_classes()
            callbacks = callbacks_of(self.trainer)
            monitor = find_monitor(self.trainer)
            # They would write over the run's own files, or score again.
            callbacks[:] = [found for found in callbacks if not isinstance(found, Checkpoint | PeriodicCallback)]
            if monitor is not None:  # It saves nothing, and has each training end on its best weights as the run did.
                callbacks.append(ModelCheckpoint(monitor=monitor.metric, mode=monitor.mode, save_top_k=0))
            return self.trainer, self.model

        cast(CommandTrainer, self.trainer).new_run = new_run


def dispatch(args: list[str]) -> None:
    """``args`` start with a command."""
    with plain_errors(), plain_warnings():
        if args[0] == "filter":
            run_filter(args[1:])
        else:
            _CLI(_SHORTHANDS[args[0]](args[1:]) if args[0] in _SHORTHANDS else args)
