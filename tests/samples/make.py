"""Adds a sample of today's stored formats: `python -m tests.samples.make NAME`. Old samples stay as they are."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from lightning.pytorch.callbacks import LambdaCallback

from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.datamodules import PromptDataModule
from tests import tiny

SAMPLES = Path(__file__).parent


def save_once(trainer, *_):
    if trainer.global_step == 1:
        trainer.save_checkpoint("mid_epoch.ckpt")


def make(name):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copytree(SAMPLES / "inputs", ".", dirs_exist_ok=True)
        callbacks = [LambdaCallback(on_train_batch_end=save_once), GradientCapture(), InfluenceScoring()]
        trainer = tiny.trainer(".", accelerator="cpu", callbacks=callbacks)
        module = tiny.module("base", {"r": 2})
        # The module has made the base's path absolute, and a sample must hold no machine's path.
        module.model_name_or_path = module.hparams["model_name_or_path"] = "base"
        trainer.fit(module, PromptDataModule("train.jsonl", "validation.jsonl", batch_size=2))
        shutil.copytree("version_0", SAMPLES / name)
        shutil.copy("mid_epoch.ckpt", SAMPLES / name)


if __name__ == "__main__":
    make(sys.argv[1])
