"""The course of a ``fit`` with ``ActiveLearning``: train a round, measure it, save it, and get the next one's rows."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from lightning_lora.callbacks.common.round_schedule import Rounds, ValidationWatch
from lightning_lora.callbacks.influence.tracin import SnapshotRecorder
from lightning_lora.callbacks.selection.labels import LabelState
from lightning_lora.callbacks.selection.outputs import CHECKPOINT, SelectionRecord
from lightning_lora.callbacks.selection.selectors import Chooser
from lightning_lora.core.manifest import require_version
from lightning_lora.core.rows import DATA_SAMPLE, Rows
from lightning_lora.core.text import counted
from lightning_lora.datamodules.annotation.files import LabelFormat
from lightning_lora.datamodules.annotation.pool import pool_rows
from lightning_lora.datamodules.batching.samplers import EpochSampler
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients.blocks import learnt_state, restore_learnt_state
from lightning_lora.modules.base import RowLossModule
from lightning_lora.modules.transformers_module import TransformersModule
from lightning_lora.runtime.callbacks import find_callback
from lightning_lora.runtime.run_folder import is_dry_run, save_checkpoint
from lightning_lora.selection.files import FOLDER, VERSION, Point
from lightning_lora.selection.trajectories import Trajectories
from lightning_lora.training.best_weights import BestWeights, best_in_place

_EPOCHS = 5


@dataclass(frozen=True)
class Settings:
    rounds: int
    epochs_per_round: int | None
    restart: bool
    pool: str | None
    labels: str | None
    label_format: LabelFormat
    annotate: bool | None
    seed: int | None


class Selecting(EpochSampler):
    """All ranks must make the same calls.

    Attributes:
        saved: A checkpoint's state. It comes after ``setup`` and before the first call for rows, so that call is when
            the pool is made, and the first round is chosen.
    """

    def __init__(self, trainer: Trainer, data: RowDataModule, settings: Settings, chooser: Chooser) -> None:
        self._trainer, self._data, self._settings, self._chooser = trainer, data, settings, chooser
        count, epochs = (1, None) if is_dry_run(trainer) else (settings.rounds, settings.epochs_per_round)
        self._rounds = Rounds(trainer, "active_learning", count, epochs or (_EPOCHS if count > 1 else None))
        if "validation" in data.splits:
            self._rounds.validate_once_a_round()
        self.saved: Mapping[str, Any] | None = None
        self._curve: list[Point] = []
        self._initial: dict[str, Tensor] = {}
        self._begun, self._is_between_rounds = 1, True
        self._checkpoint: str | None = None
        self._weights_round: int | None = None
        self._request, self._measured, self._validation = "", dict[str, float](), ValidationWatch(trainer)
        self._labeled = lru_cache(2)(self._labeled_in)
        chooser.s2l.trajectories, chooser.targeting.recorder = None, SnapshotRecorder()
        self._rounds.hold(data.use_sampler(self))

    def select_rows(self, rows: Rows, epoch: int | None) -> Rows:
        return self._rows(epoch)

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Take a checkpoint's state. A sharding strategy loads it after the start, which is then made again."""
        self.saved = saved
        for name in ("_labeling", "_seed"):
            vars(self).pop(name, None)
        self._labeled.cache_clear()
        if self._trainer.strategy.restore_checkpoint_after_setup:
            self._trainer.should_stop, self._request = False, ""
            self.start()

    def start(self) -> None:
        trainer, labeling = self._trainer, self._labeling
        if trainer.ckpt_path is not None and self.saved is None:
            raise InputError(
                f"The checkpoint {trainer.ckpt_path} is not from active learning. Drop it; model.adapter names weights "
                "to start from."
            )
        self._checkpoint = str(trainer.ckpt_path) if trainer.ckpt_path else None
        if self._settings.restart and not self._initial:  # Only now do all ranks have the first one's.
            self._initial = learnt_state(trainer.lightning_module)
        if self._rounds.count > 1:
            self._chooser.check(trainer, labeling)
        if len(labeling.pool.rounds) == len(self._curve):
            self._advance()

    def start_epoch(self) -> None:
        rounds = self._rounds
        self._begun, self._is_between_rounds, self._measured = rounds.current + 1, False, {}
        if not rounds.is_first_epoch:
            return
        if self._settings.restart and rounds.current:
            restore_learnt_state(self._trainer.lightning_module, self._initial)
        rounds.begin(self._seed)
        self._chooser.targeting.recorder = SnapshotRecorder()
        used = f"{len(self._rows(None)):,} of {counted(len(self._labeling.pool.rows), 'row')}"
        epochs = f", for {counted(rounds.epochs or 0, 'epoch')}" * (rounds.count > 1)
        rank_zero_info(f"\nRound {rounds.current + 1} of {rounds.count}: training on {used}{epochs}.")

    def note_step(self, optimizer: Optimizer) -> None:
        if self._chooser.strategy.name == "less":
            self._chooser.targeting.recorder.record_step(self._trainer.lightning_module, optimizer)

    def end_batch(self) -> None:
        if self._chooser.strategy.name == "less" and self._trainer.is_last_batch and self._rounds.epochs:
            self._chooser.targeting.end_epoch(self._trainer, self._rounds.epochs)

    def start_validation(self) -> None:
        self._rounds.pause_early_stopping(False)
        self._validation.start()

    def end_validation(self) -> None:
        """A checkpoint that is saved now has the round's metrics, and can be resumed."""
        self._measured = self._validation.metrics()
        if self._rounds.is_last_epoch and self._trainer.is_last_batch and not self._is_between_rounds:
            self._close_round()

    def end_epoch(self) -> None:
        self._rounds.pause_early_stopping(self._rounds.count > 1 and not self._rounds.is_last_epoch)
        if not self._rounds.is_last_epoch or is_dry_run(self._trainer):
            return
        if not self._is_between_rounds:
            self._close_round()
        if len(self._labeling.pool.rounds) == len(self._curve):
            # Before the choice, which may take long, and which a resumed run makes again.
            self._checkpoint = str(self._record.folder / CHECKPOINT)
            save_checkpoint(self._trainer, self._record.folder / CHECKPOINT)
            if self._chooser.targeting.store is not None:  # Its gradients are of no use without these weights.
                save_checkpoint(self._trainer, self._record.folder / f"round_{self._begun}.ckpt")
            if not self._trainer.should_stop:
                self._advance()

    def end_training(self) -> None:
        keeper = find_callback(self._trainer, BestWeights)
        best = keeper.best if keeper and isinstance(self._trainer.lightning_module, TransformersModule) else None
        self._weights_round = self._begun if best is None else self._rounds.of_epoch(best.epoch - 1) + 1
        self._record.note_weights(self._weights_round)
        if self._rounds.count == 1 and keeper and best:
            self._measured = keeper.metrics
            self._add_point()
        elif self._rounds.count == 1 and not self._is_between_rounds:  # It was ended by its steps, or by a callback.
            self._add_point()
        elif not self._is_between_rounds and best is None and self._trainer.is_global_zero:
            last = f" The last whole round is in {self._checkpoint}." if self._checkpoint else ""
            message = f"Training was stopped within round {self._begun}, so the weights are only partly trained.{last}"
            warnings.warn(message, InputWarning, stacklevel=1)

    def summary(self) -> str:
        has_curve = self._curve and not is_dry_run(self._trainer)
        return "\n\n".join(filter(None, [self._record.summary(self._curve) if has_curve else "", self._request]))

    def close(self) -> dict[str, Any]:
        """Give the Trainer its settings back, and return the state for any checkpoint that is saved later."""
        self._rounds.close()
        return self.state_dict() if "_labeling" in vars(self) else {}

    def state_dict(self) -> dict[str, Any]:
        trajectories = self._chooser.s2l.trajectories
        return self._labeling.state_dict() | {
            "version": VERSION,
            "seed": self._seed,
            "epochs_per_round": self._rounds.epochs,
            "begun": self._begun,
            "weights_round": self._weights_round,
            "is_between_rounds": self._is_between_rounds,
            "curve": list(self._curve),
            "initial": self._initial,
            "trajectories": trajectories and vars(trajectories),
            "snapshots": self._chooser.targeting.recorder.state_dict(),
        }

    @cached_property
    def _seed(self) -> int:
        if self.saved is not None:
            return self.saved["seed"]
        return self._data.seed if self._settings.seed is None else self._settings.seed

    @cached_property
    def _labeling(self) -> LabelState:
        settings, strategy = self._settings, self._chooser.strategy
        labeling = LabelState(pool_rows(self._data, settings.annotate), self._trainer.is_global_zero)
        if strategy.needs_labels and labeling.rows.is_annotated:
            raise InputError(
                f"active_learning.strategy is {strategy.name!r}, which reads the candidates' labels, and some rows "
                "have none. Choose another; or set active_learning.annotate to false, which leaves those rows out."
            )
        if self.saved is not None:
            self._restore(self.saved, labeling)
        elif settings.pool is not None:
            labeling.take_pool(settings.pool)
        if settings.labels is not None:
            labeling.take_labels(settings.labels)
        if strategy.name == "s2l":
            self._chooser.s2l.read(self._trainer, labeling.rows)

        pool, is_given = labeling.pool, bool(self.saved or settings.pool or settings.labels)
        if not is_given and not labeling.rows.is_annotated and not is_dry_run(self._trainer):
            self._chooser.sizes.require_reach(len(pool.rows), self._rounds.count)
        count = 0 if is_given else self._chooser.sizes.next_count(labeling)
        notes = {"strategy": strategy.name, "seed": self._seed, "checkpoint": CHECKPOINT}
        notes[DATA_SAMPLE] = labeling.rows.answered.content_sample
        self._record = SelectionRecord(self._trainer, labeling.rows, pool, notes)
        self._record.prepare_folder(is_resumed=self.saved is not None)
        if len(labeling.unused) and not count and len(pool.rounds) == len(self._curve):
            pool.add(labeling.unused)
        elif count and not labeling.rows.is_annotated:
            pool.add(self._chooser.choose(self._trainer, labeling, self._record, count, self._seed))
        self._record.save_pool()
        return labeling

    def _restore(self, saved: Mapping[str, Any], labeling: LabelState) -> None:
        require_version("The checkpoint's pool", saved["version"], VERSION)
        if self._rounds.count > 1 or saved["begun"] > 1:
            # Another module would go on with other random draws, and with the optimiser of a first round.
            if not saved["is_between_rounds"] and not isinstance(self._trainer.lightning_module, RowLossModule):
                raise InputError(f"The checkpoint is from within a round. Give its run's {FOLDER}/{CHECKPOINT}.")
            if saved["epochs_per_round"] != self._rounds.epochs:
                raise InputError(
                    f"The checkpoint's rounds had {saved['epochs_per_round']} epochs, and these have "
                    f"{self._rounds.epochs}. Set active_learning.epochs_per_round as it was."
                )
        if self._settings.restart and not saved["initial"]:
            raise InputError("The checkpoint lacks the first weights. Set active_learning.restart to false, as it was.")
        labeling.load_state_dict(saved)
        self._curve, self._initial = list(saved["curve"]), saved["initial"]
        self._begun, self._is_between_rounds = saved["begun"], saved["is_between_rounds"]
        self._chooser.s2l.trajectories = saved["trajectories"] and Trajectories(**saved["trajectories"])
        self._chooser.targeting.recorder.load_state_dict(saved["snapshots"])

    def _rows(self, epoch: int | None) -> Rows:
        """On resuming, Lightning also asks for epochs that it will not train."""
        chosen = len(self._labeling.pool.rounds)
        if epoch is None and (best := best_in_place(self._trainer)) is not None:
            epoch = best.epoch - 1
        return self._labeled(min(self._begun if epoch is None else self._rounds.of_epoch(epoch) + 1, chosen))

    def _labeled_in(self, rounds: int) -> Rows:
        return self._labeling.rows.labeled(self._labeling.pool.labeled_in(rounds).tolist())

    def _close_round(self) -> None:
        self._is_between_rounds = True
        self._add_point()

    def _add_point(self) -> None:
        self._curve[self._begun - 1 :] = [{"round": self._begun, "labels": len(self._rows(None)), **self._measured}]
        self._record.save_curve(self._curve)

    def _advance(self) -> None:
        """Give the next round its rows; or stop, if there are none or people have to label them."""
        trainer, labeling = self._trainer, self._labeling
        if len(self._curve) >= self._rounds.count:
            return
        if not (count := self._chooser.sizes.next_count(labeling)):
            rank_zero_info("No row is left in the pool, or in active_learning.budget.")
            trainer.should_stop = True
            return
        chosen = self._chooser.choose(trainer, labeling, self._record, count, self._seed)
        if labeling.rows.is_annotated:
            self._request = self._record.ask_for_labels(chosen, self._settings.label_format, self._checkpoint)
            trainer.should_stop = True
        else:
            labeling.pool.add(chosen)
            self._record.save_pool()
