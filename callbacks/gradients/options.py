"""The options that ``GradientCapture`` and ``InfluenceScoring`` have in common.

A *store* is a folder of per-row gradients, and its *manifest* is the JSON file that describes them. A store is
*emptied* if its gradients were deleted after scoring, and its manifest was kept.
"""

from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_args

from lightning.pytorch import Trainer

from lightning_lora.callbacks.common.module_adapters import LossFunction
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.errors import InputError
from lightning_lora.gradients.cleanup import is_emptied
from lightning_lora.gradients.collection import Reduction
from lightning_lora.gradients.store import read_manifest
from lightning_lora.influence.budget import (
    MemoryBudget,
    ProjectionOption,
    Resource,
    Storage,
    StoragePlan,
    Workload,
    choose_storage_plan,
)
from lightning_lora.models.inspection import Layers

STEP_FEATURES = "steps"
"""The ``features`` in the manifest of a store whose gradients were taken during training."""


@dataclass(frozen=True, kw_only=True)
class CaptureOptions:
    """How gradients are captured and stored. The callbacks' docstrings describe the user's options.

    Attributes:
        group: The prefix of the callback's options in messages: ``influence`` or ``gradients``.
        scores_queries: Whether the callback scores queries. If not, its only purpose is to store the gradients.
    """

    group: str = field(compare=False)
    scores_queries: bool = field(compare=False)
    reduction: Reduction = "sum"
    tokens_per_batch: int | None = None
    loss_fn: LossFunction | None = None
    store: str | None = None
    storage: Storage = "auto"
    projection: ProjectionOption = "auto"
    curvature_rows: int | None = None
    layers: Layers = "auto"

    def __post_init__(self) -> None:
        require_choice(f"{self.group}.reduction", self.reduction, get_args(Reduction))
        require_choice(f"{self.group}.storage", self.storage, get_args(Storage))
        require_choice(f"{self.group}.layers", self.layers, get_args(Layers))
        require_positive(f"{self.group}.tokens_per_batch", self.tokens_per_batch)
        require_positive(f"{self.group}.curvature_rows", self.curvature_rows)
        if self.projection not in ("auto", "none") and not (isinstance(self.projection, int) and self.projection > 0):
            raise InputError(f"{self.group}.projection is {self.projection!r}; give auto, none or a length above 0.")
        if self.loss_fn is not None and self.reduction == "mean":
            raise InputError("reduction is 'mean', but loss_fn gives no count of targets. Take the mean in loss_fn.")
        if self.storage == "none" and self.store is not None:
            raise InputError(f"storage is 'none', which keeps no gradients, and {self.group}.store is set. Drop one.")
        if self.storage == "none" and not self.scores_queries:
            raise InputError(
                "storage is 'none', which keeps no gradients, and GradientCapture is there to keep them. Drop one."
            )

    @property
    def store_folder(self) -> Path | None:
        """The folder that the option ``store`` names, if it is set."""
        return Path(self.store).expanduser() if self.store else None

    def make_runner(self, trainer: Trainer) -> LightningRunner:
        """Return a runner for the Trainer's module, with this loss and batch size."""
        return LightningRunner(trainer, self.loss_fn, self.reduction, self.tokens_per_batch, for_attribution=True)

    def choose_plan(self, work: Workload, free: MemoryBudget) -> StoragePlan:
        """Return the most precise projection and storage that the options allow and that fit in ``free``.

        If nothing fits, raise ``InputError``.
        """
        return choose_storage_plan(work, self.projection, self.storage, free, self._advise)

    def merged_with(self, other: "CaptureOptions") -> "CaptureOptions":
        """Return the options for a pass that two callbacks share. An option that either has set holds for both.

        The reduction changes what a result means, so both callbacks have to state the same.
        """
        merged = {}
        for option in _user_options():
            ours = getattr(self, option.name)
            theirs = getattr(other, option.name)
            are_both_set = option.default not in (ours, theirs)
            if ours != theirs and (option.name == "reduction" or are_both_set):
                raise InputError(
                    f"{self.group}.{option.name} is {ours!r} and {other.group}.{option.name} is {theirs!r}. "
                    "The two callbacks share one pass; give both the same."
                )
            merged[option.name] = theirs if ours == option.default else ours
        return replace(self, **merged)

    def with_store_settings(self, ranks: DistributedContext = SINGLE_PROCESS) -> "CaptureOptions":
        """Return these options with the settings of the store that ``store`` names, if that store exists.

        Raises:
            InputError: If the folder holds something else, or if an option that is set contradicts the store.
        """
        if self.store is None:
            return self
        folder = Path(self.store).expanduser()
        manifest = read_manifest(folder, ranks)
        if manifest is None:
            if folder.exists() and not (folder.is_dir() and all(map(_may_be_in_a_store, folder.iterdir()))):
                raise InputError(
                    f"{self.group}.store is {self.store!r}, which holds something else. Give a run's gradients/ "
                    "folder, or a new one."
                )
            return self
        if manifest.get("features") == STEP_FEATURES:
            raise InputError(
                f"{self.group}.store is {self.store!r}, whose gradients were taken during training, at changing "
                "weights. Give a store of one set of weights, or a new folder."
            )
        if lacking := {"dtype", "reduction", "curvature_rows", "layers", "asked"} - manifest.keys():
            raise InputError(f"The manifest of {self.store} lacks {listing(sorted(lacking))}. Name a new folder.")

        stored: dict[str, Any] = {name: manifest[name] for name in ("reduction", "curvature_rows", "layers")}
        stored["projection"] = manifest.get("projection") or "none"
        if not is_emptied(manifest):  # This run decides whether and in which type an emptied store is filled again.
            stored["storage"] = manifest["dtype"]
        for option in _user_options():
            value = getattr(self, option.name)
            # The store's run may have asked for a value that it did not get, such as more curvature rows than it had.
            requested = manifest["asked"].get(option.name, option.default)
            if option.name in stored and value not in (option.default, requested, stored[option.name]):
                raise InputError(
                    f"{self.group}.{option.name} is {value!r}, and the store {self.store} was made with "
                    f"{stored[option.name]!r}. Leave the option out, or name a new folder."
                )
        return replace(self, **stored)

    def _advise(self, resource: Resource) -> str:
        """Return a sentence that lists the changes of options which would save this resource."""
        group = self.group
        fixes = []
        if self.projection != "auto":
            fixes.append(f"set {group}.projection to auto or lower it")
        if resource is Resource.DISK:
            if self.storage != "auto":
                fixes.append(f"set {group}.storage to auto")
            fixes += ["move trainer.default_root_dir", "lower data.max_rows"]
        elif self.scores_queries:
            fixes += [f"give fewer {group}.queries", f"lower {group}.curvature_rows", f"set {group}.estimator to dot"]
        sentence = ", ".join([*fixes, "or name fewer model.lora.target_modules."]).removeprefix("or ")
        return sentence[0].upper() + sentence[1:]


def _user_options() -> list[Field[Any]]:
    """Return the fields of ``CaptureOptions`` that the user sets, which are all but those with ``compare=False``."""
    return [option for option in fields(CaptureOptions) if option.compare]


def _may_be_in_a_store(path: Path) -> bool:
    """Return whether a store's folder can have this entry before it has a manifest of its own.

    Such entries are hidden files, and the stores in its subfolders, such as ``epoch_<n>/`` for an earlier epoch.
    """
    return path.name.startswith((".", "epoch_")) or (path / "manifest.json").is_file()
