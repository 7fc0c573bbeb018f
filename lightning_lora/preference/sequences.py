"""Running a causal model on pairs, as one sequence for each pair or as two.

A batch holds a pair as ``[prompt, chosen, rejected]``. ``prompt_lengths`` and ``rejected_starts`` say where the replies
begin, and a row with only one reply has the ``rejected_starts`` 0.

The last token of the chosen reply predicts nothing. Its position, the *fork*, therefore takes a second copy of the
prompt's last token, from which the rejected reply goes on. Each position then predicts the label after it, as in any
causal batch, whichever way the pair is run.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from lightning_lora.core.data_settings import max_tokens
from lightning_lora.devices.transfers import on_host, send_batch
from lightning_lora.models.batch_layouts import CausalLayout
from lightning_lora.models.positions import Positions

_Batch = Mapping[str, Tensor]
HiddenStates = Callable[[Mapping[str, Tensor]], Tensor]
"""A function from the arguments of a model's ``forward`` to its last hidden states, ``(rows, tokens, width)``."""

_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_UNLIMITED = 2**62
_PROBE_TOKENS = 12


def fork_positions(batch: _Batch) -> Tensor:
    """Return the position of each row's fork, ``(rows, 1)``. That of a row with one reply lies beyond the batch."""
    starts = batch["rejected_starts"][:, None]
    return (starts - 1).where(starts > 0, batch["input_ids"].shape[1])


def predicts_rejected(batch: _Batch) -> Tensor:
    """Return which positions lie at or after their row's fork, ``(rows, tokens)``."""
    return _columns(batch["input_ids"]) >= fork_positions(batch)


def real_positions(batch: _Batch) -> Tensor:
    """Return which positions are not padding, ``(rows, tokens)``. A pair's last token counts as padding."""
    lengths = batch["attention_mask"].sum(1) - (batch["rejected_starts"] > 0).long()
    return _columns(batch["input_ids"]) < lengths[:, None]


def sum_by_reply(values: Tensor, positions: Positions, batch: _Batch) -> tuple[Tensor, Tensor]:
    """Sum ``values``, one for each of the ``positions``, over each reply, and count the positions of each reply.

    Both results start with the axes ``(rows, 2)``, for the chosen and the rejected reply.
    """
    is_rejected = positions.select(predicts_rejected(batch))
    is_in_reply = torch.stack([~is_rejected, is_rejected], 1)
    trailing_axes = [1] * (values.ndim - 1)  # These let the mask broadcast over values that are vectors.
    by_reply = values[:, None].where(is_in_reply.view(-1, 2, *trailing_axes), 0)
    return positions.sum_by_row(by_reply), positions.sum_by_row(is_in_reply.long())


class PairLayout(CausalLayout):
    """The layout of a batch of pairs, which also reads an ordinary causal batch."""

    def output_mask(self, batch: _Batch) -> Tensor:
        return real_positions(batch) if "rejected_starts" in batch else super().output_mask(batch)


