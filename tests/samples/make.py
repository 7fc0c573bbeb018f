"""Adds a sample of today's stored formats: `python -m tests.samples.make NAME`. Old samples stay as they are."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from lightning.pytorch.callbacks import LambdaCallback

from lightning_lora import CATLanguageModel, DenseLanguageModel, Distiller, LoRAClassifier
from lightning_lora.callbacks import ActiveLearning, FederatedRounds, GradientCapture, InfluenceScoring
from lightning_lora.datamodules import DistillationDataModule, PromptDataModule, TokenDataModule
from tests import runs, tiny

SAMPLES = Path(__file__).parent


def save_once(trainer, *_):
    if trainer.global_step == 1:
        trainer.save_checkpoint("mid_epoch.ckpt")


def make(name):
    # A module makes its base's path absolute, and a sample must hold no machine's path.
    relative = mock.patch("lightning_lora.modules.recipe.absolute_if_local", str)
    teachers = mock.patch("lightning_lora.modules.teacher.absolute_if_local", str)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), relative, teachers:
        shutil.copytree(SAMPLES / "inputs", ".", dirs_exist_ok=True)
        callbacks = [LambdaCallback(on_train_batch_end=save_once), GradientCapture(), InfluenceScoring()]
        trainer = tiny.trainer(".", accelerator="cpu", callbacks=callbacks)
        module = tiny.module("base", {"r": 2})
        trainer.fit(module, PromptDataModule("train.jsonl", "validation.jsonl", batch_size=2))
        shutil.copytree("version_0", SAMPLES / name)
        shutil.copy("mid_epoch.ckpt", SAMPLES / name)

        classifier, data = tiny.module("base", {"r": 2}, LoRAClassifier), tiny.LABELLED("train.jsonl")
        tiny.trainer(".", accelerator="cpu").fit(classifier, data)
        classifier.export(SAMPLES / name / "classifier_adapter")
        classifier.export(SAMPLES / name / "classifier_model", merge=True)

        learning = ActiveLearning("s2l", 1, 2, 1, 1, proxy_epochs=1, snapshots=1)
        tiny.trainer(".", accelerator="cpu", callbacks=[learning]).fit(
            tiny.module("base", {"r": 2}), PromptDataModule("train.jsonl")
        )
        shutil.copytree(
            "version_2/selection", SAMPLES / name / "selection", ignore=shutil.ignore_patterns("proxy", "*.png")
        )

        rounds = FederatedRounds("fedhft", 3, 1, clusters=2, warmup_rounds=0, keep_ratios=0.5)
        tiny.trainer(".", accelerator="cpu", callbacks=[rounds]).fit(
            tiny.module("base", {"r": 2}), PromptDataModule("train.jsonl")
        )
        unwanted = shutil.ignore_patterns("*.png", "cluster_0", "tokenizer*")
        shutil.copytree("version_3/federated", SAMPLES / name / "federated", ignore=unwanted)

        DistillationDataModule("train.jsonl", "validation.jsonl", tokenizer="base", max_length=32).write_tokens(
            "tokens"
        )
        for schedule, sampling in (("distillm", {"student_share": 1}), ("distillm2", {"skew_curriculum": True})):
            options = {"teacher": "base", "schedule": schedule, "sampling": sampling, "max_new_tokens": 3}
            trainer = tiny.trainer(".", accelerator="cpu", callbacks=callbacks[:1])
            trainer.fit(
                tiny.module("base", {"r": 2}, Distiller, **options), DistillationDataModule("tokens", batch_size=2)
            )
            shutil.copy("mid_epoch.ckpt", SAMPLES / name / f"{schedule}.ckpt")
        shutil.copytree("tokens", SAMPLES / name / "tokens")

        for cls, sizes in (
            (CATLanguageModel, {"chunk_sizes": [2, 4], "compressor_mlp_width": 4}),
            (DenseLanguageModel, {}),
        ):
            module, folder = (
                cls(context=16, layers=1, width=4, heads=1, mlp_width=4, **sizes),
                SAMPLES / name / cls.__name__,
            )
            trainer = tiny.trainer(".", accelerator="cpu", callbacks=callbacks[:1])
            trainer.fit(module, TokenDataModule("train.jsonl", 0, batch_size=1))
            module.export(folder)
            shutil.copy("mid_epoch.ckpt", folder)

        save_configs(SAMPLES / name / "configs")


def save_configs(folder):
    """The config.yaml of each kind of run, which names every option."""
    folder.mkdir()
    with contextlib.chdir(runs.prepare(Path("runs"))):
        for number, kind in enumerate(runs.RUNS):
            runs.command(*runs.fit_arguments(kind))
            text = Path(f"lightning_logs/version_{number}/config.yaml").read_text().replace(f"{Path.cwd()}/", "")
            (folder / f"{kind.lower().replace(' ', '_')}.yaml").write_text(text)


if __name__ == "__main__":
    make(sys.argv[1])
