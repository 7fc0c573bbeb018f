"""The losses of preference tuning.

A *pair* is a prompt with a chosen and a rejected reply. Tensors of shape ``(rows, 2)`` hold a value for the chosen
reply and one for the rejected reply. The *reference* is the model as it was when training started.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, get_args

from torch import Tensor
from torch.nn.functional import logsigmoid

from lightning_lora.core.validation import require_between, require_choice, require_positive
from lightning_lora.errors import InputError

LossName = Literal["dpo", "ipo", "simpo"]

_DEFAULT_BETAS = {"dpo": 0.1, "ipo": 0.1, "simpo": 2.0}
_DEFAULT_GAMMA = 1.0
_OWNERS = {"label_smoothing": "dpo", "gamma": "simpo"}
"""The loss that has each option which the others lack."""


class ReplyLogProbs(NamedTuple):
    """Each reply's log-probability, summed over its targets, and its number of targets. Both are ``(rows, 2)``."""

    sums: Tensor
    targets: Tensor


def dpo_loss(margins: Tensor, beta: float, label_smoothing: float = 0.0) -> Tensor:
    """Return the loss of direct preference optimisation (Rafailov et al., arXiv 2305.18290).

    Example:
        >>> import torch
        >>> dpo_loss(torch.tensor([0.0, 10.0]), beta=0.1)
        tensor([0.6931, 0.3133])
    """
    return -(1 - label_smoothing) * logsigmoid(beta * margins) - label_smoothing * logsigmoid(-beta * margins)


def ipo_loss(margins_per_token: Tensor, beta: float) -> Tensor:
    """Return the loss of identity preference optimisation (Azar et al., arXiv 2310.12036)."""
    return (margins_per_token - 1 / (2 * beta)).square()


def simpo_loss(margins_per_token: Tensor, beta: float, gamma: float) -> Tensor:
    """Return the loss of simple preference optimisation (Meng et al., arXiv 2405.14734)."""
    return -logsigmoid(beta * margins_per_token - gamma)


@dataclass(frozen=True)
class PreferenceLoss:
    """One of the losses with its settings, which ``LoRAPreferenceLM`` documents."""

    loss: LossName = "dpo"
    beta: float = _DEFAULT_BETAS["dpo"]
    label_smoothing: float = 0.0
    gamma: float = _DEFAULT_GAMMA
    sft_weight: float = 0.0

    def __post_init__(self) -> None:
        require_choice("model.loss", self.loss, get_args(LossName))
        require_positive("model.beta", self.beta)
        require_between("model.gamma", self.gamma, 0, math.inf)
        require_between("model.sft_weight", self.sft_weight, 0, math.inf)
        if not 0 <= self.label_smoothing < 0.5:
            raise InputError(f"model.label_smoothing is {self.label_smoothing}; give a number from 0 to below 0.5.")

    def with_options(self, loss: LossName | None, **options: float | None) -> Self:
        """Return these settings with the options that are not ``None``. Another ``loss`` starts from its defaults."""
        loss = loss or self.loss
        require_choice("model.loss", loss, get_args(LossName))
        given = {name: value for name, value in options.items() if value is not None}
        for name, owner in _OWNERS.items():
            if name in given and loss != owner:
                raise InputError(
                    f"model.{name} is set, and only {owner} has it. Drop it, or set model.loss to {owner}."
                )
        defaults = vars(self) if loss == self.loss else {"loss": loss, "beta": _DEFAULT_BETAS[loss]}
        return type(self)(**defaults | given)

    def options(self) -> dict[str, Any]:
        """Return the module's options that give these settings, without those that this loss does not have."""
        return {name: value for name, value in vars(self).items() if _OWNERS.get(name, self.loss) == self.loss}

    @property
    def needs_reference(self) -> bool:
        """Whether the loss compares the model with its reference."""
        return self.loss != "simpo"

    def margins(self, policy: ReplyLogProbs, reference: Tensor | None) -> Tensor:
        """Return by how much the model favours each chosen reply, ``(rows,)``.

        With a reference, this is how much more the chosen reply's log-probability has risen than the rejected one's.
        Without one, it is the difference between their mean log-probabilities per token.
        """
        return _difference(_per_token(policy.sums, policy) if reference is None else policy.sums - reference)

    def __call__(self, policy: ReplyLogProbs, reference: Tensor | None) -> Tensor:
        """Return each pair's loss, ``(rows,)``, given the reference's summed log-probabilities if they are needed."""
        return self._of_margins(self._trained_margins(policy, reference), policy)

    def with_starting_slope(self, policy: ReplyLogProbs, reference: Tensor | None) -> Tensor:
        """Return each pair's loss, with the gradient that the loss would have if the pair's margin were still 0.

        The true gradient fades as a pair is learnt, which would hide just those pairs that have taught the most.
        """
        margins = self._trained_margins(policy, reference)
        at_zero = self._of_margins(margins - margins.detach(), policy)
        return self._of_margins(margins, policy).detach() + (at_zero - at_zero.detach())

    def _trained_margins(self, policy: ReplyLogProbs, reference: Tensor | None) -> Tensor:
        if self.loss == "ipo" and reference is not None:
            return _difference(_per_token(policy.sums - reference, policy))
        return self.margins(policy, reference)

    def _of_margins(self, margins: Tensor, policy: ReplyLogProbs) -> Tensor:
        if self.loss == "simpo":
            losses = simpo_loss(margins, self.beta, self.gamma)
        elif self.loss == "ipo":
            losses = ipo_loss(margins, self.beta)
        else:
            losses = dpo_loss(margins, self.beta, self.label_smoothing)
        return losses - self.sft_weight * _per_token(policy.sums, policy)[:, 0]


def _per_token(sums: Tensor, policy: ReplyLogProbs) -> Tensor:
    return sums / policy.targets.clamp(min=1)


def _difference(values: Tensor) -> Tensor:
    chosen, rejected = values.unbind(1)
    return chosen - rejected
