"""Adds a sample of today's stored formats: `python -m tests.samples.make NAME`. Old samples stay as they are.

A sample has the folders `NAME`, `supplement_NAME`, `audit_NAME`, `defaults_NAME`, `sites_NAME` and `preference_NAME`.
Whichever is missing is made.
"""

import contextlib
import csv
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import openpyxl
from lightning.pytorch.callbacks import LambdaCallback

from lightning_lora import CATLanguageModel, DenseLanguageModel, Distiller, LoRAClassifier, LoRAPreferenceLM
from lightning_lora.callbacks import ActiveLearning, DataAudit, FederatedRounds, GradientCapture, InfluenceScoring
from lightning_lora.datamodules import DistillationDataModule, PreferenceDataModule, PromptDataModule, TokenDataModule
from tests.helpers import federations, runs, tiny
from tests.helpers.audited_runs import write_review
from tests.helpers.generated_rows import labelled_records

SAMPLES = Path(__file__).parent


def save_once(trainer, *_):
    if trainer.global_step == 1:
        trainer.save_checkpoint("mid_epoch.ckpt")


@contextlib.contextmanager
def among_inputs():
    """Work in a scratch folder that has a copy of `inputs`."""
    # A module makes its base's path absolute, and a sample must hold no machine's path.
    relative = mock.patch("lightning_lora.models.builder.absolute_if_local", str)
    teachers = mock.patch("lightning_lora.distillation.teacher.absolute_if_local", str)
    tokenizers = mock.patch("lightning_lora.modules.transformers_module.absolute_if_local", str)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), relative, teachers, tokenizers:
        shutil.copytree(SAMPLES / "inputs", ".", dirs_exist_ok=True)
        yield


def make(name):
    with among_inputs():
        callbacks = [LambdaCallback(on_train_batch_end=save_once), GradientCapture(), InfluenceScoring()]
        trainer = tiny.trainer(".", accelerator="cpu", callbacks=callbacks)
        module = tiny.module("base", {"r": 2})
        trainer.fit(module, PromptDataModule("train.jsonl", "validation.jsonl", batch_size=2))
        shutil.copytree("version_0", SAMPLES / name)
        shutil.copy("mid_epoch.ckpt", SAMPLES / name)

        classifier, data = tiny.module("base", {"r": 2}, LoRAClassifier), tiny.classification_data("train.jsonl")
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


def make_supplement(name):
    """Step gradients, TracIn's stores, labels from people, and a run on a workbook with its retraining check."""
    with among_inputs():
        for callback, kept in (
            (GradientCapture(during_training=True), "step_gradients"),
            (InfluenceScoring(["tracin", "tracin_adam"], snapshots=2), "tracin"),
        ):
            trainer = tiny.trainer(kept, accelerator="cpu", callbacks=[callback])
            trainer.fit(
                tiny.module("base", {"r": 2}), PromptDataModule("train.jsonl", "validation.jsonl", batch_size=2)
            )
        shutil.copytree("step_gradients/version_0/step_gradients", SAMPLES / name / "step_gradients")
        shutil.copytree("tracin/version_0", SAMPLES / name / "tracin", ignore=shutil.ignore_patterns("*.html"))
        save_annotated_pool(SAMPLES / name / "annotated")
        save_workbook_run(SAMPLES / name / "workbook")
        save_added_token_run(SAMPLES / name / "added_token")


def save_added_token_run(folder):
    """A checkpoint on a tied base, whose embeddings are trained whole and have an added token."""
    folder.mkdir()
    tiny.save_model("tied", tie_word_embeddings=True, hidden_size=4, intermediate_size=4, num_hidden_layers=1)
    (tokenizer := tiny.tokenizer()).add_tokens(["k?"])
    tokenizer.save_pretrained("tied_tokenizer")
    module = tiny.module("tied", {"r": 2, "modules_to_save": ["embed_tokens"]})
    trainer = tiny.trainer("added_token", accelerator="cpu")
    trainer.fit(module, PromptDataModule("train.jsonl", "validation.jsonl", tokenizer="tied_tokenizer"))
    trainer.save_checkpoint(folder / "last.ckpt")
    shutil.copy("added_token/version_0/metrics.json", folder)
    for name in ("tied", "tied_tokenizer"):
        shutil.copytree(name, folder / name)


def save_annotated_pool(folder):
    """A pool with no responses, after people have written those of its first round."""
    records = [json.loads(line) for line in Path("train.jsonl").read_text().splitlines()]
    pool = tiny.write_jsonl(Path("pool.jsonl"), [{"prompt": record["prompt"]} for record in records])

    def fit(**options):
        learning = ActiveLearning("random", 2, 2, 2, 1, **options)
        trainer = tiny.trainer("annotated", accelerator="cpu", callbacks=[learning])
        trainer.fit(tiny.module("base", {"r": 2}), PromptDataModule(pool))

    fit()
    with Path("annotated/version_0/selection/to_label_1.csv").open(encoding="utf-8-sig", newline="") as file:
        asked = [int(line["row"]) for line in csv.DictReader(file)]
    answers = [{"row": row, "response": records[row]["response"]} for row in asked]
    fit(labels=tiny.write_jsonl(Path("answers.jsonl"), answers))
    shutil.copytree("annotated/version_1/selection", folder / "selection", ignore=shutil.ignore_patterns("*.png"))
    shutil.copy(pool, folder)


