"""Divergences between a student's next-token distribution ``q`` and a teacher's ``p``, with closed-form gradients.

All but the total variation are made of ``KL(p || m)`` and ``KL(q || m)``, where ``m`` is a mixture of the two. The
*skew* forms are DistiLLM's (Ko et al., arXiv 2402.03898): the skew KL is ``KL(p || skew * p + (1 - skew) * q)``, and
its reverse swaps ``p`` and ``q``. The weighted Jensen-Shannon divergence is GKD's (Agarwal et al., arXiv 2306.13649).
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from lightning_lora.core.validation import require_between, require_choice, require_positive
from lightning_lora.errors import InputError

DivergenceName = Literal["forward_kl", "reverse_kl", "symmetric_kl", "jsd", "tvd", "skew_kl", "skew_reverse_kl"]

_DEFAULT_MIXES = {"symmetric_kl": 0.9, "jsd": 0.5, "skew_kl": 0.1, "skew_reverse_kl": 0.1}
_LOWEST_LOGIT = -1e4
"""What replaces a logit of -inf, so that differences of log-probabilities are never NaN."""


class DivergenceResult(NamedTuple):
    """The divergence at each position, and its gradient in the student's logits, ``(positions, vocabulary)``."""

    values: Tensor
    gradients: Tensor


@dataclass(frozen=True)
class Divergence:
    """A divergence with its options.

    Attributes:
        name: Which divergence this is.
        mix: The reverse term's weight in ``symmetric_kl``, the teacher's in ``jsd``, or the skew. A tensor has a skew
            for each position.
        temperature: Divides both models' logits. The divergence is not multiplied by the temperature's square.
        detaches_mixture: In ``KL(q || m)``, let no gradient flow through ``m``, as DistiLLM-2 does.
    """

    name: DivergenceName
    mix: float | Tensor = 0.0
    temperature: float = 1.0
    detaches_mixture: bool = False

    @classmethod
    def from_options(cls, name: DivergenceName, mix: float | None = None, temperature: float = 1.0) -> "Divergence":
        """Check the user's options, and return the divergence. ``mix`` has a default for each one that uses it."""
        require_choice("model.divergence", name, get_args(DivergenceName))
        require_positive("model.temperature", temperature)
        if mix is not None and name not in _DEFAULT_MIXES:
            raise InputError(f"model.mix is {mix}, and {name} mixes nothing. Unset it.")
        mix = _DEFAULT_MIXES.get(name, 0.0) if mix is None else mix
        require_between("model.mix", mix, 0, 1)
        if name == "jsd" and mix in (0, 1):
            limit = "reverse_kl" if mix else "forward_kl"
            raise InputError(f"model.mix is {mix}, where jsd is always 0. For its limit, set model.divergence {limit}.")
        if name.startswith("skew") and mix == 1:
            raise InputError(f"model.mix is 1, where {name} is always 0. Give less.")
        return cls(name, mix, temperature)

    def at(self, positions: slice | Tensor) -> "Divergence":
        """Return the divergence for these positions. Only a ``mix`` with a value for each position changes."""
        return replace(self, mix=self.mix[positions]) if isinstance(self.mix, Tensor) else self

    def measure(self, student: Tensor, teacher: Tensor) -> DivergenceResult:
        """Compute the divergence from logits of shape ``(positions, vocabulary)``, in float32 at least."""
        dtype = torch.promote_types(student.dtype, torch.float32)
        log_q = log_probabilities(student.to(dtype), self.temperature)
        log_p = log_probabilities(teacher.to(dtype), self.temperature)
        q, p = log_q.exp(), log_p.exp()
        if self.name == "tvd":
            values = (q - p).abs().sum(1) / 2
            slopes = (q - p).sign_().mul_(q) / 2
        else:
            values, slopes = self._weighted_kl_terms(q, p, log_q - log_p)
        # `slopes` is the gradient in log q. The chain rule through the log-softmax gives the gradient in the logits.
        gradients = slopes.addcmul_(q, slopes.sum(1, keepdim=True), value=-1).div_(self.temperature)
        return DivergenceResult(values, gradients)

    def _weighted_kl_terms(self, q: Tensor, p: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``forward * KL(p || m) + reverse * KL(q || m)``, and its gradient in ``log q``."""
        mix = self.mix[:, None].to(q) if isinstance(self.mix, Tensor) else self.mix
        # Each of the two terms has a weight, and a mixture m in which the other model has some share.
        # `student_share` is that of q in the m of KL(p || m), and `teacher_share` that of p in the m of KL(q || m).
        forward, student_share, reverse, teacher_share = {
            "forward_kl": (1, 1, 0, 1),
            "reverse_kl": (0, 1, 1, 1),
            "symmetric_kl": (1 - mix, 1, mix, 1),
            "jsd": (mix, 1 - mix, 1 - mix, mix),
            "skew_kl": (1, 1 - mix, 0, 1),
            "skew_reverse_kl": (0, 1, 1, 1 - mix),
        }[self.name]
        values = q.new_zeros(len(q))
        slopes = torch.zeros_like(q)
        if forward:
            share = _like(student_share, q)
            kl, log_gain = _kl_to_mixture(p, q, log_ratio, student_share)
            values += forward * kl
            # The gradient of KL(p || m) in log q is -p * share * q / m.
            slopes.addcmul_(p, log_gain.neg_().add_(log_ratio).add_(share.log()).exp_(), value=-float(forward))
        if reverse:
            rest = _like(1 - teacher_share, q)
            kl, log_gain = _kl_to_mixture(q, p, -log_ratio, teacher_share)
            values += reverse * kl
            # The gradient of KL(q || m) in log q is q - q * (log(m / q) + rest * q / m). The first q is left out,
            # because it vanishes in the chain rule through the log-softmax.
            through_mixture = 0 if self.detaches_mixture else (rest.log() - log_gain).exp_()
            slopes.addcmul_(q, log_gain.add_(through_mixture), value=-float(reverse))
        return values, slopes


def log_probabilities(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Return the log-softmax of ``logits / temperature``. It is finite even where a logit is -inf."""
    logits = logits.clamp(min=_LOWEST_LOGIT)
    return (logits if temperature == 1 else logits / temperature).log_softmax(1)


def _kl_to_mixture(own: Tensor, other: Tensor, log_ratio: Tensor, share: float | Tensor) -> tuple[Tensor, Tensor]:
    """Return ``KL(own || m)`` and ``log(m / own)``, for the mixture ``m = (1 - share) * own + share * other``.

    The second result is called ``log_gain``. ``log_ratio`` is ``log(other / own)``.

    The KL is the sum of ``m - own - own log(m / own)``. No such term is negative, so nothing cancels where the two
    distributions nearly agree.
    """
    if isinstance(share, Tensor) or share < 1:
        share = _like(share, own)
        log_gain = torch.logaddexp(log_ratio + share.log(), (-share).log1p())
    else:
        log_gain = log_ratio.clone()
    # This is m - own. expm1 keeps it accurate where m is close to own, and would overflow where m is far larger.
    excess = torch.where(log_gain < 1, log_gain.expm1().mul_(own), (other - own).mul_(share))
    return excess.addcmul_(own, log_gain, value=-1).sum(1).clamp_(min=0), log_gain


def _like(share: float | Tensor, probabilities: Tensor) -> Tensor:
    """Return the share in the type and on the device of ``probabilities``. A number is not copied from the host."""
    return share.to(probabilities) if isinstance(share, Tensor) else probabilities.new_full((), share)
