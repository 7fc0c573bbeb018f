"""A split's tokens as one stream, cut into windows. A row's id is its window's number."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import IGNORE_INDEX, Rows, RowText
from lightning_lora.datamodules.indexed.files import IndexedFiles
from lightning_lora.datamodules.indexed.folders import Location, read_manifest, survey
from lightning_lora.datamodules.tokenization.encoders.base import padded


class Windows(Rows):
    """Each has ``length`` inputs and one token more, so every token but the first is a target once.

    The last may be shorter. The separators of records that have a prompt are left out.
    """

    lengths: Sequence[int]

    def __init__(self, location: Location, tokenizer: PreTrainedTokenizerBase, length: int, name: str) -> None:
        read_manifest(location.folder, tokenizer)
        self.tokenizer, self._files, self._length, self._name = tokenizer, IndexedFiles(*location), length, name
        sizes, self._prompts, content = survey(self._files, len(tokenizer))
        self._bounds = np.concatenate([[0], sizes.cumsum()])
        self.tokens = int(self._bounds[-1])
        whole, rest = divmod(max(self.tokens - 1, 0), length)
        self.lengths = [length] * whole + [rest] * (rest > 0)
        self.span = len(self.lengths)
        self.ids, self.fingerprint = range(self.span), fingerprint(content, str(length))

    def window(self, row: int) -> list[int]:
        start, found = row * self._length, list[int]()
        stop = min(start + self._length + 1, self.tokens)
        first, last = np.searchsorted(self._bounds, [start, stop - 1], side="right") - 1
        for record in range(first, last + 1):
            begins, ends = self._bounds[record : record + 2]
            places = np.arange(max(start, begins), min(stop, ends)) - begins
            if (prompt := self._prompts[record]) >= 0:
                places += places >= prompt
            found += self._files[record][places].tolist()
        return found

    def batch(self, ids: Sequence[int]) -> dict[str, Tensor]:
        """``shift_labels`` has each input's successor, which ``labels`` lacks for the last."""
        windows, end = [self.window(row) for row in ids] or [[]], self.tokenizer.eos_token_id
        inputs = [window[:-1] for window in windows]
        return {
            "input_ids": padded(inputs, end),
            "attention_mask": padded([[1] * max(1, len(row)) for row in inputs], 0),
            "labels": padded(inputs, IGNORE_INDEX),
            "shift_labels": padded([window[1:] for window in windows], IGNORE_INDEX),
            "prompt_lengths": torch.tensor(list(map(len, inputs))),
            "rows": torch.tensor(list(ids) or [-1]),
        }

    def describe(self, row: int) -> RowText:
        return RowText(self._name, fields={"text": str(self.tokenizer.decode(self.window(row)))})
