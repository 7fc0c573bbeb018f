"""A split's rows, read from its token files as they are needed. A row's id is its record's number."""

import json
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.core.text import counted, first_line, listing
from lightning_lora.datamodules.formatting.templates.literal import start_ids
from lightning_lora.datamodules.indexed.files import IndexedFiles
from lightning_lora.datamodules.indexed.folders import Location, read_manifest, survey
from lightning_lora.datamodules.tokenization.encoders import Encoded
from lightning_lora.datamodules.tokenization.encoders.base import cut_remark
from lightning_lora.datamodules.tokenization.encoders.generative import causal_batch, shortened, shortened_remark
from lightning_lora.errors import InputError


class IndexedRows(Rows):
    """Prompts are shortened from the left, and then rows are cut on the right.

    Attributes:
        remarks: A sentence on each kind of row that was dropped or cut.
        is_plain: Whether no record has a prompt.
    """

    lengths: Sequence[int]

    def __init__(
        self,
        location: Location,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        max_prompt_length: int,
        max_rows: int | None = None,
    ) -> None:
        read_manifest(location.folder, tokenizer)
        self.location, self.tokenizer, self._files = location, tokenizer, IndexedFiles(*location)
        self._max_length, self._max_prompt_length, self._start = max_length, max_prompt_length, start_ids(tokenizer)
        self._lines = _Lines(location.folder / f"{location.stem}.jsonl", len(self._files))
        whole, self._prompts, content = survey(self._files, len(tokenizer))
        excess = (self._prompts - max_prompt_length).clip(min=0)
        lengths = (whole - excess).clip(max=max_length)
        has_target = lengths > (self._prompts - excess).clip(min=1)
        is_usable = has_target & (self._prompts != 0)
        is_kept = is_usable & (is_usable.cumsum() <= (max_rows or len(whole)))
        applies = {
            "dropped {} with no prompt": self._prompts == 0,
            "dropped {} with no target": ~has_target & (self._prompts != 0),
            "left out {} beyond data.max_rows": is_usable & ~is_kept,
            shortened_remark(max_prompt_length): is_kept & (excess > 0),
            cut_remark(max_length).text: is_kept & (whole - excess > max_length),
        }
        self.remarks = [_sentence(remark, np.flatnonzero(where)) for remark, where in applies.items() if where.any()]
        self.ids, self.lengths = (array("q", own.tobytes()) for own in (np.flatnonzero(is_kept), lengths[is_kept]))
        self.span, self.is_plain = len(whole), bool((self._prompts < 0).all())
        self.fingerprint = fingerprint(content, str([max_length, max_prompt_length, max_rows]))
        if not self.ids:
            raise InputError(f"{location} has no usable record; {'; '.join(self.remarks) or 'it is empty'}.")
        self.has_groups = "group" in self._lines[self.ids[0]]

    def encoded(self, row: int) -> Encoded:
        ids, prompt = self._files[row].tolist(), int(self._prompts[row])
        if prompt >= 0:
            del ids[prompt]
        ids = shortened(ids, self._max_prompt_length, prompt - self._max_prompt_length, self._start)[: self._max_length]
        prompt = min(max(prompt, 0), self._max_prompt_length)
        return Encoded(ids, [max(prompt, 1), len(ids)], prompt)

    def batch(self, ids: Sequence[int]) -> dict[str, Tensor]:
        batch = causal_batch([self.encoded(row) for row in ids], self.tokenizer.eos_token_id)
        return batch | {"rows": torch.tensor(list(ids) or [-1])}

    def describe(self, row: int) -> RowText:
        """The place is the one in the user's own file, where ``tokenize`` recorded that."""
        line, (ids, _, prompt_length, *_) = self._lines[row], self.encoded(row)
        prompt, rest = (
            str(self.tokenizer.decode(part, skip_special_tokens=True))
            for part in (ids[:prompt_length], ids[prompt_length:])
        )
        fields = {"prompt": prompt, "response": _outputs(line)[0] if "output" in line else rest}
        file, number = line.get("file", str(self._lines.path if line else self.location)), line.get("line", row + 1)
        group, number = (
            None if line.get("group") is None else str(line["group"]),
            number if type(number) is int else None,
        )
        return RowText(file and str(file), number, group, fields if prompt_length else {"text": rest})

    @property
    def has_references(self) -> bool:
        return not self.is_plain

    def references(self, row: int) -> Sequence[str]:
        line = self._lines[row]
        return _outputs(line) if "output" in line else super().references(row)

    def prompt_ending(self) -> list[int]:
        """The first prompt's last token."""
        ids, _, prompt_length, *_ = self.encoded(self.ids[0])
        return ids[:prompt_length][-1:]

    def summary(self) -> str:
        return f"{self.location}: {len(self):,} of {counted(self.span, 'record')}"


def _outputs(line: dict[str, Any]) -> list[str]:
    return [line["output"]] if isinstance(line["output"], str) else line["output"]


class _Lines:
    """The optional file whose line i describes record i. Only the lines' offsets are in memory."""

    def __init__(self, path: Path, records: int) -> None:
        self.path, self._offsets = path, array("q")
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


def _sentence(remark: str, records: NDArray[np.intp]) -> str:
    return f"{remark.format(counted(len(records), 'record'))}: {listing(records[:3], total=len(records))}"
