"""Texts, or pairs of texts, with a class or a number to predict."""

from collections.abc import Sequence

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lightning_lora.datamodules.encoders import ClassifierEncoder, Encoder
from lightning_lora.datamodules.labels import find_classes
from lightning_lora.datamodules.layouts import Layout, label_layout
from lightning_lora.datamodules.readers import Table, TextUnit
from lightning_lora.datamodules.text import Source, TextDataModule
from lightning_lora.errors import InputError
from lightning_lora.text_model import DataSettings, Kind, head_classes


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
        train: Source | None = None,
        validation: float | Source | None = None,
        test: Source | None = None,
        *,
        predict: Source | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        group_column: str | None = None,
        text_unit: TextUnit = "line",
        regression: bool | None = None,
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
            batch_size=batch_size,
            tokens_per_batch=tokens_per_batch,
            max_rows=max_rows,
            tokenizer=tokenizer,
            seed=seed,
        )
        self.regression = regression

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
        kind: Kind,
        config: PreTrainedConfig | None,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        saved: DataSettings,
    ) -> tuple[DataSettings, Encoder]:
        regression = self._chosen("regression", self.regression, False if saved.labels else saved.regression, None)
        classes = None if regression else saved.labels or self._classes(regression, head_classes(config))
        settings = DataSettings(max_length=max_length, labels=classes, regression=classes is None)
        return settings, ClassifierEncoder(tokenizer, max_length, classes, bool(config and config.is_encoder_decoder))

    def _classes(self, regression: bool | None, of_head: list[str] | None) -> list[str] | None:
        """Those of the first split that has labels; else the head's. A pool may lack some, so then all splits count."""
        is_apart = self.private and self.trainer is not None and self.trainer.world_size > 1
        tables = ((self._table(split), split) for split in self.sources if not (is_apart and split in self.private))
        labelled = [
            (table, name) for table, split in tables if (name := self._layout(table, split).columns.get("label"))
        ]
        if labelled:
            labelled = labelled if self._is_pool else labelled[:1]
            # A workbook's exact numbers decide on regression, and classes are named as the sheet shows them.
            exact = [(table.with_numbers(column), column) for table, column in labelled]
            classes = find_classes(exact, regression, of_head or [])
            return classes if classes is None or exact == labelled else find_classes(labelled, False, of_head or [])
        if of_head is None and "train" in self.sources:
            reason = "Each process reads only its own files" if is_apart else "The rows have no labels yet"
            raise InputError(f"{reason}, so the classes are not known. Name them in model.labels.")
        if of_head is None:
            raise InputError("The classes are not known. Set model.adapter to a trained classifier, or set data.train.")
        return of_head if len(of_head) > 1 else None
