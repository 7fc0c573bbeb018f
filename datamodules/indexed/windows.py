"""A split's tokens as one stream, cut into windows. A row's id is its window's number.

The token files hold *records*. A record is a plain text, or else a prompt, a *separator* id and a response.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import IGNORE_INDEX, Rows, RowText
from lightning_lora.datamodules.indexed.files import IndexedFiles
from lightning_lora.datamodules.indexed.folders import TokenFileLocation, read_token_manifest, scan_tokens
from lightning_lora.datamodules.tokenization.encoders.base import pad_right, with_row_ids


class TokenWindows(Rows):
    """The windows of a split's token files, in which every token but the first is a target exactly once.

    A window has ``length`` inputs and one more token, which is the next window's first. The last may be shorter.
    The separators of records that have a prompt are left out.

    Attributes:
        name: What messages call the split.
        tokens: The number of tokens in the stream.
    """

    lengths: Sequence[int]

    def __init__(self, location: TokenFileLocation, tokenizer: PreTrainedTokenizerBase, length: int, name: str) -> None:
        read_token_manifest(location.folder, tokenizer)  # This raises if another tokenizer made the files.
        self.name = name
        self.tokenizer = tokenizer
        self._files = IndexedFiles(*location)
        self._length = length
        sizes, self._prompt_lengths, content_fingerprint = scan_tokens(self._files, len(tokenizer))
        self._bounds = np.concatenate([[0], sizes.cumsum()])  # Record i lies between bounds i and i + 1 of the stream.
        self.tokens = int(self._bounds[-1])
        whole, rest = divmod(max(self.tokens - 1, 0), length)
        self.lengths = [length] * whole + ([rest] if rest else [])
        self.span = len(self.lengths)
        self.ids = range(self.span)
        self.fingerprint = fingerprint(content_fingerprint, str(length))

    def window(self, row: int) -> list[int]:
        """Return a window's input tokens, followed by the target of the last one."""
        start = row * self._length
        stop = min(start + self._length + 1, self.tokens)
        first, last = np.searchsorted(self._bounds, [start, stop - 1], side="right") - 1
        tokens: list[int] = []
        for record in range(first, last + 1):
            begins, ends = self._bounds[record : record + 2]
            positions = np.arange(max(start, begins), min(stop, ends)) - begins
            prompt_length = self._prompt_lengths[record]
            if prompt_length >= 0:  # It is -1 for a plain text. The positions after a prompt skip the separator.
                positions += positions >= prompt_length
            tokens += self._files[record][positions].tolist()
        return tokens

    def batch(self, ids: Sequence[int]) -> dict[str, Tensor]:
        """Return a batch of windows, in which ``shift_labels`` holds the token that follows each input token.

        ``labels`` is a copy of the inputs, as transformers expects, and so lacks the target of a window's last token.
        """
        windows = [self.window(row) for row in ids] or [[]]  # A batch with no ids has one placeholder row.
        inputs = [window[:-1] for window in windows]
        batch = {
            "input_ids": pad_right(inputs, self.tokenizer.eos_token_id),
            "attention_mask": pad_right([[1] * max(1, len(row)) for row in inputs], 0),
            "labels": pad_right(inputs, IGNORE_INDEX),
            "shift_labels": pad_right([window[1:] for window in windows], IGNORE_INDEX),
            "prompt_lengths": torch.tensor(list(map(len, inputs))),
        }
        return with_row_ids(batch, ids)

    def describe(self, row: int) -> RowText:
        return RowText(self.name, fields={"text": str(self.tokenizer.decode(self.window(row)))})
