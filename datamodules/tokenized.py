"""A split's rows as token ids, with the way back to their file, line and text."""

import warnings
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.datamodules.layouts import Layout
from lightning_lora.datamodules.readers import Source
from lightning_lora.datamodules.templates import Encoded, choose_template
from lightning_lora.errors import InputError, InputWarning, counted, listing
from lightning_lora.files import fingerprint
from lightning_lora.progress import Progress
from lightning_lora.rows import IGNORED, Rows, RowText


class TokenizedRows(Rows):
    """Rows are cut on the right at ``max_length``. One that is left without a target is dropped.

    Attributes:
        template: The name of the template that made the ids.
        notes: What was dropped, cut or passed over, a sentence each.
    """

    def __init__(
        self,
        source: Source,
        layout: Layout,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        max_rows: int | None,
        progress: Progress,
    ) -> None:
        template = choose_template(tokenizer, has_prompts="prompt" in layout.fields)
        self.template = template.name
        self._source, self._layout = source, layout
        # Padding is masked by length and never by id, so any id will do.
        self._padding: int = tokenizer.eos_token_id
        self._encoded: dict[int, Encoded] = {}
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

        affected: dict[str, list[int]] = defaultdict(list)
        for row in progress(range(len(source.records)), "Tokenizing"):
            if len(self._encoded) == max_rows:
                affected["left out {} beyond data.max_rows"] = list(range(row, len(source.records)))
                break
            fields = self.describe(row).fields
            if empty := next((field for field, text in fields.items() if not text.strip()), None):
                affected[f"dropped {{}} with no {empty}"].append(row)
                continue
            try:
                whole = template.encode(fields)
            except InputError as error:
                raise InputError(f"{source.name}, {source.place(row)}: {error}") from error
            encoded = whole.cut(max_length)
            if encoded.targets == 0:
                affected[f"dropped {{}} with no target in the first {max_length} tokens (data.max_length)"].append(row)
                continue
            if encoded.targets < whole.targets:
                affected[f"cut {{}} to {max_length} tokens (data.max_length)"].append(row)
            if not encoded.is_whole:
                affected["the chat template left out part of the response of {}"].append(row)
            if "text" not in fields and any(token in text for text in fields.values() for token in specials):
                affected["read the names of special tokens as those tokens in {}"].append(row)
            self._encoded[row] = encoded

        self.notes = [
            f"{what.format(counted(len(rows), 'row'))}: {listing(map(source.place, rows), 3)}"
            for what, rows in affected.items()
        ]
        if not self._encoded:
            raise InputError(f"{source.name} has no usable row; {'; '.join(self.notes)}.")
        self.ids = list(self._encoded)
        self.lengths = [len(encoded.ids) for encoded in self._encoded.values()]
        self.largest_token = max(max(encoded.ids) for encoded in self._encoded.values())
        self.fingerprint = fingerprint(*(f"{row} {e.start} {e.stop} {e.ids}" for row, e in self._encoded.items()))

    def summary(self) -> str:
        """One line on what was read, and from which columns."""
        fields = ", ".join(
            f"{field} from {' + '.join(map(repr, names))}" for field, names in self._layout.fields.items()
        )
        unused = f"; unused: {listing(map(repr, self._layout.unused))}" if self._layout.unused else ""
        read = counted(len(self._source.records), "row")
        return f"{self._source.name}: {len(self):,} of {read}, {self.template} template ({fields}{unused})"

    def warn(self) -> None:
        for note in self.notes:
            warnings.warn(f"{self._source.name}: {note}.", InputWarning, stacklevel=1)

    def batch(self, ids: Sequence[int]) -> dict[str, Tensor]:
        """``input_ids``, ``attention_mask`` and ``labels``, padded on the right, and the ids as ``rows``.

        An idle batch is two tokens with no label, and its row is -1.
        """
        rows = [self._encoded[row] for row in ids] or [Encoded([self._padding] * 2, 1, 1)]
        width = max(len(row.ids) for row in rows)
        input_ids = torch.tensor([row.ids + [self._padding] * (width - len(row.ids)) for row in rows])
        starts, stops, lengths = torch.tensor([(row.start, row.stop, len(row.ids)) for row in rows]).T[..., None]
        positions = torch.arange(width)
        return {
            "input_ids": input_ids,
            "attention_mask": (positions < lengths).long(),
            "labels": input_ids.where((starts <= positions) & (positions < stops), IGNORED),
            "rows": torch.tensor(ids or [-1]),
        }

    def describe(self, row: int) -> RowText:
        source, layout = self._source, self._layout
        line = None if source.lines is None else source.lines[row]
        return RowText(source.name, line, layout.group_of(source, row), layout.fields_of(source, row))
