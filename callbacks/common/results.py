"""The property ``results``, through which every callback gives its run's results as DataFrames."""

from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from pandas import DataFrame

from lightning_lora.datamodules.text import TextDataModule
from lightning_lora.errors import InputError
from lightning_lora.results.run import Run
from lightning_lora.runtime.run_folder import chosen_run_folder


class ResultsCallback(Callback):
    """A callback that remembers where its last run wrote. A subclass's ``teardown`` has to call this one."""

    _last_run: tuple[Path, DataFrame | None] | None = None

    @property
    def results(self) -> Run:
        """The results of the last run that this callback took part in, as ``load_run`` gives them."""
        if self._last_run is None:
            raise InputError(
                f"{type(self).__name__} has no results, since no Trainer has finished with it in this process. If the "
                "Trainer started other processes, as ddp_spawn and ddp_notebook do, give load_run the run's folder."
            )
        return Run(*self._last_run)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if (folder := chosen_run_folder(trainer)) is None:
            return
        if stage != TrainerFn.PREDICTING:  # `predict` may have other data, and leaves the results as they are.
            self._last_run = folder.absolute(), trainer_frames(trainer).get("train")


def trainer_frames(trainer: Trainer) -> dict[str, DataFrame]:
    """Return those splits of the Trainer's datamodule that were given as DataFrames."""
    data = getattr(trainer, "datamodule", None)
    return data.frames() if isinstance(data, TextDataModule) else {}
