"""The dot product of gradients, which is influence with no curvature."""

from lightning_lora.influence.estimator import Estimator


class DotProduct(Estimator):
    """The score ``q^T x``. To first order, it is how much an SGD step on the row lowers the query's loss."""