class PairSequences(ABC):
    """A way to run a batch of pairs. The result is the same for each way."""

    def __init__(self, batch: _Batch) -> None:
        self._batch = batch
        self._columns = _columns(batch["input_ids"])
        self._forks = fork_positions(batch)
        self._last_of_prompt = batch["prompt_lengths"][:, None] - 1
        self._is_rejected = predicts_rejected(batch)
        # This is where each position would be in a sequence of the prompt and its own reply.
        self._positions = self._columns - (self._forks - self._last_of_prompt) * self._is_rejected

    @abstractmethod
    def hidden_states(self, run: HiddenStates) -> Tensor:
        """Return the hidden state at each position of the batch, ``(rows, tokens, width)``."""

    @abstractmethod
    def token_masks(self) -> Sequence[Tensor]:
        """Return a mask, false on padding, for each sequence that the model reads. No two are equally long."""

    @abstractmethod
    def by_position(self, values: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        """Add up values for the sequences of a batch of one row, keyed by their lengths, at the batch's positions."""


class SharedPrompt(PairSequences):
    """One sequence for each pair, in which the prompt is computed once (Wang and Hegde, arXiv 2410.20305).

    Args:
        batch: The pairs.
        dtype: The type of the attention scores, to which the mask is added.
    """

    def __init__(self, batch: _Batch, dtype: torch.dtype) -> None:
        super().__init__(batch)
        self._dtype = dtype

    def model_inputs(self) -> dict[str, Tensor]:
        """Return the token ids, their positions, and a mask under which the rejected reply skips the chosen one."""
        ids = self._batch["input_ids"]
        sources = self._columns.where(self._columns != self._forks, self._last_of_prompt)
        is_chosen = (self._columns >= self._last_of_prompt) & ~self._is_rejected
        is_later = self._columns[None] > self._columns[:, None]
        is_hidden = is_later | (self._is_rejected[:, :, None] & is_chosen[:, None])
        mask = torch.zeros_like(is_hidden, dtype=self._dtype).masked_fill_(is_hidden, torch.finfo(self._dtype).min)
        return {
            "input_ids": ids.gather(1, sources),
            "position_ids": self._positions.where(real_positions(self._batch), 0),
            "attention_mask": mask[:, None],
        }

    def hidden_states(self, run: HiddenStates) -> Tensor:
        return run(self.model_inputs())

    def token_masks(self) -> Sequence[Tensor]:
        return [real_positions(self._batch)]

    def by_position(self, values: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        return values


class SeparateReplies(PairSequences):
    """Two ordinary sequences for each pair, which any causal model can run. The prompt is computed twice."""

    def __init__(self, batch: _Batch) -> None:
        super().__init__(batch)
        host_batch = {name: on_host(tensor) for name, tensor in batch.items()}
        chosen_width, rejected_width = _separate_lengths(host_batch).amax(0).clamp(min=1).tolist()
        self._chosen_width = chosen_width
        # Gradient capture tells the two sequences apart by their lengths.
        self._rejected_width = rejected_width + (rejected_width == chosen_width)

    def hidden_states(self, run: HiddenStates) -> Tensor:
        ids = self._batch["input_ids"]
        chosen = run({"input_ids": ids[:, : self._chosen_width]})
        rejected = run({"input_ids": ids.gather(1, self._rejected_sources(self._last_of_prompt + 1))})
        both = torch.cat([chosen, rejected], 1)
        sources = (self._positions + self._chosen_width * self._is_rejected).clamp(0, both.shape[1] - 1)
        return both.take_along_dim(sources[..., None], 1)

    def token_masks(self) -> Sequence[Tensor]:
        widths = self._chosen_width, self._rejected_width
        lengths = _separate_lengths(self._batch).split(1, dim=1)
        return [torch.arange(width, device=each.device) < each for width, each in zip(widths, lengths, strict=True)]

    def by_position(self, values: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        total = torch.zeros(len(self._columns))
        if values:
            total[: self._chosen_width] += values[self._chosen_width]
            total.index_add_(0, self._rejected_sources(self._last_of_prompt)[0].cpu(), values[self._rejected_width])
        return {len(total): total}

    def _rejected_sources(self, prompt_tokens: Tensor) -> Tensor:
        """Return the batch's column for each place of the second sequence, which has this many from the prompt."""
        places = torch.arange(self._rejected_width, device=self._columns.device)
        skipped = (self._forks - self._last_of_prompt) * (places >= prompt_tokens)
        return (places + skipped).clamp(max=len(self._columns) - 1)


def shared_prompt_limit(model: Any, attention: str | None, run: HiddenStates, dtype: torch.dtype) -> int:
    """Return the most tokens of a batch that the model can run as :class:`SharedPrompt`, which may be 0.

    Args:
        model: The model, in evaluation mode.
        attention: The attention implementation that the user chose, if any.
        run: Runs the model.
        dtype: The type in which the model computes.
    """
    base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    config = base.config.get_text_config()
    adds_tokens = isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning
    has_only_attention = set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
    takes_positions = "position_ids" in inspect.signature(base.forward).parameters and not getattr(config, "alibi", 0)
    takes_any_mask = attention in (None, "sdpa", "eager")
    if adds_tokens or not (has_only_attention and takes_positions and takes_any_mask):
        return 0
    # A mask that is given replaces a sliding window, so the whole row has to lie within the window.
    limits = [max_tokens(config), *(getattr(config, name, None) for name in _WINDOW_SETTINGS)]
    limit = min(filter(None, limits), default=_UNLIMITED)
    return limit if limit >= _PROBE_TOKENS and _shares_correctly(run, dtype, model.device) else 0


@torch.no_grad()
def _shares_correctly(run: HiddenStates, dtype: torch.dtype, device: torch.device) -> bool:
    """Try both ways on a pair of arbitrary tokens. The model has to obey the mask and the positions that it gets."""
    ids = torch.arange(_PROBE_TOKENS)[None]
    pair = {"attention_mask": torch.ones_like(ids), "prompt_lengths": torch.tensor([3])}
    batch = send_batch(pair | {"input_ids": ids, "rejected_starts": torch.tensor([8])}, device)
    inputs = SharedPrompt(batch, dtype).model_inputs()
    is_compared = predicts_rejected(batch) & real_positions(batch)
    other_chosen = inputs["input_ids"].clone()
    other_chosen[:, 3:7] = 1
    try:
        shared = run(inputs)[is_compared].float()
    except (RuntimeError, ValueError, IndexError):  # The model takes only a mask of shape (rows, tokens).
        return False

    def difference(hidden: Tensor) -> float:
        return float((hidden[is_compared] - shared).norm() / shared.norm())

    # In 16 bits, rounding hides small faults from the first comparison. The other two have equal shapes, and are exact.
    is_equal = difference(SeparateReplies(batch).hidden_states(run)) <= (0.05 if dtype.itemsize == 2 else 1e-3)
    skips_chosen = difference(run(inputs | {"input_ids": other_chosen})) <= 1e-5
    reads_positions = difference(run(inputs | {"position_ids": ids.to(device)})) > 0
    return is_equal and skips_chosen and reads_positions


def _columns(ids: Tensor) -> Tensor:
    return torch.arange(ids.shape[1], device=ids.device)


def _separate_lengths(batch: _Batch) -> Tensor:
    """Return the lengths of each row's two sequences, ``(rows, 2)``. A row with one reply has no second."""
    is_real = real_positions(batch)
    is_rejected = predicts_rejected(batch)
    second = (is_real & is_rejected).sum(1) + batch["prompt_lengths"] - 1
    return torch.stack([(is_real & ~is_rejected).sum(1), second * (batch["rejected_starts"] > 0)], 1)
