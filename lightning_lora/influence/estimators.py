"""The estimators by name, their settings, and the memory and work that each needs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.progress import Progress
from lightning_lora.core.validation import require_choice, require_positive
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import Blocks
from lightning_lora.gradients.projection import Shape
from lightning_lora.gradients.sources import GradientSource
from lightning_lora.influence.ekfac import fit_ekfac
from lightning_lora.influence.fisher import fit_datainf, fit_exact, fit_lissa
from lightning_lora.influence.preconditioner import Identity, Preconditioner

OF_GRADIENTS = ("ekfac", "dot", "datainf", "exact", "lissa")
"""Those that need nothing but the gradients at one set of weights."""
TRACIN = ("tracin", "tracin_adam")
SIMILARITIES = ("repsim", "lexical")
ESTIMATORS = (*OF_GRADIENTS, *TRACIN, *SIMILARITIES)

DAMPING = 0.1
LISSA_STEPS = 2**30
LISSA_TOLERANCE = 1e-6

_FISHER = ("datainf", "exact", "lissa")


@dataclass(frozen=True)
class Estimator:
    """An estimator and its settings. ``damping`` is a share of each block's mean eigenvalue."""

    name: str
    damping: float = DAMPING
    lissa_steps: int = LISSA_STEPS
    lissa_tolerance: float = LISSA_TOLERANCE

    def __post_init__(self) -> None:
        require_choice("influence.estimator", self.name, ESTIMATORS)
        require_positive("influence.damping", self.damping)
        require_positive("influence.lissa_steps", self.lissa_steps)
        if not 0 < self.lissa_tolerance < 1:
            raise InputError(f"influence.lissa_tolerance is {self.lissa_tolerance}; give a number between 0 and 1.")

    @property
    def features(self) -> str | None:
        """The name of the features that it compares. ``lexical`` has the texts alone."""
        others = {"repsim": "representations", "lexical": None}
        return "gradients" if self.name in OF_GRADIENTS else others.get(self.name, self.name)

    @property
    def has_curvature(self) -> bool:
        return self.name == "ekfac" or self.name in _FISHER

    @property
    def direction_bytes(self) -> int:
        """For each value of a preconditioned query."""
        return 8 if self.name in _FISHER else 4

    def settings(self) -> dict[str, str | float]:
        """The name, and those settings that bear on the result."""
        damping = {"damping": self.damping} if self.has_curvature else {}
        lissa = (
            {"lissa_steps": self.lissa_steps, "lissa_tolerance": self.lissa_tolerance} if self.name == "lissa" else {}
        )
        return {"estimator": self.name, **damping, **lissa}

    def fit(
        self, train: GradientSource, like: Blocks, ranks: DistributedContext, progress: Progress
    ) -> Mapping[str, Preconditioner]:
        """Fit the curvature of all ranks' sample. ``like`` has the blocks' shapes and type.

        A block whose gradients are all zero has no curvature to invert. It is left out, and so contributes 0.
        """
        if not self.has_curvature:
            return dict.fromkeys(like, Identity())
        if self.name == "ekfac":
            return fit_ekfac(train, like, self.damping, ranks, progress)

        fitted: dict[str, Preconditioner] = {}
        sample = [chunk.blocks for chunk in train.sample("whole", "Reading the sample")]
        for name in progress(list(like), f"Fitting {self.name}"):
            rows = ranks.concatenate(torch.cat([like[name][:0], *(chunk[name] for chunk in sample)]).flatten(1))
            damping = self.damping * float(torch.linalg.vector_norm(rows, dtype=torch.float64)) ** 2 / rows.numel()
            if damping == 0:
                continue
            if self.name == "lissa":
                fitted[name] = fit_lissa(rows, damping, ranks.device, self.lissa_steps, self.lissa_tolerance)
            else:
                fitted[name] = (fit_exact if self.name == "exact" else fit_datainf)(rows, damping, ranks.device)
        return fitted

    def curvature_bytes(self, shapes: Iterable[Shape], sample: int) -> tuple[int, int]:
        """About how much memory :meth:`fit` takes in each process, on its device and on the host."""
        if not self.has_curvature:
            return 0, 0
        if self.name == "ekfac":  # Factors in float64, eigenvectors in float32.
            return 12 * sum(outputs**2 + inputs**2 for outputs, inputs in shapes), 0
        sizes, cores = [outputs * inputs for outputs, inputs in shapes], _FISHER.index(self.name)
        on_device = 8 * cores * sum(min(sample, size) ** 2 for size in sizes) + 16 * sample * max(sizes)
        return on_device, 8 * sample * sum(sizes)

    def multiplications(self, shapes: Iterable[Shape], sample: int) -> int:
        """About how many it takes to precondition one row."""
        if self.name == "ekfac":
            return sum(outputs * inputs * (outputs + inputs) for outputs, inputs in shapes)
        return sum(2 * outputs * inputs * sample for outputs, inputs in shapes) if self.has_curvature else 0
