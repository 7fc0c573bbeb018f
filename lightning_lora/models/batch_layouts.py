"""Where a language model's batch holds its inputs, targets and prompts, for causal and encoder-decoder models.

A *target* is a token that the loss is computed on. A *placeholder row* has no targets. It fills the batch of a rank
that has run out of rows, so that all ranks make equally many passes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.nn.functional import pad

from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.devices.transfers import on_host
from lightning_lora.models.positions import Positions

_Batch = Mapping[str, Tensor]


class BatchLayout(ABC):
    """Reads the parts of a batch that has ``input_ids``, ``attention_mask`` and ``labels``.

    Attributes:
        is_causal: Whether prompt and answer form one sequence, in which each token attends only to earlier ones.
    """

    is_causal: ClassVar[bool]

    @abstractmethod
    def model_inputs(self, batch: _Batch, model: Any) -> dict[str, Tensor]:
        """Return the keyword arguments of the module's ``forward``."""

    @abstractmethod
    def targets(self, batch: _Batch) -> Tensor:
        """Return the token that each position of the logits should predict, or -100, as ``(rows, positions)``."""

    def target_positions(self, batch: _Batch) -> Positions:
        """Return the positions of the logits that have a target. They are counted in the host's copy of the batch."""
        names = batch.keys() & {"input_ids", "labels", "shift_labels"}
        count = int((self.targets({name: on_host(batch[name]) for name in names}) != IGNORE_INDEX).sum())
        return Positions.of(self.targets(batch) != IGNORE_INDEX, count)

    @abstractmethod
    def output_mask(self, batch: _Batch) -> Tensor:
        """Return which positions of the logits are not padding, as ``(rows, positions)``."""

    @abstractmethod
    def token_masks(self, batch: _Batch, model: Any) -> Sequence[Tensor]:
        """Return a padding mask, ``(rows, tokens)``, for each sequence that the model's layers process."""

    @abstractmethod
    def prompts(self, batch: _Batch) -> list[list[int]]:
        """Return the token ids of each row's prompt, without padding."""


class CausalLayout(BatchLayout):
    """A row is a prompt followed by its answer. ``labels`` are not shifted, and are -100 where there is no loss."""

    is_causal = True

    def model_inputs(self, batch: _Batch, model: Any) -> dict[str, Tensor]:
        return _ids_and_mask(batch)

    def targets(self, batch: _Batch) -> Tensor:
        if "shift_labels" in batch:  # A window of a token stream also knows the token that follows its last one.
            return batch["shift_labels"]
        return pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)

    def output_mask(self, batch: _Batch) -> Tensor:
        return batch["attention_mask"].bool()

    def token_masks(self, batch: _Batch, model: Any) -> Sequence[Tensor]:
        if "attention_mask" not in batch:
            return []
        # The layers of the CAT transformer (lightning_lora.cat) process sequences of other lengths than the row's.
        if hasattr(model, "token_masks"):
            return model.token_masks(batch["attention_mask"])
        return [batch["attention_mask"]]

    def prompts(self, batch: _Batch) -> list[list[int]]:
        rows = zip(on_host(batch["input_ids"]).tolist(), on_host(prompt_lengths(batch)).tolist(), strict=True)
        return [ids[:length] for ids, length in rows]


class Seq2SeqLayout(BatchLayout):
    """``input_ids`` hold the prompts for the encoder, and ``labels`` the answers, padded with -100."""

    is_causal = False

    def model_inputs(self, batch: _Batch, model: Any) -> dict[str, Tensor]:
        labels = self.targets(batch).clone()
        labels[:, 0].clamp_(min=0)  # mBART looks for each row's last token, and a placeholder row has none.
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            shifted = model.prepare_decoder_input_ids_from_labels(labels)
        else:
            shifted = pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
            shifted = shifted.masked_fill(shifted == IGNORE_INDEX, model.config.pad_token_id)
        return _ids_and_mask(batch) | {"decoder_input_ids": shifted}

    def targets(self, batch: _Batch) -> Tensor:
        # Gradient capture tells encoder layers from decoder layers by the length of their input. If the two
        # lengths are equal, the labels therefore get one more position of padding.
        labels = batch["labels"]
        return pad(labels, (0, 1), value=IGNORE_INDEX) if labels.shape == batch["input_ids"].shape else labels

    def output_mask(self, batch: _Batch) -> Tensor:
        is_real = self.targets(batch) != IGNORE_INDEX
        is_real[:, 0] = True  # The decoder reads its start token even in a row with no target.
        return is_real

    def token_masks(self, batch: _Batch, model: Any) -> Sequence[Tensor]:
        return [batch["attention_mask"], self.output_mask(batch)]

    def prompts(self, batch: _Batch) -> list[list[int]]:
        rows = zip(on_host(batch["input_ids"]), on_host(batch["attention_mask"]), strict=True)
        return [ids[mask.bool()].tolist() for ids, mask in rows]


def causal_attention_mask(mask: Tensor | None) -> Tensor | None:
    """Return the padding mask that a causal model needs, which is none if the rows are padded on the right.

    No real token attends to trailing padding, and without a mask attention can use its fastest kernel.
    """
    if mask is None or mask.ndim != 2:
        return mask
    values = on_host(mask)
    return mask if (values[:, 1:] > values[:, :-1]).any() else None


def prompt_lengths(batch: _Batch) -> Tensor:
    """Return the length of each prompt in a causal batch: as recorded, or else the position of the first target."""
    if "prompt_lengths" in batch:
        return batch["prompt_lengths"]
    return (batch["labels"] != IGNORE_INDEX).int().argmax(1)


def _ids_and_mask(batch: _Batch) -> dict[str, Tensor]:
    return {name: batch[name] for name in ("input_ids", "attention_mask") if name in batch}
