"""What is made from a private file is private."""

import gc
import os
import stat
from pathlib import Path

import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import InfluenceScoring
from lightning_lora.core.files import write_text
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule
from lightning_lora.datamodules.io import read_table, write_rows
from tests.helpers import tiny


@pytest.fixture
def source(tmp_path):
    before = os.umask(0o022)
    yield Path(tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.records(3)))
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("given", "expected"), [(0o600, 0o600), (0o400, 0o600), (0o640, 0o640), (0o666, 0o644)])
def test_a_filtered_file_is_no_more_readable_than_its_source(source, given, expected):
    source.chmod(given)
    write_rows(source, bool, output := source.with_name("kept.jsonl"))
    assert mode(output) == expected


def test_the_restriction_ends_with_the_use_of_the_source(source):
    source.chmod(0o600)
    table = read_table(source, "data.train")
    write_text(during := source.with_name("during.txt"), table.name)
    del table
    write_text(after := source.with_name("after.txt"), "")
    assert (mode(during), mode(after)) == (0o600, 0o644)


def test_a_runs_reports_and_tensorboard_text_are_private(source, base, tmp_path):
    source.chmod(0o600)
    logger = TensorBoardLogger(tmp_path, "run")
    trainer = tiny.trainer(tmp_path, logger=logger, callbacks=[InfluenceScoring("dot")])
    trainer.validate(tiny.module(base, max_new_tokens=1), PromptDataModule(source, tiny.records(2)), verbose=False)
    files = [path for path in tmp_path.glob("run/**/*") if path.is_file()]
    assert {"report.html", "rows.csv", "events.out"} <= {path.name.partition(".tfevents")[0] for path in files}
    assert set(map(mode, files)) == {0o600}
    del trainer
    gc.collect()  # Other tests must not find the source open.


def test_the_logged_names_of_a_private_files_classes_are_private(source, base, tmp_path):
    tiny.write_jsonl(source, [{"text": "a", "label": label} for label in ("flu", "gout")])
    source.chmod(0o600)
    module, data = tiny.module(base, cls=LoRAClassifier), ClassificationDataModule(source, predict=source)
    for command in ("fit", "predict"):
        trainer = tiny.trainer(tmp_path, logger=TensorBoardLogger(tmp_path, command))
        getattr(trainer, command)(module, datamodule=data)
        files = [path for path in tmp_path.glob(f"{command}/*/*") if path.is_file() and b"gout" in path.read_bytes()]
        assert len(files) == 2
        assert set(map(mode, files)) == {0o600}
    del trainer, module, data
    gc.collect()
