"""How far a student's next-token distribution ``q`` is from a teacher's ``p``, with the gradient in closed form.

All but the total variation are made of ``KL(p || m)`` and ``KL(q || m)``, where ``m`` is a mixture of the two. The skew
forms are DistiLLM's (Ko et al., arXiv 2402.03898), and the weighted JSD is GKD's (Agarwal et al., arXiv 2306.13649).
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from lightning_lora.core.validation import require_between, require_choice, require_positive
from lightning_lora.errors import InputError

Name = Literal["forward_kl", "reverse_kl", "symmetric_kl", "jsd", "tvd", "skew_kl", "skew_reverse_kl"]

_MIXES = {"symmetric_kl": 0.9, "jsd": 0.5, "skew_kl": 0.1, "skew_reverse_kl": 0.1}
_LOWEST_LOGIT = -1e4


class Measured(NamedTuple):
    """A value for each position, and its gradient in the student's logits."""

    values: Tensor
    gradients: Tensor


@dataclass(frozen=True)
class Divergence:
    """One of the seven.

    Attributes:
        mix: The reverse term's weight in ``symmetric_kl``, the teacher's in ``jsd``, or the skew. A tensor has a skew
            for each position.
        temperature: Divides both models' logits. The value is not multiplied by its square.
        detaches_mixture: In ``KL(q || m)``, take ``m`` for a constant, as DistiLLM-2 does.
    """

    name: Name
    mix: float | Tensor = 0.0
    temperature: float = 1.0
    detaches_mixture: bool = False

    @classmethod
    def named(cls, name: Name, mix: float | None = None, temperature: float = 1.0) -> "Divergence":
        require_choice("model.divergence", name, get_args(Name))
        require_positive("model.temperature", temperature)
        if mix is not None and name not in _MIXES:
            raise InputError(f"model.mix is {mix}, and {name} mixes nothing. Unset it.")
        mix = _MIXES.get(name, 0.0) if mix is None else mix
        require_between("model.mix", mix, 0, 1)
        if name == "jsd" and mix in (0, 1):
            limit = "reverse_kl" if mix else "forward_kl"
            raise InputError(f"model.mix is {mix}, where jsd is always 0. For its limit, set model.divergence {limit}.")
        if name.startswith("skew") and mix == 1:
            raise InputError(f"model.mix is 1, where {name} is always 0. Give less.")
        return cls(name, mix, temperature)

    def at(self, positions: slice) -> "Divergence":
        return replace(self, mix=self.mix[positions]) if isinstance(self.mix, Tensor) else self

    def measure(self, student: Tensor, teacher: Tensor) -> Measured:
        """From logits of shape ``(positions, vocabulary)``, in float32 at least."""
        dtype = torch.promote_types(student.dtype, torch.float32)
        log_q, log_p = (log_probabilities(logits.to(dtype), self.temperature) for logits in (student, teacher))
        q, p = log_q.exp(), log_p.exp()
        if self.name == "tvd":
            values, slopes = (q - p).abs().sum(1) / 2, (q - p).sign_().mul_(q) / 2
        else:
            values, slopes = self._of_mixtures(q, p, log_q - log_p)
        # `slopes` is the gradient in log q.
        return Measured(values, slopes.addcmul_(q, slopes.sum(1, keepdim=True), value=-1).div_(self.temperature))

    def _of_mixtures(self, q: Tensor, p: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        mix = self.mix[:, None].to(q) if isinstance(self.mix, Tensor) else self.mix
        # Each term's weight, and the share that the other model has in its mixture.
        forward, student_share, reverse, teacher_share = {
            "forward_kl": (1, 1, 0, 1),
            "reverse_kl": (0, 1, 1, 1),
            "symmetric_kl": (1 - mix, 1, mix, 1),
            "jsd": (mix, 1 - mix, 1 - mix, mix),
            "skew_kl": (1, 1 - mix, 0, 1),
            "skew_reverse_kl": (0, 1, 1, 1 - mix),
        }[self.name]
        values, slopes = q.new_zeros(len(q)), torch.zeros_like(q)
        if forward:
            share = torch.as_tensor(student_share, dtype=q.dtype, device=q.device)
            found, lift = _to_mixture(p, q, log_ratio, student_share)
            values += forward * found
            slopes.addcmul_(p, lift.neg_().add_(log_ratio).add_(share.log()).exp_(), value=-float(forward))
        if reverse:
            rest = torch.as_tensor(1 - teacher_share, dtype=q.dtype, device=q.device)
            found, lift = _to_mixture(q, p, -log_ratio, teacher_share)
            values += reverse * found
            through_mixture = 0 if self.detaches_mixture else (rest.log() - lift).exp_()
            slopes.addcmul_(q, lift.add_(through_mixture), value=-float(reverse))
        return values, slopes


def log_probabilities(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Finite, also where a logit is -inf."""
    logits = logits.clamp(min=_LOWEST_LOGIT)
    return (logits if temperature == 1 else logits / temperature).log_softmax(1)


def _to_mixture(own: Tensor, other: Tensor, log_ratio: Tensor, share: float | Tensor) -> tuple[Tensor, Tensor]:
    """``KL(own || m)`` and ``log(m / own)``, where ``other`` has this share of ``m``, and is ``own * exp(log_ratio)``.

    It sums ``m - own - own log(m / own)``. No such term is negative, so nothing cancels where the two nearly agree.
    """
    if isinstance(share, Tensor) or share < 1:
        share = torch.as_tensor(share, dtype=own.dtype, device=own.device)
        lift = torch.logaddexp(log_ratio + share.log(), (-share).log1p())
    else:
        lift = log_ratio.clone()
    excess = torch.where(lift < 1, lift.expm1().mul_(own), (other - own).mul_(share))
    return excess.addcmul_(own, lift, value=-1).sum(1).clamp_(min=0), lift
