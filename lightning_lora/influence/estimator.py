"""The base classes of influence estimators.

An estimator scores a training row ``x`` for a query ``q`` as ``q^T P x``, where ``q`` and ``x`` are their features,
usually gradients. A *query* is an example that the user asks about. Features come in *blocks*, one for each trained
matrix, and ``P`` is a symmetric matrix for each block. A *store* is a folder of the training rows' features. To add an
estimator, subclass :class:`Estimator`, override :meth:`Estimator.fit`, and give the class a name in
:data:`lightning_lora.influence.registry.ESTIMATORS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from lightning_lora.core.distributed import DistributedContext
from lightning_lora.core.progress import Progress
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import Blocks
from lightning_lora.gradients.collection import Features, Gradients
from lightning_lora.gradients.projection import Shape
from lightning_lora.gradients.sources import GradientSource
from lightning_lora.influence.preconditioner import Identity, Preconditioner

DAMPING = 0.1
LISSA_STEPS = 2**30
LISSA_TOLERANCE = 1e-6

Snapshot = dict[str, Tensor]
"""The state of a training at one step, as a flat dictionary that safetensors and ``weights_only`` loading accept.

Each key is ``<part>/<parameter name>``, with these parts:

- ``weights``: the parameter's values.
- ``rate``: its mean learning rate since the previous snapshot.
- ``first``, ``second`` and ``betas``: Adam's two moments and their decay rates, if Adam trains the parameter.
"""


@dataclass(frozen=True)
class EstimatorOptions:
    """The user's settings for the estimators. Each estimator reads those that apply to it.

    Attributes:
        damping: The value added to the diagonal of each block's curvature, as a fraction of its mean eigenvalue.
        lissa_steps: The largest number of iterations that LiSSA may take.
        lissa_tolerance: The relative residual at which LiSSA has converged.
        prefix: What messages put before the name of an option, such as ``influence.``.
    """

    damping: float = DAMPING
    lissa_steps: int = LISSA_STEPS
    lissa_tolerance: float = LISSA_TOLERANCE
    prefix: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        require_positive(f"{self.prefix}damping", self.damping)
        require_positive(f"{self.prefix}lissa_steps", self.lissa_steps)
        if not 0 < self.lissa_tolerance < 1:
            raise InputError(f"{self.prefix}lissa_tolerance is {self.lissa_tolerance}; give a number between 0 and 1.")


@dataclass(frozen=True)
class Estimator:
    """An influence estimator. By default it compares the gradients at the present weights, with ``P = I``.

    Attributes:
        name: The estimator's name in the registry.
        options: The user's settings.
        features_name: The ``name`` of the features that :meth:`make_features` returns. Estimators with the same
            features share one pass over the training rows.
        takes_gradients: Whether the features are made of gradients, so that they count towards the memory budget.
        measures_harm: Whether a score's sign says if the row lowers or raises the query's loss.
        has_curvature: Whether :meth:`fit` reads training rows and uses ``damping``.
        needs_snapshots: Whether the features are taken at snapshots of the training.
        saved_fit_name: If :meth:`fit` reads EK-FAC's Kronecker factors, the name under which it saves its result
            in a store, and otherwise ``None``. A store sums the factors only when some estimator sets this name.
        bytes_per_query_value: The size of one value of ``P q``, which is 4 for float32 and 8 for float64.
    """

    name: str
    options: EstimatorOptions

    features_name: ClassVar[str | None] = Gradients.name
    takes_gradients: ClassVar[bool] = True
    measures_harm: ClassVar[bool] = True
    has_curvature: ClassVar[bool] = False
    needs_snapshots: ClassVar[bool] = False
    saved_fit_name: ClassVar[str | None] = None
    bytes_per_query_value: ClassVar[int] = 4

    def settings(self) -> dict[str, str | float]:
        """Return the name and the settings that the scores depend on.

        A result records them, and a store reuses the rows' self-influence for as long as they stay the same.
        """
        if self.has_curvature:
            return {"estimator": self.name, "damping": self.options.damping}
        return {"estimator": self.name}

    def check(self, gradients: Gradients, rows: Rows) -> None:
        """Raise ``InputError`` if this model or these training rows cannot be scored. This runs before training."""

    def make_features(self, gradients: Gradients, rows: Rows, snapshots: Callable[[], Sequence[Snapshot]]) -> Features:
        """Return the features by which the estimator compares training rows with queries.

        Args:
            gradients: The per-row gradients at the present weights.
            rows: The training rows.
            snapshots: Returns the snapshots of the training. It may be called only if ``needs_snapshots`` is true.
        """
        return gradients

    def fit(
        self, train: GradientSource, queries: Blocks, ranks: DistributedContext, progress: Progress
    ) -> Mapping[str, Preconditioner]:
        """Return the matrix ``P`` of each block. All ranks call this, and must get the same result.

        A block that is left out contributes 0 to the scores. Leave out a block whose gradients are all zero, because
        it has no curvature to invert.

        Args:
            train: This rank's share of the training rows' features.
            queries: The queries' features, which give the names, the shapes and the type of the blocks. There may be
                no queries, and ``P`` must not depend on their values.
            ranks: The processes that hold the other shares, and the device to compute on.
            progress: Wraps an iterable in a progress bar.
        """
        return dict.fromkeys(queries, Identity())

    def residual(
        self, fitted: Mapping[str, Preconditioner], queries: Blocks, ranks: DistributedContext
    ) -> float | None:
        """Return how far an iterative :meth:`fit` is from convergence, or ``None`` if the fit is not iterative."""
        return None

    def curvature_bytes(self, shapes: Sequence[Shape], sample_rows: int) -> tuple[int, int]:
        """Estimate the memory that :meth:`fit` takes in each process, as bytes on the device and bytes on the host.

        ``shapes`` are those of the blocks, and ``sample_rows`` is the number of rows that the curvature is fitted on.
        """
        return 0, 0

    def saved_bytes(self, shapes: Sequence[Shape]) -> int:
        """Estimate the disk space that the estimator adds to a store, in bytes."""
        return 0

    def multiplications(self, shapes: Sequence[Shape], sample_rows: int) -> int:
        """Estimate the number of multiplications that it takes to apply ``P`` to one row."""
        return 0


@dataclass(frozen=True)
class TextEstimator(Estimator, ABC):
    """An estimator that compares the texts of rows and queries, and does not use the model."""

    features_name = None
    takes_gradients = False
    measures_harm = False

    def check(self, gradients: Gradients, rows: Rows) -> None:
        if not rows.describe(rows.ids[0]).fields:
            raise InputError(
                f"{self.options.prefix}estimator has {self.name}, and the rows have no text. Choose another estimator."
            )

    @abstractmethod
    def score_texts(self, train: Iterable[RowText], queries: Sequence[RowText]) -> Iterator[Tensor]:
        """Yield the scores of consecutive chunks of the training rows, each of shape ``(queries, rows in chunk)``."""
