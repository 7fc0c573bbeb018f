"""Texts, or pairs of texts, with a class, several classes or a number to predict."""

from collections.abc import Sequence

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings, ModelKind, class_key, has_multi_label_head, head_classes
from lightning_lora.datamodules.formatting.labels import Classes
from lightning_lora.datamodules.formatting.layouts import Layout, label_layout
from lightning_lora.datamodules.formatting.surveys import label_counts
from lightning_lora.datamodules.formatting.tasks import Task, find_task
from lightning_lora.datamodules.io import Table, TextUnit
from lightning_lora.datamodules.text import DataSource, TextDataModule
from lightning_lora.datamodules.tokenization.encoders import ClassifierEncoder, Encoder
from lightning_lora.errors import InputError


class ClassificationDataModule(TextDataModule):
    """Rows for a classifier. Its classes are those that it was trained with, else those of the training file.

    Args:
        train: A file, a list of files, a glob, a save_to_disk folder or a hub name. From Python, also a Dataset, a
            DataFrame or a list of dicts.
        validation: The same, or a fraction of the training rows to hold out. The default queries of influence scoring.
        test: The same, for testing.
        predict: The same, for predicting; these rows need no label. By default the test rows.
        text_column: The text's column, where it is not recognised.
        text_pair_column: The column of each pair's second text, where it is not recognised.
        label_column: The label's column, where it is not recognised.
        group_column: A column with each row's class or source, for the attribution metrics.
        text_unit: What makes a row of a plain text file, which can serve as predict.
        regression: Predict the label as a number. By default as the adapter was trained; else if the labels are
            numbers and not all whole.
        multi_label: Let a row have any number of classes, as a list or joined by commas, semicolons or bars. By
            default as the adapter was trained; else if the labels are written so.
        special_tokens: The special tokens whose names are read as those tokens in the rows' text, such as [SEP].
            Other names stay text, except those of tokens that you added to the tokenizer. By default the adapter's.
        max_length: Tokens per row. Longer rows are cut. By default the adapter's, else 1024. The model's own limit
            holds if it is lower.
        batch_size: Rows per batch, on each process.
        tokens_per_batch: Tokens per batch with its padding, on each process, instead of batch_size.
        max_rows: Use only this many rows of train, from the top.
        tokenizer: A tokenizer, or its name or folder. By default the model's.
        seed: Orders the rows; by default the one given to seed_everything, or 0. Also draws the validation
            fraction; by default 0.
    """

    _kinds = ("classifier",)
    _preset = "--config classify"
    _typed_layout = Layout("text_label", {"text": "prompt", "label": "response"}, ())

    def __init__(
        self,
        train: DataSource | None = None,
        validation: float | DataSource | None = None,
        test: DataSource | None = None,
        *,
        predict: DataSource | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        group_column: str | None = None,
        text_unit: TextUnit = "line",
        regression: bool | None = None,
        multi_label: bool | None = None,
        special_tokens: list[str] | None = None,
        max_length: int | None = None,
        batch_size: int = 8,
        tokens_per_batch: int | None = None,
        max_rows: int | None = None,
        tokenizer: str | PreTrainedTokenizerBase | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            {"train": train, "validation": validation, "test": test, "predict": predict},
            {"text": text_column, "text_pair": text_pair_column, "label": label_column, "group": group_column},
            text_unit=text_unit,
            max_length=max_length,
            special_tokens=special_tokens,
            batch_size=batch_size,
            tokens_per_batch=tokens_per_batch,
            max_rows=max_rows,
            tokenizer=tokenizer,
            seed=seed,
        )
        if regression and multi_label:
            raise InputError("data.multi_label is set together with data.regression, which has no classes. Drop one.")
        self.regression, self.multi_label = regression, multi_label

    def _recognize(self, table: Table, optional: Sequence[str]) -> Layout:
        return label_layout(table, self._columns, optional)

    def _reconciled(self, layout: Layout, trained_on: str | None, split: str) -> Layout:
        if trained_on not in (None, layout.name):
            theirs, ours = ("pairs", "single texts") if trained_on == "pair_label" else ("single texts", "pairs")
            raise InputError(
                f"The {split} rows are {ours} ({layout.origins}), and the model is trained on {theirs}. "
                "Give them the training rows' columns."
            )
        return layout

    def _settings(
        self,
        kind: ModelKind,
        config: PreTrainedConfig | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        saved: DataSettings,
    ) -> tuple[DataSettings, Encoder]:
        regression = self._chosen("regression", self.regression, False if saved.labels else saved.regression, None)
        multi_label = self._chosen("multi_label", self.multi_label, saved.multi_label, None)
        if regression:
            task = Task(None)
        elif saved.labels:
            task = Task(saved.labels, self._has_several(saved.labels) if multi_label is None else multi_label)
        else:
            task = self._task(regression, multi_label, config)
        settings = DataSettings(
            max_length=max_length,
            labels=task.classes,
            regression=task.classes is None,
            multi_label=task.multi_label or None,
            special_tokens=saved.special_tokens,
        )
        return settings, ClassifierEncoder(tokenizer, settings, bool(config and config.is_encoder_decoder))

    def _task(self, regression: bool | None, multi_label: bool | None, config: PreTrainedConfig | None) -> Task:
        """What the labels ask for; or, if there are none, what the base's own head predicts."""
        of_head, labelled = head_classes(config), self._labelled_columns()
        if labelled:
            task = find_task(labelled, regression, multi_label, of_head or [])
            is_for_head = of_head is not None and list(map(class_key, task.classes or ())) == list(
                map(class_key, of_head)
            )
            keeps_head = multi_label is None and is_for_head and has_multi_label_head(config)
            return task._replace(multi_label=task.multi_label or keeps_head)
        if of_head is None and "train" in self.sources:
            reason = "Each process reads only its own files" if self._is_apart else "The rows have no labels yet"
            raise InputError(f"{reason}, so the classes are not known. Name them in model.labels.")
        if of_head is None:
            raise InputError("The classes are not known. Set model.adapter to a trained classifier, or set data.train.")
        if len(of_head) == 1:
            return Task(None)
        return Task(of_head, has_multi_label_head(config) if multi_label is None else multi_label)

    def _has_several(self, classes: list[str]) -> bool:
        """Whether any row has other than one of the classes that the user named."""
        known = Classes(classes)
        labels = (label for table, column in self._labelled_columns() for label in label_counts(table, column))
        return any(len(names := known.all_names(label)) != 1 and known.has_all(names) for label in labels)

    @property
    def _is_apart(self) -> bool:
        return bool(self.per_process_splits) and self.trainer is not None and self.trainer.world_size > 1

    def _labelled_columns(self) -> list[tuple[Table, str]]:
        """The first split that has labels, with their column. A pool may lack some, so then all splits count."""
        tables = (
            (self._table(split), split)
            for split in self.sources
            if not (self._is_apart and split in self.per_process_splits)
        )
        labelled = [
            (table, name) for table, split in tables if (name := self._layout(table, split).columns.get("label"))
        ]
        return labelled if self._is_pool else labelled[:1]
