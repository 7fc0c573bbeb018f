"""A split's rows, read from its token files as they are needed. A row's id is its record's number.

A *record* is a prompt, a *separator* id and a response, or else a plain text, whose prompt length is given as -1.
"""

import json
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.core.text import counted, first_line, listing
from lightning_lora.datamodules.formatting.row_warnings import MAX_ROWS_WARNING, ROWS_NAMED, RowWarning
from lightning_lora.datamodules.formatting.templates.literal import start_ids
from lightning_lora.datamodules.indexed.files import IndexedFiles
from lightning_lora.datamodules.indexed.folders import TokenFileLocation, read_token_manifest, scan_tokens
from lightning_lora.datamodules.tokenization.encoders import Encoded
from lightning_lora.datamodules.tokenization.encoders.base import truncation_warning, with_row_ids
from lightning_lora.datamodules.tokenization.encoders.generative import (
    causal_batch,
    prompt_shortening_warning,
    shorten_prompt,
)
from lightning_lora.errors import InputError


class IndexedRows(Rows):
    """The usable records of a split's token files. A long prompt loses its start, and then a long row its end.

    Attributes:
        location: Where the files are.
        warnings: A clause on each kind of record that was dropped or shortened.
        is_plain: Whether no record has a prompt.
    """

    lengths: Sequence[int]

    def __init__(
        self,
        location: TokenFileLocation,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        max_prompt_length: int,
        max_rows: int | None = None,
    ) -> None:
        read_token_manifest(location.folder, tokenizer)  # This raises if another tokenizer made the files.
        self.location = location
        self.tokenizer = tokenizer
        self._files = IndexedFiles(*location)
        self._max_length = max_length
        self._max_prompt_length = max_prompt_length
        self._start_ids = start_ids(tokenizer)
        self._descriptions = _DescriptionFile(location.folder / f"{location.stem}.jsonl", len(self._files))
        stats = scan_tokens(self._files, len(tokenizer))
        self._prompt_lengths = stats.prompt_lengths

        prompt_excess = (stats.prompt_lengths - max_prompt_length).clip(min=0)
        lengths = (stats.lengths - prompt_excess).clip(max=max_length)
        has_empty_prompt = stats.prompt_lengths == 0
        # A record needs a token after its prompt. The first token is never a target, since nothing predicts it.
        has_target = lengths > (stats.prompt_lengths - prompt_excess).clip(min=1)
        is_usable = has_target & ~has_empty_prompt
        is_kept = is_usable & (is_usable.cumsum() <= (max_rows or len(lengths)))
        masks_of_warnings = [
            (RowWarning("dropped {} with no prompt"), has_empty_prompt),
            (RowWarning("dropped {} with no target"), ~has_target & ~has_empty_prompt),
            (MAX_ROWS_WARNING, is_usable & ~is_kept),
            (prompt_shortening_warning(max_prompt_length), is_kept & (prompt_excess > 0)),
            (truncation_warning(max_length), is_kept & (stats.lengths - prompt_excess > max_length)),
        ]
        self.warnings = [_summarize(warning, mask) for warning, mask in masks_of_warnings if mask.any()]

        self.ids = array("q", np.flatnonzero(is_kept).tobytes())
        self.lengths = array("q", lengths[is_kept].tobytes())
        self.span = len(lengths)
        self.is_plain = bool((stats.prompt_lengths < 0).all())
        self.fingerprint = fingerprint(stats.fingerprint, str([max_length, max_prompt_length, max_rows]))
        if not self.ids:
            raise InputError(f"{location} has no usable record; {'; '.join(self.warnings) or 'it is empty'}.")
        self.has_groups = "group" in self._descriptions[self.ids[0]]

    def encoded(self, row: int) -> Encoded:
        """Return a record's tokens without the separator, shortened to the limits."""
        ids = self._files[row].tolist()
        prompt_length = int(self._prompt_lengths[row])
        if prompt_length >= 0:
            del ids[prompt_length]
        ids = shorten_prompt(ids, prompt_length, self._max_prompt_length, self._start_ids)[: self._max_length]
        prompt_length = min(max(prompt_length, 0), self._max_prompt_length)
        # `bounds` is the start and the stop of the trained tokens, which never include the first token.
        return Encoded(ids, bounds=[max(prompt_length, 1), len(ids)], prompt_length=prompt_length)

    def batch(self, ids: Sequence[int]) -> dict[str, Tensor]:
        return with_row_ids(causal_batch([self.encoded(row) for row in ids], self.tokenizer.eos_token_id), ids)

    def describe(self, row: int) -> RowText:
        """Return a record's texts, with its place in the user's own file if ``tokenize`` recorded that."""
        description = self._descriptions[row]
        encoded = self.encoded(row)
        after_prompt = self._decode(encoded.ids[encoded.prompt_length :])
        if encoded.prompt_length:
            response = _outputs(description)[0] if "output" in description else after_prompt
            fields = {"prompt": self._decode(encoded.ids[: encoded.prompt_length]), "response": response}
        else:
            fields = {"text": after_prompt}
        file = description.get("file", str(self._descriptions.path if description else self.location))
        line = description.get("line", row + 1)
        group = description.get("group")
        return RowText(
            file=file and str(file),
            line=line if type(line) is int else None,
            group=None if group is None else str(group),
            fields=fields,
        )

    @property
    def has_references(self) -> bool:
        return not self.is_plain

    def references(self, row: int) -> Sequence[str]:
        description = self._descriptions[row]
        return _outputs(description) if "output" in description else super().references(row)

    def prompt_ending(self) -> list[int]:
        """Return a list with the last token of the first row's prompt, which is empty if that row has no prompt."""
        encoded = self.encoded(self.ids[0])
        return encoded.ids[: encoded.prompt_length][-1:]

    def summary(self) -> str:
        """Return one line on how many records were kept."""
        return f"{self.location}: {len(self):,} of {counted(self.span, 'record')}"

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))


def _outputs(description: dict[str, Any]) -> list[str]:
    """Return the reference answers in a record's description, whose ``output`` is one string or a list of them."""
    output = description["output"]
    return [output] if isinstance(output, str) else output


class _DescriptionFile:
    """The optional JSONL file whose line i describes record i. Only the lines' offsets are in memory."""

    def __init__(self, path: Path, records: int) -> None:
        self.path = path
        self._offsets = array("q")
        if not path.is_file():
            return
        with path.open("rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if line.strip():
                    self._check(line, number)
                    self._offsets.append(offset)
                offset += len(line)
        if len(self._offsets) != records:
            raise InputError(
                f"{path} has {counted(len(self._offsets), 'line')} for {counted(records, 'record')}, so they cannot "
                "be paired. Tokenize again, or remove it."
            )

    def __getitem__(self, record: int) -> dict[str, Any]:
        if not self._offsets:
            return {}
        with self.path.open("rb") as file:
            file.seek(self._offsets[record])
            return json.loads(file.readline())

    def _check(self, line: bytes, number: int) -> None:
        try:
            output = json.loads(line).get("output", "")
        except (ValueError, AttributeError) as error:
            raise InputError(f"{self.path}, line {number} is no JSON object: {first_line(error)}. Mend it.") from error
        texts = output if isinstance(output, list) and output else [output]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{self.path}, line {number}: output is {output!r:.60}. Give a string, or a list of them.")


def _summarize(warning: RowWarning, applies: NDArray[np.bool_]) -> str:
    records = np.flatnonzero(applies)
    return (
        f"{warning.text.format(counted(len(records), 'record'))}: {listing(records[:ROWS_NAMED], total=len(records))}"
    )
