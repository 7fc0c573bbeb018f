"""What a run of the command line keeps, and says at its start and its end."""

import shlex
import sys
from pathlib import Path

from filelock import FileLock
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback

from lightning_lora.callbacks import ActiveLearning, FederatedRounds, InfluenceScoring
from lightning_lora.callbacks.common.compatibility import Role
from lightning_lora.cli.shorthands import LOADED
from lightning_lora.core.files import write_text
from lightning_lora.datamodules.preview import show_row
from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.models.quantization import parameter_count
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.distributed import is_spawned
from lightning_lora.runtime.run_folder import run_folder
from lightning_lora.training.stopping import SafeStop


class RunRecord(SaveConfigCallback):
    """Keeps ``config.yaml`` and the checkpoints in the run's folder, also where the logger has none."""

    _has_trained = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = run_folder(trainer)
        path = folder / self.config_filename
        if not trainer.strategy.broadcast(trainer.is_global_zero and self._claim(path)):
            raise InputError(f"{folder} holds another run. Give the logger another version, or none.")
        for checkpointing in _checkpointing(trainer):
            if checkpointing.dirpath is None:
                checkpointing.dirpath = str(folder / "checkpoints")

    def _claim(self, path: Path) -> bool:
        """Write the options, unless another run has."""
        # Given back as --config, the file must not bring along the weights from before this run.
        config = self.config.clone()
        config.ckpt_path, loaded = None, self.config.ckpt_path
        note = "" if loaded is None else f"{LOADED} '{loaded}'.\n"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock := path.with_name(".lock")):
            if is_free := not path.exists():
                write_text(path, note + self.parser.dump(config, skip_none=False))
        lock.unlink(missing_ok=True)  # From here on the options keep other runs out.
        return is_free

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or trainer.should_stop:
            return
        data = getattr(trainer, "datamodule", None)
        if isinstance(data, TextDataModule) and isinstance(rows := data.rows("train"), TokenizedRows) and rows:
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
        if (stop := find_callback(trainer, SafeStop)) is not None:  # Its own hook comes after this one.
            stop.save_after_interrupted_pass(trainer)
        # Lightning turns Ctrl-C into a bare exit, and a spawned process does not hand its exception back.
        if isinstance(exception, KeyboardInterrupt) or is_spawned(trainer):
            print(_how_to_go_on(trainer, self.config_filename), file=sys.stderr)
        else:
            exception.add_note(_how_to_go_on(trainer, self.config_filename))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not trainer.is_global_zero:
            return
        metrics = trainer.callback_metrics.items()
        shown = (f"{name} {value:.4g}. " for name, value in metrics if name.startswith(("train/loss", "val/", "test/")))
        print_paragraph(f"{''.join(shown)}The run's files are in {run_folder(trainer)}")


def _how_to_go_on(trainer: Trainer, config_filename: str) -> str:
    """Say what a run that has stopped early has kept, and which command continues it."""
    folder, stop = run_folder(trainer), find_callback(trainer, SafeStop)
    config, ended = ["--config", str(folder / config_filename)], stop is not None and stop.has_training_ended(trainer)
    for option, weights in (("--model.adapter", folder / "adapter"), ("--model.model_name_or_path", folder / "model")):
        if ended and weights.is_dir():
            how_to_score = _how_to_score(trainer, folder / config_filename, [option, str(weights)])
            return f"Training had ended, and its weights are in {weights}.{how_to_score}"
    if (checkpoint := _newest_checkpoint(trainer, folder / config_filename)) is None:
        return "No checkpoint had been saved, so the run has to start again."
    command = shlex.join(["lightning-lora", "fit", *config, "--ckpt_path", str(checkpoint)])
    return f"To go on from the newest checkpoint:\n\n  {command}"


def _how_to_score(trainer: Trainer, config: Path, weights_options: list[str]) -> str:
    """Give the command that scores the rows of a run whose training has ended, if that run was to score them."""
    if (scoring := find_callback(trainer, InfluenceScoring)) is None:
        return ""
    command = ["lightning-lora", "influence", "--config", str(config)]
    if find_callback(trainer, ActiveLearning) is not None:
        command += ["--active_learning.pool", str(config.parent)]
    if Role.FOLLOWS_ONE_TRAINING not in scoring.roles():
        return f" To score them:\n\n  {shlex.join([*command, *weights_options])}"
    if (checkpoint := _newest_checkpoint(trainer, config)) is None:
        return " No checkpoint has TracIn's snapshots, so the run has to start again to score them."
    command += ["--ckpt_path", str(checkpoint)]
    return f" To score the newest checkpoint, which has TracIn's snapshots:\n\n  {shlex.join(command)}"


def _newest_checkpoint(trainer: Trainer, config: Path) -> Path | None:
    """Return the last checkpoint since ``config`` was written that can be resumed, or else the run's own start."""
    folder, stop = run_folder(trainer), find_callback(trainer, SafeStop)
    paths = [*folder.glob("*/round.ckpt")]
    if find_callback(trainer, FederatedRounds) is None:  # Its other checkpoints may be from within a round.
        paths += [stop.saved] if stop and stop.saved else []
        for saving in _checkpointing(trainer):
            names = () if saving.save_weights_only else (saving.best_model_path, saving.last_model_path)
            paths += [Path(name) for name in names if name and Path(name).exists()]
    started_from = None if trainer.ckpt_path is None else Path(trainer.ckpt_path)
    own = (path for path in paths if path.stat().st_mtime_ns >= config.stat().st_mtime_ns)
    return max(own, key=lambda path: path.stat().st_mtime_ns, default=started_from)


def _checkpointing(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
