from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from lightning_lora.callbacks.common.runner import LightningRunner
from lightning_lora.compat.transformers import enable_activation_checkpointing
from lightning_lora.core.rows import RowLosses
from lightning_lora.errors import InputError
from lightning_lora.gradients.blocks import trainable_parameters
from lightning_lora.gradients.capture import batch_gradients, choose_capture_plan
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.gradients.collection import Gradients, probe_capture_plan
from lightning_lora.gradients.projection import Projection
from tests.helpers import reference, tiny
from tests.helpers.reference import assert_near

ALL_LINEAR = {"target_modules": "all-linear"}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """The rows of the `batch` fixture."""
    return tiny.load_rows(tiny.write_jsonl(tmp_path_factory.mktemp("five") / "rows.jsonl", tiny.records(21)[:5]))


def plan_for(model, forward, rows):
    return choose_capture_plan(model, trainable_parameters(model), forward, rows)


def capture(module, rows, batch_size, reduction="sum", row_losses=None, projection_dim=None):
    """With an idle batch at the end."""
    trainer = tiny.trainer(None)
    trainer.strategy.connect(module)
    runner = LightningRunner(trainer, row_losses and (lambda _, batch: row_losses(batch).loss), reduction)

    def plan(rows, ids, one_at_a_time, bytes_per_row=0):
        size = 1 if one_at_a_time else batch_size
        return [ids[start : start + size] for start in range(0, len(ids), size)] + [[]]

    runner.plan, factors = plan, {}
    gradients = Gradients(
        runner, probe_capture_plan(runner, trainable_parameters(module), rows), Projection(projection_dim)
    )
    found = RowGradients.concatenate(list(gradients.stream_with_factors(rows, rows.ids, factors)))
    return gradients.capture_plan, SimpleNamespace(**vars(found), factors=factors)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "gpt2"])
def test_equals_a_loop_over_rows(bases, rows, batch, architecture, batch_size):
    module = tiny.built_module(bases[architecture], ALL_LINEAR)
    capture_plan, found = capture(module, rows, batch_size)
    assert capture_plan.obstacle is None
    assert all(parameter.grad is None for parameter in module.parameters())
    assert_near(found.blocks, reference.row_gradients(module, batch), 1e-5)
    assert_near(found.losses, [reference.row_loss(module, batch, row).item() for row in range(5)], 1e-6)
    for name, expected in reference.token_factors(module, batch).items():
        for found_side, expected_side in zip(found.factors[name], expected, strict=True):
            assert_near(found_side, expected_side, 1e-5)


@pytest.mark.parametrize(
    ("architecture", "lora", "obstacle"),
    [
        ("opt", ALL_LINEAR, "flatten or route"),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, "flatten or route"),
        ("llama", {"modules_to_save": ["lm_head"]}, "flatten or route"),
        ("llama", {"use_dora": True}, "lora_magnitude_vector"),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"]}, "lora_embedding_A"),
        ("llama", {"modules_to_save": ["input_layernorm"]}, "input_layernorm"),
    ],
)
def test_awkward_layers_go_one_row_at_a_time(bases, rows, batch, architecture, lora, obstacle):
    module = tiny.built_module(bases[architecture], lora)
    capture_plan, found = capture(module, rows, batch_size=5)
    assert obstacle in capture_plan.obstacle
    assert_near(found.blocks, reference.row_gradients(module, batch), 1e-5)


@pytest.mark.parametrize("lora", [ALL_LINEAR, {"use_dora": True}], ids=["hooked", "one row at a time"])
def test_projecting_inputs_and_output_gradients_equals_projecting_the_gradient(base, rows, batch, lora):
    module = tiny.built_module(base, lora)
    _, found = capture(module, rows, batch_size=5, projection_dim=4)
    whole = reference.row_gradients(module, batch)
    assert {block.shape[1:] for block in found.blocks.values()} <= {(3, 4), (4, 3), (4, 1)}
    assert_near(found.blocks, {name: Projection(4).matrices(block, name) for name, block in whole.items()}, 1e-5)


def test_the_mean_divides_by_each_rows_own_targets(base, rows, batch):
    module = tiny.built_module(base)
    _, found = capture(module, rows, batch_size=5, reduction="mean")
    targets = (batch["labels"] != -100).sum(1).cpu()
    assert found.targets.tolist() == targets.tolist()
    expected = {name: block / targets[:, None, None] for name, block in reference.row_gradients(module, batch).items()}
    assert_near(found.blocks, expected, 1e-5)


def test_recomputation_is_not_counted_twice(base, rows, batch):
    module = tiny.built_module(base)
    expected = reference.row_gradients(module, batch)
    enable_activation_checkpointing(module.model)
    assert_near(capture(module.train(), rows, batch_size=5)[1].blocks, expected, 1e-5)


