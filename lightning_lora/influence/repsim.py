"""Representation similarity: the cosine between the last hidden states of a training row and a query."""

from collections.abc import Callable, Sequence

from lightning_lora.core.rows import Rows
from lightning_lora.gradients.collection import Features, Gradients, Representations
from lightning_lora.influence.estimator import Estimator, Snapshot


class RepresentationSimilarity(Estimator):
    """An estimator that needs only forward passes. It finds similar rows, and cannot tell if they help or harm."""

    features_name = Representations.name
    takes_gradients = False
    measures_harm = False

    def check(self, gradients: Gradients, rows: Rows) -> None:
        Representations(gradients.runner, rows)  # This runs the model once, and fails if it shows no hidden state.

    def make_features(self, gradients: Gradients, rows: Rows, snapshots: Callable[[], Sequence[Snapshot]]) -> Features:
        return Representations(gradients.runner, rows)
