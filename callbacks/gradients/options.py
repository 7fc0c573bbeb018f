"""The options that ``GradientCapture`` and ``InfluenceScoring`` have in common."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_args

from lightning.pytorch import Trainer

from lightning_lora.callbacks.common.runner import LightningRunner, LossFunction
from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import Reduction
from lightning_lora.gradients.emptying import is_emptied
from lightning_lora.gradients.store import read_manifest
from lightning_lora.influence.budget import Side, Storage
from lightning_lora.models.inspection import Layers


@dataclass(frozen=True)
class CaptureOptions:
    """``group`` is what messages put in front of their names."""

    group: str = field(compare=False)
    reduction: Reduction = "sum"
    tokens_per_batch: int | None = None
    loss_fn: LossFunction | None = None
    store: str | None = None
    storage: Storage = "auto"
    projection: Side = "auto"
    curvature_rows: int | None = None
    layers: Layers = "auto"

    def __post_init__(self) -> None:
        for name, choices in (("reduction", Reduction), ("storage", Storage), ("layers", Layers)):
            require_choice(f"{self.group}.{name}", getattr(self, name), get_args(choices))
        require_positive(f"{self.group}.tokens_per_batch", self.tokens_per_batch)
        require_positive(f"{self.group}.curvature_rows", self.curvature_rows)
        if self.projection not in ("auto", "none") and not (isinstance(self.projection, int) and self.projection > 0):
            raise InputError(f"{self.group}.projection is {self.projection!r}; give auto, none or a length above 0.")
        if self.loss_fn is not None and self.reduction == "mean":
            raise InputError("reduction is 'mean', but loss_fn gives no count of targets. Take the mean in loss_fn.")
        if self.storage == "none" and (self.store is not None or self.group == "gradients"):
            wish = "GradientCapture is there to keep them" if self.store is None else f"{self.group}.store is set"
            raise InputError(f"storage is 'none', which keeps no gradients, and {wish}. Drop one.")

    def runner(self, trainer: Trainer) -> LightningRunner:
        return LightningRunner(trainer, self.loss_fn, self.reduction, self.tokens_per_batch)

    def merged(self, other: "CaptureOptions") -> "CaptureOptions":
        """What either sets holds for both. The reduction changes what a result means, so both have to say it."""
        chosen = {}
        for option in fields(self)[1:]:
            ours, theirs = getattr(self, option.name), getattr(other, option.name)
            if ours != theirs and (option.name == "reduction" or option.default not in (ours, theirs)):
                raise InputError(
                    f"{self.group}.{option.name} is {ours!r} and {other.group}.{option.name} is {theirs!r}. "
                    "The two callbacks share one pass; give both the same."
                )
            chosen[option.name] = theirs if ours == option.default else ours
        return replace(self, **chosen)

    def with_store_settings(self, ranks: DistributedContext = SINGLE_PROCESS) -> "CaptureOptions":
        """With the settings of the store that is named, if it has been begun."""
        if self.store is None:
            return self
        folder = Path(self.store).expanduser()
        manifest = read_manifest(folder, ranks)
        if manifest is None:
            if folder.exists() and not (folder.is_dir() and all(map(_is_of_a_store, folder.iterdir()))):
                raise InputError(
                    f"{self.group}.store is {self.store!r}, which holds something else. Give a run's gradients/ "
                    "folder, or a new one."
                )
            return self
        if manifest.get("features") == "steps":
            raise InputError(
                f"{self.group}.store is {self.store!r}, whose gradients were taken during training, at changing "
                "weights. Give a store of one set of weights, or a new folder."
            )
        if lacking := {"dtype", "reduction", "curvature_rows", "layers", "asked"} - manifest.keys():
            raise InputError(f"The manifest of {self.store} lacks {listing(sorted(lacking))}. Name a new folder.")
        theirs: dict[str, Any] = {"storage": manifest["dtype"], "projection": manifest.get("projection") or "none"}
        theirs |= {name: manifest[name] for name in ("reduction", "curvature_rows", "layers")}
        if is_emptied(manifest):  # Whether and how to fill it again is up to this run.
            del theirs["storage"]
        for option in fields(self):
            ours, asked = getattr(self, option.name), manifest["asked"].get(option.name, option.default)
            if ours not in (option.default, asked, theirs.get(option.name, ours)):
                raise InputError(
                    f"{self.group}.{option.name} is {ours!r}, and the store {self.store} was made with "
                    f"{theirs[option.name]!r}. Leave the option out, or name a new folder."
                )
        return replace(self, **theirs)


def _is_of_a_store(path: Path) -> bool:
    return path.name.startswith((".", "epoch_")) or (path / "manifest.json").is_file()
