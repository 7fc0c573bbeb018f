"""The ``lightning-lora`` command."""

import inspect
import logging
import pickle
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from tqdm import tqdm

from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.configs import presets
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError, InputWarning, suggestion
from lightning_lora.files import write_text
from lightning_lora.modules import LoRACausalLM
from lightning_lora.run import announce, run_folder

__all__ = ["main"]

_CALLBACK_GROUPS: dict[str, type[Callback]] = {"gradients": GradientCapture, "influence": InfluenceScoring}
_NEEDED_SPLITS = {"fit": "train", "influence": "train", "validate": "validation", "test": "test"}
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
        self.validate(model, datamodule=datamodule, ckpt_path=ckpt_path, verbose=False, weights_only=weights_only)


class _SaveRun(SaveConfigCallback):
    """Keeps ``config.yaml`` and the checkpoints in the run's folder, also where the logger has none."""

    _has_trained = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = run_folder(trainer)
        path = folder / self.config_filename
        if trainer.strategy.broadcast(trainer.is_global_zero and path.exists()):
            raise InputError(f"{folder} holds an earlier run. Give the logger another version, or none.")
        for checkpointing in trainer.checkpoint_callbacks:
            if isinstance(checkpointing, ModelCheckpoint) and checkpointing.dirpath is None:
                checkpointing.dirpath = str(folder / "checkpoints")
        if trainer.is_global_zero:
            # Given back as --config, the file must not bring along the weights from before this run.
            config = self.config.clone()
            config.ckpt_path, loaded = None, self.config.ckpt_path
            note = "" if loaded is None else f"# Loaded the checkpoint {str(loaded)!r}.\n"
            write_text(path, note + self.parser.dump(config, skip_none=False))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_trained = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._has_trained:
            raise InputError(
                f"There is nothing left to train after {trainer.global_step} updates. Raise --trainer.max_epochs or "
                "--trainer.max_steps; or, to score a checkpoint, use the influence command."
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero:
            losses = (f"{name} {value:.4g}. " for name, value in trainer.callback_metrics.items() if "/loss" in name)
            announce(f"{''.join(losses)}The run's files are in {run_folder(trainer)}")


class _Parser(LightningArgumentParser):
    def print_usage(self, file: Any = None) -> None:
        """The usage comes before every error, and is long enough to bury it."""


class _CLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        commands = LightningCLI.subcommands()
        del commands["predict"]
        return commands | {"influence": {"model", "datamodule"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, kind in _CALLBACK_GROUPS.items():
            parser.add_argument(f"--{name}", type=kind | None, default=None, help=f"Options of {kind.__name__}.")
        model, data = "lightning_lora.LoRACausalLM", "lightning_lora.datamodules.PromptDataModule"
        parser.set_defaults({"model": {"class_path": model}, "data": {"class_path": data}})

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        self.config = parser.parse_args(_with_preset_paths(args if isinstance(args, list) else sys.argv[1:]))
        config = self.config[self.config.subcommand]
        self._given_model = config.model.clone()
        if config.ckpt_path is not None:
            _check_checkpoint(str(config.ckpt_path), config.model.get("init_args.adapter"))

    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        # Lightning has laid the checkpoint's hyperparameters over the user's. Those that the user chose win.
        defaults = inspect.signature(LoRACausalLM).parameters
        for name, value in vars(self._given_model.get("init_args", {})).items():
            if name in defaults and value != defaults[name].default:
                config.model.init_args[name] = value
        if self.subcommand == "fit" and config.trainer.max_epochs is None and config.trainer.max_steps == -1:
            config.trainer.max_epochs = _DEFAULT_EPOCHS
        if self.subcommand == "influence" and config.trainer.limit_val_batches == 0:
            config.trainer.limit_val_batches = None  # Scoring follows the validation loop, which has to run.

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

    def after_instantiate_classes(self) -> None:
        """Find bad input in one process, before others are started and a folder is made."""
        config = self.config[self.subcommand]
        if isinstance(self.datamodule, PromptDataModule):
            self.datamodule.check_sources(needed=_NEEDED_SPLITS[self.config.subcommand])
        if isinstance(self.model, LoRACausalLM):
            if self.subcommand == "influence" and config.ckpt_path is None and self.model.adapter is None:
                raise InputError("There is nothing trained to score. Set --model.adapter to a folder, or --ckpt_path.")
            self.model.check_options()
        if isinstance(self.datamodule, PromptDataModule):
            self.datamodule.trainer = self.trainer
            self.datamodule.load_for(self.model)
            if (queries := config.get("influence.init_args.queries")) is not None:
                self.datamodule.read_queries(queries)


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line on ``args``, by default the process's own."""
    try:
        with _plain_messages():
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
    except (InputError, MisconfigurationException, OSError) as error:
        _fail(error)
    except (ValueError, RuntimeError) as error:
        if isinstance(error.__cause__, InputError):  # jsonargparse wraps what a constructor raises.
            _fail(error.__cause__)
        if _is_lightnings_refusal(error):
            _fail(error)
        raise


def _is_lightnings_refusal(error: Exception) -> bool:
    """Lightning refuses some options with a plain ValueError, and an unknown metric with a RuntimeError."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    raiser = "lightning." if isinstance(error, ValueError) else "lightning.pytorch.callbacks.early_stopping"
    return frame.f_globals["__name__"].startswith(raiser)


def _fail(error: Exception) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    raise SystemExit(2) from None


def _with_preset_paths(args: list[str]) -> list[str]:
    """Replace each preset's name after ``--config`` by its file. A file of that name comes first."""
    args = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    for index, (flag, name) in enumerate(pairwise(args), start=1):
        if flag in ("--config", "-c") and not Path(name).is_file():
            if name not in presets():
                raise InputError(
                    f"--config is {name!r}, which is neither a file nor a preset. "
                    f"The presets are {', '.join(presets())}.{suggestion(name, presets())}"
                )
            args[index] = str(presets()[name])
    return args


def _check_checkpoint(path: str, adapter: str | None) -> None:
    fix = "Give a file from a run's checkpoints/ folder"
    if not Path(path).exists():
        raise InputError(f"--ckpt_path is {path!r}, which does not exist. {fix}.")
    if Path(path).is_dir():  # A sharded checkpoint.
        if (Path(path) / "meta.pt").exists():
            return
        raise InputError(f"--ckpt_path is {path!r}, a folder. {fix}, or pass an adapter's folder as --model.adapter.")
    try:
        started_from = torch.load(path, map_location="cpu", weights_only=True)["hyper_parameters"].get("adapter")
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError) as error:
        raise InputError(f"--ckpt_path is {path!r}, which is damaged or is not a checkpoint. {fix}.") from error
    # The adapter that the checkpoint's run started from gives the architecture, and may be named again or have moved.
    is_other = started_from is None or (
        Path(started_from).exists() and Path(started_from).resolve() != Path(adapter or "").resolve()
    )
    if adapter is not None and is_other:
        raise InputError(
            f"--model.adapter is {adapter!r}, but --ckpt_path, {path!r}, would replace its weights. "
            "Set one of them to null."
        )


@contextmanager
def _plain_messages() -> Iterator[None]:
    """Our warnings as sentences, and none of Lightning's advice that does not apply to this command."""
    show = warnings.showwarning

    def show_plainly(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
        if issubclass(category, InputWarning):
            rank_zero_only(tqdm.write)(f"warning: {message}", file=sys.stderr)
        else:
            show(message, category, *rest, **more)

    def is_not_a_tip(record: logging.LogRecord) -> bool:
        return " Tip: " not in record.getMessage()

    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addFilter(is_not_a_tip)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_plainly
            warnings.simplefilter("always", InputWarning)
            warnings.filterwarnings("ignore", ".*does not have many workers", PossibleUserWarning)
            warnings.filterwarnings("ignore", ".*isinstance.treespec, LeafSpec")
            warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")  # No validation rows.
            yield
    finally:
        logger.removeFilter(is_not_a_tip)
