"""Two ranks, replicated or sharded, against one process."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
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
from tests.helpers.marks import soak
from tests.helpers.outputs import read_adapter, read_metrics, read_store
from tests.helpers.processes import cpu_options, on_two_ranks, start_fork_server
from tests.helpers.reference import assert_near


def trainer_for(strategy, folder, **options):
    """Return a Trainer of two ranks under the named strategy, or of a single process for ``"one"``."""
    return tiny.trainer(folder, **cpu_options(1 if strategy == "one" else 2, strategy), **options)


def fit(strategy, folder, base, train, validation, scoring=False, checkpoint=None):
    """Updates of four rows. Of 21 rows, the last update leaves one rank idle."""

    def check_sharding(trainer, module):
        frozen = [p for name, p in module.named_parameters() if "base_layer" in name]
        assert {isinstance(parameter, DTensor) for parameter in frozen} == {strategy.startswith("fsdp2")}

    callbacks = [ModelCheckpoint(folder, "{epoch}", save_top_k=-1), LambdaCallback(on_fit_start=check_sharding)]
    callbacks += [InfluenceScoring(every_n_epochs=1)] if scoring else []
    trainer = trainer_for(
        strategy, folder, max_epochs=2, callbacks=callbacks, enable_checkpointing=True, gradient_clip_val=1
    )
    data = PromptDataModule(train, validation, batch_size=4 // trainer.world_size)
    trainer.fit(tiny.module(base), data, ckpt_path=checkpoint)


def score(strategy, folder, base, train, validation, tokens_per_batch, lora):
    callbacks = [
        GradientCapture(),
        InfluenceScoring([*gradient_estimators(), "repsim", "lexical"], tokens_per_batch=tokens_per_batch),
    ]
    data = PromptDataModule(train, validation, batch_size=2, group_column="kind")
    trainer_for(strategy, folder, callbacks=callbacks).validate(tiny.module(base, lora), data, verbose=False)


def every_loop(strategy, folder, kind, train, validation):
    """With activation checkpointing, and no dropout, which ranks draw apart."""
    answers = {} if kind.preset == "classify" else {"answer_metrics": True, "max_new_tokens": 4}
    module = tiny.module(kind.base, cls=kind.module, activation_checkpointing=True, learning_rate=0.01, **answers)
    trainer = trainer_for(strategy, folder, callbacks=[InfluenceScoring("ekfac"), PredictionWriter(None)])
    data = kind.data(train, validation, validation, batch_size=4 // trainer.world_size)
    trainer.fit(module, data)
    trainer.predict(module, data)


def explained_rows(folder):
    """The markup of each row whose tokens the report shades."""
    page = (folder / "version_0/influence/report.html").read_text()
    return re.findall(r'<dl class="fields tokens">.*?</dl>', page, re.DOTALL)


@pytest.mark.parametrize("strategy", ["ddp", soak("fsdp2"), "fsdp2 with sharded checkpoints"])
def test_training_equals_one_process_with_scoring_and_after_resuming(
    base, train_file, validation_file, tmp_path, strategy
):
    files = base, train_file, validation_file
    fit("one", tmp_path / "one", *files)
    on_two_ranks(fit, strategy, tmp_path / "two", *files)
    assert_near(read_adapter(tmp_path / "two/version_0"), read_adapter(tmp_path / "one/version_0"))
    assert read_metrics(tmp_path / "two/version_0") == pytest.approx(read_metrics(tmp_path / "one/version_0"), rel=1e-4)

    on_two_ranks(fit, strategy, tmp_path / "scored", *files, True)
    assert_near(read_adapter(tmp_path / "scored/version_0"), read_adapter(tmp_path / "two/version_0"), 0)
    on_two_ranks(fit, strategy, tmp_path / "resumed", *files, False, tmp_path / "two" / "epoch=0.ckpt")
    assert_near(read_adapter(tmp_path / "resumed/version_0"), read_adapter(tmp_path / "two/version_0"), 0)


@pytest.mark.parametrize(
    ("strategy", "architecture", "tokens_per_batch", "lora"),
    [
        pytest.param("ddp", "llama", 40, None, id="many batches-ddp"),
        pytest.param("ddp", "gpt2", 10_000, None, id="one rank has no row-ddp"),
        pytest.param("ddp", "llama", 40, {"use_dora": True}, id="one row at a time-ddp"),
        soak("fsdp2", "llama", 40, None, id="many batches-fsdp2"),
        pytest.param("fsdp2", "gpt2", 10_000, None, id="one rank has no row-fsdp2"),
        soak("fsdp2", "llama", 40, {"use_dora": True}, id="one row at a time-fsdp2"),
    ],
)
def test_scores_equal_one_process(
    bases, train_file, validation_file, tmp_path, strategy, architecture, tokens_per_batch, lora
):
    one, two = tmp_path / "one", tmp_path / "two"
    arguments = bases[architecture], train_file, validation_file, tokens_per_batch, lora
    score("one", one, *arguments)
    on_two_ranks(score, strategy, two, *arguments)
    assert read_store(two / "version_0/gradients")["rows"].tolist() == list(range(21))
    assert_near(read_store(two / "version_0/gradients"), read_store(one / "version_0/gradients"), 1e-5)
    for estimator in ("", *gradient_estimators()[1:], "repsim", "lexical"):
        found, expected = (
            load_file(run / "version_0/influence" / estimator / "scores.safetensors") for run in (two, one)
        )
        assert_near(found, expected)
    assert read_metrics(two / "version_0") == pytest.approx(read_metrics(one / "version_0"), abs=1e-5)
    assert explained_rows(two) == explained_rows(one) != []


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        *((kind, "ddp") for kind in tiny.KINDS),
        ("causal", "fsdp2"),
        soak("seq2seq", "fsdp2"),
        ("classifier", "fsdp2"),
    ],
    indirect=["kind"],
)
def test_each_kind_trains_measures_scores_and_predicts_as_in_one_process(
    kind, strategy, train_file, validation_file, tmp_path
):
    dropouts = ("dropout_rate", "hidden_dropout_prob", "attention_probs_dropout_prob")
    base = tiny.save_model(
        tmp_path / "base", AutoConfig.from_pretrained(kind.base).model_type, **dict.fromkeys(dropouts, 0.0)
    )
    arguments = kind._replace(base=base), train_file, validation_file
    one, two = tmp_path / "one", tmp_path / "two"
    every_loop("one", one, *arguments)
    on_two_ranks(every_loop, strategy, two, *arguments)
    assert_near(read_adapter(two / "version_0"), read_adapter(one / "version_0"), 1e-3)
    assert read_metrics(two / "version_0") == pytest.approx(read_metrics(one / "version_0"), rel=1e-3)
    assert_near(*(load_file(run / "version_0/influence/scores.safetensors") for run in (two, one)), 1e-2)
    found, expected = ((run / "version_0/predictions.jsonl").read_bytes().splitlines() for run in (two, one))
    rounded = partial(json.loads, parse_float=lambda number: round(float(number), 3))
    assert list(map(rounded, found)) == list(map(rounded, expected))
    assert len(found) == 5


def test_tensor_parallelism_is_refused(base, train_file, tmp_path):
    with pytest.raises(InputError, match="data_parallel_size=2 and tensor_parallel_size=1"):
        on_two_ranks(fit, "tensor parallel", tmp_path, base, train_file, None)


@pytest.mark.parametrize("task", ["classes", "chat template"])
def test_spawned_processes_hand_back_what_they_learnt_from_the_rows(bases, train_file, tmp_path, task):
    chat_base = tiny.save_model(tmp_path / "base", words=tiny.tokenizer(tiny.CHATML))
    base, kind = (bases["bert"], tiny.KINDS["classifier"]) if task == "classes" else (chat_base, tiny.KINDS["causal"])
    start_fork_server()
    module = tiny.module(base, cls=kind.module)
    strategy = DDPStrategy(start_method="forkserver")
    tiny.trainer(tmp_path, accelerator="cpu", devices=2, strategy=strategy).fit(module, kind.data(train_file))
    (adapter,) = tmp_path.rglob("adapter")
    saved = kind.module(adapter=adapter)
    saved.configure_model()
    assert replace(module.data_settings, multi_label=None) == replace(saved.data_settings, multi_label=None)
    torch.testing.assert_close(tiny.trained_weights(module), tiny.trained_weights(saved))


@pytest.mark.parametrize("start_method", ["forkserver", soak("spawn")])
def test_spawned_processes_hand_their_weights_back(base, train_file, tmp_path, start_method):
    """Both start methods pickle the Trainer and the module. The second also imports torch anew in each process."""
    start_fork_server()
    module = tiny.module(base)
    trainer = tiny.trainer(tmp_path, accelerator="cpu", devices=2, strategy=DDPStrategy(start_method=start_method))
    trainer.fit(module, PromptDataModule(train_file))
    assert_near(get_peft_model_state_dict(module.model), read_adapter(tmp_path / "version_0"), 0)
