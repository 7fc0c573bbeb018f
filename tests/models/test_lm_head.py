import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft.utils.other import TrainableTokensWrapper
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lora.compat.peft import drops_bias_of_trained_tokens
from lightning_lora.models.cross_entropy import fused_cross_entropy, tile_shape
from lightning_lora.models.lm_head import Head
from tests.helpers import tiny
from tests.helpers.reference import assert_near
from tests.helpers.tiny import DEVICE

CHUNK, WIDTH = tile_shape(DEVICE)


@given(
    positions=st.sampled_from([1, 5, CHUNK, CHUNK + 1, 2 * CHUNK + 7]),
    vocabulary=st.sampled_from([11, WIDTH + 1, 2 * WIDTH + 5]),
    bias=st.booleans(),
    trained=st.booleans(),
    softcap=st.sampled_from([None, 2.0]),
)
def test_losses_and_gradients_equal_plain_cross_entropy(positions, vocabulary, bias, trained, softcap):
    torch.manual_seed(positions)
    layer = nn.Linear(6, vocabulary, bias=bias, device=DEVICE).requires_grad_(trained)
    hidden = torch.randn(positions, 6, device=DEVICE, requires_grad=True)
    targets, weights = torch.randint(vocabulary, (positions,), device=DEVICE), torch.randn(positions, device=DEVICE)
    targets[0] = vocabulary - 1
    logits = layer(hidden) if softcap is None else softcap * torch.tanh(layer(hidden) / softcap)
    found, expected = (
        Head(layer, softcap=softcap).token_losses(hidden, targets),
        cross_entropy(logits, targets, reduction="none"),
    )
    assert_near(found, expected, 1e-6)
    inputs = [hidden, *(layer.parameters() if trained else ())]
    for pair in zip(*(torch.autograd.grad(losses @ weights, inputs) for losses in (found, expected)), strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize("has_bias", [False, True])
def test_trained_rows_in_a_frozen_head_equal_plain_cross_entropy(has_bias):
    torch.manual_seed(0)
    layer = nn.Linear(6, WIDTH + 5, bias=has_bias, device=DEVICE).requires_grad_(False)
    wrapper = TrainableTokensWrapper(layer, "default", [0, WIDTH + 1])
    if drops_bias_of_trained_tokens(wrapper):
        assert_near(wrapper(torch.zeros(1, 6, device=DEVICE)), torch.zeros(1, WIDTH + 5, device=DEVICE), 0)
        pytest.skip("This version of peft leaves the bias out, and such an adapter is refused.")
    rows = wrapper.token_adapter.trainable_tokens_delta["default"].requires_grad_()
    rows.data.normal_()
    hidden = torch.randn(5, 6, device=DEVICE, requires_grad=True)
    targets = torch.tensor([0, 1, WIDTH + 1, 7, WIDTH + 4], device=DEVICE)
    with WidestLogits(WIDTH + 5) as widest:
        found = Head(wrapper).token_losses(hidden, targets)
    expected = cross_entropy(wrapper(hidden), targets, reduction="none")
    assert widest.positions == 1  # A bias, and no logits.
    assert_near(found, expected, 1e-6)
    for pair in zip(*(torch.autograd.grad(losses.sum(), [hidden, rows]) for losses in (found, expected)), strict=True):
        assert_near(*pair, 1e-5)


def test_a_nearly_sure_prediction_keeps_its_small_loss_and_gradient():
    weight, targets = torch.eye(3, device=DEVICE), torch.tensor([0], device=DEVICE)
    hidden = torch.tensor([[1025.0, 1000.0, 800.0]], device=DEVICE, requires_grad=True)
    loss = fused_cross_entropy(hidden, weight, None, targets)
    small = math.exp(-25)
    assert_near(loss, [small], 1e-6)
    assert_near(torch.autograd.grad(loss, hidden)[0], [[-small, small, 0]], 1e-6)


class WidestLogits(TorchDispatchMode):
    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.positions = vocabulary, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (self.vocabulary,):
            self.positions = max(self.positions, result.numel() // self.vocabulary)
        return result


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize(("first_target", "most"), [(1, CHUNK), (99, 40)])
def test_logits_exist_only_for_a_chunk_of_targets(bases, architecture, first_target, most):
    module = tiny.built_module(bases[architecture])
    ids = torch.randint(200, (40, 100), device=DEVICE)
    labels = ids.where(torch.arange(100, device=DEVICE) >= first_target, -100)
    with WidestLogits(module.config.vocab_size) as widest:
        module.row_losses({"input_ids": ids, "labels": labels}).loss.sum().backward()
    assert widest.positions == most
