"""Getting the texts and labels that an audit needs, from this package's datamodules or from a user's own batches."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_lora.audit.result import Task
from lightning_lora.audit.rows import AuditedRows, FullRowText
from lightning_lora.callbacks.audit.embeddings import can_embed, has_tokens
from lightning_lora.callbacks.audit.replies import split_dialogues
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.rows import IGNORE_INDEX, Rows, RowText
from lightning_lora.datamodules.batching.dataset_rows import JoinedRows
from lightning_lora.datamodules.batching.items import batch_labels
from lightning_lora.datamodules.formatting.conversations import trim_to_last_trained_reply
from lightning_lora.datamodules.formatting.example import Example, Pair, Turn, conversation_texts
from lightning_lora.datamodules.formatting.pairs import PAIRS
from lightning_lora.datamodules.requirements import data_requirements
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.tokenization.queries import QueryRows
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import probe_batch, row_values

_ROWS_AT_ONCE = 256
_MAX_CLASSES = 5000


def rows_to_audit(runner: LightningRunner) -> Rows:
    """Return the training rows, together with any validation rows that were split off from them."""
    train = runner.train
    if isinstance(train, TokenizedRows) and train.held_out and isinstance(runner.validation, TokenizedRows):
        return train.joined_with(runner.validation)
    return train


def make_reader(runner: LightningRunner, train: Rows) -> "RowReader":
    """Return the reader for the Trainer's training rows, and for other rows like them. All ranks must call this."""
    return _FileReader(runner, train) if isinstance(train, TokenizedRows) else _BatchReader(runner, train)


class RowReader(ABC):
    """Reads rows as the audit needs them. All ranks must make the same calls.

    Attributes:
        task: What the rows' answers are.
        classes: The names of the classes, if the task has any.
    """

    def __init__(self, runner: LightningRunner) -> None:
        self._runner = runner
        self.task: Task = "unlabeled"
        self.classes: Sequence[str] = ()

    def read(self, source: Rows) -> AuditedRows:
        """Return the texts and labels of some rows. A row without a known label is not among the audited ones."""
        texts = self._texts(source)
        if self.task in ("replies", "pairs", "unlabeled"):
            return AuditedRows(self.task, texts, list(source.ids), source.input_fingerprint)
        labels = self._labels(source)
        has_label = labels.isfinite().view(len(labels), -1).all(1)
        ids = torch.tensor(source.ids)[has_label].tolist()
        labels = labels[has_label].long() if self.task == "classes" else labels[has_label]
        rows = AuditedRows(self.task, texts, ids, source.input_fingerprint, labels, self.classes)
        for index, row in enumerate(ids):
            if "label" not in texts[row].fields:
                texts[row] = replace(texts[row], fields={**texts[row].fields, "label": rows.answer(index)})
        return rows

    def read_training_rows(self, source: Rows) -> AuditedRows:
        """Return the rows that :func:`rows_to_audit` gave, with the validation and test rows to compare them with."""
        runner = self._runner
        held_out = set(source.ids).difference(runner.train.ids)
        splits = {}
        if not held_out:
            with suppress(InputError):  # The rows of an iterable data set have no ids, so they cannot be compared.
                splits["validation"] = runner.validation
        if isinstance(runner.datamodule, RowDataModule):
            splits["test"] = runner.datamodule.splits.get("test")
        evaluation = {}
        for split, rows in splits.items():
            if rows is not None:
                texts = self._texts(rows)
                evaluation[split] = {row: texts[row] for row in rows.ids}
        may_lack_answers = data_requirements(runner.trainer).keep_unlabeled_rows
        return replace(self.read(source), held_out=held_out, evaluation=evaluation, may_lack_answers=may_lack_answers)

    @abstractmethod
    def _texts(self, source: Rows) -> list[RowText]:
        """Return the text of every row of a source by id, even of a row that is not trained on."""

    @abstractmethod
    def _labels(self, source: Rows) -> Tensor:
        """Return the labels of ``source.ids`` as ``AuditedRows`` has them, but as floats, with NaN for no label."""


