"""Getting the texts and labels that an audit needs, from this package's datamodules or from a user's own batches."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from lightning_lora.audit.result import Task
from lightning_lora.audit.rows import AuditedRows
from lightning_lora.callbacks.audit.replies import split_dialogues
from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.datamodules.batching.dataset_rows import JoinedRows
from lightning_lora.datamodules.requirements import data_requirements
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError
from lightning_lora.gradients.collection import probe_batch, row_values

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_ROWS_AT_ONCE = 256
_MAX_CLASSES = 5000


def rows_to_audit(runner: LightningRunner) -> Rows:
    """Return the training rows, together with any validation rows that were split off from them."""
    train = runner.train
    validation = runner.validation
    if isinstance(train, TokenizedRows) and isinstance(validation, TokenizedRows) and train.held_out:
        return train.joined_with(validation)
    return train


def read_rows(runner: LightningRunner, source: Rows) -> AuditedRows:
    """Return what the audit is to know of the rows that :func:`rows_to_audit` gave. All ranks must call this."""
    task, classes = _find_task(runner, source)
    rows = read_answers(runner, source, task, classes)
    evaluation = {"validation": runner.validation}
    if isinstance(runner.datamodule, RowDataModule):
        evaluation["test"] = runner.datamodule.splits.get("test")
    held_out = set(source.ids).difference(runner.train.ids)
    if held_out:
        del evaluation["validation"]
    texts_by_split = {}
    for split, split_rows in evaluation.items():
        if split_rows is not None:
            texts = _describe_all(runner, split_rows, task)
            texts_by_split[split] = {row: texts[row] for row in split_rows.ids}
    return replace(
        rows,
        held_out=held_out,
        evaluation=texts_by_split,
        may_lack_answers=data_requirements(runner.trainer).keep_unlabeled_rows,
    )


def read_answers(runner: LightningRunner, source: Rows, task: Task, classes: Sequence[str]) -> AuditedRows:
    """Return the texts and labels of any rows whose task is known. ``classes`` is empty if they have no names."""
    ids = list(source.ids)
    texts = _describe_all(runner, source, task)
    if task in ("replies", "unlabeled"):
        return AuditedRows(task, texts, ids, source.input_fingerprint)

    labels = _read_labels(runner, source)
    # A user's own batches may mark a row that has no label with NaN or with a negative class.
    has_label = labels >= 0 if task == "classes" else labels.isfinite().view(len(ids), -1).all(1)
    ids = np.asarray(ids)[has_label.numpy()].tolist()
    labels = labels[has_label].long() if task == "classes" else labels[has_label]
    count = int(labels.max()) + 1 if task == "classes" and ids else labels.shape[-1] * (task == "multi_label")
    if not ids or count > _MAX_CLASSES:
        return AuditedRows("unlabeled", texts, list(source.ids), source.input_fingerprint)
    names = [*classes, *map(str, range(len(classes), count))]
    rows = AuditedRows(task, texts, ids, source.input_fingerprint, labels, names)
    for index, row in enumerate(ids):
        if "label" not in texts[row].fields:
            texts[row] = replace(texts[row], fields={**texts[row].fields, "label": rows.answer(index)})
    return rows


def _find_task(runner: LightningRunner, source: Rows) -> tuple[Task, Sequence[str]]:
    """Return what the rows' answers are, and the names of their classes if those are known."""
    if isinstance(source, TokenizedRows):
        settings = source.settings
        if settings.labels:
            return "multi_label" if settings.multi_label else "classes", settings.labels
        if settings.regression:
            return "scores", ()
        return "unlabeled" if source.layout.name == "text" else "replies", ()

    batch = probe_batch(runner, source)
    if runner.is_language_model:
        has_replies = runner.tokenizer is not None and any(split_dialogues(batch, runner.adapter.is_encoder_decoder))
        return "replies" if has_replies else "unlabeled", ()
    labels = _labels_in(batch)
    model = runner.adapter.hf_model
    names = {} if model is None else model.config.id2label or {}
    classes = [str(name).removeprefix("LABEL_") for _, name in sorted(names.items())]
    if labels is None:
        return "unlabeled", ()
    if labels.ndim == 1:
        return ("scores", ()) if labels.is_floating_point() else ("classes", classes)
    is_indicator = labels.ndim == 2 and labels.is_floating_point() and bool(((labels == 0) | (labels == 1)).all())
    return ("multi_label", classes[: labels.shape[1]]) if is_indicator else ("unlabeled", ())


def _labels_in(batch: Any) -> Tensor | None:
    """Return a batch's entry with a usual name for labels, or the last of a sequence such as ``(inputs, labels)``."""
    labels = None
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
    elif isinstance(batch, list | tuple) and len(batch) > 1:
        labels = batch[-1]
    if not isinstance(labels, Tensor) or not labels.ndim:
        return None
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def _read_labels(runner: LightningRunner, source: Rows) -> Tensor:
    def measure(_ids: Sequence[int], batch: Any) -> list[Tensor]:
        labels = _labels_in(batch)
        if labels is None:
            raise InputError("A batch of the rows to audit has no labels, and others have. Give every row its label.")
        return [labels]

    return row_values(runner, source, source.ids, measure)[0]


def _describe_all(runner: LightningRunner, source: Rows, task: Task) -> list[RowText]:
    """Return the text of every row of a source by id, even of a row that is not trained on."""
    ids: Sequence[int] = range(len(source.table)) if isinstance(source, TokenizedRows) else source.ids
    texts = [RowText()] * max(ids[-1] + 1, getattr(source, "span", 0))
    for row in ids:
        with suppress(InputError):  # A row beyond data.max_rows has never been checked, and may be malformed.
            texts[row] = source.describe(row)
    if task != "replies" or "response" in texts[source.ids[0]].fields:
        return texts

    # A user's own rows may be only tokens, of which the labels mark the reply.
    decode = runner.tokenizer.decode
    for loader_ids in source.by_loader(ids) if isinstance(source, JoinedRows) else [ids]:
        for start in range(0, len(loader_ids), _ROWS_AT_ONCE):
            batch_ids = loader_ids[start : start + _ROWS_AT_ONCE]
            dialogues = split_dialogues(runner.load(source, batch_ids), runner.adapter.is_encoder_decoder)
            for row, dialogue in zip(batch_ids, dialogues, strict=False):
                parts = zip(("prompt", "response"), dialogue or ([], []), strict=True)
                fields = {name: decode(tokens, skip_special_tokens=True) for name, tokens in parts}
                texts[row] = replace(texts[row], fields=fields)
    return texts
