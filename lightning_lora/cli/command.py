"""The record that describes a command which builds a model, a datamodule and a Trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer


@dataclass(frozen=True)
class Session:
    """The objects that were built from a command's options.

    Attributes:
        config: The parsed options, including the command's own.
        rebuild: Builds all the objects again from the same options.
        config_text: Returns the options as a ``config.yaml``.
    """

    trainer: Trainer
    model: LightningModule
    data: LightningDataModule | None
    config: Namespace
    rebuild: Callable[[], "Session"]
    config_text: Callable[[], str]

    def loop_arguments(self) -> dict[str, Any]:
        """Return the arguments that ``Trainer.fit``, ``validate``, ``test`` and ``predict`` have in common."""
        return {
            "model": self.model,
            "datamodule": self.data,
            "ckpt_path": self.config.ckpt_path,
            "weights_only": self.config.weights_only,
        }


def _do_nothing(_: Any) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Command:
    """What a command needs of the shared options, and what it does with the objects that are built from them.

    Attributes:
        name: The command's key in ``USAGE``.
        prepare_config: Adjusts or refuses the parsed options, before any object is built.
        prepare_session: Adjusts or refuses the built objects, before their inputs are checked.
        run: Does the command's work.
        needed_split: The split without which the command cannot run, if there is one.
        needed_callbacks: Classes of which the Trainer gets a default instance, if the options give it none.
        reads_rows: Whether the command reads any rows. If not, those that a config file names are ignored.
        loads_weights: Whether the command loads the model's weights.
        runs_model: Whether the command computes with those weights. If so, an accelerator uses bfloat16 by default.
        trains: Whether the command trains. If not, the weights should have been trained already.
        base_alone: What to do if the command does not train, and gets only a base model that this package did not
            train, with no adapter or checkpoint: warn, refuse it, accept it as trained elsewhere, or expect just that.
        scores_rows: Whether the option groups ``influence``, ``gradients`` and ``trajectories`` take effect.
        audits_rows: Whether the option group ``audit`` takes effect.
        writes_run: Whether the command gets a run's folder and may use several processes.
        saves_config: Whether that folder gets a ``config.yaml``.
        writes_token_files: Whether the datamodule only writes token files, and checks its own input as it does so.
        uses_pretrained_model_as_base: Whether a model that this package pre-trained is loaded like any other base, and
            not by its pre-training module.
    """

    name: str
    prepare_config: Callable[[Namespace], None] = _do_nothing
    prepare_session: Callable[[Session], None] = _do_nothing
    run: Callable[[Session], None]
    needed_split: str | None = None
    needed_callbacks: tuple[type[Callback], ...] = ()
    reads_rows: bool = True
    loads_weights: bool = True
    runs_model: bool = True
    trains: bool = False
    base_alone: Literal["warn", "refuse", "accept", "expect"] = "warn"
    scores_rows: bool = False
    audits_rows: bool = False
    writes_run: bool = True
    saves_config: bool = True
    writes_token_files: bool = False
    uses_pretrained_model_as_base: bool = False
