"""Training, validating and capturing in 16 bits, against float32."""

from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import GradientCapture
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.gradients import read_gradients
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.gradients.capture import batch_gradients, choose_capture_plan
from lightning_lora.gradients.loss_scaling import scaled_gradients
from lightning_lora.training.precision import SkippedUpdates
from tests.helpers import tiny
from tests.helpers.second_device import on_second_device


class PlainMeanLoss(LightningModule):
    """Trains the same network on transformers' own mean loss."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, _index):
        return self.model(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")}).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(trainable_parameters(self).values(), 1e-3)


def _halvings_of_the_scale(_backend, folder, base):
    ours = tiny.module(base)
    plain = PlainMeanLoss(tiny.module(base).half().eval())
    plain.model.configure_model()
    plain.model = plain.model.model
    halvings = []
    for module in (ours, plain):
        trainer = tiny.trainer(folder, precision="16-mixed", max_steps=8)
        trainer.fit(module, PromptDataModule(tiny.records(256), tokenizer=tiny.tokenizer(), batch_size=32))
        halvings.append(2**16 / trainer.precision_plugin.scaler.get_scale())
    return halvings


def test_float16_skips_no_more_updates_than_a_plain_mean_loss(tmp_path, base):
    ours, plain = on_second_device(_halvings_of_the_scale, tmp_path, base)
    assert ours <= plain < 2**8


def _first_gradients(_backend, folder, base, file, precision):
    """Return the gradient of the first update, of two batches, and the rows' gradients that were captured from it."""
    found = []

    def keep(_trainer, module, _optimizer):
        found.append(torch.cat([weight.grad.flatten().cpu() for weight in trainable_parameters(module).values()]))

    capture = GradientCapture(during_training=True, store=str(folder / "store"))
    callbacks = [capture, LambdaCallback(on_before_optimizer_step=keep)]
    trainer = tiny.trainer(folder, precision=precision, max_steps=1, accumulate_grad_batches=2, callbacks=callbacks)
    if precision == "16-mixed":
        trainer.precision_plugin.scaler._init_scale = 2.0**10
    trainer.fit(tiny.module(base), PromptDataModule(file, batch_size=3))
    (shard,) = read_gradients(folder / "store")
    return found[0], torch.cat([block.flatten(1) for block in shard.blocks.values()], 1)


def test_float16_gives_the_gradients_of_float32_to_the_update_and_to_step_capture(tmp_path, base, train_file):
    half, full = (
        on_second_device(_first_gradients, tmp_path / precision, base, train_file, precision)
        for precision in ("16-mixed", "32-true")
    )
    for ours, expected in zip(half, full, strict=True):
        assert (ours - expected).norm() < 0.02 * expected.norm()


def _train_overflowing(_backend, folder, base, file, steps):
    with pytest.raises(InputError, match=r"float16.*trainer\.precision"):
        tiny.trainer(folder, precision="16-mixed", max_steps=steps).fit(tiny.module(base), PromptDataModule(file))


@pytest.mark.parametrize("steps", [1, 3])
def test_a_base_that_overflows_float16_ends_in_an_error_and_saves_no_adapter(tmp_path, train_file, steps):
    base = tiny.save_model(tmp_path / "base")
    weights = load_file(f"{base}/model.safetensors")
    weights = {name: tensor * 3000 if "mlp" in name else tensor.clone() for name, tensor in weights.items()}
    save_file(weights, f"{base}/model.safetensors")
    on_second_device(_train_overflowing, tmp_path / "run", base, train_file, steps)
    assert not list(tmp_path.rglob("adapter"))


def test_a_rare_overflow_of_the_loss_is_counted_and_training_goes_on():
    updates = SkippedUpdates()
    for has_finite_loss in (False, False, True, False):
        updates.record(has_finite_loss, has_finite_gradient=has_finite_loss)
        updates.require_recent_finite_loss()
    updates.require_applied()
    with pytest.warns(InputWarning, match="Skipped 3 updates"):
        updates.warn_of_lost_rows()


def _gradients_of_sure_rows(backend, base, lora):
    """Return a classifier's gradients in float32 and in float16, where it is sure of all but the last row."""
    results = []
    trained = {}
    for dtype in (torch.float32, torch.float16):
        module = tiny.module(base, lora, cls=LoRAClassifier, labels=["a", "b"]).to(dtype)
        module.configure_model()
        trained = trained or tiny.trained_weights(module)
        module.load_state_dict(trained, strict=False)
        module.to(backend.DEVICE).eval()
        module.model.classifier.modules_to_save.default.bias.data = torch.tensor([11.0, -11.0]).to(backend.DEVICE)
        ids = torch.arange(12).view(3, 4).to(backend.DEVICE)
        batch = {"input_ids": ids, "labels": torch.tensor([0, 0, 1]).to(backend.DEVICE)}
        plan = choose_capture_plan(module, trainable_parameters(module), partial(module.row_losses, batch), 3)
        parts = [slice(None)] if plan.obstacle is None else [slice(row, row + 1) for row in range(3)]
        batches = [{name: tensor[part] for name, tensor in batch.items()} for part in parts]
        blocks = [batch_gradients(plan, partial(module.row_losses, each)).blocks for each in batches]
        rows = [torch.cat([block.flatten(1) for name, block in each.items() if "lora" in name], 1) for each in blocks]
        results.append(torch.cat(rows).cpu().double())
    return results


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}], ids=["batched", "one row at a time"])
def test_float16_captures_the_gradients_of_well_fitted_rows_beside_a_wrong_one(bases, lora):
    full, half = on_second_device(_gradients_of_sure_rows, bases["bert"], lora)
    assert full[0].norm() < 1e-7 * full[2].norm()
    assert ((half - full).norm(dim=1) < 0.05 * full.norm(dim=1)).all()


@pytest.mark.parametrize("size", [1e-20, 1e-9, 1.0, 1e6])
def test_a_scale_is_found_for_a_gradient_of_any_size_whatever_the_loss(size):
    weight = torch.ones(3, requires_grad=True)
    loss = 5 + (weight.half() * 2).float().sum() * size
    (gradient,) = scaled_gradients(loss, [weight], uses_float16=True)
    assert_close(gradient, torch.full((3,), 2 * size), rtol=2e-3, atol=0)


def test_true_bfloat16_trains_and_counts_as_mixed_precision_does(tmp_path, base, train_file):
    results = []
    for precision in ("bf16-true", "bf16-mixed"):
        module = tiny.module(base)
        trainer = tiny.trainer(tmp_path / precision, precision=precision, accelerator="cpu")
        trainer.fit(module, PromptDataModule(train_file, train_file))
        results.append((tiny.trained_weights(module), trainer.callback_metrics))
    assert {weight.dtype for weight in results[0][0].values()} == {torch.float32}
    assert_close(*results, atol=0, rtol=0)
