"""The estimators by name, their settings, and the memory that each needs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from lightning_lora.errors import InputError, require_choice, require_positive
from lightning_lora.gradients.blocks import Factors, GradientStream
from lightning_lora.influence.ekfac import fit_ekfac
from lightning_lora.influence.fisher import fit_datainf, fit_exact, fit_lissa
from lightning_lora.influence.preconditioner import Identity, Preconditioner
from lightning_lora.progress import Progress
from lightning_lora.ranks import Ranks

ESTIMATORS = ("ekfac", "dot", "datainf", "exact", "lissa")
DAMPING = 0.1
LISSA_STEPS = 2**30
LISSA_TOLERANCE = 1e-6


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
    def uses_factors(self) -> bool:
        return self.name == "ekfac"

    def settings(self) -> dict[str, str | float]:
        """The name, and those settings that bear on the result."""
        damping = {} if self.name == "dot" else {"damping": self.damping}
        lissa = (
            {"lissa_steps": self.lissa_steps, "lissa_tolerance": self.lissa_tolerance} if self.name == "lissa" else {}
        )
        return {"estimator": self.name, **damping, **lissa}

    def fit(
        self, train: GradientStream, factors: Mapping[str, Factors], ranks: Ranks, progress: Progress
    ) -> Mapping[str, Preconditioner]:
        """Fit the curvature of all ranks' rows, of which ``train`` holds this rank's.

        A block whose gradients are all zero has no curvature to invert. It is left out, and so contributes 0.
        """
        names = list(next(iter(train)))
        if self.name == "dot":
            return dict.fromkeys(names, Identity())
        if self.name == "ekfac":
            return fit_ekfac(train, factors, self.damping, ranks, progress)

        fitted: dict[str, Preconditioner] = {}
        for name in progress(names, f"Fitting {self.name}"):
            rows = ranks.concatenate(torch.cat([chunk[name].flatten(1) for chunk in train]))
            damping = self.damping * float(torch.linalg.vector_norm(rows, dtype=torch.float64)) ** 2 / rows.numel()
            if damping == 0:
                continue
            if self.name == "lissa":
                fitted[name] = fit_lissa(rows, damping, ranks.device, self.lissa_steps, self.lissa_tolerance)
            else:
                fitted[name] = (fit_exact if self.name == "exact" else fit_datainf)(rows, damping, ranks.device)
        return fitted

    def curvature_bytes(self, shapes: Iterable[tuple[int, int]], rows: int) -> tuple[int, int]:
        """About how much memory :meth:`fit` takes in each process, on its device and on the host."""
        if self.name == "dot":
            return 0, 0
        if self.name == "ekfac":  # Factors in float64, eigenvectors in float32.
            return 12 * sum(outputs**2 + inputs**2 for outputs, inputs in shapes), 0
        sizes = [outputs * inputs for outputs, inputs in shapes]
        cores = {"datainf": 0, "exact": 1, "lissa": 2}[self.name]
        return 8 * cores * sum(min(rows, size) ** 2 for size in sizes) + 16 * rows * max(sizes), 4 * rows * sum(sizes)
