import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lora.models import onednn
from lightning_lora.models.onednn import use_onednn
from tests.helpers import tiny
from tests.helpers.reference import assert_near

IS_AMD = onednn._is_amd.__wrapped__
needs_x86 = pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs x86")


@pytest.fixture(autouse=True)
def _small_products_and_any_maker(monkeypatch):
    monkeypatch.setattr(onednn, "_is_amd", lambda: True)
    monkeypatch.setattr(onednn, "_FEWEST_MULTIPLICATIONS", 0)


def twins(bias=True):
    torch.manual_seed(0)
    plain = nn.Linear(6, 5, bias=bias).requires_grad_(False)
    ours = copy.deepcopy(plain)
    use_onednn(ours)
    return ours, plain


class OneDNNProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.namespace == "mkldnn"
        return function(*args, **(kwargs or {}))


def products(layer, inputs):
    with OneDNNProducts() as seen:
        layer(inputs.requires_grad_()).sum().backward()
    return seen.count


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(6,), (0, 6), (3, 6), (40, 6), (3, 20, 6), (2, 3, 10, 6)])
def test_outputs_and_two_orders_of_gradient_equal_a_plain_layer(shape, bias):
    inputs = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).requires_grad_()
    results = []
    for layer in twins(bias):
        outputs = layer(inputs).mul_(2)
        (first,) = torch.autograd.grad(outputs.sin().sum() + layer(inputs).sum(), inputs, create_graph=True)
        results.append((outputs, first, *torch.autograd.grad(first.square().sum(), inputs)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@needs_x86
def test_both_directions_take_onednn_and_save_no_activation():
    layer, saved = twins()[0], []
    assert products(layer, torch.randn(40, 6)) == 2
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(torch.randn(40, 6, requires_grad=True))
    assert [tensor.data_ptr() for tensor in saved] == [layer.weight.data_ptr()]


@needs_x86
@pytest.mark.parametrize(
    ("architecture", "options"),
    [("gpt_neox", {}), ("llama", {"lora": {"use_dora": True}}), ("llama", {"activation_checkpointing": True})],
)
def test_a_model_gets_the_gradients_that_it_would_without(bases, batch, monkeypatch, architecture, options):
    module, gradients = tiny.built_module(bases[architecture], **options).cpu().train(), []
    for enabled in (True, False):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
        with OneDNNProducts() as seen:
            module.row_losses({name: tensor.cpu() for name, tensor in batch.items()}).loss.sum().backward()
        assert (seen.count > 10) == enabled
        gradients.append({name: value.grad for name, value in module.named_parameters() if value.requires_grad})
        module.zero_grad()
    assert_near(*gradients)


@needs_x86
@pytest.mark.parametrize(("name", "count"), [("AMD EPYC 9B14", 2), ("Intel Xeon 2.00GHz", 0)])
def test_intels_processors_keep_mkl(monkeypatch, name, count):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name}, raising=False)
    monkeypatch.setattr(onednn, "_is_amd", IS_AMD)
    assert products(twins()[0], torch.randn(40, 6)) == count


def test_other_cases_go_the_usual_way(monkeypatch):
    layer = twins()[0]
    assert products(layer, torch.randn(1, 6)) == 0
    assert products(copy.deepcopy(layer).double(), torch.randn(40, 6).double()) == 0
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.randn(40, 6)).dtype == torch.bfloat16
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert products(layer, torch.randn(40, 6)) == 0


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_layer_that_is_unfrozen_later_learns(name):
    inputs, gradients = torch.randn(40, 6), []
    for layer in twins():
        parameter = getattr(layer, name).requires_grad_()
        gradients += torch.autograd.grad(layer(inputs).square().sum(), parameter)
    assert_near(*gradients, 0)


def test_only_plain_frozen_layers_change_and_they_can_be_pickled():
    class Special(nn.Linear):
        pass

    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2), Special(2, 2).requires_grad_(False))
    parameters = list(model.parameters())
    use_onednn(model)
    assert ["forward" in vars(layer) for layer in model] == [True, False, False]
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear, Special]
    assert all(after is before for after, before in zip(model.parameters(), parameters, strict=True))
    for twin in (pickle.loads(pickle.dumps(model[0])), copy.deepcopy(model[0])):
        assert twin.forward.args == (twin,)


def test_other_makers_layers_are_left_alone(monkeypatch):
    monkeypatch.setattr(onednn, "_is_amd", lambda: False)
    assert "forward" not in vars(twins()[0])
