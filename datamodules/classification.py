"""The datamodule for classifiers, whose rows are texts or pairs of texts with a class, several classes or a number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lightning_lora.core.class_names import class_key
from lightning_lora.core.data_settings import DataSettings, has_multi_label_head, head_classes
from lightning_lora.datamodules.formatting.column_detection import detect_label_layout
from lightning_lora.datamodules.formatting.labels import Classes
from lightning_lora.datamodules.formatting.layouts import ColumnLayout
from lightning_lora.datamodules.formatting.table_scans import label_counts
from lightning_lora.datamodules.formatting.tasks import Task, find_task
from lightning_lora.datamodules.io import Table, TextUnit
from lightning_lora.datamodules.split_loader import ModelInfo, RowFormat, SplitLoader, TextOptions, resolve_option
from lightning_lora.datamodules.text import DataSource, TextDataModule
from lightning_lora.datamodules.tokenization.encoders import ClassifierEncoder, Encoder
from lightning_lora.errors import InputError


class ClassificationDataModule(TextDataModule):
    """Serves rows for a classifier. The classes are those that it was trained with, or else those of the training rows.

    The arguments give, in this order: the splits, their columns, how a row is read, and how rows are batched.

    Args:
        train: Training rows: a file, a list of files, a glob, a save_to_disk folder or a hub name. From Python, also a
            Dataset, a DataFrame or a list of dicts.
        validation: Validation rows, in any form that train takes, or the fraction of the training rows to hold out.
            They are also the default queries of influence scoring.
        test: Test rows, in any form that train takes.
        predict: Rows to predict, in any form that train takes. They need no label. By default the test rows.
        text_column: Name of the column with the texts, if it is not recognised automatically.
        text_pair_column: Name of the column with each pair's second text, if it is not recognised automatically.
        label_column: Name of the column with the labels, if it is not recognised automatically.
        group_column: Name of a column with each row's class or source, which the attribution metrics use.
        text_unit: How much of a plain text file makes one row. Such a file has no labels, and can serve as predict.
        regression: Whether the label is predicted as a number. By default as the adapter was trained; else true if the
            labels are numbers and not all whole.
        multi_label: Whether a row may have any number of classes, as a list or joined by commas, semicolons or bars.
            By default as the adapter was trained; else true if the labels are written in that way.
        special_tokens: Names of special tokens, such as [SEP], that are read as those tokens where a row contains them.
            Other names stay text, except those of tokens that you added to the tokenizer. By default the adapter's.
        max_length: Maximum number of tokens in a row. Longer rows are truncated. By default the adapter's, else 1024.
            The model's own limit applies if it is lower.
        batch_size: Number of rows in a batch, on each process.
        tokens_per_batch: Maximum number of tokens in a batch, padding included, on each process. It replaces
            batch_size.
        max_rows: Maximum number of training rows to use, taken from the start.
        tokenizer: A tokenizer, or its hub name or folder. By default the model's tokenizer.
        seed: Random seed for the order of the rows; by default the seed given to seed_everything, or 0. It also
            chooses the rows of a validation fraction; for that, the default is always 0.
    """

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
        options = TextOptions.from_arguments(
            {"train": train, "validation": validation, "test": test, "predict": predict},
            text_unit=text_unit,
            max_length=max_length,
            max_rows=max_rows,
            special_tokens=special_tokens,
            tokenizer=tokenizer,
            seed=seed,
        )
        row_format = ClassificationFormat(
            text_column=text_column,
            text_pair_column=text_pair_column,
            label_column=label_column,
            group_column=group_column,
            regression=regression,
            multi_label=multi_label,
        )
        super().__init__(options, row_format, batch_size=batch_size, tokens_per_batch=tokens_per_batch, seed=seed)


@dataclass(frozen=True, kw_only=True)
class ClassificationFormat(RowFormat):
    """The row format of ``ClassificationDataModule``, which documents the options."""

    datamodule_name = "ClassificationDataModule"
    model_kinds = ("classifier",)
    presets = "--config classify"
    # A query that is typed as options has a `prompt` and a `response`, which serve as the text and the label.
    typed_query_layout = ColumnLayout("text_label", {"text": "prompt", "label": "response"}, ())

    text_column: str | None
    text_pair_column: str | None
    label_column: str | None
    group_column: str | None
    regression: bool | None
    multi_label: bool | None

    def __post_init__(self) -> None:
        if self.regression and self.multi_label:
            raise InputError("data.multi_label is set together with data.regression, which has no classes. Drop one.")

    @property
    def named_columns(self) -> Mapping[str, str]:
        columns = {
            "text": self.text_column,
            "text_pair": self.text_pair_column,
            "label": self.label_column,
            "group": self.group_column,
        }
        return {role: name for role, name in columns.items() if name is not None}

    def detect_layout(self, table: Table, optional: Sequence[str]) -> ColumnLayout:
        return detect_label_layout(table, self.named_columns, optional)

    def adapt_layout(self, layout: ColumnLayout, trained_on: str | None, split: str) -> ColumnLayout:
        """Refuse pairs for a model that is trained on single texts, and the other way round."""
        if trained_on not in (None, layout.name):
            expected, found = ("pairs", "single texts") if trained_on == "pair_label" else ("single texts", "pairs")
            raise InputError(
                f"The {split} rows are {found} ({layout.origins}), and the model is trained on {expected}. "
                "Give them the training rows' columns."
            )
        return layout

    def build_encoder(self, model: ModelInfo, loader: SplitLoader) -> tuple[DataSettings, Encoder]:
        task = self._choose_task(model, loader)
        settings = DataSettings(
            max_length=model.max_length,
            labels=task.classes,
            regression=task.classes is None,
            multi_label=task.multi_label or None,  # A setting of `None` is left out of what is saved.
            special_tokens=model.special_tokens,
        )
        is_encoder_decoder = bool(model.config and model.config.is_encoder_decoder)
        return settings, ClassifierEncoder(model.tokenizer, settings, is_encoder_decoder)

    def _choose_task(self, model: ModelInfo, loader: SplitLoader) -> Task:
        """Return what the classifier is to predict.

        The first of these that settles it decides: the options, the settings that the model was trained with, the
        labels in the rows, and the classification head of the base model.
        """
        saved = model.saved
        saved_regression = False if saved.labels else saved.regression  # Named classes rule regression out.
        regression = resolve_option("regression", self.regression, saved_regression, default=None)
        multi_label = resolve_option("multi_label", self.multi_label, saved.multi_label, default=None)
        if regression:
            return Task(classes=None)
        if saved.labels:
            if multi_label is None:
                multi_label = _has_multi_label_rows(_label_columns(loader), saved.labels)
            return Task(saved.labels, multi_label)
        if label_columns := _label_columns(loader):
            return _task_from_labels(label_columns, regression, multi_label, model.config)
        return _task_from_head(loader, multi_label, model.config)


def _label_columns(loader: SplitLoader) -> list[tuple[Table, str]]:
    """Return the table and the label column of the first split that has labels.

    If training rows may still lack their labels, some classes may be missing from them, so every split that has labels
    is returned.
    """
    columns = []
    for split in loader.options.sources:
        if loader.reads_own_files_only and split in loader.per_process_splits:
            continue  # Each process would find other classes.
        if column := loader.layout(split).columns.get("label"):
            columns.append((loader.table(split), column))
    return columns if loader.keeps_unlabeled_rows else columns[:1]


def _has_multi_label_rows(label_columns: list[tuple[Table, str]], class_names: list[str]) -> bool:
    """Return whether any row has none or several of the given classes."""
    classes = Classes(class_names)
    names_of_labels = (
        classes.all_names(label) for table, column in label_columns for label in label_counts(table, column)
    )
    return any(len(names) != 1 and classes.has_all(names) for names in names_of_labels)


def _task_from_labels(
    label_columns: list[tuple[Table, str]],
    regression: bool | None,
    multi_label: bool | None,
    config: PreTrainedConfig | None,
) -> Task:
    """Infer the task from the labels.

    If the base model has a multi-label head with the same classes, the task is multi-label even if every row has one
    class, unless ``multi_label`` says otherwise.
    """
    base_classes = head_classes(config)
    task = find_task(label_columns, regression, multi_label, base_classes or [])
    if multi_label is None and base_classes is not None and has_multi_label_head(config):
        has_same_classes = list(map(class_key, task.classes or ())) == list(map(class_key, base_classes))
        return task._replace(multi_label=task.multi_label or has_same_classes)
    return task


def _task_from_head(loader: SplitLoader, multi_label: bool | None, config: PreTrainedConfig | None) -> Task:
    """Return the task of the base model's own head, for rows without labels."""
    base_classes = head_classes(config)
    if base_classes is None and "train" in loader.options.sources:
        is_federated = loader.reads_own_files_only
        reason = "Each process reads only its own files" if is_federated else "The rows have no labels yet"
        raise InputError(f"{reason}, so the classes are not known. Name them in model.labels.")
    if base_classes is None:
        raise InputError("The classes are not known. Set model.adapter to a trained classifier, or set data.train.")
    if len(base_classes) == 1:  # A head with one output predicts a number.
        return Task(classes=None)
    return Task(base_classes, has_multi_label_head(config) if multi_label is None else multi_label)