class _FileReader(RowReader):
    """The reader for the rows of this package's text datamodules."""

    def __init__(self, runner: LightningRunner, train: TokenizedRows) -> None:
        super().__init__(runner)
        settings = train.settings
        if settings.labels:
            self.task = "multi_label" if settings.multi_label else "classes"
            self.classes = settings.labels
        elif settings.regression:
            self.task = "scores"
        elif train.layout.name == PAIRS:
            self.task = "pairs"
        elif train.layout.name != "text":
            self.task = "replies"

    def _texts(self, source: Rows) -> list[RowText]:
        ids = range(len(source.table)) if isinstance(source, TokenizedRows) else source.ids
        texts = [RowText()] * (ids[-1] + 1)
        for row in ids:
            with suppress(InputError):  # A row beyond data.max_rows has never been checked, and may be malformed.
                texts[row] = source.describe(row)
                if self.task in ("replies", "pairs") and isinstance(source, TokenizedRows | QueryRows):
                    texts[row] = _with_whole_dialogue(texts[row], source.example(row))
        return texts

    def _labels(self, source: Rows) -> Tensor:
        return row_values(self._runner, source, source.ids, lambda _ids, batch: [batch["labels"]])[0]


class _BatchReader(RowReader):
    """The reader for a user's own data set, which works out from the batches what the rows' inputs and answers are."""

    def __init__(self, runner: LightningRunner, train: Rows) -> None:
        super().__init__(runner)
        self._class_values = torch.zeros(0)  # The value in a batch's labels that stands for each class.
        batch = probe_batch(runner, train)
        labels = batch_labels(batch)
        self._label_shape = None if labels is None else labels.shape[1:]
        self._decodes_tokens = has_tokens(batch) and runner.tokenizer is not None
        # A string beside tensors is often not the input at all, but the name of a file or of a source.
        self._has_text_input = _count_numeric_entries(batch) == (0 if labels is None else 1)
        if runner.is_language_model:
            if self._decodes_tokens and any(split_dialogues(batch, runner.adapter.is_encoder_decoder)):
                self.task = "replies"
        elif labels is not None and can_embed(runner, batch):
            self._find_task(train, labels.is_floating_point())

    def _find_task(self, train: Rows, has_float_labels: bool) -> None:
        values, has_usual_shape = self._values(train)
        known = values[values.isfinite() & (values != IGNORE_INDEX)].unique()
        names = self._runner.class_names

        def name(number: int) -> str:
            return names.get(number, str(number))

        if not (has_usual_shape.all() and len(known)):
            return
        if values.ndim == 1 and has_float_labels:
            self.task = "scores"
        elif values.ndim == 1 and len(known) <= _MAX_CLASSES:
            self.task = "classes"
            # Beside a class 0, -1 marks a row with no label. Without one, the classes are such as -1 and 1.
            self._class_values = known[known >= 0] if 0 in known else known
            self.classes = _own_class_names(train, values, self._class_values) or [
                name(int(value)) for value in self._class_values
            ]
        elif values.ndim == 2 and has_float_labels and set(known.tolist()) <= {0, 1}:
            self.task = "multi_label"
            self.classes = [name(number) for number in range(values.shape[1])]

    def _values(self, source: Rows) -> list[Tensor]:
        """Return what the batches have as the rows' labels, and whether each row's have the usual shape."""

        def measure(ids: Sequence[int], batch: Any) -> list[Tensor]:
            labels = batch_labels(batch)
            if labels is not None and labels.shape[1:] == self._label_shape:
                return [labels, torch.ones(len(labels))]
            return [torch.full((len(ids), *(self._label_shape or ())), torch.nan), torch.zeros(len(ids))]

        return row_values(self._runner, source, source.ids, measure)

    def _labels(self, source: Rows) -> Tensor:
        values, _ = self._values(source)
        if self.task != "classes":
            return values
        numbers = torch.searchsorted(self._class_values, values).float()
        return numbers.where(torch.isin(values, self._class_values), torch.nan)

    def _texts(self, source: Rows) -> list[RowText]:
        texts = [RowText()] * max(source.ids[-1] + 1, getattr(source, "span", 0))
        for row in source.ids:
            text = source.describe(row)
            texts[row] = text if self._has_text_input else FullRowText(**vars(text))
        if not self._decodes_tokens:
            return texts
        for loader_ids in source.by_loader(source.ids) if isinstance(source, JoinedRows) else [source.ids]:
            for start in range(0, len(loader_ids), _ROWS_AT_ONCE):
                ids = loader_ids[start : start + _ROWS_AT_ONCE]
                for row, fields in zip(ids, self._decode(self._runner.load(source, ids)), strict=False):
                    texts[row] = _with_original_texts(texts[row], fields)
        return texts

    def _decode(self, batch: Any) -> list[dict[str, str]]:
        """Return the texts of each row of a batch, as its tokens spell them."""

        def decode(tokens: Any) -> str:
            return self._runner.tokenizer.decode(tokens, skip_special_tokens=True)

        if self.task != "replies":
            return [{"text": decode(tokens)} for tokens in batch["input_ids"].tolist()]
        dialogues = (each or ([], []) for each in split_dialogues(batch, self._runner.adapter.is_encoder_decoder))
        return [{"prompt": decode(prompt), "response": decode(reply)} for prompt, reply in dialogues]


