import pytest

from lightning_lora.datamodules import PromptDataModule
from tests.helpers import reference, tiny
from tests.helpers.reference import assert_near

SIZES = tiny.ARCHITECTURES["llama"]
UNKNOWN_TO_PEFT = {
    "phi3": SIZES,
    "olmo2": SIZES,
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "qwen2_moe": SIZES
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}


@pytest.mark.parametrize("architecture", UNKNOWN_TO_PEFT)
def test_every_default_target_gets_a_gradient(train_file, tmp_path, architecture):
    base = tiny.save_model(tmp_path, architecture, **UNKNOWN_TO_PEFT[architecture])
    module, batch = tiny.module_and_batch(PromptDataModule(train_file), base)
    loss = module.step_losses(batch).loss
    assert_near(loss, [reference.row_loss(module, batch, row).item() for row in range(5)])
    loss.sum().backward()
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    assert all(parameter.grad.any() and "lm_head" not in name for name, parameter in trained.items())
    assert all(any(f"layers.{layer}." in name for name in trained) for layer in range(2))
