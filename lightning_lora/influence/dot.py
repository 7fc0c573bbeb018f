"""The dot product of gradients, which is influence with no curvature."""

from lightning_lora.influence.estimator import Estimator


class DotProduct(Estimator):
    """The score ``q^T x``, where ``q`` is the query's gradient and ``x`` is the training row's.

    To first order, the score is how much an SGD step on the row lowers the query's loss.
    """
