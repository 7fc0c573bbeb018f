import pytest
import torch

from lightning_lora.gradients.projection import Projection


def test_inner_products_are_kept_on_average_and_blocks_err_apart():
    generator = torch.Generator().manual_seed(0)
    first = torch.randn(1, 3, 200, generator=generator)
    pair, projection = torch.cat([first, first + torch.randn(1, 3, 200, generator=generator)]), Projection(20)
    products = torch.stack([projection.matrices(pair, f"block {number}").prod(0).sum() for number in range(400)])
    assert projection.matrices(pair, "block").shape == (2, *projection.shape((3, 200))) == (2, 3, 20)
    assert products.std() > 0.05 * products.mean()
    assert float(products.mean()) == pytest.approx(float(pair.prod(0).sum()), rel=0.03)