def save_workbook_run(folder):
    """The workbook has formatted cells, an error and a total, which versions may read differently."""
    book = openpyxl.Workbook()
    rows = [("k?", 0.2), ("l?", 0.255), ("m?", True), ("n?", "#N/A"), ("o?", 1.5), ("p?", 0.1), ("Total", 2.055)]
    for row in [("prompt", "response"), *rows]:
        book.active.append(row)
    for cell in book.active["B"]:
        cell.number_format = "0%"
    book.save("train.xlsx")
    options = "--model.model_name_or_path=base --model.lora.r=2 --data.train=train.xlsx --data.test=train.jsonl"
    options += (
        " --data.validation=validation.jsonl --influence.flag=2 --influence.storage=none --model.max_new_tokens=1"
    )
    options += " --trainer.max_epochs=1 --trainer.accelerator=cpu --trainer.enable_progress_bar=false"
    runs.command("fit", "--config=finetune", "--config=influence", *options.split())
    runs.command("retrain", runs.FIRST_RUN)
    unwanted = shutil.ignore_patterns("events.*", "hparams.yaml", "checkpoints", "lightning_logs", "*.html")
    shutil.copytree(runs.FIRST_RUN, folder / "run", ignore=unwanted)
    config = folder / "run/config.yaml"
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    shutil.copy("train.xlsx", folder)


def make_audit(name):
    """An audit of labelled rows, a review of it, and the retraining check of its repair."""
    with among_inputs():
        records = labelled_records(96, wrong_rows=[4, 21])
        tiny.write_jsonl(Path("labelled.jsonl"), [*records, records[0]])
        tiny.write_jsonl(Path("test.jsonl"), records[7:10])
        options = "--model.model_name_or_path=base --trainer.max_epochs=1 --trainer.accelerator=cpu"
        runs.command("audit", "--data.train=labelled.jsonl", "--data.test=test.jsonl", *options.split())
        write_review("review.json", {4: "keep", 5: "a", 6: "drop"}, runs.FIRST_RUN)
        runs.command("retrain", runs.FIRST_RUN, "--seeds=2")
        unwanted = shutil.ignore_patterns("events.*", "hparams.yaml", "lightning_logs", "*.html")
        shutil.copytree(runs.FIRST_RUN, SAMPLES / name / "run", ignore=unwanted)
        for file in (SAMPLES / name / "run/config.yaml", SAMPLES / name / "run/retraining/check.json"):
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
        for file in ("labelled.jsonl", "test.jsonl", "review.json"):
            shutil.copy(file, SAMPLES / name)


def make_defaults(name):
    """A CAT of the improved variant, and a round of the default aggregator, each with the end of its run."""
    with among_inputs():
        module = CATLanguageModel(
            context=16, layers=1, width=4, heads=1, mlp_width=4, chunk_sizes=[2, 4], compressor_mlp_width=4
        )
        trainer = tiny.trainer("cat", accelerator="cpu", callbacks=[LambdaCallback(on_train_batch_end=save_once)])
        trainer.fit(module, TokenDataModule("train.jsonl", 0, batch_size=1))
        module.export(SAMPLES / name / "cat")
        shutil.copy("mid_epoch.ckpt", SAMPLES / name / "cat")
        for rounds in (1, 2):
            trainer = tiny.trainer("rounds", accelerator="cpu", callbacks=[FederatedRounds("clustered", 2, rounds)])
            trainer.fit(tiny.module("base", {"r": 2}), PromptDataModule("train.jsonl"))
        shutil.copy("rounds/version_0/federated/round.ckpt", SAMPLES / name)
        shutil.copy("rounds/version_1/adapter/adapter_model.safetensors", SAMPLES / name)


def make_sites(name):
    """A private federation, without its private keys, whose coordinator stopped at the start of round 2."""
    with among_inputs(), mock.patch("lightning_lora.sites.configs._absolute", lambda path: path):
        Path("rows").mkdir()
        for site in federations.SITES:
            shutil.copy("train.jsonl", f"rows/{site}.jsonl")
        federations.deploy("--config=private", "--model.lora.r=2")
        grid = federations.LocalGrid()
        stop = federations.stopping_after("lyon", round_=1)
        grid.intercept = lambda site, message, answer: stop(site, message, lambda: None) or answer()
        with contextlib.suppress(ConnectionError):
            grid.coordinate()
        unwanted = shutil.ignore_patterns("*.key", "*.md", "*.png", "events.*", "hparams.yaml", "checkpoints")
        for folder in ("federation", "rows"):
            shutil.copytree(folder, SAMPLES / name / folder, ignore=unwanted)


def make_preference(name):
    """Preference tuning that starts from an adapter, with a checkpoint from its middle and an audit of its pairs."""
    with among_inputs():
        tiny.built_module("base", {"r": 2}).export("start")
        pairs = tiny.graded_pairs(40)
        pairs[3] |= {"chosen": pairs[3]["rejected"], "rejected": pairs[3]["chosen"]}
        tiny.write_jsonl(Path("pairs.jsonl"), pairs)
        callbacks = [LambdaCallback(on_train_batch_end=save_once), DataAudit()]
        module = LoRAPreferenceLM(adapter="start", learning_rate=0.01, beta=0.3)
        trainer = tiny.trainer(".", accelerator="cpu", callbacks=callbacks)
        trainer.fit(module, PreferenceDataModule("pairs.jsonl", 0.1, batch_size=16))
        unwanted = shutil.ignore_patterns("*.html", "tokenizer*")
        shutil.copytree("version_0", SAMPLES / name / "run", ignore=unwanted)
        shutil.copytree("start", SAMPLES / name / "start", ignore=unwanted)
        for file in ("pairs.jsonl", "mid_epoch.ckpt"):
            shutil.copy(file, SAMPLES / name)


if __name__ == "__main__":
    for prefix, maker in (
        ("", make),
        ("supplement_", make_supplement),
        ("audit_", make_audit),
        ("defaults_", make_defaults),
        ("sites_", make_sites),
        ("preference_", make_preference),
    ):
        folder_name = prefix + sys.argv[1]
        if not (SAMPLES / folder_name).exists():
            maker(folder_name)
