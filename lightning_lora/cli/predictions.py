"""The file that the ``predict`` command writes."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_lora.core.files import finite_or_none, write_csv, write_text
from lightning_lora.core.text import counted
from lightning_lora.errors import InputError
from lightning_lora.runtime.console import print_paragraph
from lightning_lora.runtime.distributed import distributed_context
from lightning_lora.runtime.run_folder import run_folder


class PredictionWriter(Callback):
    """Writes every process's predictions in the order of the row ids, each with its row's file, line and text."""

    def __init__(self, output: str | None) -> None:
        self._path = None if output is None else Path(output).expanduser()
        self._predictions: list[dict[str, Any]] = []
        if self._path is not None and self._path.suffix.lower() not in (".jsonl", ".csv"):
            raise InputError(f"--output is {output!r}; name a .jsonl or a .csv file.")
        if self._path is not None and self._path.exists():
            raise InputError(f"--output is {output!r}, which exists. Name a new file.")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._predictions += outputs

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        path = self._path or run_folder(trainer) / "predictions.jsonl"
        by_rank = distributed_context(trainer).all_gather_object(self._predictions)
        if not trainer.is_global_zero:
            return
        rows = trainer.datamodule.rows("predict")  # type: ignore[attr-defined]
        records = []
        for prediction in sorted(chain.from_iterable(by_rank), key=lambda prediction: prediction["row"]):
            text = rows.describe(prediction["row"])
            records.append({**finite_or_none(prediction), "file": text.file, "line": text.line, **text.fields})
        if path.suffix.lower() == ".jsonl":
            write_text(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
        else:
            write_csv(path, [_flat(record) for record in records])
        print_paragraph(f"Wrote the predictions for {counted(len(records), 'row')} to {path}")


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """Fit a multi-label prediction into CSV: its classes share one cell, and each probability gets a column."""
    if "probabilities" not in record:
        return record
    flat = {name: value for name, value in record.items() if name != "probabilities"}
    flat["prediction"] = " | ".join(record["prediction"])
    return flat | {f"probability of {name}": value for name, value in record["probabilities"].items()}
