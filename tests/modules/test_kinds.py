"""What holds for causal, sequence-to-sequence and classification models alike."""

import html
import json

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from transformers import AutoConfig, AutoTokenizer

from lightning_lora.callbacks import GradientCapture, InfluenceScoring
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.gradients.capture import choose_capture_plan
from tests.helpers import reference, tiny
from tests.helpers.outputs import read_scores, read_store
from tests.helpers.reference import assert_near

ALL_LINEAR = {"target_modules": "all-linear"}


def fitted(kind, folder, data, lora=None, checkpoint=None, model=None, **options):
    module = tiny.module(kind.base, lora, kind.module, **model or {})
    trainer = tiny.trainer(folder, **options)
    trainer.fit(module, data, ckpt_path=checkpoint)
    return module, trainer


def test_an_idle_batch_has_no_loss_and_no_gradient(kind, train_file):
    module, _ = tiny.module_and_batch(data := kind.data(train_file), kind.base, cls=kind.module)
    loss, targets = module.row_losses(tiny.on_device(data.rows("train").batch([])))
    loss.sum().backward()
    assert (loss.tolist(), targets.tolist()) == ([0], [0])
    assert all(not parameter.grad.any() for parameter in module.parameters() if parameter.requires_grad)


def test_features_and_answers_do_not_depend_on_the_batch(kind, train_file):
    module, batch = tiny.module_and_batch(data := kind.data(train_file), kind.base, cls=kind.module)
    module.max_new_tokens = 6
    alone = [tiny.on_device(data.rows("train").batch([row])) for row in range(5)]
    for together, *apart in zip(module.row_features(batch), *map(module.row_features, alone), strict=True):
        assert_near(together, torch.cat(apart))
    assert module.row_answers(batch) == [module.row_answers(row)[0] for row in alone]


@pytest.mark.parametrize("lora", [ALL_LINEAR, {"use_rslora": True}, {"use_dora": True}], ids=str)
def test_captured_gradients_equal_a_loop(kind, tmp_path, lora):
    module, batch = tiny.module_and_batch(data := kind.data(tiny.records(5)), kind.base, lora, cls=kind.module)
    expected = reference.row_gradients(module, batch)
    method = choose_capture_plan(module, trainable_parameters(module), lambda: module.row_losses(batch), 5)
    assert (method.obstacle is None) == ("use_dora" not in lora)
    with pytest.warns(UserWarning, match="no queries"):
        tiny.trainer(tmp_path, callbacks=[GradientCapture(), InfluenceScoring()]).validate(module, data, verbose=False)
    found = read_store(tmp_path / "version_0/gradients")
    assert_near(
        *(
            torch.cat([blocks[prefix + name].flatten() for name in expected])
            for blocks, prefix in ((found, "blocks/"), (expected, ""))
        )
    )


def test_influence_does_not_depend_on_padding(kind, train_file, validation_file, tmp_path):
    scores = []
    for number, tokens in enumerate((1, 50, 10_000)):
        trainer = tiny.trainer(
            tmp_path, callbacks=[InfluenceScoring("ekfac", tokens_per_batch=tokens)], precision="64-true"
        )
        module = tiny.module(kind.base, cls=kind.module)
        module.max_new_tokens = 4
        trainer.validate(module, kind.data(train_file, validation_file), verbose=False)
        scores.append(read_scores(tmp_path / f"version_{number}"))
        assert_near(scores[-1], scores[0], 1e-3)
    assert "Model's answer" in html.unescape((tmp_path / "version_0/influence/report.html").read_text())


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("batches", [{"batch_size": 6}, {"tokens_per_batch": 80}], ids=str)
def test_resuming_mid_epoch_ends_on_the_same_weights(kind, train_file, tmp_path, batches):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    data, dropout = (lambda: kind.data(train_file, 0.2, **batches)), {"lora_dropout": 0.2}
    unbroken, _ = fitted(kind, tmp_path, data(), dropout, max_epochs=2, callbacks=[saving], enable_checkpointing=True)
    resumed, _ = fitted(kind, tmp_path, data(), dropout, tmp_path / "step=1.ckpt", max_epochs=2)
    assert_near(tiny.trained_weights(resumed), tiny.trained_weights(unbroken), 0)


def test_early_stopping_and_the_best_checkpoint(kind, train_file, validation_file, tmp_path):
    losses = []
    callbacks = [
        EarlyStopping("val/loss", min_delta=100, patience=2),
        ModelCheckpoint(monitor="step", mode="min"),  # So that the best is not the last.
        LambdaCallback(on_validation_end=lambda trainer, _: losses.append(float(trainer.callback_metrics["val/loss"]))),
    ]
    data = kind.data(train_file, validation_file)
    _, trainer = fitted(kind, tmp_path, data, max_epochs=9, callbacks=callbacks, enable_checkpointing=True)
    assert len(losses) == 3
    assert losses[0] != pytest.approx(losses[-1])
    (found,) = trainer.validate(datamodule=data, ckpt_path="best", verbose=False)
    assert found["val/loss"] == pytest.approx(losses[0])