def test_a_non_finite_row_reaches_neither_gradients_nor_factors(base, rows):
    module = tiny.built_module(base)

    def spoilt(batch):
        loss, targets = module.row_losses(batch)
        return RowLosses(loss * torch.where(batch["rows"] == 2, torch.nan, 1), targets)

    _, found = capture(module, rows, batch_size=5, row_losses=spoilt)
    others = tiny.on_device(rows.batch([0, 1, 3, 4]))
    assert found.rows.tolist() == [0, 1, 3, 4]
    assert_near(found.blocks, reference.row_gradients(module, others), 1e-5)
    for name, (outputs, inputs) in reference.token_factors(module, others).items():
        assert_near(found.factors[name].outputs, outputs, 1e-5)
        assert_near(found.factors[name].inputs, inputs, 1e-5)


class Twice(nn.Module):
    """Calls its layer twice, and changes the first output in place."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.layer.bias.requires_grad_(False)

    def forward(self, inputs):
        return RowLosses(self.layer(self.layer(inputs).relu_()).square().sum((1, 2)), torch.ones(len(inputs)))


def test_a_layer_called_twice_adds_both_terms():
    torch.manual_seed(0)
    model, inputs = Twice(), torch.randn(4, 2, 3)
    forward = partial(model, inputs)
    found = batch_gradients(plan_for(model, forward, 4), forward)
    expected = [torch.autograd.grad(model(row[None]).loss.sum(), model.layer.weight)[0] for row in inputs]
    assert_near(found.blocks["layer.weight"], torch.stack(expected), 1e-6)


def test_a_weight_that_is_read_without_calling_its_layer_is_not_missed():
    layer, inputs = nn.Linear(3, 2, bias=False), torch.randn(3, 3)

    def forward(rows):
        return RowLosses((rows @ layer.weight.T).sum(1), torch.ones(len(rows)))

    capture_plan = plan_for(layer, partial(forward, inputs), 3)
    assert capture_plan.obstacle is not None
    assert_near(batch_gradients(capture_plan, partial(forward, inputs[:1])).blocks["weight"], inputs[0].expand(1, 2, 3))


def _tied(layer, inputs):
    return layer(inputs) @ layer.weight


def _sequence_first(layer, inputs):
    return layer(inputs.transpose(0, 1)).transpose(0, 1)


def _checkpointed(layer, inputs, reentrant):
    return checkpoint(lambda x: layer(layer(x).tanh()).tanh(), inputs, use_reentrant=reentrant)


def _overwritten(layer, inputs):
    hidden = inputs.clone()
    return hidden.add_(layer(input=hidden))


@pytest.mark.parametrize(
    ("run", "plain", "is_frozen", "is_batched"),
    [
        (_tied, _tied, False, False),
        (_sequence_first, _sequence_first, False, False),
        (partial(_checkpointed, reentrant=True), partial(_checkpointed, reentrant=False), False, True),
        (partial(_checkpointed, reentrant=False), partial(_checkpointed, reentrant=False), True, True),
        (_overwritten, lambda layer, inputs: inputs + layer(inputs), True, True),
    ],
    ids=["also read directly", "as many tokens as rows", "reentrant", "frozen and recomputed", "input overwritten"],
)
def test_unusual_uses_of_a_layer(run, plain, is_frozen, is_batched):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(3, 3, bias=False), torch.randn(3, 3, 3)
    expected = [torch.autograd.grad(plain(layer, row[None]).square().sum(), layer.weight)[0] for row in inputs]
    layer.requires_grad_(not is_frozen)

    def forward(rows):
        return RowLosses(run(layer, rows).square().sum((1, 2)), torch.ones(len(rows)))

    capture_plan = choose_capture_plan(layer, {"weight": layer.weight}, partial(forward, inputs), 3)
    assert (capture_plan.obstacle is None) == is_batched
    found = [batch_gradients(capture_plan, partial(forward, rows)) for rows in inputs.split(3 if is_batched else 1)]
    assert_near(torch.cat([part.blocks["weight"] for part in found]), torch.stack(expected), 1e-5)
    assert layer.weight.requires_grad != is_frozen
    assert "apply" not in vars(CheckpointFunction)


def test_rows_that_mix_after_the_probe_are_refused():
    model, inputs = Twice(), torch.randn(4, 2, 3)
    capture_plan = plan_for(model, partial(model, inputs), 4)

    def flattened():
        return RowLosses(model.layer(inputs.flatten(0, 1)).view(4, -1).sum(1), torch.ones(4))

    with pytest.raises(InputError, match="tokens_per_batch"):
        batch_gradients(capture_plan, flattened)