def _own_class_names(train: Rows, values: Tensor, class_values: Tensor) -> list[str]:
    """Return the label that the first row of each class shows, or nothing unless those tell the classes apart."""
    first_rows = (train.ids[int((values == value).nonzero()[0])] for value in class_values)
    names = [train.describe(row).fields.get("label", "") for row in first_rows]
    return names if all(names) and len(set(names)) == len(names) else []


def _with_original_texts(original: RowText, decoded: Mapping[str, str]) -> RowText:
    """Return a row that is judged by its decoded tokens, and that shows its item's own strings if it has any.

    A reply is always shown as it was decoded, since the checks of replies read the prompt and the response by name.
    """
    if "response" in decoded:
        return RowText(fields=decoded)
    strings = {name: text for name, text in original.fields.items() if name != "label"}
    return FullRowText(fields={**(strings or decoded), **original.fields}, inputs=list(decoded.values()))


def _with_whole_dialogue(text: RowText, example: Example) -> FullRowText:
    """Return a row's text together with all that the model is given of it, such as a system prompt and tools."""
    if isinstance(example, Pair):
        chosen, rejected = ("\n".join(conversation_texts(reply)) for reply in (example.chosen, example.rejected))
        inputs = _dialogue_inputs(example.prompt.turns, example.prompt)
        return FullRowText(**vars(text), inputs=inputs, reply=chosen, rejected=rejected)
    example = trim_to_last_trained_reply(example)
    asked = example.without_answer().turns
    reply = conversation_texts(example.turns[len(asked) :])
    return FullRowText(**vars(text), inputs=_dialogue_inputs(asked, example), reply="\n".join(reply))


def _dialogue_inputs(asked: Sequence[Turn], example: Example) -> tuple[str, str]:
    """Return the text of the turns before a reply, and that of the system prompt, the tools and the arguments."""
    messages = conversation_texts(turn for turn in asked if turn["role"] != "system")
    context = conversation_texts((turn for turn in asked if turn["role"] == "system"), example.tools)
    if example.template_arguments:
        context.append(json.dumps(example.template_arguments, sort_keys=True))
    return "\n".join(messages), "\n".join(context)


def _count_numeric_entries(batch: Any) -> int:
    """Return how many of a batch's entries are tensors, or mappings such as a tokenizer's output."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    entries = batch if isinstance(batch, list | tuple) else [batch]
    return sum(isinstance(entry, Tensor | Mapping) for entry in entries)