def test_activation_checkpointing_computes_layers_twice_and_changes_nothing(kind, train_file, tmp_path):
    weights, calls = [], []

    def count(trainer, module):
        calls.append(0)
        layer = next(layer for name, layer in module.named_modules() if name.endswith("lora_A.default"))
        layer.register_forward_pre_hook(lambda *_: calls.append(calls.pop() + 1))

    for is_on in (False, True):
        options = {"model": {"activation_checkpointing": is_on}, "callbacks": [LambdaCallback(on_train_start=count)]}
        module, _ = fitted(kind, tmp_path, kind.data(train_file), {"lora_dropout": 0.2}, **options)
        weights.append(tiny.trained_weights(module))
    assert calls[1] == 2 * calls[0]
    assert_near(*weights)


def test_bf16_keeps_what_is_trained_in_float32(kind, train_file, validation_file, tmp_path):
    data = kind.data(train_file, validation_file)
    module, trainer = fitted(kind, tmp_path, data, precision="bf16-mixed", callbacks=[InfluenceScoring()])
    assert {(p.requires_grad, p.dtype) for p in module.parameters()} == {(False, torch.bfloat16), (True, torch.float32)}
    assert trainer.callback_metrics["val/loss"].isfinite()
    assert len(module.row_answers(data.rows("train").batch([0, 1]))) == 2


def test_training_all_weights(kind, train_file, tmp_path):
    module = kind.module(kind.base, train_all_weights=True, learning_rate=0.01)
    (data := kind.data(train_file)).load_for(module)
    module.configure_model()
    before = tiny.trained_weights(module)
    tiny.trainer(tmp_path, callbacks=[ModelCheckpoint(tmp_path, "last")], enable_checkpointing=True).fit(module, data)
    assert before.keys() == dict(module.named_parameters()).keys()
    assert all(not torch.equal(value, before[name]) for name, value in tiny.trained_weights(module).items())

    folder = tmp_path / "version_0/model"
    assert json.loads((folder / "lightning_lora.json").read_text())["format"] == "lightning_lora.model"
    assert_near(
        dict(kind.auto_class.from_pretrained(folder).named_parameters()), dict(module.model.named_parameters()), 0
    )
    (reloaded := kind.module(folder)).check_options()
    assert reloaded.data_settings == module.data_settings
    assert_near(*map(tiny.trained_weights, (kind.module.load_from_checkpoint(tmp_path / "last.ckpt"), module)), 0)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("quantization", ["8bit", "4bit"])
def test_a_quantised_base_trains_resumes_and_is_scored(kind, train_file, validation_file, tmp_path, quantization):
    pytest.importorskip("bitsandbytes")
    data, model = kind.data(train_file, validation_file), {"quantization": quantization, "learning_rate": 0.01}
    callbacks = [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), InfluenceScoring()]
    options = {"max_epochs": 2, "model": model, "num_sanity_val_steps": 1}
    module, trainer = fitted(
        kind, tmp_path, data, ALL_LINEAR, callbacks=callbacks, enable_checkpointing=True, **options
    )
    assert any(parameter.dtype in (torch.int8, torch.uint8) for parameter in module.parameters())
    resumed, _ = fitted(kind, tmp_path, data, ALL_LINEAR, tmp_path / "epoch=0.ckpt", **options)
    assert_near(tiny.trained_weights(resumed), tiny.trained_weights(module), 0)

    reloaded = kind.module(adapter=tmp_path / "version_0/adapter")
    (found,) = tiny.trainer(tmp_path).validate(reloaded, data, verbose=False)
    assert found["val/loss"] == pytest.approx(float(trainer.callback_metrics["val/loss"]))
    with pytest.raises(InputError, match="quantised base cannot take"):
        reloaded.export(tmp_path / "merged", merge=True)


def test_the_attention_implementation_is_passed_on(kind, train_file, tmp_path):
    module, _ = tiny.module_and_batch(kind.data(train_file), kind.base, cls=kind.module, attn_implementation="eager")
    assert module.model.config._attn_implementation == "eager"
    with pytest.raises(InputError, match="attn_implementation is 'magic'"):
        tiny.trainer(tmp_path).fit(kind.module(kind.base, attn_implementation="magic"), kind.data(train_file))


def test_the_revision_reaches_every_download_and_is_saved(kind, train_file, tmp_path, monkeypatch):
    asked = []
    for loader in (AutoConfig, AutoTokenizer, kind.auto_class):

        def from_hub(name, *, original=loader.from_pretrained, **options):
            if name == "someone/model":
                asked.append(options["revision"])
            return original(kind.base, **options)

        monkeypatch.setattr(loader, "from_pretrained", from_hub)
    module = kind.module("someone/model", revision="v2")
    kind.data(train_file).load_for(module)
    module.export(tmp_path / "adapter")
    assert asked == ["v2"] * 3
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == "v2"


def test_an_adapter_of_another_kind_names_its_preset(kind, train_file, tmp_path):
    tiny.module_and_batch(kind.data(train_file), kind.base, cls=kind.module)[0].export(tmp_path)
    for other in {entry.module for entry in tiny.KINDS.values()} - {kind.module}:
        with pytest.raises(InputError, match=f"--config {kind.preset}"):
            other(adapter=tmp_path)


def test_attention_that_needs_a_gpu_is_not_run_while_the_model_is_built(base):
    transformers.AttentionInterface.register("only_on_a_gpu", lambda *_, **__: pytest.fail("It ran on the CPU."))
    module = tiny.module(base, attn_implementation="only_on_a_gpu")
    module.configure_model()
    assert module.model.config._attn_implementation == "only_on_a_gpu"
