"""Two ranks, replicated or sharded, against one process."""

import json
import re
from datetime import timedelta
from functools import partial

import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoConfig

from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.cli.predictions import PredictionWriter
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError
from lightning_lora.influence.registry import gradient_estimators
from tests.helpers import tiny
from tests.helpers.processes import on_two_ranks
from tests.helpers.reference import assert_near

TIMEOUT = timedelta(seconds=60)


def trainer_for(kind, folder, **options):
    strategies = {
        "one": lambda: "auto",
        "ddp": lambda: DDPStrategy(timeout=TIMEOUT),
        "fsdp2": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False, timeout=TIMEOUT),
        "fsdp2 with sharded checkpoints": lambda: ModelParallelStrategy(2, 1, timeout=TIMEOUT),
        "tensor": lambda: ModelParallelStrategy(1, 2, timeout=TIMEOUT),
    }
    devices = 1 if kind == "one" else 2
    return tiny.trainer(folder, accelerator="cpu", devices=devices, strategy=strategies[kind](), **options)


def fit(kind, folder, base, train, validation, scoring=False, checkpoint=None):
    """Updates of four rows. Of 21 rows, the last update leaves one rank idle."""

    def check_sharding(trainer, module):
        frozen = [p for name, p in module.named_parameters() if "base_layer" in name]
        assert {isinstance(parameter, DTensor) for parameter in frozen} == {kind.startswith("fsdp2")}

    callbacks = [ModelCheckpoint(folder, "{epoch}", save_top_k=-1), LambdaCallback(on_fit_start=check_sharding)]
    callbacks += [InfluenceScoring(every_n_epochs=1)] if scoring else []
    trainer = trainer_for(
        kind, folder, max_epochs=2, callbacks=callbacks, enable_checkpointing=True, gradient_clip_val=1
    )
    data = PromptDataModule(train, validation, batch_size=4 // trainer.world_size)
    trainer.fit(tiny.module(base), data, ckpt_path=checkpoint)


def score(kind, folder, base, train, validation, tokens_per_batch, lora):
    callbacks = [
        GradientCapture(),
        InfluenceScoring([*gradient_estimators(), "repsim", "lexical"], tokens_per_batch=tokens_per_batch),
    ]
    data = PromptDataModule(train, validation, batch_size=2, group_column="kind")
    trainer_for(kind, folder, callbacks=callbacks).validate(tiny.module(base, lora), data, verbose=False)


def every_loop(strategy, folder, kind, train, validation):
    """With activation checkpointing, and no dropout, which ranks draw apart."""
    answers = {} if kind.preset == "classify" else {"answer_metrics": True, "max_new_tokens": 4}
    module = tiny.module(kind.base, cls=kind.module, activation_checkpointing=True, learning_rate=0.01, **answers)
    trainer = trainer_for(strategy, folder, callbacks=[InfluenceScoring("ekfac"), PredictionWriter(None)])
    data = kind.data(train, validation, validation, batch_size=4 // trainer.world_size)
    trainer.fit(module, data)
    trainer.predict(module, data)


def adapter(folder):
    return load_file(folder / "version_0/adapter/adapter_model.safetensors")


def metrics(folder):
    return json.loads((folder / "version_0/metrics.json").read_text())


def explained_rows(folder):
    """The markup of each row whose tokens the report shades."""
    page = (folder / "version_0/influence/report.html").read_text()
    return re.findall(r'<dl class="fields tokens">.*?</dl>', page, re.DOTALL)


def gradients(folder):
    return tiny.saved_gradients(folder / "version_0/gradients")


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "fsdp2 with sharded checkpoints"])
def test_training_equals_one_process_with_scoring_and_after_resuming(base, train_file, validation_file, tmp_path, kind):
    files = base, train_file, validation_file
    fit("one", tmp_path / "one", *files)
    on_two_ranks(fit, kind, tmp_path / "two", *files)
    assert_near(adapter(tmp_path / "two"), adapter(tmp_path / "one"))
    assert metrics(tmp_path / "two") == pytest.approx(metrics(tmp_path / "one"), rel=1e-4)

    on_two_ranks(fit, kind, tmp_path / "scored", *files, True)
    assert_near(adapter(tmp_path / "scored"), adapter(tmp_path / "two"), 0)
    on_two_ranks(fit, kind, tmp_path / "resumed", *files, False, tmp_path / "two" / "epoch=0.ckpt")
    assert_near(adapter(tmp_path / "resumed"), adapter(tmp_path / "two"), 0)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("architecture", "tokens_per_batch", "lora"),
    [("llama", 40, None), ("gpt2", 10_000, None), ("llama", 40, {"use_dora": True})],
    ids=["many batches", "one rank has no row", "one row at a time"],
)
def test_scores_equal_one_process(
    bases, train_file, validation_file, tmp_path, kind, architecture, tokens_per_batch, lora
):
    one, two = tmp_path / "one", tmp_path / "two"
    arguments = bases[architecture], train_file, validation_file, tokens_per_batch, lora
    score("one", one, *arguments)
    on_two_ranks(score, kind, two, *arguments)
    assert gradients(two)["rows"].tolist() == list(range(21))
    assert_near(gradients(two), gradients(one), 1e-5)
    for estimator in ("", *gradient_estimators()[1:], "repsim", "lexical"):
        found, expected = (
            load_file(run / "version_0/influence" / estimator / "scores.safetensors") for run in (two, one)
        )
        assert_near(found, expected)
    assert metrics(two) == pytest.approx(metrics(one), abs=1e-5)
    assert explained_rows(two) == explained_rows(one) != []


def test_each_kind_trains_measures_scores_and_predicts_as_in_one_process(kind, train_file, validation_file, tmp_path):
    dropouts = ("dropout_rate", "hidden_dropout_prob", "attention_probs_dropout_prob")
    base = tiny.save_model(
        tmp_path / "base", AutoConfig.from_pretrained(kind.base).model_type, **dict.fromkeys(dropouts, 0.0)
    )
    arguments, one = (kind._replace(base=base), train_file, validation_file), tmp_path / "one"
    every_loop("one", one, *arguments)
    for strategy in ("ddp", "fsdp2"):
        on_two_ranks(every_loop, strategy, two := tmp_path / strategy, *arguments)
        assert_near(adapter(two), adapter(one), 1e-3)
        assert metrics(two) == pytest.approx(metrics(one), rel=1e-3)
        assert_near(*(load_file(run / "version_0/influence/scores.safetensors") for run in (two, one)), 1e-2)
        found, expected = ((run / "version_0/predictions.jsonl").read_bytes().splitlines() for run in (two, one))
        rounded = partial(json.loads, parse_float=lambda number: round(float(number), 3))
        assert list(map(rounded, found)) == list(map(rounded, expected))
        assert len(found) == 5


def test_tensor_parallelism_is_refused(base, train_file, tmp_path):
    with pytest.raises(InputError, match="data_parallel_size=2 and tensor_parallel_size=1"):
        on_two_ranks(fit, "tensor", tmp_path, base, train_file, None)


def test_spawned_processes_hand_their_weights_back(base, train_file, tmp_path):
    module, trainer = tiny.module(base), tiny.trainer(tmp_path, accelerator="cpu", devices=2, strategy="ddp_spawn")
    trainer.fit(module, PromptDataModule(train_file))
    assert_near(get_peft_model_state_dict(module.model), adapter(tmp_path), 0)
