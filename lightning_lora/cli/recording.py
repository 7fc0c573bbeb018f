"""What a run of the command line saves about itself, and what it prints at its start and its end."""

import shlex
import sys
from pathlib import Path

from filelock import FileLock
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lora.callbacks import ActiveLearning, FederatedRounds, InfluenceScoring
from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.cli.saved_run import SavedRun, saved_weights
from lightning_lora.compat.lightning import is_spawned
from lightning_lora.core.files import write_text
from lightning_lora.datamodules.preview import show_row
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.models.quantization import parameter_count
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.run_folder import CONFIG_FILE, CommandLineRun, run_folder
from lightning_lora.training.stopping import SafeStop

_CLOSING_METRICS = ("train/loss", "val/", "test/")


class RunRecord(CommandLineRun):
    """Keeps ``config.yaml`` and the checkpoints in the run's folder, and says how to continue a run that has stopped.

    Args:
        config_text: The contents of ``config.yaml``.
    """

    def __init__(self, config_text: str) -> None:
        self._config_text = config_text
        self._has_trained = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = run_folder(trainer)
        is_claimed = trainer.is_global_zero and self._claim_folder(folder)
        if not trainer.strategy.broadcast(is_claimed):
            raise InputError(f"{folder} holds another run. Give the logger another version, or none.")
        for checkpointing in _model_checkpoints(trainer):
            if checkpointing.dirpath is None:
                checkpointing.dirpath = str(folder / "checkpoints")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Active learning may have set `should_stop` already, if it could not start another round.
        if not trainer.is_global_zero or trainer.should_stop:
            return
        data = getattr(trainer, "datamodule", None)
        rows = data.rows("train") if isinstance(data, TextDataModule) else None
        if isinstance(rows, TokenizedRows) and rows:
            print_paragraph(show_row(rows, rows.ids[0], color=sys.stdout.isatty()))
        trained = sum(parameter.numel() for parameter in trainable_parameters(pl_module).values())
        total = parameter_count(pl_module)
        print_paragraph(f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}).\n")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_trained = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._has_trained and not trainer.should_stop:
            raise InputError(
                f"There is nothing left to train after {trainer.global_step} updates. Raise --trainer.max_epochs, "
                "--trainer.max_steps or the number of rounds; or give the checkpoint to export or influence."
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not self._has_trained or not trainer.is_global_zero or isinstance(exception, InputError):
            return
        safe_stop = find_callback(trainer, SafeStop)
        if safe_stop is not None:  # SafeStop's hook would save too late for the advice to name its checkpoint.
            safe_stop.save_after_interrupted_pass(trainer)
        # Lightning turns Ctrl-C into a bare exit, and a spawned process does not hand its exception back.
        if isinstance(exception, KeyboardInterrupt) or is_spawned(trainer):
            print(_how_to_continue(trainer), file=sys.stderr)
        else:
            exception.add_note(_how_to_continue(trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not trainer.is_global_zero:
            return
        metrics = trainer.callback_metrics
        sentences = [f"{name} {value:.4g}." for name, value in metrics.items() if name.startswith(_CLOSING_METRICS)]
        sentences.append(f"The run's files are in {run_folder(trainer)}")
        print_paragraph(" ".join(sentences))

    def can_retrain(self, trainer: Trainer) -> bool:
        if any(find_callback(trainer, rounds) is not None for rounds in (ActiveLearning, FederatedRounds)):
            return False
        has_scored = find_callback(trainer, InfluenceScoring) is not None
        return self._has_trained or SavedRun.open(run_folder(trainer)).training_run(has_scored) is not None

    def _claim_folder(self, folder: Path) -> bool:
        """Write ``config.yaml`` unless another run has, and return whether the folder is now this run's."""
        folder.mkdir(parents=True, exist_ok=True)
        lock = folder / ".lock"
        with FileLock(lock):
            is_free = not (folder / CONFIG_FILE).exists()
            if is_free:
                write_text(folder / CONFIG_FILE, self._config_text)
        lock.unlink(missing_ok=True)  # From here on, config.yaml itself keeps other runs out.
        return is_free


def _how_to_continue(trainer: Trainer) -> str:
    """Say what a run that has stopped early has kept, and which command continues it."""
    safe_stop = find_callback(trainer, SafeStop)
    weights = saved_weights(run_folder(trainer))
    if safe_stop is not None and safe_stop.has_training_ended(trainer) and weights is not None:
        option, path = weights
        how_to_score = _how_to_score(trainer, [f"--model.{option}", str(path)])
        return f"Training had ended, and its weights are in {path}.{how_to_score}"
    checkpoint = _newest_checkpoint(trainer)
    if checkpoint is None:
        return "No checkpoint had been saved, so the run has to start again."
    return f"To go on from the newest checkpoint:{_command(trainer, 'fit', '--ckpt_path', str(checkpoint))}"


def _how_to_score(trainer: Trainer, weights_arguments: list[str]) -> str:
    """Give the command that scores the rows of a run whose training has ended, if that run was to score them."""
    scoring = find_callback(trainer, InfluenceScoring)
    if scoring is None:
        return ""
    arguments = []
    if find_callback(trainer, ActiveLearning) is not None:
        arguments += ["--active_learning.pool", str(run_folder(trainer))]
    # TracIn needs the snapshots of the weights that it took during training, which only a checkpoint has.
    if Role.FOLLOWS_ONE_TRAINING not in scoring.roles():
        return f" To score them:{_command(trainer, 'influence', *arguments, *weights_arguments)}"
    checkpoint = _newest_checkpoint(trainer)
    if checkpoint is None:
        return " No checkpoint has TracIn's snapshots, so the run has to start again to score them."
    command = _command(trainer, "influence", *arguments, "--ckpt_path", str(checkpoint))
    return f" To score the newest checkpoint, which has TracIn's snapshots:{command}"


def _command(trainer: Trainer, name: str, *arguments: str) -> str:
    """Return a shell command that starts from the run's options, as an indented paragraph."""
    config = run_folder(trainer) / CONFIG_FILE
    return "\n\n  " + shlex.join(["lightning-lora", name, "--config", str(config), *arguments])


def _newest_checkpoint(trainer: Trainer) -> Path | None:
    """Return the last resumable checkpoint that this run has saved, or else the one that it started from."""
    folder = run_folder(trainer)
    # Federated training and active learning each save a round.ckpt in a folder of their own.
    paths = list(folder.glob("*/round.ckpt"))
    if find_callback(trainer, FederatedRounds) is None:  # A federated run can only resume between two rounds.
        paths += _checkpoints_of_callbacks(trainer)
    started_at = (folder / CONFIG_FILE).stat().st_mtime_ns
    own = [path for path in paths if path.stat().st_mtime_ns >= started_at]
    if own:
        return max(own, key=lambda path: path.stat().st_mtime_ns)
    return None if trainer.ckpt_path is None else Path(trainer.ckpt_path)


def _checkpoints_of_callbacks(trainer: Trainer) -> list[Path]:
    paths = []
    safe_stop = find_callback(trainer, SafeStop)
    if safe_stop is not None and safe_stop.saved:
        paths.append(safe_stop.saved)
    for checkpointing in _model_checkpoints(trainer):
        if not checkpointing.save_weights_only:
            names = (checkpointing.best_model_path, checkpointing.last_model_path)
            paths += [Path(name) for name in names if name and Path(name).exists()]
    return paths


def _model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
